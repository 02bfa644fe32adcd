//! Captures. The stream passes through a few chunks of pinned memory: one thread reads into
//! them, the device works on the frames where they lie, and another thread writes them out.

mod chunk;
mod compression;
mod files;
mod format;
mod reader;
mod record;
mod replacement;
mod writer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use gpudev::kernel::functions::CaptureInfo;
use gpudev::{Device, Packet};

use chunk::Chunk;
pub use files::{Input, Output, is_standard_output};
pub use reader::CutOff;
use reader::{Reader, ReaderConfig};
use record::{LINKTYPE_ETHERNET, Layout};
use replacement::Replacement;

use crate::forward::Port;
use crate::region::PinnedBytes;
use crate::report::print_message;
use crate::stats::Counts;

/// One for each of the three threads, and one to spare.
const CHUNKS: usize = 4;
/// The headroom, and the tailroom, for a function that may resize frames.
const PADDING: usize = 128;

type PinnedChunk = Chunk<PinnedBytes>;

#[derive(Clone, Copy)]
pub struct CaptureConfig {
    pub max_packets: u64,
    /// Whether the function may resize frames. It then gets copies, with headroom and tailroom.
    pub may_resize: bool,
    /// Whether the function may drop packets, or a limit may end the run before the input ends.
    pub may_omit_packets: bool,
    /// Whether the function reads each packet's word as a [`CaptureInfo`].
    pub needs_capture_info: bool,
}

/// Decides, after the queue has exited, whether a capture run is complete.
pub struct Completion {
    is_pipe: bool,
    has_stopped_early: Arc<AtomicBool>,
    replacement: Option<Replacement>,
}

impl Completion {
    /// Whether a signal may have cost packets. Ctrl-C also terminates a pipe's writer, so the end
    /// of a pipe does not show that the writer had sent everything.
    pub fn is_interrupted(&self, is_signalled: bool) -> bool {
        is_signalled && (self.is_pipe || self.has_stopped_early.load(Ordering::Relaxed))
    }

    /// Replaces an existing output file if the run is complete, and returns the final result.
    pub fn finish(self, mut result: Result<()>, is_signalled: bool) -> Result<()> {
        // A signal is the normal way to end a pipeline from tcpdump, unless a file is at stake.
        if self.is_interrupted(is_signalled) && (!self.is_pipe || self.replacement.is_some()) {
            result = result.and(Err(anyhow!(
                "interrupted by a signal: the run is incomplete"
            )));
        }
        match (self.replacement, result) {
            (None, result) => result,
            (Some(replacement), Ok(())) => replacement.commit(),
            // Packets from a pipe cannot be read again, so their output is kept.
            (Some(replacement), Err(error)) => Err(replacement.abandon(error, self.is_pipe)),
        }
    }
}

/// A capture as a source and sink of packets.
pub struct Capture {
    /// `None` once the input has ended, or is no longer wanted.
    from_reader: Option<Receiver<Result<PinnedChunk>>>,
    to_writer: Option<Sender<PinnedChunk>>,
    writer: Option<JoinHandle<Result<u64>>>,
    /// Oldest first.
    chunks: VecDeque<PinnedChunk>,
    /// The chunk and frame that go to the ring next.
    next: (usize, usize),
    /// How many frames of the oldest chunk have come back.
    returned: usize,
    /// The headroom, and the tailroom, of each frame.
    padding: usize,
    needs_capture_info: bool,
    has_stopped_early: Arc<AtomicBool>,
    /// Held back until all that came before it is written.
    input_error: Option<anyhow::Error>,
}

impl Capture {
    pub fn open(
        device: &Device,
        input: Input,
        mut output: Option<Output>,
        config: CaptureConfig,
    ) -> Result<(Self, Completion)> {
        let padding = if config.may_resize { PADDING } else { 0 };
        let (to_reader, empty) = mpsc::channel();
        for _ in 0..CHUNKS {
            let bytes = PinnedBytes::allocate_pinned(device, Reader::chunk_size(padding))?;
            to_reader
                .send(Chunk::new(bytes))
                .expect("the receiver is in scope");
        }
        let completion = Completion {
            is_pipe: input.is_pipe(),
            has_stopped_early: Arc::default(),
            replacement: output
                .as_mut()
                .map_or(Ok(None), Output::redirect_to_temporary)?,
        };
        let reader_config = ReaderConfig {
            max_packets: config.max_packets,
            padding,
            accepts_link_type: match config.needs_capture_info {
                true => |link_type| {
                    CaptureInfo {
                        link_type,
                        is_truncated: false,
                    }
                    .is_supported()
                },
                false => |link_type| link_type == LINKTYPE_ETHERNET,
            },
        };
        let may_change_length = config.may_resize || config.may_omit_packets;
        let (filled, from_reader) = mpsc::channel();
        let (to_writer, finished) = mpsc::channel();
        let named = |name: &str| thread::Builder::new().name(name.into());
        // Never joined: it may be blocked on an idle pipe.
        named("read").spawn(move || {
            Reader::new(input.bytes, reader_config).run(&input.name, empty, &filled)
        })?;
        let writer = named("write")
            .spawn(move || writer::run(output, may_change_length, &finished, &to_reader))?;
        let mut capture = Self {
            from_reader: Some(from_reader),
            to_writer: Some(to_writer),
            writer: Some(writer),
            chunks: VecDeque::new(),
            next: (0, 0),
            returned: 0,
            padding,
            needs_capture_info: config.needs_capture_info,
            has_stopped_early: completion.has_stopped_early.clone(),
            input_error: None,
        };
        // The file header has been read already. With it, even a run that stops at once is valid.
        capture.fetch(Duration::MAX);
        Ok((capture, completion))
    }

