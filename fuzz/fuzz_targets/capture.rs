//! The capture reader of `l2fwd_gpu`: decompression, record parsing and record rewriting.
#![no_main]
#![allow(dead_code)]

#[path = "../../examples/l2fwd_gpu/src/capture/chunk.rs"]
mod chunk;
#[path = "../../examples/l2fwd_gpu/src/capture/compression.rs"]
mod compression;
#[path = "../../examples/l2fwd_gpu/src/capture/format.rs"]
mod format;
#[path = "../../examples/l2fwd_gpu/src/capture/reader.rs"]
mod reader;
#[path = "../../examples/l2fwd_gpu/src/capture/record.rs"]
mod record;

use std::cell::RefCell;
use std::io::{Cursor, Read};
use std::ops::Range;

use chunk::Chunk;
use reader::{Reader, ReaderConfig};

const PADDING: usize = 128;
/// Bounds the time that a highly compressed input takes.
const MAX_DECOMPRESSED_LEN: u64 = 1 << 18;

thread_local! {
    static CHUNK: RefCell<Chunk<Vec<u8>>> =
        RefCell::new(Chunk::new(vec![0; Reader::chunk_size(PADDING)]));
}

struct Forwarded {
    output: Vec<u8>,
    packet_count: usize,
    is_valid: bool,
}

/// Forwards `input`, which arrives in two reads. `edit` maps a frame's index and range to its new range.
fn forward_capture(
    input: &[u8],
    edit: impl Fn(usize, Range<usize>) -> Option<Range<usize>>,
) -> Forwarded {
    let (first, second) = input.split_at(input.len() / 3);
    let stream = Cursor::new(first.to_vec()).chain(Cursor::new(second.to_vec()));
    let config = ReaderConfig {
        max_packets: u64::MAX,
        padding: PADDING,
        accepts_link_type: |_| true,
    };
    let mut reader = Reader::new(Box::new(stream), config);
    let (mut output, mut packet_count) = (Vec::new(), 0);
    CHUNK.with_borrow_mut(|chunk| {
        loop {
            let result = reader.read_chunk(chunk);
            for index in 0..chunk.frames.len() {
                let range = edit(index, chunk.frames[index].range_for_device());
                packet_count += usize::from(range.is_some());
                chunk.complete_frame(index, range);
            }
            chunk.write_records(0..chunk.len, &mut output).unwrap();
            if !matches!(result, Ok(true)) {
                return Forwarded {
                    output,
                    packet_count,
                    is_valid: result.is_ok(),
                };
            }
        }
    })
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut input = Vec::new();
    let stream = compression::decompress(Box::new(Cursor::new(data.to_vec()))).unwrap();
    // The bytes before a decompression error still reach the parser.
    let _ = stream.take(MAX_DECOMPRESSED_LEN).read_to_end(&mut input);

    // Without edits, the complete records are copied. Only the padding after a frame becomes 0.
    let copy = forward_capture(&input, |_, range| Some(range));
    assert!(copy.output.len() == input.len() || !copy.is_valid);
    assert!(
        copy.output
            .iter()
            .zip(&input)
            .all(|(actual, expected)| actual == expected || *actual == 0)
    );

    // After drops and resizes, the output is valid and has every forwarded packet.
    let edited = forward_capture(&input, |index, Range { start, end }| {
        match (index + input.len() / 4) % 4 {
            0 => None,
            1 => Some(start - 5..end + PADDING),
            2 => Some(end.min(start + 3)..end),
            _ => Some(start..start),
        }
    });
    let reread = forward_capture(&edited.output, |_, range| Some(range));
    assert!(reread.is_valid);
    assert_eq!(reread.packet_count, edited.packet_count);
});
