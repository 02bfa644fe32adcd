//! A backend stream, and the references that keep the buffers of its queued work alive.
//!
//! Retaining a buffer needs no driver call. An event is recorded only periodically, so that a
//! stream which is never synchronized still releases its buffers.

use std::collections::VecDeque;
use std::mem;

use super::resources::{DetachedStreamWork, Resources};
use crate::backend::{Event, Stream};
use crate::memory::Block;
use crate::sys::{Mutex, RwLock};
use crate::{Error, Result};

/// A checkpoint is recorded after this many distinct buffers, or after this many bytes of buffers
/// that only the stream references.
const CHECKPOINT_BLOCK_COUNT: usize = 64;
const CHECKPOINT_BYTES: usize = 4 << 20;

pub(super) struct TrackedStream {
    /// `None` after [`close`](Self::close). A concurrent trim may still reference `self` then.
    stream: RwLock<Option<Box<dyn Stream>>>,
    retained: Mutex<RetainedBlocks>,
}

#[derive(Default)]
struct RetainedBlocks {
    /// Blocks that no checkpoint covers yet.
    pending_blocks: Vec<Block>,
    checkpoints: VecDeque<Checkpoint>,
    /// The size of the staging buffers among `pending_blocks`.
    pending_staging_bytes: usize,
    /// The sum of `staging_bytes` over `checkpoints`.
    recorded_staging_bytes: usize,
}

/// An event in a stream, and the blocks that the work before it uses.
pub(super) struct Checkpoint {
    event: Box<dyn Event>,
    blocks: Vec<Block>,
    /// The size of the staging buffers among `blocks`.
    pub staging_bytes: usize,
}

impl Checkpoint {
    pub fn is_complete(&self) -> bool {
        matches!(self.event.is_complete(), Ok(true) | Err(Error::Faulted(_)))
    }

    pub fn has_dropped_buffers(&self) -> bool {
        count_dropped_bytes(&self.blocks) > 0
    }

    pub fn release(self, resources: &Resources) {
        resources.put_event(self.event);
    }
}

/// The total size of the blocks that have no other reference.
fn count_dropped_bytes(blocks: &[Block]) -> usize {
    let dropped = blocks.iter().filter(|block| !block.is_shared());
    dropped.map(|block| block.span().block_size).sum()
}

impl RetainedBlocks {
    fn record_checkpoint(&mut self, stream: &dyn Stream, resources: &Resources) -> Result<()> {
        let event = resources.take_event()?;
        stream.record(&*event)?;
        let blocks = mem::take(&mut self.pending_blocks);
        let staging_bytes = mem::take(&mut self.pending_staging_bytes);
        self.recorded_staging_bytes += staging_bytes;
        self.checkpoints.push_back(Checkpoint {
            event,
            blocks,
            staging_bytes,
        });
        Ok(())
    }

    fn take_completed_checkpoints(&mut self) -> Vec<Checkpoint> {
        let completed = self
            .checkpoints
            .iter()
            .take_while(|checkpoint| checkpoint.is_complete());
        let completed_count = completed.count();
        let completed: Vec<_> = self.checkpoints.drain(..completed_count).collect();
        for checkpoint in &completed {
            self.recorded_staging_bytes -= checkpoint.staging_bytes;
        }
        completed
    }

    fn staging_bytes(&self) -> usize {
        self.pending_staging_bytes + self.recorded_staging_bytes
    }

    fn into_blocks(self) -> impl Iterator<Item = Block> {
        let recorded = self
            .checkpoints
            .into_iter()
            .flat_map(|checkpoint| checkpoint.blocks);
        recorded.chain(self.pending_blocks)
    }
}

