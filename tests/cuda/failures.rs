//! Fault injection: each driver call fails in turn.

use std::os::fd::AsFd;

use gpudev::compute::{Grid, Limit, Module};
use gpudev::ring::{Builtin, Function};
use gpudev::{Device, Error, Kind, Result, Selector};

use crate::driver::{self, ApplicationContext, get_current_context, get_object_count};
use crate::harness::{count_open_fds, make_pattern, open_gpu};
use crate::launches::ADD_PTX;
use crate::maps::get_single_method_drivers;
use crate::mock::MockDriver;

const OUT_OF_MEMORY: i32 = 2;
const ILLEGAL_ADDRESS: i32 = 700;
const UNKNOWN: i32 = 999;

/// Fails the first driver call of `workload`, then the second, and so on through its last call.
/// `workload` may recover from a failure, but its result must then be correct.
pub fn fail_every_call(workload: impl Fn() -> Result<()>) {
    let application_context = ApplicationContext::new(0);
    let get_resource_counts = || (get_object_count(), count_open_fds(), get_current_context());
    let before = get_resource_counts();
    assert_eq!(before.2, application_context.0);
    for status in [UNKNOWN, OUT_OF_MEMORY] {
        let mut error_count = 0;
        for nth in 1.. {
            driver::inject_failure(nth, status);
            let result = workload();
            let was_triggered = driver::take_injected_failure();
            assert_eq!(
                get_resource_counts(),
                before,
                "after status {status} at call {nth}: {result:?}"
            );
            if !was_triggered {
                result.unwrap();
                break;
            }
            error_count += usize::from(result.is_err());
        }
        assert!(
            error_count > 50,
            "only {error_count} failures were reported"
        );
    }
}

fn use_memory() -> Result<()> {
    let device = Device::open(Selector::Index(0))?;
    let bytes = make_pattern(300);
    let dedicated = device.allocate(Kind::Dedicated, bytes.len(), 1)?;
    dedicated.map()?.write(0, &bytes)?;
    let imported = device.import(dedicated.share()?.as_fd(), bytes.len())?;
    let mut actual = vec![0; bytes.len()];
    imported.map()?.read(0, &mut actual)?;
    assert_eq!(actual, bytes);
    let _others = (
        device.alloc(100)?,
        device.alloc_host(100)?,
        device.allocate(Kind::Plain, 100, 1)?,
    );
    device.alloc(100)?.dma_buf(3, 5)?;
    let start = bytes.as_ptr() as u64;
    let registration = device.register(bytes).inspect_err(|_| {
        assert!(
            gpudev::memory::lookup(start).is_none(),
            "the failed registration left a registry entry"
        );
    })?;
    device.wmb()?;
    device.synchronize()?;
    drop(registration);
    device.trim()
}

#[test]
fn failure_of_any_memory_call_leaks_nothing_and_restores_the_context() {
    for mock_driver in get_single_method_drivers() {
        // With no write ordering and no host flush, the barrier creates a stream.
        mock_driver
            .with_setting(118, 0)
            .with_setting(117, 2)
            .run(|| fail_every_call(use_memory));
    }
}

fn use_streams_and_modules() -> Result<()> {
    let device = Device::open(Selector::Index(0))?;
    // SAFETY: `ADD_PTX` is well-formed PTX.
    let kernel = unsafe { Module::load(&device, ADD_PTX.as_bytes()) }?.kernel("add")?;
    let (buffer, stream, other) = (device.alloc(3 << 20)?, device.stream()?, device.stream()?);
    let (bytes, mut actual) = (make_pattern(buffer.size()), vec![0; buffer.size()]);
    stream.fill(&buffer, 1, 8)?;
    let grid = Grid {
        shared_bytes: 100 << 10,
        ..Grid::linear(1, 1)
    };
    // SAFETY: the kernel writes one word of the buffer.
    unsafe { stream.launch(&kernel, grid, &[&buffer, &1_u32]) }?;
    other.wait_for(&stream)?;
    other.write(&buffer, &bytes)?;
    other.read(&buffer, &mut actual)?;
    assert!(actual == bytes);
    device.set_limit(Limit::Stack, 4096)?;
    Function::builtin(&device, Builtin::Swap)?;
    device.trim()
}

#[test]
fn failure_of_any_stream_or_module_call_leaks_nothing() {
    MockDriver::new().run(|| fail_every_call(use_streams_and_modules));
}

#[test]
fn device_fault_is_reported_and_host_memory_stays_readable() {
    MockDriver::new().run(|| {
        let device = open_gpu();
        let map = device.alloc_host(4).unwrap().map().unwrap();
        map.write_u32(0, 7).unwrap();
        driver::inject_sticky_error(ILLEGAL_ADDRESS);
        assert!(matches!(device.synchronize(), Err(Error::Faulted(_))));
        assert!(matches!(
            device.allocate(Kind::Plain, 1, 1),
            Err(Error::Faulted(_))
        ));
        assert_eq!(map.read_u32(0), Ok(7));
    });
}

#[test]
fn out_of_memory_trims_the_cache_and_retries() {
    MockDriver::new().with_setting("MEMORY", 128 << 20).run(|| {
        let device = open_gpu();
        drop(device.alloc(70 << 20).unwrap());
        let size = 100 << 20;
        let _buffer = device.allocate(Kind::Dedicated, size, 1).unwrap();
        let result = device.alloc(size);
        assert!(matches!(result, Err(Error::OutOfMemory { requested, .. }) if requested == size));
    });
}