    /// Takes one chunk from the reader, and says whether there was one.
    fn fetch(&mut self, timeout: Duration) -> bool {
        let Some(reader) = &self.from_reader else {
            return false;
        };
        match reader.recv_timeout(timeout) {
            Ok(Ok(chunk)) => self.chunks.push_back(chunk),
            Ok(Err(error)) => self.input_error = Some(error),
            Err(RecvTimeoutError::Timeout) => return false,
            Err(RecvTimeoutError::Disconnected) => self.from_reader = None,
        }
        self.from_reader.is_some()
    }

    /// Passes on the chunks whose frames are all back.
    fn retire(&mut self, counts: &mut Counts) {
        while self
            .chunks
            .front()
            .is_some_and(|chunk| chunk.frames.len() == self.returned)
            && let Some(chunk) = self.chunks.pop_front()
        {
            let (packets, bytes) = chunk.bypassed;
            counts.received += packets as u64;
            counts.bypassed += packets as u64;
            counts.add_forwarded(packets, bytes);
            self.returned = 0;
            self.next = match self.next {
                (0, _) => (0, 0),
                (chunk, frame) => (chunk - 1, frame),
            };
            // If the writer has failed, `flush` says why.
            if let Some(writer) = &self.to_writer {
                let _ = writer.send(chunk);
            }
        }
    }
}

impl Port for Capture {
    fn receive(
        &mut self,
        burst: &mut Vec<Packet>,
        max_count: usize,
        counts: &mut Counts,
    ) -> Result<usize> {
        while burst.len() < max_count {
            let (index, frame) = self.next;
            let Some(chunk) = self.chunks.get_mut(index) else {
                if self.fetch(Duration::ZERO) {
                    continue;
                }
                break;
            };
            let frames = &chunk.frames[frame..];
            let frames = &frames[..frames.len().min(max_count - burst.len())];
            let (region, start) = (chunk.bytes.region(), burst.len());
            // SAFETY: frames do not overlap, and the chunk is not accessed until all are collected.
            #[allow(unsafe_code)]
            burst.extend(frames.iter().map(|frame| unsafe {
                region.make_packet(frame.range_for_device(), self.padding, self.padding)
            }));
            if self.needs_capture_info {
                for (packet, frame) in burst[start..].iter_mut().zip(frames) {
                    packet.set_word(encode_capture_info(&frame.layout));
                }
            }
            self.next = match frame + frames.len() {
                end if end == chunk.frames.len() => (index + 1, 0),
                frame => (index, frame),
            };
        }
        self.retire(counts);
        Ok(burst.len())
    }

    fn transmit(&mut self, packets: &mut Vec<Packet>, counts: &mut Counts) -> Result<()> {
        for packet in packets.drain(..) {
            let (chunk, frame) = (&mut self.chunks[0], self.returned);
            let bytes = counts
                .check_verdict(packet.verdict())
                .then(|| chunk.bytes.region().get_range(&packet));
            if let Some(bytes) = &bytes {
                counts.add_forwarded(1, bytes.len());
            }
            chunk.complete_frame(frame, bytes);
            self.returned += 1;
            if self.returned == chunk.frames.len() {
                self.retire(counts);
            }
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.fetch(timeout);
        let has_failed = self.writer.as_ref().is_some_and(JoinHandle::is_finished);
        Ok(self.from_reader.is_some() && !has_failed)
    }

    fn stop(&mut self) -> u64 {
        while self.fetch(Duration::ZERO) {}
        if self.from_reader.take().is_some() {
            self.has_stopped_early.store(true, Ordering::Relaxed);
            print_message("stopping before the end of the input");
        }
        u64::MAX
    }

    fn flush(&mut self, counts: &mut Counts) -> Result<()> {
        self.to_writer = None;
        if let Some(writer) = self.writer.take() {
            counts.truncated += writer
                .join()
                .map_err(|_| anyhow!("the writer panicked"))??;
        }
        self.input_error.take().map_or(Ok(()), Err)
    }
}

fn encode_capture_info(layout: &Layout) -> u32 {
    let info = CaptureInfo {
        link_type: layout.interface.link_type,
        is_truncated: layout.is_truncated(),
    };
    info.to_word()
}
