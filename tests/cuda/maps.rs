//! The three methods by which the CPU maps GPU memory.

use std::ffi::CStr;

use gpudev::probe::Capabilities;
use gpudev::{Buffer, Error, Kind};
use nix::sys::resource::{Resource, setrlimit};

use crate::driver::{get_call_count, get_object_count, read_gpu_byte};
use crate::harness::{assert_contains, count_open_fds, open_gpu};
use crate::mock::{CUDA, GDRCOPY, MockDriver, VULKAN};

const DMA_BUF_MMAP: u32 = 152;

/// The call that each method makes for a mapping, in the order in which the methods are tried.
const METHOD_CALLS: [&CStr; 3] = [c"cuMemGetHandleForAddressRange", c"gdr_map", c"vkMapMemory"];

fn with_libraries(libraries: &[&'static str]) -> MockDriver {
    MockDriver {
        libraries: libraries.to_vec(),
        ..MockDriver::new()
    }
}

/// Returns, for each mapping method, a mock that supports only that method.
pub fn get_single_method_drivers() -> [MockDriver; 3] {
    [
        with_libraries(&[CUDA])
            .with_setting("VERSION", 13030)
            .with_setting(DMA_BUF_MMAP, 1),
        with_libraries(&[CUDA, GDRCOPY]),
        with_libraries(&[CUDA, VULKAN]),
    ]
}

fn assert_maps(buffer: &Buffer) {
    let last = buffer.size() - 1;
    buffer.map().unwrap().write(last, &[0xA7]).unwrap();
    assert_eq!(read_gpu_byte(buffer.address() + last as u64), 0xA7);
}

#[test]
fn first_working_mapping_method_is_used_and_verified_once() {
    let all = || with_libraries(&[CUDA, GDRCOPY, VULKAN]);
    // A method that is used maps its verification buffer and the two test buffers.
    for (mock_driver, expected) in [
        (
            all()
                .with_setting("VERSION", 13030)
                .with_setting(DMA_BUF_MMAP, 1),
            [3, 0, 0],
        ),
        (all(), [0, 3, 0]),
        (all().with_setting("GDRDRV", 0), [0, 0, 3]),
        (
            all()
                .with_setting("VERSION", 13030)
                .with_setting(DMA_BUF_MMAP, 1)
                .with_setting("INCOHERENT_MMAP", 1),
            [1, 3, 0],
        ),
    ] {
        mock_driver.run(|| {
            let device = open_gpu();
            assert_eq!(METHOD_CALLS.map(get_call_count), [0; 3]);
            let buffers =
                [Kind::Pooled, Kind::Dedicated].map(|kind| device.allocate(kind, 40, 1).unwrap());
            buffers.iter().chain(&buffers).for_each(assert_maps);
            assert_eq!(METHOD_CALLS.map(get_call_count), expected);
        });
    }
}

#[test]
fn error_without_a_mapping_method_names_the_packages_to_install() {
    with_libraries(&[CUDA]).run(|| {
        let device = open_gpu();
        assert!(!device.info().capabilities.contains(Capabilities::CPU_MAP));
        let error = device.alloc(4).unwrap().map().unwrap_err();
        assert!(matches!(error, Error::Unsupported(_)));
        assert_contains(error, "install the Vulkan loader");
        device.alloc_host(4).unwrap().map().unwrap();
    });
}

#[test]
fn plain_memory_maps_through_gdrcopy_and_not_through_vulkan() {
    let plain = || open_gpu().allocate(Kind::Plain, 65_544, 1).unwrap();
    with_libraries(&[CUDA, GDRCOPY]).run(|| assert_maps(&plain()));
    MockDriver::new().run(|| assert_contains(plain().map().unwrap_err(), "cannot map plain"));
}

#[test]
fn bar_exhaustion_is_reported_and_leaks_nothing() {
    for mock_driver in get_single_method_drivers() {
        mock_driver.with_setting("BAR", 8 << 20).run(|| {
            let device = open_gpu();
            let allocate = |size| device.allocate(Kind::Dedicated, size, 1).unwrap();
            let (small, large) = (allocate(1 << 20), allocate(16 << 20));
            assert_maps(&small);
            let before = (get_object_count(), count_open_fds());
            let error = large.map().unwrap_err();
            assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
            assert_contains(error, "BAR");
            assert_eq!((get_object_count(), count_open_fds()), before);
            assert_maps(&allocate(1 << 20));
        });
    }
}

#[test]
fn ten_thousand_exports_and_maps_fit_in_64_descriptors() {
    for mock_driver in get_single_method_drivers() {
        mock_driver.run(|| {
            setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
            let device = open_gpu();
            let run_iteration = || {
                let buffer = device.allocate(Kind::Dedicated, 100, 1).unwrap();
                buffer.map().unwrap();
                buffer.dma_buf(1, 99).unwrap();
                buffer.share().unwrap();
                drop(buffer);
                device.trim().unwrap();
            };
            run_iteration();
            let before = count_open_fds();
            (0..10_000).for_each(|_| run_iteration());
            assert_eq!(count_open_fds(), before);
            let buffers: Vec<_> = (0..10_000).map(|_| device.alloc(100).unwrap()).collect();
            let maps: Vec<_> = buffers.iter().map(|buffer| buffer.map().unwrap()).collect();
            assert!(
                count_open_fds() < before + 16,
                "{} maps hold descriptors",
                maps.len()
            );
        });
    }
}
