//! Single-threaded tests of payload placement, timeouts and sequence restarts.

use std::time::Duration;

use gpudev::batch::Refusal::{Duplicate, Early, Late, Short, Stray};
use gpudev::{Error, Field, Gather, GatherConfig, Mode, Verdict};

use crate::common::{self, round_trip};
use crate::fixture::{
    Fixture, build_chain, get_rejection, long_timeout_config, short_timeout_config,
};

#[test]
fn shuffled_packets_fill_arrays_in_order_across_generations() {
    let (mut fixture, mut random) = (
        Fixture::new(long_timeout_config(70, 3)),
        fastrand::Rng::with_seed(1),
    );
    for generation in 0..4 {
        let mut numbers = Vec::from_iter(210 * generation..210 * (generation + 1));
        random.shuffle(&mut numbers);
        fixture.send_accepted(numbers);
        for first in (210 * generation..).step_by(70).take(3) {
            assert!(!fixture.assert_next_batch(first, first..first + 70));
        }
    }
    let stats = fixture.gather.stats().unwrap();
    assert_eq!((stats.batches, stats.placed, stats.missing), (12, 840, 0));
}

#[test]
fn payloads_are_copied_intact_for_any_size_alignment_and_segmentation() {
    let mut random = fastrand::Rng::with_seed(2);
    for payload_size in [1, 15, 16, 17, 511, 1024, 2049, 9000] {
        let mut fixture = Fixture::new(GatherConfig {
            payload_size,
            ..short_timeout_config(64, 1)
        });
        let numbers = || (0..64).filter(|number| number % 7 != 3);
        let packets = numbers().flat_map(|number| {
            let with_trailer =
                [fixture.build_frame(number), vec![0xcc; number as usize % 5]].concat();
            build_chain(
                &fixture.pool,
                &with_trailer,
                1 + number as usize % 3,
                &mut random,
            )
        });
        let packets = packets.collect();
        let completed = round_trip(&mut fixture.ring, packets);
        assert!(
            completed
                .iter()
                .all(|packet| get_rejection(packet).is_none())
        );
        fixture.assert_next_batch(0, numbers());
    }
}

#[test]
fn sequence_numbers_wrap_for_every_width_and_byte_order() {
    for width in 1..=8 {
        let field = [Field::big_endian, Field::little_endian][width % 2](1, width);
        let mask = u64::MAX >> (64 - 8 * width);
        let first = mask - 44;
        let mut fixture = Fixture::with_field(
            field,
            GatherConfig {
                first,
                ..long_timeout_config(30, 2)
            },
        );
        for start in (0..600).step_by(30) {
            let numbers = || (start..start + 30).map(|number| first.wrapping_add(number) & mask);
            fixture.send_accepted(numbers().rev());
            assert!(!fixture.assert_next_batch(first.wrapping_add(start) & mask, numbers()));
        }
    }
}

#[test]
fn timeout_zero_fills_missing_payloads_and_rejects_later_arrivals() {
    let mut fixture = Fixture::new(short_timeout_config(40, 2));
    fixture.send_accepted(0..80);
    fixture.assert_next_batch(0, 0..40);
    fixture.assert_next_batch(40, 40..80);
    fixture.send_accepted([81, 85, 119]);
    fixture.assert_next_batch(80, [81, 85, 119]);
    assert_eq!(fixture.send(86..119), [Some(Late); 33]);
    fixture.send_accepted([121]);
    assert!(!fixture.assert_next_batch(120, [121]));
    let stats = fixture.gather.stats().unwrap();
    assert_eq!(
        (stats.late, stats.missing, stats.restarts),
        (33, 37 + 39, 0)
    );
}

#[test]
fn batch_with_all_packets_lost_is_still_delivered() {
    let mut fixture = Fixture::new(short_timeout_config(8, 4));
    fixture.send_accepted((0..8).chain(16..24));
    fixture.assert_next_batch(0, 0..8);
    fixture.assert_next_batch(8, []);
    fixture.assert_next_batch(16, 16..24);
}

