//! The inputs of a packet function, and the results that the ring returns from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use gpudev::{Builtin, Error, Function, Mode, Packet, Ring, Verdict};

use crate::common::scripted::*;
use crate::common::*;

#[test]
fn function_changes_bounds_within_the_buffer_and_sets_a_result() {
    let device = open_test_device();
    let pool = create_pool(&device, 16);
    let mut ring = Ring::builder(&load_scripted_function(&device))
        .build()
        .unwrap();
    let (forward, failed) = (Verdict::Forward, Verdict::Failed);
    let cases = [
        (PREPEND | 128, (forward, 0, 228)),
        (PREPEND | 129, (failed, 128, 100)),
        (STRIP | 100, (forward, 228, 0)),
        (STRIP | 101, (failed, 128, 100)),
        (SET_LEN | 2048, (forward, 128, 2048)),
        (SET_LEN | 2049, (failed, 128, 100)),
        (FORGE_LEN | 2049, (failed, 128, 100)),
        (REPORT_ROOM, (forward, 128, 100)),
    ];
    let collected = round_trip(
        &mut ring,
        cases
            .iter()
            .map(|&(word, _)| make_packet(&pool, &[7; 100], word))
            .collect(),
    );
    for (packet, (word, expected)) in collected.iter().zip(cases) {
        assert_eq!(
            (packet.verdict(), packet.headroom(), packet.len()),
            expected,
            "{word:#x}"
        );
        assert_eq!(packet.headroom() + packet.len() + packet.tailroom(), 2176);
        assert_eq!(
            packet.word(),
            if word == REPORT_ROOM {
                128 << 16 | 1948
            } else {
                word
            }
        );
    }
    drop(collected);
    assert_eq!(pool.available(), 16);
}

#[test]
fn chain_is_processed_once_and_every_segment_gets_its_verdict() {
    let device = open_test_device();
    let pool = create_pool(&device, 600);
    let mut ring = Ring::builder(&load_scripted_function(&device))
        .bursts(2)
        .build()
        .unwrap();
    let (mut burst, mut expected) = (Vec::new(), Vec::new());
    for segments in 1..=Packet::MAX_SEGMENTS {
        let (byte, verdict) = if segments % 2 == 0 {
            (DROP_MARK, Verdict::Drop)
        } else {
            (9, Verdict::Forward)
        };
        for segment in 1..=segments {
            burst.push(make_packet(&pool, &vec![byte; segment], 0));
            burst.last_mut().unwrap().set_continued(segment < segments);
            expected.push((vec![byte + 1; segment], verdict, segment < segments));
        }
    }
    let collected = round_trip(&mut ring, burst);
    let actual: Vec<_> = collected
        .iter()
        .map(|packet| {
            (
                packet.data().unwrap().to_vec(),
                packet.verdict(),
                packet.is_continued(),
            )
        })
        .collect();
    assert_eq!(actual, expected);
}

#[test]
fn collect_splits_only_a_chain_that_is_longer_than_max() {
    let device = open_test_device();
    let pool = create_pool(&device, 1000);
    let (mut producer, mut consumer) = Ring::builder(&load_scripted_function(&device))
        .build()
        .unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for max_count in [1, 2, 5, 31, 32, 33, 100] {
        let (mut burst, mut remaining_segments) = (Vec::new(), Vec::new());
        while burst.len() < 900 {
            let max_segments = if random.bool() { 4 } else { 32 };
            for remaining in (1..=random.usize(1..=max_segments)).rev() {
                // Applying a group's results twice would strip this byte twice.
                burst.push(make_packet(&pool, &[0; 8], STRIP | 1));
                burst.last_mut().unwrap().set_continued(remaining > 1);
                remaining_segments.push(remaining);
            }
        }
        let total = producer.submit(&mut burst).unwrap();
        while burst.len() < total {
            assert!(consumer.wait(TIMEOUT).unwrap());
            let first_chain_len = remaining_segments[burst.len()];
            let count = consumer.collect(&mut burst, max_count).unwrap();
            assert!((first_chain_len.min(max_count)..=max_count).contains(&count));
            let is_split = burst.last().unwrap().is_continued();
            assert_eq!(is_split, first_chain_len > max_count);
        }
        for chain in burst.split_inclusive(|segment| !segment.is_continued()) {
            assert_eq!((chain[0].headroom(), chain[0].len()), (129, 7));
        }
    }
    let stats = consumer.monitor().stats();
    assert_eq!(stats.forwarded, stats.submitted);
}

#[test]
fn swap_finds_a_header_that_is_split_across_segments() {
    let device = open_test_device();
    let pool = create_pool(&device, 2);
    let mut ring = Ring::builder(&Function::builtin(&device, Builtin::Swap).unwrap())
        .build()
        .unwrap();
    for (len, split) in (0..=13).flat_map(|split| [(13, split), (14, split)]) {
        let mut bytes: Vec<u8> = (0..len).collect();
        let mut burst = vec![
            make_packet(&pool, &bytes[..split], 0),
            make_packet(&pool, &bytes[split..], 0),
        ];
        burst[0].set_continued(true);
        let actual: Vec<u8> = round_trip(&mut ring, burst)
            .iter()
            .flat_map(|packet| packet.data().unwrap().to_vec())
            .collect();
        bytes[..12].rotate_left(if len == 14 { 6 } else { 0 });
        assert_eq!(actual, bytes);
    }
}

