//! The built-in checksum functions, on Ethernet frames.

use gpudev::kernel::functions::CaptureInfo;
use gpudev::{Builtin, Function, Ring, Verdict};

use crate::common::{make_packet, open_test_device, round_trip};
use crate::fixture::{build_chain, create_jumbo_pool};
use crate::frames::{
    FrameSpec, IpExtension, TCP, TestFrame, UDP, compute_checksum, generate_bytes,
};

pub const ETHERNET: CaptureInfo = CaptureInfo {
    link_type: 1,
    is_truncated: false,
};

/// Asserts each Ethernet frame's verdict from both functions. `Checksum` must ignore the word.
pub fn assert_verdicts(cases: impl IntoIterator<Item = (Vec<u8>, Verdict)>) {
    let cases = Vec::from_iter(cases);
    assert_builtin_verdicts(Builtin::Checksum, u32::MAX, cases.clone());
    assert_capture_verdicts(ETHERNET, cases);
}

pub fn assert_capture_verdicts(
    capture: CaptureInfo,
    cases: impl IntoIterator<Item = (Vec<u8>, Verdict)>,
) {
    assert_builtin_verdicts(Builtin::CaptureChecksum, capture.to_word(), cases);
}

/// Asserts each frame's verdict, as one segment and as a chain, and that no byte is modified.
fn assert_builtin_verdicts(
    builtin: Builtin,
    word: u32,
    cases: impl IntoIterator<Item = (Vec<u8>, Verdict)>,
) {
    let (device, mut random) = (open_test_device(), fastrand::Rng::with_seed(5));
    let function = Function::builtin(&device, builtin).unwrap();
    let (mut ring, pool) = (
        Ring::builder(&function).build().unwrap(),
        create_jumbo_pool(&device, 8),
    );
    for (bytes, expected) in cases {
        let mut packets = build_chain(&pool, &bytes, 1, &mut random);
        packets.extend(build_chain(&pool, &bytes, random.usize(2..6), &mut random));
        packets.iter_mut().for_each(|packet| packet.set_word(word));
        let completed = round_trip(&mut ring, packets);
        assert!(
            completed.iter().all(|packet| packet.verdict() == expected),
            "{completed:?} {bytes:02x?}"
        );
        let output: Vec<_> = completed
            .iter()
            .map(|packet| packet.data().unwrap())
            .collect();
        assert_eq!(output.concat(), bytes.repeat(2));
    }
}

/// Sets the 16-bit field at `offset` of the IPv4 header, and recomputes the header checksum.
pub fn set_ipv4_field(
    TestFrame { mut bytes, ip, .. }: TestFrame,
    offset: usize,
    value: u16,
) -> Vec<u8> {
    bytes[ip + offset..][..2].copy_from_slice(&value.to_be_bytes());
    bytes[ip + 10..][..2].fill(0);
    let checksum = compute_checksum(&bytes[ip..ip + 20]);
    bytes[ip + 10..][..2].copy_from_slice(&checksum);
    bytes
}

pub fn corrupt_last_byte(mut bytes: Vec<u8>) -> Vec<u8> {
    *bytes.last_mut().unwrap() ^= 0x40;
    bytes
}

#[test]
fn valid_frames_are_forwarded_and_single_bit_errors_are_dropped() {
    let mut random = fastrand::Rng::with_seed(1);
    assert_verdicts((0..400).flat_map(|_| {
        let spec = FrameSpec::random(&mut random);
        let TestFrame {
            bytes,
            ip,
            transport,
        } = spec.build();
        let padding = random.usize(..20);
        let valid = [bytes.clone(), generate_bytes(&mut random, padding)].concat();
        let mut covered_offsets = vec![transport, ip + 13, bytes.len() - 1];
        covered_offsets.extend((!spec.is_v6).then_some(ip + 8));
        covered_offsets.extend(random.choice(bytes.len() - spec.payload.len()..bytes.len()));
        let mut corrupted = valid.clone();
        corrupted[random.choice(covered_offsets).unwrap()] ^= 1 << random.u8(..8);
        [(valid, Verdict::Forward), (corrupted, Verdict::Drop)]
    }));
}

