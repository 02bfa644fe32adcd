//! Every submitted packet is collected intact, exactly once, and in order.

use gpudev::probe::Capabilities;
use gpudev::{Builtin, Error, Function, Location, Mode, Packet, Pool, PoolConfig, Ring, Verdict};

use crate::common::scripted::DROP_MARK;
use crate::common::*;

/// Sends `total` packets with unique contents, in bursts of random size, and verifies each.
fn stream_unique_packets(
    function: &Function,
    ring: Ring,
    slots: usize,
    total: u64,
    max_burst_size: usize,
) {
    let pool = create_pool(function.device(), slots);
    let (mut producer, mut consumer) = ring.build().unwrap();
    let mut random = fastrand::Rng::with_seed(total);
    let bytes = |number: u64| {
        (u128::from(number).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)).to_le_bytes()
    };
    let (mut created_count, mut checked_count) = (0, 0);
    let (mut burst, mut collected) = (Vec::new(), Vec::new());
    while checked_count < total {
        if burst.is_empty() {
            pool.take_burst(
                &mut burst,
                random
                    .usize(1..=max_burst_size)
                    .min((total - created_count) as usize),
            );
            for packet in &mut burst {
                packet.set_len(16).unwrap();
                packet.write(0, &bytes(created_count)).unwrap();
                created_count += 1;
            }
        }
        if producer.submit(&mut burst).unwrap() == 0 {
            assert!(consumer.wait(TIMEOUT).unwrap());
        }
        consumer
            .collect(&mut collected, random.usize(1..=2 * max_burst_size))
            .unwrap();
        for packet in &collected {
            let mut expected = bytes(checked_count);
            expected[..12].rotate_left(6);
            assert_eq!(
                (packet.data().unwrap(), packet.verdict()),
                (&expected[..], Verdict::Forward),
                "packet {checked_count}"
            );
            checked_count += 1;
        }
        Pool::put_burst(&mut collected);
    }
    assert_eq!(
        (consumer.monitor().stats().forwarded, pool.available()),
        (total, slots)
    );
}

fn load_swap() -> Function {
    Function::builtin(&open_test_device(), Builtin::Swap).unwrap()
}

#[test]
fn reused_slots_never_yield_stale_data() {
    let function = load_swap();
    for header_bytes in [None, Some(16)] {
        let ring = Ring::builder(&function).header_bytes(header_bytes);
        let total = if is_cpu() { 1_000_000 } else { 20_000_000 };
        stream_unique_packets(&function, ring, 4096, total, 100);
    }
}

#[test]
fn reused_low_latency_slot_never_yields_stale_data() {
    let function = load_swap();
    for header_bytes in [None, Some(16)] {
        let ring = Ring::builder(&function).header_bytes(header_bytes);
        let total = if is_cpu() { 30_000 } else { 1_000_000 };
        stream_unique_packets(&function, ring.bursts(1), 32, total, 32);
    }
}

/// A ring starts 1,000 groups before its group numbers wrap. With two slots, the phase bits change
/// every second group.
#[test]
fn group_numbers_and_phase_bits_wrap() {
    let function = load_swap();
    stream_unique_packets(
        &function,
        Ring::builder(&function).bursts(2),
        256,
        60_000,
        40,
    );
}

#[test]
fn launch_mode_gives_the_same_results() {
    let function = load_swap();
    stream_unique_packets(
        &function,
        Ring::builder(&function).mode(Mode::Launch),
        4096,
        300_000,
        100,
    );
}

#[test]
fn adding_and_removing_rings_of_one_function_loses_no_packets() {
    let function = load_swap();
    std::thread::scope(|scope| {
        for thread in 1..=8 {
            let function = &function;
            scope.spawn(move || {
                for _ in 0..3 {
                    stream_unique_packets(
                        function,
                        Ring::builder(function).bursts(2 << thread),
                        2048,
                        10_000 * thread,
                        64,
                    );
                }
            });
        }
    });
}

