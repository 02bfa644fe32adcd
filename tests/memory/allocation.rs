//! Allocating and freeing.

use gpudev::memory::{MemoryLimits, lookup};
use gpudev::{Error, Kind};

use crate::common::*;

const KINDS: [Kind; 4] = [Kind::Pooled, Kind::Host, Kind::Dedicated, Kind::Plain];

#[test]
fn freeing_newest_block_keeps_next_allocation_tracked() {
    let device = open_test_device();
    let allocate = || {
        let buffer = device.alloc(100).unwrap();
        assert_ne!(buffer.address(), 0);
        buffer
    };
    let (a, b) = (allocate(), allocate());
    drop(b);
    drop(allocate());
    drop(a);
    assert_eq!(device.close(), []);
}

#[test]
fn every_kind_honors_every_alignment() {
    let device = open_test_device();
    for kind in KINDS {
        for (size, align) in [
            (1, 1),
            (700, 512),
            (5000, 4096),
            (100, 1 << 16),
            (3 << 20, 1 << 21),
            (1, 1 << 23),
        ] {
            let buffers = [(); 2].map(|()| device.allocate(kind, size, align).unwrap());
            for buffer in &buffers {
                assert_eq!(buffer.address() % align.max(256) as u64, 0, "{buffer:?}");
                let region = lookup(buffer.address() + size as u64 - 1).unwrap();
                assert_eq!(
                    (region.start, region.size, region.kind, region.owner),
                    (buffer.address(), size, kind, device.id())
                );
            }
        }
    }
}

#[test]
fn invalid_allocation_errors_name_the_cause() {
    let device = open_test_device();
    for kind in KINDS {
        let get_error_message =
            |size, align| device.allocate(kind, size, align).unwrap_err().to_string();
        assert!(get_error_message(0, 1).contains("0 bytes"));
        assert!(get_error_message(usize::MAX - 100, 4096).contains("overflow"));
        assert!(get_error_message(1, 1 << 63).contains("overflow"));
        assert!(
            get_error_message(64, 48).contains("not a power of two")
                && get_error_message(64, 0).contains("not a power of two")
        );
        assert!(
            get_error_message(1 << 50, 1).starts_with("out of memory for 1125899906842624 bytes"),
            "{}",
            get_error_message(1 << 50, 1)
        );
    }
    assert_eq!(device.regions(), []);
}

#[test]
fn arena_cache_is_bounded_and_trim_empties_it() {
    let device = open_test_device();
    device
        .set_memory_limits(MemoryLimits {
            cached: 16 << 20,
            ..MemoryLimits::default()
        })
        .unwrap();
    drop(device.alloc(64 << 20).unwrap());
    assert_eq!(device.memory_stats().unwrap().device_reserved, 0);

    drop(
        (0..20)
            .map(|_| device.alloc(4 << 20).unwrap())
            .collect::<Vec<_>>(),
    );
    let stats = device.memory_stats().unwrap();
    assert_eq!((stats.device_reserved, stats.cached), (16 << 20, 16 << 20));

    let small_buffers: Vec<_> = (1..2000)
        .flat_map(|size| {
            [
                device.alloc(size * 5).unwrap(),
                device.alloc_host(size).unwrap(),
            ]
        })
        .collect();
    small_buffers
        .iter()
        .step_by(3)
        .for_each(|buffer| _ = buffer.address());
    drop(small_buffers);
    device.trim().unwrap();
    assert_eq!(device.memory_stats().unwrap(), Default::default());
}

#[test]
fn out_of_memory_releases_arena_cache() {
    let device = open_test_device();
    drop(device.alloc(8 << 20).unwrap());
    assert_eq!(device.memory_stats().unwrap().cached, 8 << 20);
    assert!(matches!(
        device.alloc_host(1 << 50),
        Err(Error::OutOfMemory { .. })
    ));
    assert_eq!(device.memory_stats().unwrap().device_reserved, 0);
}

#[test]
fn concurrent_allocations_keep_registry_consistent() {
    let device = open_test_device();
    std::thread::scope(|scope| {
        for thread in 0..16_u8 {
            let device = &device;
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(thread.into());
                let mut live = Vec::new();
                for iteration in 0..500 {
                    let buffer = device.alloc_host(rng.usize(1..20_000)).unwrap();
                    buffer
                        .map()
                        .unwrap()
                        .fill(0, buffer.size(), thread)
                        .unwrap();
                    live.push((buffer, device.alloc(rng.usize(1..20_000)).unwrap()));
                    if iteration % 50 == 0 {
                        let registration = device.register(vec![0_u8; 100]).unwrap();
                        assert_eq!(
                            lookup(registration.map().unwrap().as_ptr() as u64 + 99)
                                .unwrap()
                                .kind,
                            Kind::Registered
                        );
                    }
                    if rng.bool() {
                        let (host, pooled) = live.swap_remove(rng.usize(..live.len()));
                        let mut bytes = vec![0; host.size()];
                        host.map().unwrap().read(0, &mut bytes).unwrap();
                        assert!(bytes.iter().all(|&byte| byte == thread));
                        assert_eq!(lookup(pooled.address()).unwrap().size, pooled.size());
                    }
                }
            });
        }
    });
    device.trim().unwrap();
    assert_eq!(device.memory_stats().unwrap(), Default::default());
}
