//! Packets and settings that a ring rejects. The caller keeps the packet, and the ring stays usable.

use gpudev::{Buffer, Builtin, Error, Function, Packet, PacketError, Ring};

use crate::common::*;

#[test]
fn submit_rejects_an_inaccessible_address() {
    let device = open_test_device();
    let pool = create_pool(&device, 8);
    let mut ring = Ring::builder(&Function::builtin(&device, Builtin::Swap).unwrap())
        .build()
        .unwrap();
    let mut memory = vec![0_u8; 4096];
    let start = memory.as_mut_ptr();
    // SAFETY: the vector outlives the registration and every packet.
    let registration = unsafe { device.register_raw(start.add(1024), 1024) }.unwrap();
    // SAFETY: `memory` outlives every packet. Packets outside the registration are never accessed.
    let wrap_at = |offset: usize, headroom, tailroom| unsafe {
        Packet::from_raw(start.wrapping_add(offset), 64, headroom, tailroom, 0)
    };

    for (headroom, tailroom) in [(0, 0), (16, 32)] {
        let (first, last) = (1024 + headroom, 2048 - 64 - tailroom);
        for outside in [
            0,
            first - 1,
            last + 1,
            3000,
            1 << 48,
            1 << 63,
            usize::MAX - start.addr(),
        ] {
            round_trip(
                &mut ring,
                vec![
                    wrap_at(first, headroom, tailroom),
                    wrap_at(last, headroom, tailroom),
                ],
            );
            let mut burst = vec![
                wrap_at(first, headroom, tailroom),
                wrap_at(outside, headroom, tailroom),
                make_packet(&pool, &[0; 64], 0),
            ];
            assert_eq!(ring.0.submit(&mut burst), Ok(1));
            assert!(
                matches!(ring.0.submit(&mut burst), Err(Error::Unreachable { .. })),
                "{outside:#x}"
            );
            assert_eq!(burst.len(), 2);
            wait_until("the valid packet is collected", || {
                ring.1.collect(&mut Vec::new(), 1) == Ok(1)
            });
        }
    }

    round_trip(&mut ring, vec![wrap_at(1024, 0, 0)]);
    drop(registration);
    assert!(matches!(
        ring.0.submit(&mut vec![wrap_at(1024, 0, 0)]),
        Err(Error::Unreachable { .. })
    ));
    assert_eq!(
        round_trip(&mut ring, vec![make_packet(&pool, &[0; 64], 0)]).len(),
        1
    );
}

/// A chain of one-byte segments, whose cookies count up from `first_offset`.
fn make_chain(memory: &Buffer, first_offset: usize, segment_count: usize) -> Vec<Packet> {
    let make_segment = |index| {
        let mut segment = wrap_buffer(memory, first_offset + index, 1);
        segment.set_continued(index + 1 < segment_count);
        segment
    };
    (0..segment_count).map(make_segment).collect()
}

#[test]
fn each_invalid_packet_has_its_own_error_and_is_counted() {
    let device = open_test_device();
    let memory = device.alloc_host(2 * Packet::MAX_LEN).unwrap();
    let function = Function::builtin(&device, Builtin::Pass).unwrap();
    let (mut producer, mut consumer) = Ring::builder(&function).build().unwrap();
    let too_long = PacketError::TooLong {
        len: 262_145,
        max_len: 262_144,
    };
    let too_many = |segment_count| PacketError::TooManySegments {
        segment_count,
        max_count: 32,
    };
    let mut unterminated = make_chain(&memory, 0, 33);
    unterminated.pop();
    for (mut burst, expected) in [
        (vec![wrap_buffer(&memory, 0, Packet::MAX_LEN + 1)], too_long),
        (make_chain(&memory, 0, 33), too_many(33)),
        (make_chain(&memory, 0, 44), too_many(44)),
        (unterminated, PacketError::UnterminatedChain),
    ] {
        let len = burst.len();
        let error = producer.submit(&mut burst).unwrap_err();
        assert!(error.is_packet_rejection());
        assert_eq!((error, burst.len()), (Error::InvalidPacket(expected), len));
    }
    assert!(consumer.is_empty());

    consumer.stop(TIMEOUT).unwrap();
    let mut burst = make_chain(&memory, 0, 44);
    assert_eq!(producer.submit(&mut burst), Err(Error::RingStopped));
    assert_eq!(
        producer.submit_or_reject(&mut burst, &mut Vec::new()),
        Err(Error::RingStopped)
    );
    assert_eq!(consumer.collect(&mut burst, 1), Err(Error::RingStopped));
    assert!(!Error::RingStopped.is_packet_rejection());
    assert_eq!((burst.len(), producer.monitor().stats().rejected), (44, 4));
}

