//! Captures: the output for valid input, and the handling of invalid input and signals.

mod checksum;
#[path = "../common/mod.rs"]
mod common;
mod compression;
mod fcs;
mod output;
mod signals;

use std::fs;
use std::io::Write;
use std::process::{Command, Output};

use common::captures::{Capture, ETHERNET, MICROSECONDS, RAW_IP};
use common::{assert_rejected, build_command, build_udp_frame, get_test_device};
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

/// A temporary directory that holds the input file `in`.
struct Fixture(TempDir);

impl Fixture {
    fn new(input: &[u8]) -> Self {
        let fixture = Self(TempDir::new().unwrap());
        fixture.write("in", input);
        fixture
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    /// Returns the sorted names of the files in the directory.
    fn list_files(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    fn build_command(&self, options: &str) -> Command {
        let mut command = build_command(options);
        command.current_dir(&self.0);
        command
    }

    fn run(&self, options: &str) -> Output {
        self.build_command(&format!("--input in --output out {options}"))
            .output()
            .unwrap()
    }
}

#[track_caller]
fn assert_output(input: &[u8], options: &str, expected: &[u8]) {
    let fixture = Fixture::new(input);
    let output = fixture.run(options);
    assert!(output.status.success(), "{output:?}");
    assert!(
        fixture.read("out") == expected,
        "the output is wrong with {options:?}"
    );
}

fn build_random_frames(sizes: impl IntoIterator<Item = usize>) -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(1);
    sizes
        .into_iter()
        .map(|size| (0..size).map(|_| random.u8(..)).collect())
        .collect()
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Builds every block type, in sections of both byte orders.
fn build_mixed_pcapng() -> Capture {
    let mut capture = Capture::default();
    for is_big_endian in [false, true] {
        capture.add_section(is_big_endian);
        capture.add_interface(if is_big_endian { RAW_IP } else { ETHERNET }, 30);
        capture.add_interface(if is_big_endian { ETHERNET } else { RAW_IP }, 0);
        for frame in build_random_frames([0, 13, 14, 15, 30]) {
            capture.add_enhanced_packet(0, &frame);
            capture.add_enhanced_packet(1, &frame);
            capture.add_block(0xbad, &[1, 2, 3], None, &[]);
            capture.add_obsolete_packet(1, &frame);
            capture.add_simple_packet(
                if frame.len() == 30 {
                    1500
                } else {
                    frame.len() as u32
                },
                &frame,
            );
        }
    }
    capture
}

#[test]
fn every_pcap_variant_changes_only_in_mac_addresses() {
    for (magic, extra) in [(MICROSECONDS, 0), (0xa1b2_3c4d, 0), (0xa1b2_cd34, 8)] {
        for (is_big_endian, link_type) in [(false, ETHERNET), (true, ETHERNET), (true, RAW_IP)] {
            let mut capture = Capture::pcap(magic, is_big_endian, link_type);
            capture.uncaptured = 4;
            for frame in build_random_frames((0..70).chain([65_536, 262_144, 60])) {
                capture.add_record(&frame, &vec![9; extra]);
            }
            assert_output(&capture.input, "", &capture.expected);
        }
    }
}

#[test]
fn pcapng_blocks_are_preserved() {
    let mut capture = build_mixed_pcapng();
    capture.add_block(10, &vec![7; 1 << 20], None, &[]);
    capture.add_enhanced_packet(1, &build_udp_frame(60, 1));
    assert_output(&capture.input, "", &capture.expected);
}

#[test]
fn a_capture_without_packets_is_copied() {
    let capture = Capture::from_frames(&[]);
    assert_output(&capture.input, "", &capture.input);
}

#[test]
fn packet_order_is_preserved_with_each_option() {
    let sizes = (0..12_000).map(|index| {
        if index % 100 == 0 {
            262_144
        } else {
            index * 7 % 1515
        }
    });
    let capture = Capture::from_frames(&build_random_frames(sizes));
    for options in [
        "--queues 4",
        "--burst 1000",
        "--mode launch",
        "--memory gpu --burst 20000",
        "--split 9",
    ] {
        assert_output(&capture.input, options, &capture.expected);
    }
    assert_output(&capture.input, "--function pass", &capture.input);
}

#[test]
fn packet_limit_truncates_the_output() {
    let frames = build_random_frames([60; 10]);
    assert_output(
        &Capture::from_frames(&frames).input,
        "--packets 3",
        &Capture::from_frames(&frames[..3]).expected,
    );
}

#[test]
fn dropped_packets_are_omitted() {
    let (mut all, mut valid) = (Capture::default(), Capture::default());
    for capture in [&mut all, &mut valid] {
        capture.add_section(true);
        capture.add_interface(ETHERNET, 0);
    }
    for index in 0..100 {
        let mut frame = build_udp_frame(60 + index, 1);
        match index % 3 {
            0 => frame[50] ^= 1,
            _ => valid.add_enhanced_packet(0, &frame),
        }
        all.add_enhanced_packet(0, &frame);
    }
    for options in ["", "--memory gpu", "--split 20"] {
        assert_output(
            &all.input,
            &format!("--function checksum {options}"),
            &valid.input,
        );
    }
}

#[test]
fn ptx_function_runs_on_a_gpu_and_is_rejected_on_the_cpu() {
    let capture = build_mixed_pcapng();
    let fixture = Fixture::new(&capture.input);
    fixture.write("swap", include_bytes!("../../../../src/ring/ptx/swap.ptx"));
    let output = fixture.run("--function ./swap");
    if get_test_device() == "cpu" {
        return assert_rejected(&output, "not GPU images");
    }
    assert!(output.status.success(), "{output:?}");
    assert_eq!(fixture.read("out"), capture.expected);
}

#[test]
fn truncated_file_gives_its_complete_packets_and_an_error() {
    for mut capture in [
        Capture::from_frames(&build_random_frames([60, 70])),
        build_mixed_pcapng(),
    ] {
        let expected = capture.expected.clone();
        match expected.starts_with(b"\n\r") {
            true => capture.add_enhanced_packet(1, &[1; 100]),
            false => capture.add_record(&[1; 100], &[]),
        }
        for end in [
            expected.len() + 1,
            expected.len() + 16,
            capture.input.len() - 1,
        ] {
            let fixture = Fixture::new(&capture.input[..end]);
            assert_rejected(&fixture.run(""), "cut off");
            assert_eq!(fixture.read("out"), expected);
        }
    }
}

#[test]
fn corrupt_record_is_reported_and_not_written() {
    let pcap = Capture::from_frames(&build_random_frames([60]));
    let pcapng = build_mixed_pcapng();
    let encode_big_endian = |words: &[u32]| {
        words
            .iter()
            .flat_map(|word| word.to_be_bytes())
            .collect::<Vec<_>>()
    };
    for (capture, tail, cause) in [
        (&pcap, vec![0xff; 16], "past the limit of 262144"),
        (
            &pcapng,
            encode_big_endian(&[6, 0xffff_fffc, 0]),
            "past the limit of 16777216",
        ),
        (&pcapng, encode_big_endian(&[9, 0, 0]), "cannot be 0 bytes"),
        (
            &pcapng,
            encode_big_endian(&[9, 12, 16]),
            "lengths of a block differ",
        ),
        (
            &pcapng,
            encode_big_endian(&[6, 32, 2, 0, 0, 0, 0, 32]),
            "interface 2",
        ),
        (
            &pcapng,
            encode_big_endian(&[6, 32, 1, 0, 0, 1, 1, 32]),
            "does not fit",
        ),
    ] {
        let fixture = Fixture::new(&[&capture.input[..], &tail].concat());
        assert_rejected(&fixture.run(""), cause);
        assert_eq!(fixture.read("out"), capture.expected);
    }
}

#[test]
fn random_corruption_causes_no_panic() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..30 {
        let mut input = build_mixed_pcapng().input;
        let offset = random.usize(..input.len() / 4) * 4;
        input[offset + 3 * random.usize(..2)] = random.u8(..);
        let output = Fixture::new(&input).run("");
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        assert!(
            !String::from_utf8_lossy(&output.stderr).contains("panicked"),
            "{output:?}"
        );
    }
}

#[test]
fn ptx_function_is_read_in_every_encoding_that_inspect_reads() {
    let capture = Capture::from_frames(&build_random_frames([60]));
    let text = format!(
        "// Jos\u{e9}\r\n{}",
        include_str!("../../../../src/ring/ptx/swap.ptx")
    );
    let utf16 = || [0xfeff].into_iter().chain(text.encode_utf16());
    for (encoding, bytes) in [
        (
            "Latin-1",
            text.chars()
                .map(|character| character as u8)
                .collect::<Vec<_>>(),
        ),
        ("UTF-8 with a BOM", format!("\u{feff}{text}").into_bytes()),
        ("UTF-16LE", utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", utf16().flat_map(u16::to_be_bytes).collect()),
    ] {
        let fixture = Fixture::new(&capture.input);
        fixture.write("function", &bytes);
        let output = fixture.run("--function ./function");
        if get_test_device() == "cpu" {
            assert_rejected(&output, "not GPU images");
        } else {
            assert!(output.status.success(), "{encoding}: {output:?}");
            assert_eq!(fixture.read("out"), capture.expected, "{encoding}");
        }
    }
}