#[test]
fn frames_truncated_at_any_length_are_forwarded() {
    let specs = [(false, TCP), (true, UDP)].map(|(is_v6, protocol)| FrameSpec {
        vlan_count: 1,
        is_v6,
        extension: IpExtension::Route,
        protocol,
        payload: vec![9; 5],
    });
    assert_verdicts(specs.iter().flat_map(|spec| {
        let bytes = spec.build().bytes;
        (0..bytes.len()).map(move |len| (bytes[..len].to_vec(), Verdict::Forward))
    }));
}

#[test]
fn fragments_and_other_protocols_have_only_the_ipv4_header_verified() {
    let udp = || FrameSpec::udp(b"payload").build();
    let mut cases = Vec::new();
    for (offset, value) in [(6, 0x2000), (6, 0x0001), (8, 0x4001)] {
        let mut bytes = corrupt_last_byte(set_ipv4_field(udp(), offset, value));
        cases.push((bytes.clone(), Verdict::Forward));
        bytes[14 + 8] ^= 1;
        cases.push((bytes, Verdict::Drop));
    }
    let v6 = FrameSpec {
        is_v6: true,
        ..FrameSpec::udp(b"payload")
    }
    .build()
    .bytes;
    for (more_fragments, verdict) in [(1, Verdict::Forward), (0, Verdict::Drop)] {
        let header = [UDP, 0, 0, more_fragments, 0, 0, 0, 1];
        let mut bytes = [&v6[..54], &header, &v6[54..]].concat();
        (bytes[19], bytes[20]) = (bytes[19] + 8, 44);
        cases.extend([
            (bytes.clone(), Verdict::Forward),
            (corrupt_last_byte(bytes), verdict),
        ]);
    }
    let mut arp = corrupt_last_byte(udp().bytes);
    arp[13] = 6;
    assert_verdicts(cases.into_iter().chain([(arp, Verdict::Forward)]));
}

#[test]
fn zero_udp_checksum_is_valid_only_over_ipv4() {
    assert_verdicts(
        [(false, Verdict::Forward), (true, Verdict::Drop)].map(|(is_v6, verdict)| {
            let TestFrame {
                mut bytes,
                transport,
                ..
            } = FrameSpec {
                is_v6,
                ..FrameSpec::udp(b"payload")
            }
            .build();
            bytes[transport + 6..][..2].fill(0);
            (bytes, verdict)
        }),
    );
}

#[test]
fn pseudo_header_uses_the_mobile_ipv6_home_address() {
    let v6 = FrameSpec {
        is_v6: true,
        ..FrameSpec::udp(b"payload")
    }
    .build()
    .bytes;
    let options = [&[UDP, 2, 1, 2, 0, 0, 0xc9, 16], &v6[22..38]].concat();
    let mut bytes = [&v6[..54], &options, &v6[54..]].concat();
    (bytes[19], bytes[20]) = (bytes[19] + 24, 60);
    bytes[22..38].fill(7);
    assert_verdicts([
        (bytes.clone(), Verdict::Forward),
        (corrupt_last_byte(bytes), Verdict::Drop),
    ]);
}

#[test]
fn malformed_headers_do_not_panic() {
    let mut random = fastrand::Rng::with_seed(2);
    let link_types = [0, 1, 1, 1, 9, 51, 101, 104, 105, 113, 127, 276];
    let values = [
        0, 1, 4, 43, 44, 51, 60, 131, 0x45, 0x47, 0x60, 0x64, 0x88, 0xaa, 0xc2, 0xff,
    ];
    let device = open_test_device();
    let function = Function::builtin(&device, Builtin::CaptureChecksum).unwrap();
    let mut ring = Ring::builder(&function).build().unwrap();
    let pool = create_jumbo_pool(&device, 500);
    for _ in 0..40 {
        let build_packet = |_| {
            let mut bytes = FrameSpec::random(&mut random).build().bytes;
            bytes.truncate(random.usize(14..700));
            for _ in 0..4 {
                let offset = random.usize(..bytes.len().min(100));
                bytes[offset] = random.choice(values).unwrap();
            }
            let capture = CaptureInfo {
                link_type: random.choice(link_types).unwrap(),
                is_truncated: random.bool(),
            };
            make_packet(&pool, &bytes, capture.to_word())
        };
        let completed = round_trip(&mut ring, (0..500).map(build_packet).collect());
        assert!(
            completed
                .iter()
                .all(|packet| packet.verdict() != Verdict::Failed)
        );
    }
}