#[test]
fn producer_and_consumer_work_on_different_threads() {
    let function = load_swap();
    let pool = create_pool(function.device(), 2048);
    let (mut producer, mut consumer) = Ring::builder(&function).build().unwrap();
    const TOTAL: u32 = 200_000;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..TOTAL {
                wait_until("the pool has a packet", || {
                    number % 64 != 0 || pool.available() >= 64
                });
                let mut burst = vec![make_packet(&pool, &number.to_le_bytes(), 0)];
                wait_until("the ring has a free slot", || {
                    producer.submit(&mut burst).unwrap() == 1
                });
            }
        });
        let (mut collected, mut next) = (Vec::new(), 0_u32);
        while next < TOTAL {
            assert!(consumer.wait(TIMEOUT).unwrap());
            consumer.collect(&mut collected, 256).unwrap();
            for packet in collected.drain(..) {
                assert_eq!(packet.data().unwrap(), next.to_le_bytes());
                next += 1;
            }
        }
    });
}

#[test]
fn burst_of_any_size_completes_without_further_submits() {
    let function = load_swap();
    let pool = create_pool(function.device(), 1100);
    let mut ring = Ring::builder(&function).build().unwrap();
    for size in (1..=70).chain([1023, 1024, 1025]) {
        let collected = round_trip(
            &mut ring,
            (0..size)
                .map(|number: u32| make_packet(&pool, &number.to_le_bytes(), 0))
                .collect(),
        );
        assert!(
            collected
                .iter()
                .zip(0..size)
                .all(|(packet, number)| packet.data().unwrap() == number.to_le_bytes())
        );
    }
}

#[test]
fn overload_applies_backpressure_and_counts_every_packet_once() {
    let device = open_test_device();
    let pool = create_pool(&device, 1000);
    let mut ring = Ring::builder(&load_scripted_function(&device))
        .bursts(4)
        .build()
        .unwrap();
    let first_byte = |number: u32| {
        if number.is_multiple_of(3) {
            DROP_MARK
        } else {
            0
        }
    };
    let mut burst: Vec<_> = (0..1000)
        .map(|number| make_packet(&pool, &[first_byte(number)], 0))
        .collect();
    let addresses: Vec<_> = burst.iter().map(Packet::address).collect();

    assert_eq!(ring.0.submit(&mut burst).unwrap(), 128);
    assert_eq!(
        (
            ring.0.submit(&mut burst).unwrap(),
            ring.0.room(),
            burst[0].address()
        ),
        (0, 0, addresses[128])
    );
    assert_eq!(ring.0.monitor().stats().pushed_back, 2 * 872);

    let mut collected = Vec::new();
    wait_until("the first packets are collected", || {
        ring.1.collect(&mut collected, 128).is_ok() && collected.len() == 128
    });
    collected.extend(round_trip(&mut ring, burst));
    assert_eq!(
        collected.iter().map(Packet::address).collect::<Vec<_>>(),
        addresses
    );
    for (packet, number) in collected.iter().zip(0..) {
        assert_eq!(
            packet.verdict() == Verdict::Drop,
            first_byte(number) == DROP_MARK
        );
    }
    let stats = ring.1.monitor().stats();
    assert_eq!(
        (
            stats.submitted,
            stats.forwarded,
            stats.dropped,
            stats.failed
        ),
        (1000, 666, 334, 0)
    );

    // No packet starts with `DROP_MARK` now, so no verdict may remain from the previous pass.
    assert!(
        round_trip(&mut ring, collected)
            .iter()
            .all(|packet| packet.verdict() == Verdict::Forward)
    );
}