impl TrackedStream {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream: RwLock::new(Some(stream)),
            retained: Mutex::default(),
        }
    }

    #[inline]
    pub fn with_stream<T>(&self, operation: impl FnOnce(&dyn Stream) -> Result<T>) -> Result<T> {
        match self.stream.read().as_deref() {
            Some(stream) => operation(stream),
            None => Err(Error::InvalidArgument("the stream is closed".into())),
        }
    }

    /// Retains `blocks` until all work that is now in the stream has completed.
    #[inline]
    pub fn retain_blocks<'a>(
        &self,
        resources: &Resources,
        blocks: impl IntoIterator<Item = &'a Block>,
    ) {
        let mut retained = self.retained.lock();
        let pending_blocks = &mut retained.pending_blocks;
        for block in blocks {
            let is_same = |pending: &Block| pending.address() == block.address();
            if !pending_blocks.iter().any(is_same) {
                pending_blocks.push(block.clone());
            }
        }
        if pending_blocks.len() >= CHECKPOINT_BLOCK_COUNT
            || count_dropped_bytes(pending_blocks) >= CHECKPOINT_BYTES
        {
            drop(retained);
            self.release_completed_blocks(resources);
        }
    }

    /// Counts `block`, which the next queued copy retains, as a staging buffer.
    pub fn add_staging_block(&self, block: &Block) {
        self.retained.lock().pending_staging_bytes += block.span().block_size;
    }

    /// The total size of the staging buffers that the stream retains.
    pub fn staging_bytes(&self) -> usize {
        self.retained.lock().staging_bytes()
    }

    /// Records a checkpoint for the pending blocks, and releases the blocks of completed work.
    pub fn release_completed_blocks(&self, resources: &Resources) {
        let completed = self.with_stream(|stream| {
            let mut retained = self.retained.lock();
            if !retained.pending_blocks.is_empty() {
                // After an error the blocks stay pending, and the next checkpoint covers them.
                let _ = retained.record_checkpoint(stream, resources);
            }
            Ok(retained.take_completed_checkpoints())
        });
        for checkpoint in completed.into_iter().flatten() {
            checkpoint.release(resources);
        }
    }

    /// Whether a checkpoint retains a buffer that its owner has dropped.
    pub fn has_dropped_buffers(&self) -> bool {
        let retained = self.retained.lock();
        retained
            .checkpoints
            .iter()
            .any(Checkpoint::has_dropped_buffers)
    }

    /// Calls `check_idle`. If it returns true, releases the blocks retained before the call.
    #[inline]
    pub fn release_if_idle(
        &self,
        resources: &Resources,
        check_idle: impl FnOnce(&dyn Stream) -> Result<bool>,
    ) -> Result<bool> {
        let mut earlier = mem::take(&mut *self.retained.lock());
        let result = self.with_stream(check_idle);
        if matches!(result, Ok(true) | Err(Error::Faulted(_))) {
            for checkpoint in earlier.checkpoints {
                checkpoint.release(resources);
            }
        } else {
            let mut retained = self.retained.lock();
            earlier.checkpoints.append(&mut retained.checkpoints);
            retained.checkpoints = earlier.checkpoints;
            retained.pending_blocks.append(&mut earlier.pending_blocks);
            retained.pending_staging_bytes += earlier.pending_staging_bytes;
            retained.recorded_staging_bytes += earlier.recorded_staging_bytes;
        }
        result
    }

    /// Transfers the incomplete work to `resources`, and the stream too unless it is borrowed.
    pub fn close(&self, resources: &Resources, is_borrowed: bool) {
        let Some(stream) = self.stream.write().take() else {
            return;
        };
        let retained = mem::take(&mut *self.retained.lock());
        let staging_bytes = retained.staging_bytes();
        let blocks: Vec<_> = retained.into_blocks().collect();
        if is_borrowed && blocks.is_empty() {
            return;
        }
        match stream.is_idle() {
            Ok(true) if !is_borrowed => resources.put_stream(stream),
            Ok(true) | Err(Error::Faulted(_)) => {}
            _ => match resources.take_event() {
                Ok(event) if stream.record(&*event).is_ok() => {
                    resources.add_detached_work(DetachedStreamWork {
                        checkpoint: Checkpoint {
                            event,
                            blocks,
                            staging_bytes,
                        },
                        stream: (!is_borrowed).then_some(stream),
                    });
                }
                // Without an event, the completion of the work cannot be detected.
                _ => mem::forget(blocks),
            },
        }
    }
}