#[test]
fn idle_input_yields_empty_batches_without_sequence_numbers() {
    let mut fixture = Fixture::new(short_timeout_config(8, 2));
    for first in [0, 8, 16] {
        for _ in 0..3 {
            let (summary, numbers) = fixture.take_batch();
            assert_eq!((summary.first, numbers), (None, vec![]));
        }
        fixture.send_accepted(first..first + 8);
        assert!(!fixture.assert_next_batch(first, first..first + 8));
    }
    assert_eq!(fixture.gather.stats().unwrap().missing, 0);
}

#[test]
fn duplicate_and_short_packets_are_rejected_without_modifying_the_batch() {
    let mut fixture = Fixture::new(short_timeout_config(8, 2));
    fixture.send_accepted([2]);
    let (mut duplicate, other) = (fixture.build_frame(2), fixture.build_frame(3));
    duplicate[20] ^= 0xff;
    let frames = [&duplicate[..], &other[..other.len() - 1], &other[..5], &[]];
    let packets = frames
        .map(|bytes| common::make_packet(&fixture.pool, bytes, 0))
        .into();
    let reasons: Vec<_> = round_trip(&mut fixture.ring, packets)
        .iter()
        .map(get_rejection)
        .collect();
    assert_eq!(reasons, [Duplicate, Short, Short, Short].map(Some));
    fixture.assert_next_batch(0, [2]);
    let stats = fixture.gather.stats().unwrap();
    assert_eq!((stats.duplicate, stats.short), (1, 3));
}

#[test]
fn array_accepts_no_packets_until_released() {
    let mut fixture = Fixture::new(long_timeout_config(8, 2));
    fixture.send_accepted(0..16);
    let first = fixture.gather.next(&fixture.stream).unwrap();
    assert_eq!(first.summary().unwrap().present, 8);
    assert_eq!(fixture.send(16..24), [Some(Early); 8]);
    fixture.assert_next_batch(8, 8..16);
    assert!(matches!(
        fixture.gather.next(&fixture.stream),
        Err(Error::Exhausted(_))
    ));
    assert_eq!(fixture.send(24..32), [Some(Early); 8]);
    drop(first);
    fixture.stream.synchronize().unwrap();
    fixture.send_accepted(16..32);
    fixture.assert_next_batch(16, 16..24);
    assert_eq!(fixture.gather.stats().unwrap().early, 16);
}

#[test]
fn window_overrun_completes_a_batch_with_a_lost_packet() {
    if !common::enter_exclusive_context() {
        return;
    }
    for (restart_after, is_completed) in [(16, true), (0, false)] {
        let mut fixture = Fixture::new(GatherConfig {
            restart_after,
            ..long_timeout_config(8, 2)
        });
        let batch = fixture.gather.next(&fixture.stream).unwrap();
        fixture.send_accepted(1..16);
        assert_eq!(fixture.send([9000]), [Some(Early)]);
        assert!(!batch.is_ready().unwrap());
        assert_eq!(fixture.send([16]), [Some(Early)]);
        if !is_completed {
            fixture.send_accepted([0]);
        }
        assert_eq!(
            batch.summary().unwrap().present,
            8 - usize::from(is_completed)
        );
        assert_eq!(fixture.send([0]), [Some(Late)]);
    }
}

#[test]
fn sequence_restart_loses_no_packets() {
    let mut fixture = Fixture::new(long_timeout_config(8, 4));
    for run in 0..3 {
        for first in (0..96).step_by(8) {
            fixture.send_accepted(first..first + 8);
            assert_eq!(
                fixture.assert_next_batch(first, first..first + 8),
                run > 0 && first == 0
            );
        }
    }
    assert_eq!(fixture.gather.stats().unwrap().restarts, 2);
}

#[test]
fn packets_reordered_across_a_restart_are_accepted() {
    let mut fixture = Fixture::new(long_timeout_config(8, 4));
    for numbers in [800..808, 0..8, 808..816, 8..16] {
        fixture.send_accepted(numbers);
    }
    for first in [800, 0, 808, 8] {
        fixture.assert_next_batch(first, first..first + 8);
    }
}

#[test]
fn explicit_restart_accepts_otherwise_late_packets() {
    let mut fixture = Fixture::new(long_timeout_config(8, 4));
    fixture.send_accepted(0..8);
    fixture.assert_next_batch(0, 0..8);
    assert_eq!(fixture.send([0]), [Some(Late)]);
    fixture.gather.restart().unwrap();
    fixture.send_accepted(0..16);
    assert!(fixture.assert_next_batch(0, 0..8));
    assert!(!fixture.assert_next_batch(8, 8..16));
}

