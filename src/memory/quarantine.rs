//! Deferred reclamation of freed memory that GPU work queued before the free may still access.

use std::any::Any;
use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::arena::ArenaBlock;
use crate::Result;
use crate::backend::{Backend, Event};
use crate::sys::{Backoff, Mutex};

/// One event covers this many freed blocks, or this many bytes.
const BATCH_BLOCK_COUNT: usize = 256;
const BATCH_BYTES: usize = 4 << 20;

/// How long a free may block in order to release memory to the driver.
const FREE_TIMEOUT: Duration = Duration::from_millis(20);

/// An object whose destructor waits for every running kernel.
struct DeferredDrop {
    _object: Box<dyn Any + Send>,
    size: usize,
}

pub(super) struct Quarantine {
    backend: Arc<dyn Backend>,
    state: Mutex<State>,
    total_bytes: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Freed blocks that no event covers yet.
    pending_blocks: Vec<ArenaBlock>,
    pending_bytes: usize,
    batches: VecDeque<FreedBatch>,
    /// Dropped only immediately after a new event has completed. An older event does not cover a
    /// kernel that was launched later, and that kernel may never exit.
    deferred_drops: Vec<DeferredDrop>,
}

/// Blocks that can be reused when `event` completes.
struct FreedBatch {
    event: Arc<dyn Event>,
    record_time: Instant,
    blocks: Vec<ArenaBlock>,
}

impl Quarantine {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            backend,
            state: Mutex::default(),
            total_bytes: AtomicUsize::new(0),
        }
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes.load(Relaxed)
    }

    pub fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.pending_blocks.is_empty()
            && state.batches.is_empty()
            && state.deferred_drops.is_empty()
    }

    /// Returns true if the batch is full, and the caller should call
    /// [`record_pending_frees`](Self::record_pending_frees).
    pub fn defer_free(&self, block: ArenaBlock) -> bool {
        let size = block.span().block_size;
        self.total_bytes.fetch_add(size, Relaxed);
        let mut state = self.state.lock();
        state.pending_blocks.push(block);
        state.pending_bytes += size;
        state.pending_blocks.len() >= BATCH_BLOCK_COUNT || state.pending_bytes >= BATCH_BYTES
    }

    pub fn defer_drop(&self, object: Box<dyn Any + Send>, size: usize) {
        self.total_bytes.fetch_add(size, Relaxed);
        let deferred = DeferredDrop {
            _object: object,
            size,
        };
        self.state.lock().deferred_drops.push(deferred);
    }

    pub fn has_deferred_drops(&self) -> bool {
        !self.state.lock().deferred_drops.is_empty()
    }

    /// Records an event that covers the pending blocks, if there are any.
    pub fn record_pending_frees(&self) -> Result<()> {
        let has_pending_blocks = !self.state.lock().pending_blocks.is_empty();
        if has_pending_blocks {
            self.record_event().map(drop)
        } else {
            Ok(())
        }
    }

    fn record_event(&self) -> Result<Arc<dyn Event>> {
        let (blocks, bytes) = {
            let mut state = self.state.lock();
            (
                mem::take(&mut state.pending_blocks),
                mem::take(&mut state.pending_bytes),
            )
        };
        // Outside the lock, because drivers older than CUDA 12.5 block here.
        let result = self
            .backend
            .record_context_event()
            .map(Arc::<dyn Event>::from);
        let mut state = self.state.lock();
        match &result {
            // One outstanding event is enough for `get_free_timeout` to detect a long kernel.
            Ok(_) if blocks.is_empty() && !state.batches.is_empty() => {}
            Ok(event) => state.batches.push_back(FreedBatch {
                event: event.clone(),
                record_time: Instant::now(),
                blocks,
            }),
            Err(_) => {
                state.pending_blocks.extend(blocks);
                state.pending_bytes += bytes;
            }
        }
        result
    }

    /// Removes the blocks whose event has completed. It does not wait.
    pub fn take_completed_blocks(&self) -> Vec<ArenaBlock> {
        let mut blocks = Vec::new();
        let mut state = self.state.lock();
        let is_complete = |batch: &FreedBatch| batch.event.is_complete() == Ok(true);
        while state.batches.front().is_some_and(is_complete)
            && let Some(batch) = state.batches.pop_front()
        {
            blocks.extend(batch.blocks);
        }
        let bytes = blocks.iter().map(|block| block.span().block_size).sum();
        self.total_bytes.fetch_sub(bytes, Relaxed);
        blocks
    }

    /// Waits for all work queued so far, passes the completed blocks to `recycle_blocks`, and runs
    /// the deferred drops. Returns false if `timeout` expired first.
    pub fn wait_and_reclaim(
        &self,
        timeout: Duration,
        recycle_blocks: impl FnOnce(Vec<ArenaBlock>),
    ) -> Result<bool> {
        let _preemption = self.backend.leases().request_preemption();
        let event = self.record_event()?;
        let mut backoff = Backoff::new(timeout);
        while !event.is_complete()? {
            if !backoff.pause() {
                return Ok(false);
            }
        }
        recycle_blocks(self.take_completed_blocks());
        let deferred_drops = mem::take(&mut self.state.lock().deferred_drops);
        let bytes = deferred_drops.iter().map(|deferred| deferred.size).sum();
        self.total_bytes.fetch_sub(bytes, Relaxed);
        Ok(true)
    }

    /// How long a free should wait for the device, or `None` if a long kernel is running.
    pub fn get_free_timeout(&self) -> Option<Duration> {
        let state = self.state.lock();
        let is_long_kernel_running = state
            .batches
            .front()
            .is_some_and(|batch| batch.record_time.elapsed() >= FREE_TIMEOUT);
        (!is_long_kernel_running).then_some(FREE_TIMEOUT)
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        // GPU work may still access the remaining memory, so it must be leaked.
        let state = self.state.get_mut();
        mem::forget(mem::take(&mut state.pending_blocks));
        for batch in state.batches.drain(..) {
            mem::forget(batch.blocks);
        }
        mem::forget(mem::take(&mut state.deferred_drops));
    }
}
