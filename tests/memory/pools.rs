//! Packet pools.

use std::collections::HashSet;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpudev::{Device, Error, Location, Packet, Pool, PoolConfig, Selector};
use nix::sys::resource::{Resource, setrlimit};

use crate::common::*;

#[test]
fn every_slot_is_allocated_once_after_concurrent_frees() {
    let pool = create_pool(&open_test_device(), 3000);
    std::thread::scope(|scope| {
        for seed in 0..8 {
            let pool = &pool;
            scope.spawn(move || {
                let (mut rng, mut packets) = (fastrand::Rng::with_seed(seed), Vec::new());
                for _ in 0..300 {
                    pool.take_burst(&mut packets, rng.usize(..1500));
                    packets.truncate(rng.usize(..=packets.len()));
                    Pool::put_burst(&mut packets);
                }
            });
        }
    });
    let mut all_packets = Vec::new();
    assert_eq!(pool.take_burst(&mut all_packets, usize::MAX), 3000);
    assert_eq!(
        all_packets
            .iter()
            .map(Packet::address)
            .collect::<HashSet<_>>()
            .len(),
        3000
    );
    assert!(pool.take().is_none());
}

#[test]
fn packet_with_moved_bounds_returns_to_its_slot() {
    let pool = Pool::new(
        &open_test_device(),
        PoolConfig {
            slots: 2,
            slot_size: 100_000,
            ..PoolConfig::default()
        },
    )
    .unwrap();
    for offset in [-128, 0, 99_872] {
        let mut packet = pool.take().unwrap();
        let address = packet.address();
        assert!(
            packet.set_bounds(-129, 0).is_err()
                && packet.set_bounds(isize::MIN, 0).is_err()
                && packet.set_len(99_873).is_err()
        );
        packet.set_bounds(offset, 0).unwrap();
        drop(packet);
        assert_eq!(pool.take().unwrap().address(), address);
    }
}

#[test]
fn packets_keep_memory_alive_after_pool_is_dropped() {
    let device = open_test_device();
    let pool = create_pool(&device, 10);
    let packet = make_packet(&pool, b"kept", 0);
    drop(pool);
    assert_eq!(
        (packet.data(), device.regions().len()),
        (Some(&b"kept"[..]), 1)
    );
    drop(packet);
    assert_eq!(device.regions(), []);
}

#[test]
fn invalid_pool_configs_are_rejected() {
    let (device, default) = (open_test_device(), PoolConfig::default());
    for config in [
        PoolConfig {
            slots: 0,
            ..default
        },
        PoolConfig {
            slots: usize::MAX,
            ..default
        },
        PoolConfig {
            slot_size: 128,
            ..default
        },
        PoolConfig {
            slot_size: usize::MAX,
            ..default
        },
        PoolConfig {
            headroom: 70_000,
            slot_size: 80_000,
            ..default
        },
        PoolConfig {
            slots: u32::MAX as usize,
            slot_size: 1 << 30,
            ..default
        },
    ] {
        assert!(Pool::new(&device, config).is_err(), "{config:?}");
    }
}

#[test]
fn new_pool_does_not_expose_bytes_of_freed_buffer() {
    let device = open_test_device();
    for location in [Location::Host, Location::Device] {
        let config = PoolConfig {
            location,
            slots: 8,
            slot_size: 512,
            headroom: 0,
        };
        let freed_buffer = device.allocate(location.kind(), 4096, 4096).unwrap();
        device.fill(&freed_buffer, 0xa5, 4096).unwrap();
        drop(freed_buffer);
        let pool = Pool::new(&device, config).unwrap();
        let mut bytes = [1; 4096];
        // SAFETY: no packet has been taken.
        device.read(unsafe { pool.buffer() }, &mut bytes).unwrap();
        assert!(bytes == [0; 4096], "{location:?}");
    }
}

#[test]
fn pool_that_exceeds_address_space_limit_returns_error() {
    if !enter_subprocess() {
        return;
    }
    // A GPU driver reserves more address space than this limit.
    let device = Device::open(Selector::Cpu).unwrap();
    setrlimit(Resource::RLIMIT_AS, 4 << 30, 4 << 30).unwrap();
    let create_pool = |slots| {
        Pool::new(
            &device,
            PoolConfig {
                slots,
                slot_size: 1,
                headroom: 0,
                ..PoolConfig::default()
            },
        )
    };
    assert!(matches!(
        create_pool(1 << 31),
        Err(Error::InvalidArgument(_))
    ));
    assert!(matches!(
        create_pool(1 << 30),
        Err(Error::OutOfMemory { .. })
    ));
}

