//! Frees while kernels run. Each test runs in a separate process, because its kernel delays every
//! free in the context.

use std::time::Duration;

use gpudev::memory::MemoryLimits;
use gpudev::probe::Capabilities;
use gpudev::{Error, Kind};

use crate::common::*;

#[test]
fn memory_written_by_running_kernel_is_not_reused() {
    if !enter_subprocess() || skip_if_missing(&open_test_device(), Capabilities::RINGS) {
        return;
    }
    let device = open_test_device();
    let freed_buffer = device.alloc_host(1024).unwrap();
    let (_producer, mut consumer) = ForeignKernel::start_writing(&freed_buffer, 500);
    drop(freed_buffer);

    let mut new_maps = Vec::new();
    while !consumer.wait(Duration::ZERO).unwrap() && new_maps.len() < 5000 {
        // Enough frees to push several batches through the quarantine.
        device.alloc_host(1024).unwrap().address();
        new_maps.push(device.alloc_host(1024).unwrap().map().unwrap());
        new_maps.last().unwrap().fill(0, 1024, 0).unwrap();
    }
    assert!(consumer.wait(TIMEOUT).unwrap());
    assert!(!new_maps.is_empty() && new_maps.iter().all(|map| map.read_u64(0) == Ok(0)));
}

#[test]
fn quarantine_is_bounded_during_long_kernel() {
    if !enter_subprocess() || skip_if_missing(&open_test_device(), Capabilities::RINGS) {
        return;
    }
    let device = open_test_device();
    let limits = MemoryLimits {
        quarantined: 32 << 20,
        wait: Duration::from_millis(50),
        ..MemoryLimits::default()
    };
    device.set_memory_limits(limits).unwrap();
    let foreign_kernel = ForeignKernel::start(1500);

    let error = (0..1000)
        .find_map(|_| device.alloc(1 << 20).map(|buffer| buffer.address()).err())
        .unwrap();
    let stats = device.memory_stats().unwrap();
    assert!(
        matches!(error, Error::OutOfMemory { .. })
            && error
                .to_string()
                .contains(&format!("{} freed bytes are held", stats.quarantined)),
        "{error}"
    );
    assert!(stats.device_reserved <= 40 << 20, "{stats:?}");
    assert!(matches!(device.trim(), Err(Error::TimedOut(_))));

    foreign_kernel.join();
    device.set_memory_limits(MemoryLimits::default()).unwrap();
    device.alloc(1 << 20).unwrap();
    device.trim().unwrap();
    assert_eq!(device.memory_stats().unwrap().device_reserved, 0);
}

#[test]
fn large_escaped_buffer_is_released_immediately_on_idle_device() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    for (kind, size) in [
        (Kind::Pooled, 512 << 20),
        (Kind::Host, 300 << 20),
        (Kind::Plain, 1),
        (Kind::Dedicated, 1),
    ] {
        device.allocate(kind, size, 1).unwrap().address();
        assert_eq!(
            device.memory_stats().unwrap(),
            Default::default(),
            "{kind:?}"
        );
    }
}

#[test]
fn size_above_total_memory_is_rejected_without_trim() {
    let device = open_test_device();
    drop(device.alloc(8 << 20).unwrap());
    let before = device.memory_stats().unwrap();
    let excessive_size = device.info().total_memory as usize + 1;
    assert!(matches!(
        device.alloc(excessive_size),
        Err(Error::OutOfMemory { .. })
    ));
    assert!(before.cached > 0 && device.memory_stats() == Ok(before));
}

#[test]
fn lower_limit_shrinks_cache_immediately() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    drop([8 << 20, 8 << 20, 8 << 20].map(|size| device.alloc(size).unwrap()));
    for cached in [16 << 20, 0] {
        let limits = MemoryLimits {
            cached,
            ..MemoryLimits::default()
        };
        device.set_memory_limits(limits).unwrap();
        assert_eq!(device.memory_stats().unwrap().cached, cached);
    }
}

#[test]
fn buffer_that_outlives_device_does_not_retain_cache() {
    if !enter_subprocess() {
        return;
    }
    let get_resident_page_count = || -> usize {
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
        sizes.split(' ').nth(1).unwrap().parse().unwrap()
    };
    let device = open_test_device();
    let _live_buffer = device.alloc_host(1).unwrap();
    let size = 32 << 20;
    let map = device.alloc_host(size).unwrap().map().unwrap();
    map.fill(0, size, 1).unwrap();
    drop(map);
    let before = get_resident_page_count();
    drop(device);
    assert!(get_resident_page_count() + size / 4096 / 2 < before);
}
