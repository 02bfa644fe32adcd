//! The thread that fills chunks.

use std::fmt;
use std::io::ErrorKind;
use std::ops::DerefMut;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Context, Result, anyhow, bail};

use super::chunk::{Chunk, Frame};
use super::compression::ByteStream;
use super::format::{MAX_RECORD, Next, Parser};
use super::record::{Layout, compute_crc};

/// Little enough to stay in the cache until it is written. Only a longer record fills more.
const READ_SIZE: usize = 1 << 20;
const SHORTEST_RECORD: usize = 16;
/// The widest load of a GPU thread.
const ALIGNMENT: usize = 16;

/// The input has ended where it should not.
#[derive(Debug)]
pub enum CutOff {
    InRecord(usize),
    InCompressedStream,
}

impl fmt::Display for CutOff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InRecord(bytes) => write!(f, "it is cut off, {bytes} bytes into a record"),
            Self::InCompressedStream => f.write_str("its compressed stream is cut off"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct ReaderConfig {
    pub max_packets: u64,
    /// The headroom, and the tailroom, of each frame. Unless it is 0, frames are copied.
    pub padding: usize,
    /// Whether packets of a link type go to the packet function.
    pub accepts_link_type: fn(u16) -> bool,
}

pub struct Reader {
    input: ByteStream,
    config: ReaderConfig,
    parser: Parser,
    /// The start of a record that did not end in the last chunk.
    carried: Vec<u8>,
    packets: u64,
}

impl Reader {
    pub fn new(input: ByteStream, config: ReaderConfig) -> Self {
        Self {
            input,
            config,
            parser: Parser::default(),
            carried: Vec::new(),
            packets: 0,
        }
    }

    /// A chunk holds one long record, or one read of short ones and the copies of their frames.
    pub fn chunk_size(padding: usize) -> usize {
        match padding {
            0 => MAX_RECORD,
            _ => MAX_RECORD + READ_SIZE + READ_SIZE / SHORTEST_RECORD * (2 * padding + ALIGNMENT),
        }
    }

    /// An error follows the chunk that holds the last whole records.
    pub fn run<B: DerefMut<Target = [u8]>>(
        mut self,
        name: &str,
        empty: Receiver<Chunk<B>>,
        filled: &Sender<Result<Chunk<B>>>,
    ) {
        for mut chunk in empty {
            // A closed channel means the end of the input, so a decoder's panic must become an error.
            let more = catch_unwind(AssertUnwindSafe(|| self.read_chunk(&mut chunk)))
                .unwrap_or_else(|_| Err(anyhow!("the reader panicked")))
                .with_context(|| {
                    format!("cannot read {name} after {} whole packets", self.packets)
                });
            match (filled.send(Ok(chunk)), more) {
                (Ok(()), Ok(true)) => {}
                (_, Err(error)) => return drop(filled.send(Err(error))),
                _ => return,
            }
        }
    }

    /// Returns whether more records may follow. After an error, `chunk` holds those before it.
    pub fn read_chunk(&mut self, chunk: &mut Chunk<impl DerefMut<Target = [u8]>>) -> Result<bool> {
        chunk.clear();
        let result = self.fill(chunk);
        if self.config.padding > 0 {
            self.spread(chunk);
        }
        result
    }

    /// Returns as soon as there is a whole record, so that a slow pipe delays no packet. Says
    /// whether more may follow.
    fn fill(&mut self, chunk: &mut Chunk<impl DerefMut<Target = [u8]>>) -> Result<bool> {
        let mut end = self.carried.len();
        chunk.bytes[..end].copy_from_slice(&self.carried);
        let mut needed = end + 1;
        while chunk.len == 0 {
            match self
                .input
                .read(&mut chunk.bytes[end..needed.max(READ_SIZE)])
            {
                Ok(0) if end == 0 => return Ok(false),
                Ok(0) => bail!(CutOff::InRecord(end)),
                Ok(size) => end += size,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    bail!(CutOff::InCompressedStream)
                }
                Err(error) => bail!(error),
            }
            match self.index(chunk, end)? {
                Some(size) => needed = size,
                None => return Ok(false),
            }
        }
        self.carried.clear();
        self.carried.extend_from_slice(&chunk.bytes[chunk.len..end]);
        Ok(true)
    }

    /// Copies the frames to after the records, with headroom and tailroom around each.
    fn spread(&self, chunk: &mut Chunk<impl DerefMut<Target = [u8]>>) {
        let (mut free, padding) = (chunk.len, self.config.padding);
        for frame in &mut chunk.frames {
            let start = (free + padding).next_multiple_of(ALIGNMENT);
            chunk.bytes.copy_within(frame.range_in_record(), start);
            frame.start = start as u32;
            free = frame.range_for_device().end + padding;
        }
    }

    /// Adds the whole records before `end` to the chunk. Returns how many bytes the next one
    /// needs, unless enough packets have been read.
    fn index(
        &mut self,
        chunk: &mut Chunk<impl DerefMut<Target = [u8]>>,
        end: usize,
    ) -> Result<Option<usize>> {
        while self.packets < self.config.max_packets {
            chunk.len += match self.parser.next(&chunk.bytes[chunk.len..end])? {
                Next::Incomplete(size) => return Ok(Some(size)),
                Next::Other(size) => size,
                Next::Section(header) => {
                    chunk.sections.push((chunk.len, header));
                    header.block_len
                }
                Next::Packet(size, layout) => {
                    self.add_packet(chunk, size, layout);
                    size
                }
            };
        }
        Ok(None)
    }

    /// Adds the record of `size` bytes at the end of the chunk's indexed records.
    #[inline]
    fn add_packet(
        &mut self,
        chunk: &mut Chunk<impl DerefMut<Target = [u8]>>,
        size: usize,
        layout: Layout,
    ) {
        self.packets += 1;
        if !(self.config.accepts_link_type)(layout.interface.link_type) {
            chunk.bypassed.0 += 1;
            chunk.bypassed.1 += layout.frame_range().len();
            return;
        }
        let input_crc = match layout.has_crc() {
            true => compute_crc(&chunk.bytes[chunk.len..][layout.frame_range()]),
            false => 0,
        };
        chunk.frames.push(Frame {
            record: chunk.len as u32..(chunk.len + size) as u32,
            layout,
            start: (chunk.len + layout.frame_range().start) as u32,
            input_crc,
        });
    }
}
