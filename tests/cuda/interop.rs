//! Interoperation with the application's own CUDA code, `fork` and exit handlers.

use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use gpudev::probe::Capabilities;
use gpudev::{Device, Error, Kind, Selector};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::common::skip_if_missing;
use crate::driver::{ApplicationContext, Handle, cuda, get_current_context};
use crate::harness::{assert_contains, open_gpu, run_on_any_driver};
use crate::mock::MockDriver;

/// Makes calls that succeed and calls that fail, and runs `check` after each.
fn exercise_memory_api(device: &Device, check: impl Fn()) {
    for kind in [Kind::Pooled, Kind::Dedicated, Kind::Plain, Kind::Host] {
        let buffer = device.allocate(kind, 5000, 1).unwrap();
        check();
        // Not every kind of memory or driver supports these calls.
        let _ = (buffer.map(), buffer.dma_buf(0, 1), buffer.share());
        check();
        drop(buffer);
        check();
    }
    assert!(matches!(
        device.alloc(1 << 44),
        Err(Error::OutOfMemory { .. })
    ));
    check();
    let registration = device.register(vec![0_u8; 100]).unwrap();
    check();
    drop(registration);
    device.free_memory().unwrap();
    device.synchronize().unwrap();
    device.trim().unwrap();
    check();
}

#[test]
fn the_callers_context_stays_current() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        exercise_memory_api(&device, || assert!(get_current_context().is_null()));
        let application_context = ApplicationContext::new(device.info().ordinal);
        exercise_memory_api(&device, || {
            assert_eq!(get_current_context(), application_context.0)
        });
        drop(device);
        assert_eq!(get_current_context(), application_context.0);
    });
}

#[test]
fn a_child_works_in_the_callers_context() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        let application_context = ApplicationContext::new(device.info().ordinal);
        // SAFETY: the child is dropped before the context.
        let child = unsafe { device.child_in_context(application_context.0) }.unwrap();
        assert_eq!(child.context(), application_context.0);
        exercise_memory_api(&child, || {
            assert_eq!(get_current_context(), application_context.0)
        });
        // Repeat from a thread that has no current context.
        thread::scope(|scope| {
            scope
                .spawn(|| exercise_memory_api(&child, || assert!(get_current_context().is_null())));
        });
        // The application's own driver calls can access the child's memory.
        let (gpu, host) = (child.alloc(4).unwrap(), child.alloc_host(4).unwrap());
        let mut stream = null_mut();
        cuda!(cuStreamCreateWithPriority(&mut stream => *mut Handle, 1 => u32, 0 => i32));
        cuda!(cuMemsetD8Async(gpu.address() => u64, 0x5A => u8, 4 => usize, stream => Handle));
        cuda!(cuMemcpyAsync(host.address() => u64, gpu.address() => u64, 4 => usize, stream => Handle));
        child.synchronize().unwrap();
        cuda!(cuStreamDestroy_v2(stream => Handle));
        assert_eq!(host.map().unwrap().read_u32(0), Ok(0x5A5A_5A5A));
    });
}

#[test]
fn context_of_another_gpu_is_rejected() {
    MockDriver::new().with_setting("GPUS", 2).run(|| {
        let (device, other) = (open_gpu(), ApplicationContext::new(1));
        for (context, expected) in [(other.0, "belongs to CUDA device 1"), (null_mut(), "null")] {
            // SAFETY: the context is null or live, and the call fails, so no child outlives it.
            assert_contains(
                unsafe { device.child_in_context(context) }.unwrap_err(),
                expected,
            );
        }
        assert_eq!(get_current_context(), other.0);
    });
}

#[test]
fn allocating_and_mapping_do_not_invalidate_another_threads_graph_capture() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        let (mut stream, mut graph): (Handle, Handle) = (null_mut(), null_mut());
        cuda!(cuCtxPushCurrent_v2(device.context() => Handle));
        cuda!(cuStreamCreateWithPriority(&mut stream => *mut Handle, 1 => u32, 0 => i32));
        cuda!(cuStreamBeginCapture_v2(stream => Handle, 0 => u32));
        let workload = || {
            let kinds = [Kind::Pooled, Kind::Dedicated, Kind::Plain, Kind::Host];
            let buffers = kinds.map(|kind| device.allocate(kind, 100, 1).unwrap());
            if !skip_if_missing(&device, Capabilities::CPU_MAP) {
                buffers[0].map().unwrap();
            }
            drop(device.alloc(100).unwrap());
            device.wmb().unwrap();
            (buffers, device.register(vec![0_u8; 100]).unwrap())
        };
        let _kept = thread::scope(|scope| scope.spawn(workload).join().unwrap());
        cuda!(cuStreamEndCapture(stream => Handle, &mut graph => *mut Handle));
        assert!(!graph.is_null());
    });
}

