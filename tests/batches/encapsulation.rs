//! The checksum functions under link-layer headers and encapsulations other than plain Ethernet.

use gpudev::Verdict;
use gpudev::kernel::functions::CaptureInfo;

use crate::checksum::{assert_capture_verdicts, assert_verdicts, corrupt_last_byte};
use crate::frames::{FrameSpec, TCP, UDP};

/// Returns valid IP packets after `header`, each also with a corrupt payload and a corrupt address.
fn build_cases(header: &[u8], is_v6: bool) -> Vec<(Vec<u8>, Verdict)> {
    let build_variants = |protocol| {
        let spec = FrameSpec {
            is_v6,
            protocol,
            ..FrameSpec::udp(b"payload")
        };
        let valid = [header, &spec.build().bytes[14..]].concat();
        let mut corrupt_address = valid.clone();
        corrupt_address[header.len() + 15] ^= 1;
        [
            (corrupt_last_byte(valid.clone()), Verdict::Drop),
            (corrupt_address, Verdict::Drop),
            (valid, Verdict::Forward),
        ]
    };
    [TCP, UDP].into_iter().flat_map(build_variants).collect()
}

/// Returns the EtherType and the PPP protocol number.
fn get_protocol_numbers(is_v6: bool) -> ([u8; 2], u8) {
    if is_v6 {
        ([0x86, 0xdd], 0x57)
    } else {
        ([8, 0], 0x21)
    }
}

const MAC_ADDRESSES: [u8; 12] = [2; 12];
const MPLS_BOTTOM: [u8; 6] = [0x88, 0x47, 0, 1, 1, 64];
const SNAP: [u8; 6] = [0xaa, 0xaa, 3, 0, 0, 0];
const PPPOE: [u8; 6] = [0x11, 0, 0, 1, 0, 80];

#[test]
fn packets_under_mpls_pppoe_and_llc_are_verified() {
    for is_v6 in [false, true] {
        let (ethertype, ppp) = get_protocol_numbers(is_v6);
        let mut encapsulations = vec![
            MPLS_BOTTOM.to_vec(),
            vec![0x88, 0x48, 0, 1, 0, 64, 0, 2, 0, 64, 0, 3, 1, 64],
            [&[0x81, 0, 0, 9], &MPLS_BOTTOM[..]].concat(),
            [&[0x88, 0x64], &PPPOE[..], &[0, ppp]].concat(),
            // Protocol field compression puts the IP header at an odd offset.
            [&[0x88, 0x64], &PPPOE[..], &[ppp]].concat(),
            [&[0x88, 0x64], &PPPOE[..], &[2, 0x81], &MPLS_BOTTOM[2..]].concat(),
            [&[0, 80], &SNAP[..], &ethertype].concat(),
            [&[0x88, 0x70], &SNAP[..], &[0x81, 0, 0, 9], &ethertype].concat(),
        ];
        encapsulations.extend((!is_v6).then_some(vec![0, 80, 6, 6, 3]));
        assert_verdicts(encapsulations.iter().flat_map(|encapsulation| {
            build_cases(&[&MAC_ADDRESSES[..], encapsulation].concat(), is_v6)
        }));
    }
}

#[test]
fn payloads_that_only_resemble_ip_are_forwarded() {
    let frame = FrameSpec::udp(&[7; 100]).build().bytes;
    let corrupt_packet = &corrupt_last_byte(frame.clone())[12..];
    let encapsulated = [
        // Ethernet pseudowires whose destination MAC address starts like an IP header.
        [&MPLS_BOTTOM[..], &[0x48, 0, 0, 60, 0, 0], &frame[6..]].concat(),
        [
            &MPLS_BOTTOM[..],
            &[0x48, 0, 0xd1, 2, 0, 0],
            &[2; 6],
            &[0x89, 6],
            &frame,
        ]
        .concat(),
        // A label stack with no bottom, a vendor's SNAP protocol, and PPP's link control protocol.
        [&MPLS_BOTTOM[..2], &[0; 100]].concat(),
        [&[0, 150, 0xaa, 0xaa, 3, 0, 0, 0x0c], corrupt_packet].concat(),
        [
            &[0x88, 0x64],
            &PPPOE[..],
            &[0xc0, 0x21],
            &corrupt_packet[2..],
        ]
        .concat(),
    ];
    assert_verdicts(
        encapsulated.map(|bytes| ([&MAC_ADDRESSES[..], &bytes].concat(), Verdict::Forward)),
    );
}

#[test]
fn every_supported_link_type_is_verified() {
    for is_v6 in [false, true] {
        let (ethertype, ppp) = get_protocol_numbers(is_v6);
        let family = if is_v6 { 30 } else { 2 };
        let build_wifi_header = |control: [u8; 2], size: usize| {
            [&control[..], &vec![1; size - 2], &SNAP, &ethertype].concat()
        };
        let radiotap = [0, 0, 9, 0, 2, 0, 0, 0, 0];
        for (link_type, header) in [
            (0, vec![family, 0, 0, 0]),
            (108, vec![0, 0, 0, family]),
            (9, vec![0, ppp]),
            (50, vec![0xff, 3, 0, ppp]),
            (51, [&PPPOE[..], &[0, ppp]].concat()),
            (12, vec![]),
            (14, vec![]),
            (101, vec![]),
            (228 + u16::from(is_v6), vec![]),
            (104, [[0x0f, 0], ethertype].concat()),
            (105, build_wifi_header([0x08, 0x01], 24)),
            (105, build_wifi_header([0x88, 0x83], 36)),
            (
                127,
                [&radiotap[..], &build_wifi_header([0x88, 0x02], 26)].concat(),
            ),
            (113, [&[1; 14][..], &ethertype].concat()),
            (113, [&[1; 14][..], &[0x81, 0, 0, 9], &ethertype].concat()),
            (113, [&[1; 14][..], &[0, 4], &SNAP, &ethertype].concat()),
            (276, [&ethertype[..], &[1; 18]].concat()),
        ] {
            let capture = CaptureInfo {
                link_type,
                is_truncated: false,
            };
            assert!(capture.is_supported());
            assert_capture_verdicts(capture, build_cases(&header, is_v6));
        }
    }
}

#[test]
fn unsupported_link_type_is_not_parsed_as_ethernet() {
    let usb = CaptureInfo {
        link_type: 189,
        is_truncated: false,
    };
    assert!(!usb.is_supported());
    let corrupt = corrupt_last_byte(FrameSpec::udp(b"payload").build().bytes);
    assert_capture_verdicts(usb, [(corrupt, Verdict::Forward)]);
}
