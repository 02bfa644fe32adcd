//! Captures that declare a frame check sequence (FCS).

use crate::assert_output;
use crate::common::captures::{Capture, ETHERNET, append_fcs};
use crate::common::{build_udp_frame, swap_mac_addresses};

#[derive(Clone, Copy)]
enum Declaration {
    PcapHeader,
    InterfaceOption(u8),
    PacketFlags,
}

/// Builds records with a valid FCS, an invalid one, and one that the snap length truncated.
/// `transform` is applied to each frame before its FCS is computed.
fn build_capture(
    declaration: Declaration,
    is_big_endian: bool,
    transform: fn(&[u8]) -> Vec<u8>,
) -> Vec<u8> {
    let mut capture = Capture::default();
    match declaration {
        Declaration::PcapHeader => capture = Capture::pcap_with_fcs(is_big_endian),
        Declaration::InterfaceOption(value) => {
            capture.add_section(is_big_endian);
            capture.add_interface_with_fcs(value);
        }
        Declaration::PacketFlags => {
            capture.add_section(is_big_endian);
            capture.add_interface(ETHERNET, 0);
        }
    }
    // The last frame is too short to swap, unless its FCS is mistaken for data.
    for (len, error, uncaptured) in [
        (60, 0, 0),
        (61, 0x0100, 0),
        (62, 0, 1),
        (63, 0, 4),
        (64, 0, 9),
        (12, 0, 0),
    ] {
        let frame = append_fcs(&transform(&build_udp_frame(100, 1)[..len]), error);
        let frame = &frame[..frame.len() - uncaptured];
        capture.uncaptured = uncaptured as u32;
        match declaration {
            Declaration::PcapHeader => capture.add_record(frame, &[]),
            Declaration::InterfaceOption(_) => capture.add_packet_with_flags(frame, 1),
            Declaration::PacketFlags => capture.add_packet_with_flags(frame, 4 << 5 | 1),
        }
    }
    capture.input
}

#[test]
fn valid_fcs_stays_valid_and_invalid_fcs_stays_invalid() {
    for declaration in [
        Declaration::PcapHeader,
        Declaration::InterfaceOption(4),
        Declaration::InterfaceOption(32),
        Declaration::PacketFlags,
    ] {
        for (is_big_endian, options) in [(false, ""), (true, "--split 7")] {
            let input = build_capture(declaration, is_big_endian, <[u8]>::to_vec);
            let expected = build_capture(declaration, is_big_endian, swap_mac_addresses);
            assert_output(&input, options, &expected);
            assert_output(&input, &format!("--function pass {options}"), &input);
        }
    }
}