#[test]
fn a_child_forked_while_the_driver_loads_does_not_wait_for_it() {
    MockDriver::new()
        .with_setting("VERSION_DELAY_US", 500_000)
        .run(|| {
            let loading = thread::spawn(|| Device::open(Selector::Index(0)));
            thread::sleep(Duration::from_millis(200));
            // SAFETY: the child only opens devices, which takes no inherited lock.
            match unsafe { fork() }.unwrap() {
                // SAFETY: `alarm` and `_exit` take only integers. `_exit` skips the parent's exit
                // handlers.
                ForkResult::Child => unsafe {
                    libc::alarm(crate::common::TIMEOUT.as_secs() as u32);
                    // On a loaded machine the fork may precede the load, and then this succeeds.
                    let error = Device::open(Selector::Index(0)).err();
                    let is_clear = error.is_none_or(|error| error.to_string().contains("fork"));
                    libc::_exit((!is_clear || Device::open(Selector::Cpu).is_err()).into())
                },
                ForkResult::Parent { child } => {
                    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
                    loading.join().unwrap().unwrap();
                }
            }
        });
}

#[test]
fn forked_child_gets_errors_and_its_drops_do_not_affect_the_parent() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        let kind = if !skip_if_missing(&device, Capabilities::CPU_MAP) {
            Kind::Pooled
        } else {
            Kind::Host
        };
        let map = device.allocate(kind, 4, 1).unwrap().map().unwrap();
        map.write_u32(0, 7).unwrap();
        // SAFETY: no other thread of this process holds a lock that the child takes.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child => {
                let is_rejected = device.alloc(1).err() == Some(Error::Forked)
                    && Device::open(selector)
                        .is_err_and(|error| error.to_string().contains("fork"));
                drop((map, device));
                // SAFETY: `_exit` takes only an integer, and skips the parent's exit handlers.
                unsafe { libc::_exit((!is_rejected).into()) }
            }
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
                assert_eq!(map.read_u32(0), Ok(7));
                exercise_memory_api(&device, || {});
            }
        }
    });
}

#[test]
fn map_access_in_a_late_exit_handler_succeeds_or_returns_an_error() {
    static MAP: std::sync::OnceLock<gpudev::CpuMap> = std::sync::OnceLock::new();
    extern "C" fn access_map() {
        if let Some(map) = MAP.get() {
            match map.write_u32(0, 7) {
                Ok(()) => assert_eq!(map.read_u32(0), Ok(7)),
                Err(error) => assert_contains(error, "exiting"),
            }
        }
    }
    run_on_any_driver(|selector| {
        // SAFETY: the handler is a static function that only uses the map.
        assert_eq!(unsafe { libc::atexit(access_map) }, 0);
        let device = Device::open(selector).unwrap();
        if !skip_if_missing(&device, Capabilities::CPU_MAP) {
            MAP.set(device.alloc(4).unwrap().map().unwrap()).unwrap();
        }
    });
}

#[test]
fn the_process_exits_cleanly_while_a_thread_uses_a_map() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        if !skip_if_missing(&device, Capabilities::CPU_MAP) {
            let map = device.alloc(4).unwrap().map().unwrap();
            thread::spawn(move || {
                while map.read_u32(0).is_ok() {
                    thread::yield_now();
                }
            });
        }
    });
}

#[test]
fn a_device_with_maps_closes_from_an_exit_handler() {
    static RESOURCES: std::sync::Mutex<Option<Box<dyn Send>>> = std::sync::Mutex::new(None);
    extern "C" fn close() {
        RESOURCES.lock().unwrap().take();
    }
    run_on_any_driver(|selector| {
        // Registered first, so it runs after the drivers' own handlers.
        // SAFETY: the handler is a static function that only drops a value.
        assert_eq!(unsafe { libc::atexit(close) }, 0);
        let device = Device::open(selector).unwrap();
        let buffers = [Kind::Pooled, Kind::Plain, Kind::Host]
            .map(|kind| device.allocate(kind, 100, 1).unwrap());
        *RESOURCES.lock().unwrap() = Some(Box::new((buffers[0].map(), buffers, device)));
    });
}
