//! Compressed input.

use std::io::Write;

use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use crate::common::assert_rejected;
use crate::common::captures::Capture;
use crate::{Fixture, assert_output, build_mixed_pcapng, build_random_frames, compress_gzip};

const SKIPPABLE_FRAME: &[u8] = b"\x5a\x2a\x4d\x18\x03\0\0\0abc";

fn compress_zstd(bytes: &[u8]) -> Vec<u8> {
    compress_to_vec(bytes, CompressionLevel::Fastest)
}

fn compress_lz4(bytes: &[u8]) -> Vec<u8> {
    let info = FrameInfo::new()
        .block_size(BlockSize::Max64KB)
        .content_checksum(true);
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn gzip_is_detected_by_content_and_may_have_several_members() {
    let capture = build_mixed_pcapng();
    let (first, second) = capture.input.split_at(3);
    assert_output(
        &[compress_gzip(first), compress_gzip(second)].concat(),
        "",
        &capture.expected,
    );
}

#[test]
fn truncated_gzip_gives_its_complete_packets_and_an_error() {
    let capture = Capture::from_frames(&build_random_frames([1000; 100]));
    let compressed = compress_gzip(&capture.input);
    let fixture = Fixture::new(&compressed[..compressed.len() - 500]);
    assert_rejected(&fixture.run(""), "cut off");
    assert!(fixture.read("out") == capture.expected[..24 + 99 * 1016]);
}

#[test]
fn zstd_and_lz4_may_have_several_frames_and_skippable_frames() {
    let capture = build_mixed_pcapng();
    let (first, second) = capture.input.split_at(3);
    for compress in [compress_zstd, compress_lz4] {
        assert_output(&compress(&capture.input), "", &capture.expected);
        let frames = [compress(first), compress(&[]), compress(second), Vec::new()];
        assert_output(&frames.concat(), "", &capture.expected);
        let input = [SKIPPABLE_FRAME, &frames.join(SKIPPABLE_FRAME)].concat();
        assert_output(&input, "", &capture.expected);
    }
}

#[test]
fn truncated_zstd_and_lz4_give_their_complete_blocks_and_an_error() {
    let capture = Capture::from_frames(&build_random_frames([1000; 300]));
    for compress in [compress_zstd, compress_lz4] {
        let compressed = compress(&capture.input);
        // Two Zstandard blocks of 128 KiB, or four LZ4 blocks of 64 KiB, hold 257 records.
        for (missing_len, expected_count) in [(2, 300), (500, 257)] {
            let fixture = Fixture::new(&compressed[..compressed.len() - missing_len]);
            assert_rejected(&fixture.run(""), "cut off");
            let output = fixture.read("out");
            assert_eq!(output.len(), 24 + expected_count * 1016);
            assert!(capture.expected.starts_with(&output));
        }
    }
}

#[test]
fn corrupt_zstd_and_lz4_are_rejected() {
    let capture = Capture::from_frames(&build_random_frames([1000]));
    for compress in [compress_zstd, compress_lz4] {
        let mut compressed = compress(&capture.input);
        let trailing_text = Fixture::new(&[&compressed[..], b"text"].concat());
        assert_rejected(&trailing_text.run(""), "followed by \"text\"");
        compressed[500] ^= 1;
        assert_rejected(&Fixture::new(&compressed).run(""), "hecksum");
    }
}

#[test]
fn unsupported_compression_is_named() {
    assert_rejected(&Fixture::new(b"\xfd7zXZ\0\0\x04").run(""), "xzcat");
    assert_rejected(&Fixture::new(b"BZh91AY&SY").run(""), "bzcat");
}