#[test]
fn stray_packets_are_rejected_until_restart_after_is_reached() {
    let mut fixture = Fixture::new(GatherConfig {
        restart_after: 3,
        ..short_timeout_config(8, 4)
    });
    fixture.send_accepted([1003]);
    for stray in [50_000, 90_000, 70_000, 50_001, 50_002] {
        assert_eq!(fixture.send([stray]), [Some(Stray)]);
    }
    fixture.send_accepted([1004]);
    fixture.send_accepted([50_003]);
    fixture.send_accepted([50_009]);
    assert!(!fixture.assert_next_batch(1000, [1003, 1004]));
    assert!(fixture.assert_next_batch(50_000, [50_003]));
    assert!(!fixture.assert_next_batch(50_008, [50_009]));

    let mut strict = Fixture::new(GatherConfig {
        restart_after: 0,
        ..short_timeout_config(8, 4)
    });
    strict.send_accepted([1003]);
    assert_eq!(strict.send((0..20).chain(5000..5020)), [Some(Stray); 40]);
}

#[test]
fn stream_waits_for_a_batch_without_blocking_the_cpu() {
    if !common::enter_exclusive_context() {
        return;
    }
    let mut fixture = Fixture::new(long_timeout_config(8, 2));
    fixture.ring = fixture.gather.ring().mode(Mode::Launch).build().unwrap();
    let copy = fixture.stream.device().alloc_host(800).unwrap();
    let batch = fixture.gather.next(&fixture.stream).unwrap();
    fixture.stream.copy(&copy, batch.data(), 800).unwrap();
    fixture.send_accepted(0..7);
    assert!(!batch.is_ready().unwrap());
    drop(batch);
    fixture.send_accepted([7]);
    let mut last = [0; 100];
    fixture.stream.read(copy.at(700), &mut last).unwrap();
    assert_eq!(last[..], fixture.build_frame(7)[11..]);
}

#[test]
fn ring_outliving_its_gather_fails_packets_without_leaking() {
    let mut fixture = Fixture::new(short_timeout_config(8, 2));
    fixture.send_accepted([0]);
    let (packet, device) = (
        common::make_packet(&fixture.pool, &fixture.build_frame(1), 0),
        fixture.stream.device().clone(),
    );
    drop(fixture.gather.next(&fixture.stream).unwrap());
    drop(fixture.gather);
    assert_eq!(
        round_trip(&mut fixture.ring, vec![packet])[0].verdict(),
        Verdict::Failed
    );
    drop((fixture.ring, fixture.pool, fixture.stream));
    assert_eq!(device.close(), []);
}

#[test]
fn invalid_config_is_rejected_with_the_parameter_name() {
    let (device, valid, field) = (
        common::open_test_device(),
        long_timeout_config(64, 4),
        Fixture::FIELD,
    );
    for (field, config, expected) in [
        (field, GatherConfig::default(), "payload_size"),
        (
            field,
            GatherConfig {
                payload_offset: usize::MAX,
                ..valid
            },
            "payload_offset=",
        ),
        (
            field,
            GatherConfig {
                packets: usize::MAX,
                ..valid
            },
            "packets=",
        ),
        (field, GatherConfig { depth: 0, ..valid }, "depth=0"),
        (
            field,
            GatherConfig {
                timeout: Duration::MAX,
                ..valid
            },
            "timeout=",
        ),
        (
            field,
            GatherConfig {
                first: 1 << 32,
                ..valid
            },
            "first=4294967296 does not fit",
        ),
        (Field::big_endian(0, 9), valid, "width=9"),
        (Field::big_endian(usize::MAX, 2), valid, "offset="),
        (Field::big_endian(0, 1), valid, "half the range"),
        (
            Field::big_endian(0, 8),
            GatherConfig {
                payload_size: 200_000,
                ..long_timeout_config(1 << 24, 1024)
            },
            "out of memory",
        ),
    ] {
        let message = Gather::new(&device, field, config).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