#[test]
fn submit_or_reject_removes_only_the_invalid_packets() {
    let device = open_test_device();
    let memory = device.alloc_host(2 * Packet::MAX_LEN).unwrap();
    let function = Function::builtin(&device, Builtin::Pass).unwrap();
    let (mut producer, mut consumer) = Ring::builder(&function).bursts(4).build().unwrap();
    let get_cookies = |packets: &[Packet]| Vec::from_iter(packets.iter().map(Packet::cookie));
    let mut random = fastrand::Rng::with_seed(44);
    let (mut burst, mut valid, mut invalid) = (Vec::new(), Vec::new(), Vec::new());
    let mut invalid_count = 0;
    for _ in 0..300 {
        let offset = burst.len();
        let (segments, is_valid) = match random.u8(..8) {
            0 => (make_chain(&memory, offset, 44), false),
            1 => (
                vec![wrap_buffer(&memory, offset, Packet::MAX_LEN + 1)],
                false,
            ),
            2 => {
                let mut chain = make_chain(&memory, offset, 3);
                chain[2] = wrap_buffer(&memory, 1 << 46, 1);
                (chain, false)
            }
            _ => (make_chain(&memory, offset, random.usize(1..=32)), true),
        };
        let expected = if is_valid { &mut valid } else { &mut invalid };
        expected.extend(get_cookies(&segments));
        invalid_count += u64::from(!is_valid);
        burst.extend(segments);
    }

    let (mut collected, mut rejected, mut accepted_count) = (Vec::new(), Vec::new(), 0);
    while !(burst.is_empty() && consumer.is_empty()) {
        accepted_count += producer
            .submit_or_reject(&mut burst, &mut rejected)
            .unwrap();
        assert!(consumer.is_empty() || consumer.wait(TIMEOUT).unwrap());
        consumer.collect(&mut collected, 128).unwrap();
    }
    assert_eq!(accepted_count, valid.len());
    assert_eq!(get_cookies(&collected), valid);
    assert_eq!(get_cookies(&rejected), invalid);
    assert_eq!(producer.monitor().stats().rejected, invalid_count);
}

#[test]
fn build_rejects_invalid_settings_and_reports_the_limits() {
    let device = open_test_device();
    let function = Function::builtin(&device, Builtin::Pass).unwrap();
    let new_builder = || Ring::builder(&function);
    for bursts in [0, Ring::MAX_BURSTS + 1, usize::MAX] {
        assert!(
            new_builder()
                .bursts(bursts)
                .build()
                .unwrap_err()
                .to_string()
                .contains("1 to 65536")
        );
    }
    let pool = create_pool(&device, 1000);
    let error = new_builder()
        .bursts(32)
        .fed_by(&pool, 32)
        .build()
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("1000 packets") && error.contains("needs 1056"),
        "{error}"
    );
    new_builder().bursts(16).fed_by(&pool, 32).build().unwrap();

    let mut rings: Vec<_> = std::iter::from_fn(|| new_builder().bursts(4).build().ok()).collect();
    let error = new_builder().build().unwrap_err();
    assert!(
        matches!(&error, Error::Exhausted(text) if text.contains(&format!("max_rings={}", rings.len()))),
        "{error}"
    );
    // All rings within the limit run concurrently.
    for (producer, _) in &mut rings {
        producer
            .submit(&mut vec![make_packet(&pool, &[], 0)])
            .unwrap();
    }
    assert!(
        rings
            .iter_mut()
            .all(|(_, consumer)| consumer.wait(TIMEOUT).unwrap())
    );
    rings.pop();
    new_builder().build().unwrap();
}
