//! Tests of `Scatter`, which splits arrays into packets.

use gpudev::batch::ByteOrder;
use gpudev::{Device, Error, Field, Packet, Scatter, ScatterConfig};

use crate::common::{self, TIMEOUT};
use crate::fixture::create_jumbo_pool;
use crate::frames::{FrameSpec, TCP, UDP, generate_bytes};

fn collect_all(scatter: &mut Scatter) -> Vec<Packet> {
    let mut packets = Vec::new();
    while scatter.in_flight() > 0 {
        assert!(scatter.wait(TIMEOUT).unwrap());
        assert!(scatter.collect(&mut packets, 3).unwrap() <= 3);
    }
    packets
}

fn create_scatter(device: &Device, header: &[u8], payload_size: usize) -> gpudev::Result<Scatter> {
    Scatter::new(
        device,
        ScatterConfig {
            header,
            payload_size,
            ..ScatterConfig::default()
        },
    )
}

#[test]
fn packets_match_the_reference_and_adjacent_bytes_are_unmodified() {
    let (device, mut random) = (common::open_test_device(), fastrand::Rng::with_seed(3));
    let (pool, stream) = (create_jumbo_pool(&device, 16), device.stream().unwrap());
    for _ in 0..40 {
        let spec = FrameSpec {
            protocol: UDP,
            ..FrameSpec::random(&mut random)
        };
        let (prefix_len, width, suffix_len) =
            (random.usize(..4), random.usize(1..=8), random.usize(..4));
        let order = random
            .choice([ByteOrder::BigEndian, ByteOrder::LittleEndian])
            .unwrap();
        let first = (u64::MAX >> (64 - 8 * width)) - 2;
        let build_frame = |number: u64, payload: &[u8]| {
            let mut field = number.to_le_bytes()[..width].to_vec();
            if order == ByteOrder::BigEndian {
                field.reverse();
            }
            let payload = [
                &vec![0xb1; prefix_len],
                &field,
                &vec![0xa2; suffix_len],
                payload,
            ]
            .concat();
            FrameSpec {
                payload,
                ..spec.clone()
            }
            .build()
            .bytes
        };
        let (header, payload_size) = (build_frame(0x5555, &[]), spec.payload.len() + 1);
        let sequence = Some(Field {
            offset: header.len() - suffix_len - width,
            width,
            order,
        });
        let config = ScatterConfig {
            header: &header,
            payload_size,
            sequence,
            first,
        };
        let mut scatter = Scatter::new(&device, config).unwrap();

        let (mut empty, mut payloads) = (Vec::new(), Vec::new());
        for misalignment in 1..=16 {
            let mut packet = common::make_packet(&pool, &[0x5a; 8000], 0);
            packet.set_bounds(misalignment, 0).unwrap();
            empty.push(packet);
        }
        random.shuffle(&mut empty);
        for _ in 0..2 {
            let (misalignment, size) = (random.usize(..16), random.usize(..=8 * payload_size));
            let (bytes, array) = (
                generate_bytes(&mut random, size),
                device.alloc(size + 16).unwrap(),
            );
            stream.write(array.at(misalignment), &bytes).unwrap();
            scatter
                .send(&stream, array.at(misalignment), size, &mut empty)
                .unwrap();
            payloads.extend(bytes.chunks(payload_size).map(<[u8]>::to_vec));
        }
        let packets = collect_all(&mut scatter);
        assert_eq!([packets.len(), 16 - empty.len()], [payloads.len(); 2]);
        for (index, (mut packet, payload)) in packets.into_iter().zip(payloads).enumerate() {
            packet.set_bounds(-1, packet.len() + 2).unwrap();
            let expected = build_frame(first.wrapping_add(index as u64), &payload);
            assert_eq!(
                packet.data().unwrap(),
                [&[0x5a], &expected[..], &[0x5a]].concat()
            );
        }
    }
}

#[test]
fn zero_udp_checksum_is_sent_as_all_ones() {
    let device = common::open_test_device();
    let (pool, array) = (common::create_pool(&device, 1), device.alloc(2).unwrap());
    let zero_sum_payload = FrameSpec::udp(&[0, 0]).build().bytes[40..42].to_vec();
    device.write(&array, &zero_sum_payload).unwrap();
    let mut scatter = create_scatter(&device, &FrameSpec::udp(&[]).build().bytes, 2).unwrap();
    let mut empty = Vec::from_iter(pool.take());
    scatter
        .send(&device.stream().unwrap(), &array, 2, &mut empty)
        .unwrap();
    assert_eq!(
        collect_all(&mut scatter)[0].data().unwrap()[40..42],
        [0xff; 2]
    );
}

#[test]
fn non_ip_header_is_copied_unmodified() {
    let device = common::open_test_device();
    let (pool, array) = (common::create_pool(&device, 2), device.alloc(4).unwrap());
    device.write(&array, b"data").unwrap();
    for header in [&[][..], &[0xae; 18]] {
        let mut scatter = create_scatter(&device, header, 4).unwrap();
        let mut empty = Vec::from_iter(pool.take());
        scatter
            .send(&device.stream().unwrap(), &array, 4, &mut empty)
            .unwrap();
        assert_eq!(
            collect_all(&mut scatter)[0].data().unwrap(),
            [header, b"data"].concat()
        );
    }
}

#[test]
fn send_takes_no_packets_if_they_are_too_few_too_small_or_unreachable() {
    let device = common::open_test_device();
    let (pool, array) = (common::create_pool(&device, 2), device.alloc(8000).unwrap());
    let (stream, mut scatter) = (
        device.stream().unwrap(),
        create_scatter(&device, &[], 3000).unwrap(),
    );
    let (mut empty, mut unregistered) = (Vec::from_iter(pool.take()), [0; 8]);
    for (size, expected) in [
        (3001, "need 2 packets"),
        (3000, "capacity="),
        (8001, "8001"),
    ] {
        let error = scatter.send(&stream, &array, size, &mut empty).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    // SAFETY: `unregistered` outlives the packet, and is not accessed meanwhile.
    empty.insert(0, unsafe {
        Packet::from_raw(unregistered.as_mut_ptr(), 0, 0, 8, 0)
    });
    let error = scatter.send(&stream, &array, 8, &mut empty).unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }));
    assert_eq!((empty.len(), scatter.in_flight()), (2, 0));

    empty.remove(0);
    scatter.send(&stream, &array, 8, &mut empty).unwrap();
    drop(scatter);
    assert_eq!(pool.available(), 2);
}

#[test]
fn invalid_config_is_rejected_with_the_parameter_name() {
    let device = common::open_test_device();
    let udp = FrameSpec::udp(&[0; 4]).build().bytes;
    let tcp = FrameSpec {
        protocol: TCP,
        ..FrameSpec::udp(&[])
    }
    .build()
    .bytes;
    for (header, payload_size, sequence, expected) in [
        (&udp[..], 0, None, "payload_size"),
        (&udp, usize::MAX, None, "maximum packet length"),
        (&udp, 65_504, None, "payload_size=65504"),
        (&udp[..40], 8, None, "UDP header is truncated"),
        (&udp[..20], 1, None, "IP header is truncated"),
        (
            &udp,
            8,
            Some(Field::big_endian(40, 4)),
            "within bytes 42 to 46",
        ),
        (
            &udp,
            8,
            Some(Field::big_endian(43, 4)),
            "within bytes 42 to 46",
        ),
        (&tcp, 8, None, "TCP"),
    ] {
        let config = ScatterConfig {
            header,
            payload_size,
            sequence,
            first: 0,
        };
        let message = Scatter::new(&device, config).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
