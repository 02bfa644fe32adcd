//! `--function checksum`: link types, truncated packets, and the output after drops.

use etherparse::PacketBuilder;

use crate::common::captures::{Capture, ETHERNET, MICROSECONDS, RAW_IP, append_fcs};
use crate::common::{build_udp_frame, run_for_report};
use crate::{Fixture, assert_output};

const LINUX_SLL: u16 = 113;
const LINUX_SLL2: u16 = 276;
const USER0: u16 = 147;

/// Builds a TCP frame whose IPv4 total length is 0, as segmentation offload leaves it.
fn build_frame_without_ip_length() -> Vec<u8> {
    let builder = PacketBuilder::ethernet2([2; 6], [6; 6])
        .ipv4([198, 18, 0, 1], [198, 19, 0, 1], 64)
        .tcp(1000, 80, 1, 512);
    let mut frame = Vec::new();
    builder.write(&mut frame, &[7; 200]).unwrap();
    // Moving the length to the identification field, which is 0, keeps the header checksum valid.
    frame[16..20].rotate_left(2);
    frame
}

fn corrupt_last_byte(packet: &[u8]) -> Vec<u8> {
    let mut packet = packet.to_vec();
    *packet.last_mut().unwrap() ^= 1;
    packet
}

#[test]
fn cooked_and_raw_ip_packets_are_verified() {
    let sll = [0, 0, 0, 1, 0, 6, 2, 2, 2, 2, 2, 2, 0, 0, 8, 0];
    let sll2 = [8, 0, 0, 0, 0, 0, 0, 2, 0, 1, 0, 6, 2, 2, 2, 2, 2, 2, 0, 0];
    for (link_type, header) in [(LINUX_SLL, &sll[..]), (LINUX_SLL2, &sll2), (RAW_IP, &[])] {
        let valid = [header, &build_udp_frame(100, 1)[14..]].concat();
        let mut capture = Capture::pcap(MICROSECONDS, false, link_type);
        capture.add_record(&valid, &[]);
        let expected = capture.input.clone();
        capture.add_record(&corrupt_last_byte(&valid), &[]);
        for options in ["", "--memory gpu", "--split 9"] {
            assert_output(
                &capture.input,
                &format!("--function checksum {options}"),
                &expected,
            );
        }
    }
}

#[test]
fn unsupported_link_type_is_copied_and_counted() {
    let mut capture = Capture::pcap(MICROSECONDS, false, USER0);
    capture.add_record(&corrupt_last_byte(&build_udp_frame(100, 1)), &[]);
    let fixture = Fixture::new(&capture.input);
    let report =
        run_for_report(&mut fixture.build_command("--input in --output out --function checksum"));
    assert_eq!(report["bypassed"], 1);
    assert_eq!(fixture.read("out"), capture.input);
}

#[test]
fn truncated_packet_without_an_ip_length_passes() {
    let frame = build_frame_without_ip_length();
    let mut capture = Capture::from_frames(std::slice::from_ref(&frame));
    capture.uncaptured = frame.len() as u32 - 96;
    capture.add_record(&frame[..96], &[]);
    let expected = capture.input.clone();
    capture.uncaptured = 0;
    capture.add_record(&corrupt_last_byte(&frame), &[]);
    for options in ["", "--memory gpu", "--split 9"] {
        assert_output(
            &capture.input,
            &format!("--function checksum {options}"),
            &expected,
        );
    }
}

#[test]
fn fcs_is_not_part_of_a_packet_without_an_ip_length() {
    let frame = build_frame_without_ip_length();
    let mut capture = Capture::pcap_with_fcs(false);
    capture.add_record(&append_fcs(&frame, 0), &[]);
    let expected = capture.input.clone();
    // Only the FCS is missing, so the packet can be verified.
    capture.uncaptured = 4;
    capture.add_record(&corrupt_last_byte(&frame), &[]);
    assert_output(&capture.input, "--function checksum", &expected);
}

/// Builds a pcapng section of `frames`, with its true length or with -1.
fn build_section(is_big_endian: bool, frames: &[&[u8]], declares_length: bool) -> Vec<u8> {
    let mut capture = Capture::default();
    capture.add_section(is_big_endian);
    let header_len = capture.input.len();
    capture.add_interface(ETHERNET, 0);
    frames
        .iter()
        .for_each(|frame| capture.add_enhanced_packet(0, frame));
    if declares_length {
        let len = (capture.input.len() - header_len) as u64;
        let field = if is_big_endian {
            len.to_be_bytes()
        } else {
            len.to_le_bytes()
        };
        capture.input[16..24].copy_from_slice(&field);
    }
    capture.input
}

#[test]
fn section_lengths_are_valid_after_packets_are_omitted() {
    let valid = &build_udp_frame(100, 1)[..];
    let invalid = &corrupt_last_byte(valid)[..];
    let build_sections = |frames: &[&[u8]], declares_length| {
        [false, true]
            .map(|is_big_endian| build_section(is_big_endian, frames, declares_length))
            .concat()
    };
    let input = build_sections(&[valid, invalid, valid], true);
    assert_output(
        &input,
        "--function checksum",
        &build_sections(&[valid; 2], true),
    );
    assert_output(
        &input,
        "--function pass --packets 1",
        &build_section(false, &[valid], true),
    );

    let fixture = Fixture::new(&input);
    for (options, expected) in [
        ("--function checksum", build_sections(&[valid; 2], false)),
        (
            "--function pass --packets 1",
            build_section(false, &[valid], false),
        ),
        ("--function pass", input),
    ] {
        let mut command = fixture.build_command(&format!("--input in --output - {options}"));
        assert_eq!(command.output().unwrap().stdout, expected, "{options}");
    }
}
