//! The checksum functions on packets that a sender left for its NIC to complete or to segment.

use gpudev::Verdict::{self, Drop, Forward};
use gpudev::kernel::Packet;
use gpudev::kernel::functions::{CaptureInfo, checksum};

use crate::checksum::{
    ETHERNET, assert_capture_verdicts, assert_verdicts, corrupt_last_byte, set_ipv4_field,
};
use crate::frames::{FrameSpec, TCP, TestFrame, UDP, compute_checksum};

/// Stores the sum of the pseudo-header, with `length` as its length, in the checksum field.
fn make_checksum_partial(spec: &FrameSpec, length: Option<usize>) -> Vec<u8> {
    let TestFrame {
        mut bytes,
        ip,
        transport,
    } = spec.build();
    let addresses = if spec.is_v6 {
        ip + 8..ip + 40
    } else {
        ip + 12..ip + 20
    };
    let length = length.unwrap_or(bytes.len() - transport) as u32;
    let pseudo_header = [
        &bytes[addresses],
        &[0, spec.protocol],
        &length.to_be_bytes(),
    ]
    .concat();
    let field = transport + if spec.protocol == TCP { 16 } else { 6 };
    bytes[field..][..2].copy_from_slice(&compute_checksum(&pseudo_header).map(|byte| !byte));
    bytes
}

fn list_specs() -> [FrameSpec; 4] {
    [(false, TCP), (false, UDP), (true, TCP), (true, UDP)].map(|(is_v6, protocol)| FrameSpec {
        is_v6,
        protocol,
        ..FrameSpec::udp(&[3; 301])
    })
}

#[test]
fn partial_checksum_is_forwarded_only_if_it_matches_the_pseudo_header() {
    assert_verdicts(list_specs().iter().flat_map(|spec| {
        [
            (make_checksum_partial(spec, None), Forward),
            (make_checksum_partial(spec, Some(77)), Drop),
        ]
    }));
}

#[test]
fn windows_offload_placeholders_are_accepted_only_in_captures() {
    let [tcp, udp, tcp_v6, _] = list_specs();
    let clear_header_checksum = |mut bytes: Vec<u8>| {
        bytes[24..26].fill(0);
        bytes
    };
    let frames = [
        make_checksum_partial(&tcp_v6, Some(0)),
        clear_header_checksum(make_checksum_partial(&tcp, Some(0))),
        clear_header_checksum(udp.build().bytes),
    ];
    assert_capture_verdicts(ETHERNET, frames.clone().map(|bytes| (bytes, Forward)));
    for mut bytes in frames.clone() {
        let len = bytes.len();
        assert_eq!(Packet::with(&mut bytes, 0..len, checksum), Drop);
    }
    assert_capture_verdicts(ETHERNET, [(corrupt_last_byte(frames[2].clone()), Drop)]);
}

#[test]
fn tunnel_checksum_may_assume_that_the_inner_checksum_is_complete() {
    // A tunnel header, and how many bytes of the inner frame it omits.
    let tunnels: [(&[u8], usize); 3] = [
        (&[8, 0, 0, 0, 0, 0, 1, 0], 0),
        (&[1, 0, 0x65, 0x58, 0, 0, 1, 0, 1, 1, 1, 0], 0),
        (&[0, 0, 8, 0, 0, 0, 1, 0], 14),
    ];
    assert_verdicts(tunnels.into_iter().flat_map(|(header, inner_start)| {
        let inner = &list_specs()[0];
        let payload = [header, &inner.build().bytes[inner_start..]].concat();
        let complete = FrameSpec::udp(&payload).build().bytes;
        let replace_inner =
            |frame: Vec<u8>| [&complete[..42], header, &frame[inner_start..]].concat();
        let partial = replace_inner(make_checksum_partial(inner, None));
        let mut corrupt_port = partial.clone();
        corrupt_port[34] ^= 1;
        let incorrect = replace_inner(make_checksum_partial(inner, Some(77)));
        [
            (partial, Forward),
            (corrupt_port, Drop),
            (incorrect, Drop),
            (corrupt_last_byte(complete), Drop),
        ]
    }));
}

/// Returns a TCP frame whose IP length field is zero, as segmentation offload leaves it.
fn build_frame_without_length(is_v6: bool) -> Vec<u8> {
    let frame = FrameSpec {
        is_v6,
        protocol: TCP,
        ..FrameSpec::udp(&[3; 3000])
    }
    .build();
    if !is_v6 {
        return set_ipv4_field(frame, 2, 0);
    }
    let mut bytes = frame.bytes;
    bytes[18..20].fill(0);
    bytes
}

#[test]
fn zero_ip_length_means_the_frame_length() {
    assert_verdicts([false, true].into_iter().flat_map(|is_v6| {
        let bytes = build_frame_without_length(is_v6);
        [(bytes.clone(), Forward), (corrupt_last_byte(bytes), Drop)]
    }));
}

#[test]
fn truncated_packet_with_zero_ip_length_is_forwarded() {
    let truncated = CaptureInfo {
        is_truncated: true,
        ..ETHERNET
    };
    let [v4, v6] = [false, true].map(|is_v6| build_frame_without_length(is_v6)[..96].to_vec());
    let mut corrupt_header = v4.clone();
    corrupt_header[22] ^= 1;
    // If the snap length cut only padding, the IP packet is complete.
    let complete = corrupt_last_byte(FrameSpec::udp(b"x").build().bytes);
    assert_capture_verdicts(
        truncated,
        [
            (v4, Forward),
            (v6, Forward),
            (corrupt_header, Drop),
            (complete, Drop),
        ],
    );
}

#[test]
fn jumbogram_is_verified_over_the_length_in_its_option() {
    let get_verdict = |mut bytes: Vec<u8>| -> Verdict {
        let len = bytes.len();
        Packet::with(&mut bytes, 0..len, checksum)
    };
    for spec in &list_specs()[2..] {
        let mut segment = [&spec.build().bytes[54..], &[5; 70_000]].concat();
        let field = if spec.protocol == TCP { 16..18 } else { 6..8 };
        if spec.protocol == UDP {
            segment[4..6].fill(0);
        }
        segment[field.clone()].fill(0);
        let (mut header, length) = (spec.build().bytes[..54].to_vec(), segment.len() as u32);
        let covered = [
            &header[22..],
            &length.to_be_bytes(),
            &[0, spec.protocol],
            &segment,
        ]
        .concat();
        segment[field].copy_from_slice(&compute_checksum(&covered));
        header[18..21].fill(0);
        let hop_by_hop = [[spec.protocol, 0, 0xc2, 4], (length + 8).to_be_bytes()].concat();
        let valid = [header, hop_by_hop, segment].concat();
        assert_eq!(get_verdict([&valid[..], b"trailer"].concat()), Forward);
        assert_eq!(get_verdict(valid[..valid.len() - 1].to_vec()), Forward);
        assert_eq!(get_verdict(corrupt_last_byte(valid)), Drop);
    }
}