#[test]
fn packets_of_any_size_and_alignment_leave_adjacent_bytes_unchanged() {
    let device = open_test_device();
    const SPACING: usize = Packet::MAX_LEN + 64;
    let lens = [
        0,
        1,
        13,
        14,
        15,
        16,
        17,
        16_383,
        16_384,
        65_536,
        Packet::MAX_LEN,
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let original: Vec<u8> = std::iter::repeat_with(|| random.u8(..DROP_MARK))
        .take(SPACING * lens.len())
        .collect();
    let memory = device.register(original.clone()).unwrap();
    let map = memory.map().unwrap();
    let swapped: fn(&mut [u8]) = |bytes| {
        bytes
            .get_mut(..14)
            .into_iter()
            .for_each(|header| header[..12].rotate_left(6))
    };
    let incremented: fn(&mut [u8]) = |bytes| bytes.iter_mut().for_each(|byte| *byte += 1);
    let cases = [
        (
            Function::builtin(&device, Builtin::Swap).unwrap(),
            swapped,
            1..18,
        ),
        (load_scripted_function(&device), incremented, 3..4),
    ];
    for (function, change, misalignments) in cases {
        let mut ring = Ring::builder(&function).build().unwrap();
        for misalignment in misalignments {
            map.write(0, &original).unwrap();
            let mut expected = original.clone();
            let mut burst = Vec::new();
            for (index, len) in lens.into_iter().enumerate() {
                change(&mut expected[index * SPACING + misalignment..][..len]);
                burst.push(wrap_buffer(&memory, index * SPACING + misalignment, len));
            }
            let collected = round_trip(&mut ring, burst);
            assert!(
                collected
                    .iter()
                    .zip(lens)
                    .enumerate()
                    .all(|(index, (packet, len))| {
                        (packet.len(), packet.cookie(), packet.verdict())
                            == (
                                len,
                                (index * SPACING + misalignment) as u64,
                                Verdict::Forward,
                            )
                    })
            );
            let mut actual = vec![0; expected.len()];
            map.read(0, &mut actual).unwrap();
            assert!(actual == expected, "misalignment={misalignment}");
        }
    }
}

#[test]
fn packets_in_device_memory_mix_with_those_in_host_memory() {
    let function = load_swap();
    if skip_if_missing(function.device(), Capabilities::CPU_MAP) {
        return;
    }
    let config = PoolConfig {
        location: Location::Device,
        slots: 64,
        ..PoolConfig::default()
    };
    let pools = [
        Pool::new(function.device(), config).unwrap(),
        create_pool(function.device(), 64),
    ];
    let mut ring = Ring::builder(&function).build().unwrap();
    for round in 0..200_u8 {
        let bytes = |index: usize| -> Vec<u8> {
            (0..20)
                .map(|offset| round.wrapping_add(offset + index as u8))
                .collect()
        };
        let burst = (0..1 + usize::from(round) % 70)
            .map(|index| make_packet(&pools[index % 2], &bytes(index), 0));
        for (index, packet) in round_trip(&mut ring, burst.collect()).iter().enumerate() {
            let (mut actual, mut expected) = (vec![0; 20], bytes(index));
            packet.read(0, &mut actual).unwrap();
            expected[..12].rotate_left(6);
            assert_eq!(
                (actual, packet.data().is_some()),
                (expected, index % 2 == 1)
            );
        }
    }
}

#[test]
fn dropping_a_ring_returns_its_packets_to_their_pool() {
    let function = load_swap();
    let pool = create_pool(function.device(), 100);
    let (mut producer, mut consumer) = Ring::builder(&function).build().unwrap();
    producer
        .submit(&mut (0..100).map(|_| make_packet(&pool, &[0; 60], 0)).collect())
        .unwrap();
    assert!(consumer.wait(TIMEOUT).unwrap());
    assert_eq!(consumer.collect(&mut Vec::new(), 5).unwrap(), 5);
    drop(consumer);
    assert_eq!(producer.submit(&mut Vec::new()), Err(Error::RingStopped));
    drop(producer);
    assert_eq!(pool.available(), 100);
}

#[test]
fn cookie_of_a_pool_packet_is_zero() {
    let function = load_swap();
    let pool = create_pool(function.device(), 1);
    let mut ring = Ring::builder(&function).build().unwrap();
    let burst = vec![make_packet(&pool, &[], 0)];
    assert_eq!(burst[0].cookie(), 0);
    assert_eq!(round_trip(&mut ring, burst)[0].cookie(), 0);
}