#[test]
fn counted_swap_counts_each_pass() {
    let device = open_test_device();
    let pool = create_pool(&device, 1);
    let mut ring = Ring::builder(&Function::builtin(&device, Builtin::CountedSwap).unwrap())
        .build()
        .unwrap();
    let first_pass = round_trip(
        &mut ring,
        vec![make_packet(
            &pool,
            &[1, 2, 255, 255, 255, 255, 3, 4, 255, 0, 0, 0, 8, 0, 9, 9],
            0,
        )],
    );
    assert_eq!(
        first_pass[0].data().unwrap(),
        [3, 4, 255, 0, 0, 0, 1, 2, 0, 0, 0, 0, 8, 0, 9, 9]
    );
    assert_eq!(
        round_trip(&mut ring, first_pass)[0].data().unwrap(),
        [1, 2, 0, 0, 0, 0, 3, 4, 0, 1, 0, 0, 8, 0, 9, 9]
    );
}

#[test]
fn warp_function_processes_each_packet_on_all_lanes() {
    let device = open_test_device();
    let pool = create_pool(&device, 200);
    // SAFETY: the function only reads its packet.
    let function =
        unsafe { Function::new(&device, sum_bytes, include_str!("../common/sum_bytes.ptx")) }
            .unwrap();
    let mut ring = Ring::builder(&function).build().unwrap();
    let collected = round_trip(
        &mut ring,
        (0..200)
            .map(|len| make_packet(&pool, &vec![3; len * 7], 0))
            .collect(),
    );
    for (packet, len) in collected.iter().zip(0..) {
        assert_eq!(
            (packet.word(), packet.verdict() == Verdict::Drop),
            (21 * len, len % 2 == 1)
        );
    }
}

#[test]
fn publish_replaces_state_atomically_and_returns_the_old_state() {
    for mode in [Mode::Resident, Mode::Launch] {
        let device = open_test_device();
        let pool = create_pool(&device, 64);
        let function = load_scripted_function(&device);
        let make_state = |version: u32| {
            let buffer = device.alloc_host(256).unwrap();
            buffer
                .map()
                .unwrap()
                .write(0, &version.to_le_bytes().repeat(64))
                .unwrap();
            Some(Arc::new(buffer))
        };
        assert!(function.publish(make_state(0)).unwrap().is_none());
        let published = AtomicU32::new(0);
        let mut ring = Ring::builder(&function).mode(mode).build().unwrap();
        std::thread::scope(|scope| {
            let traffic = scope.spawn(|| {
                while let min_version @ ..100 = published.load(SeqCst) {
                    for packet in round_trip(
                        &mut ring,
                        (0..64)
                            .map(|_| make_packet(&pool, &[], READ_STATE))
                            .collect(),
                    ) {
                        assert_eq!(packet.verdict(), Verdict::Forward);
                        assert!(
                            (min_version..=100).contains(&packet.word()),
                            "{} after {min_version}",
                            packet.word()
                        );
                    }
                }
            });
            for version in 1..=100 {
                let old = function
                    .publish(make_state(version))
                    .unwrap()
                    .unwrap()
                    .map()
                    .unwrap();
                assert_eq!(old.read_u32(0).unwrap(), version - 1);
                // Any packet that could still read it would now fail.
                old.write_u32(128, u32::MAX).unwrap();
                published.store(version, SeqCst);
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
            traffic.join().unwrap();
        });
        let mut stateless = Ring::builder(&function.with_own_state()).build().unwrap();
        assert_eq!(
            round_trip(&mut stateless, vec![make_packet(&pool, &[], READ_STATE)])[0].verdict(),
            Verdict::Failed
        );
    }
}

#[test]
fn invalid_ptx_and_other_abi_versions_are_rejected() {
    let device = open_test_device();
    let ptx = include_str!("../common/scripted.ptx");
    // SAFETY: any PTX that loads here is the scripted function, which accesses only its packet.
    let get_error = |ptx: &str| unsafe { Function::from_ptx(&device, ptx) }.unwrap_err();
    assert!(
        get_error(&ptx.replace("function_v1", "function_v2"))
            .to_string()
            .contains("version 2 of the ABI")
    );
    assert!(
        get_error("// gpudev_thread_function_v1")
            .to_string()
            .contains("no packet function")
    );
    match get_error(&ptx.replace("ret;", "nonsense;")) {
        Error::Link { log } => assert!(log.contains("nonsense"), "{log}"),
        error => assert!(
            is_cpu() && matches!(error, Error::Unsupported(_)),
            "{error}"
        ),
    }
}
