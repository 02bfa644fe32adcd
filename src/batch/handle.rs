//! The handle through which a stream uses one array of a gather.

use std::fmt;
use std::sync::Arc;

use gpudev_kernel::batch::Summary;

use super::gather::Shared;
use crate::compute::Place;
use crate::{Result, Stream};

/// One array of a [`Gather`](super::Gather), reserved for the stream that requested it. Dropping it
/// releases the array after the work already queued on that stream, and does not block.
pub struct Batch {
    shared: Arc<Shared>,
    stream: Stream,
    number: u64,
    is_held: bool,
}

/// The sequence number and payload count of a completed batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchSummary {
    /// The sequence number of index 0, or `None` if the batch timed out before any packet arrived.
    pub first: Option<u64>,
    /// The number of payloads that arrived.
    pub present: usize,
    /// Whether its sequence numbers are discontinuous with those of the last batch that had any.
    pub is_restart: bool,
}

impl Batch {
    pub(super) fn new(shared: Arc<Shared>, stream: Stream, number: u64) -> Self {
        Self {
            shared,
            stream,
            number,
            is_held: true,
        }
    }

    /// The number of batches that the gather returned before this one.
    pub fn number(&self) -> u64 {
        self.number
    }

    fn array_index(&self) -> usize {
        self.shared.array_index(self.number)
    }

    /// The payloads, contiguous from a 256-byte-aligned address. Missing payloads are zero-filled.
    /// Work on the stream may modify them.
    pub fn data(&self) -> Place<'_> {
        let layout = &self.shared.layout;
        let start = self
            .shared
            .memory
            .at(layout.data_offset(self.array_index()));
        start.take(layout.config.batch_size())
    }

    /// Little-endian 32-bit words, in which bit `i % 32` of word `i / 32` is set if payload `i`
    /// arrived.
    pub fn bitmap(&self) -> Place<'_> {
        let layout = &self.shared.layout;
        let start = self
            .shared
            .memory
            .at(layout.bitmap_offset(self.array_index()));
        start.take(layout.bitmap_size())
    }

    /// The summary, for kernels: `struct { uint64_t first; uint32_t present, flags; }`. Flag 1
    /// says that `first` is valid, and flag 2 marks a restart.
    pub fn raw_summary(&self) -> Place<'_> {
        let start =
            (self.shared.memory).at(self.shared.layout.array_state_offset(self.array_index()));
        start.take(size_of::<Summary>())
    }

    /// Whether the batch is complete. Does not block.
    pub fn is_ready(&self) -> Result<bool> {
        self.shared.arrays[self.array_index()]
            .finalized
            .is_complete()
    }

    /// Blocks this thread until the batch is complete, and returns its summary.
    pub fn summary(&self) -> Result<BatchSummary> {
        self.shared.arrays[self.array_index()]
            .finalized
            .synchronize()?;
        let mut bytes = [0; size_of::<Summary>()];
        self.stream.device().read(self.raw_summary(), &mut bytes)?;
        let words = u128::from_le_bytes(bytes);
        let (first, present, flags) = (words as u64, (words >> 64) as u32, (words >> 96) as u32);
        Ok(BatchSummary {
            first: (flags & Summary::NUMBERED != 0).then_some(first),
            present: present as usize,
            is_restart: flags & Summary::RESTARTED != 0,
        })
    }

    /// Releases the array, as dropping the batch does, but returns any error.
    pub fn give_back(mut self) -> Result<()> {
        self.is_held = false;
        self.shared.release_array(&self.stream, self.number)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if self.is_held {
            // The next call of `Gather::next` reports any error.
            let _ = self.shared.release_array(&self.stream, self.number);
        }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batch").field(&self.number).finish()
    }
}