#[test]
fn take_burst_reserves_no_more_than_pool_can_supply() {
    let pool = create_pool(&open_test_device(), 2000);
    let (mut outstanding, mut burst) = (Vec::new(), Vec::new());
    pool.take_burst(&mut outstanding, 1990);
    assert_eq!(pool.take_burst(&mut burst, usize::MAX), 10);
    assert!(burst.capacity() < 100);
}

#[test]
fn slot_indices_match_addresses_for_any_slot_size() {
    let device = open_test_device();
    for slot_size in [1, 2, 3, 64, 2176, 65_537] {
        let config = PoolConfig {
            slots: 50,
            slot_size,
            headroom: 0,
            ..PoolConfig::default()
        };
        let pool = Pool::new(&device, config).unwrap();
        // SAFETY: only the buffer's address is read.
        let (base, slot_size) = (unsafe { pool.buffer() }.address(), slot_size as u64);
        for index in 0..50 {
            let start = base + u64::from(index) * slot_size;
            assert_eq!(pool.get_slot_index(start), Some(index));
            assert_eq!(pool.get_slot_index(start + slot_size - 1), Some(index));
        }
        for address in [0, base - 1, base + 50 * slot_size, u64::MAX] {
            assert_eq!(pool.get_slot_index(address), None);
        }

        // Each packet computes its index when it is dropped.
        assert_eq!(pool.take_burst(&mut Vec::new(), 50), 50);
        let mut indices = [0; 51];
        assert_eq!(pool.take_slots(&mut indices), 50);
        indices[..50].sort();
        assert!(indices[..50].iter().copied().eq(0..50), "{slot_size}");
        // SAFETY: these indices were taken above.
        unsafe { pool.put_slots(&indices[..50]) };
        assert_eq!(pool.available(), 50);
    }
    assert_eq!(device.regions(), []);
}

/// The pool is too small for its threads, so they constantly steal from each other's caches.
#[test]
fn slot_has_one_owner_while_threads_steal() {
    const SLOT_COUNT: usize = 48;
    let pool = create_pool(&open_test_device(), SLOT_COUNT);
    let is_owned = [const { AtomicBool::new(false) }; SLOT_COUNT];
    let set_owned = |packet: &Packet, value| {
        let index = pool.get_slot_index(packet.address()).unwrap();
        assert_ne!(is_owned[index as usize].swap(value, Relaxed), value);
    };
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (pool, set_owned) = (&pool, &set_owned);
            scope.spawn(move || {
                let (mut rng, mut packets) = (fastrand::Rng::with_seed(seed), Vec::new());
                for _ in 0..50_000 {
                    pool.take_burst(&mut packets, rng.usize(..24));
                    packets.extend(pool.take());
                    packets.iter().for_each(|packet| set_owned(packet, true));
                    packets.iter().for_each(|packet| set_owned(packet, false));
                    if rng.bool() {
                        Pool::put_burst(&mut packets);
                    }
                    packets.clear();
                }
            });
        }
    });
    assert_eq!(pool.available(), SLOT_COUNT);
}

/// There are more threads than thread caches, and all of them are alive during the final take.
#[test]
fn slots_cached_by_idle_threads_are_available() {
    const THREAD_COUNT: usize = 300;
    if !enter_subprocess() {
        return;
    }
    let (pool, barrier) = (
        create_pool(&open_test_device(), 2000),
        Barrier::new(THREAD_COUNT + 1),
    );
    let counts = std::thread::scope(|scope| {
        for _ in 0..THREAD_COUNT {
            scope.spawn(|| {
                pool.take_burst(&mut Vec::new(), 3);
                barrier.wait();
                barrier.wait();
            });
        }
        barrier.wait();
        let counts = (pool.available(), pool.take_burst(&mut Vec::new(), 2001));
        barrier.wait();
        counts
    });
    assert_eq!(counts, (2000, 2000));
}

#[test]
fn memory_is_freed_when_pool_and_packets_are_dropped_concurrently() {
    let device = open_test_device();
    for _ in 0..200 {
        let (pool, mut packets, barrier) = (create_pool(&device, 400), Vec::new(), Barrier::new(2));
        pool.take_burst(&mut packets, 400);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // The first drop creates this thread's cache.
                packets.pop();
                barrier.wait();
                packets.clear();
            });
            barrier.wait();
            drop(pool);
        });
        assert_eq!(device.regions(), []);
    }
}

#[test]
fn put_burst_returns_each_packet_to_its_own_pool() {
    let device = open_test_device();
    let (pools, buffer) = (
        [create_pool(&device, 4), create_pool(&device, 4)],
        device.alloc_host(64).unwrap(),
    );
    let mut burst = Vec::from_iter([0, 0, 1, 0].map(|index| pools[index].take().unwrap()));
    burst.push(wrap_buffer(&buffer, 0, 64));
    Pool::put_burst(&mut burst);
    assert!(burst.is_empty());
    assert_eq!(pools.each_ref().map(Pool::available), [4, 4]);
}
