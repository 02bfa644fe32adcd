//! An owned range of memory that a device can access.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::Kind;
use super::allocator::ThreadCache;
use super::arena::ArenaBlock;
use super::registration::PinnedRange;
use super::registry::Span;
use crate::error::require;
use crate::{DeviceId, Result};

/// An owned allocation that a device can access, similar to a `Box<[u8]>`. It provides no slices,
/// because the device may be writing to it: use [`map`](Self::map) or a copy.
///
/// Dropping it is always safe. Work that this library has queued keeps the memory alive. Once
/// [`address`](Self::address) has been called, the memory is not reused until all GPU work queued
/// before the drop has completed.
///
/// ```
/// let device = gpudev::Device::open(gpudev::Selector::Cpu)?;
/// let buffer = device.alloc(1024)?;
/// device.write(buffer.at(16), b"payload")?;
///
/// let mut bytes = [0; 7];
/// device.read(buffer.at(16), &mut bytes)?;
/// assert_eq!(&bytes, b"payload");
/// assert_eq!(buffer.address() % 256, 0);
/// # Ok::<(), gpudev::Error>(())
/// ```
pub struct Buffer {
    /// For registered memory. It is unpinned when the buffer is dropped, even if `block` is shared.
    pub(super) pinned_range: Option<Box<PinnedRange>>,
    block: Block,
    size: usize,
}

impl Buffer {
    #[inline]
    pub(super) fn new(arena_block: ArenaBlock, cache: Arc<ThreadCache>, size: usize) -> Self {
        let state = arena_block.state();
        state.size.store(size, Relaxed);
        state.reference_count.store(1, Relaxed);
        state.has_address_escaped.store(false, Relaxed);
        Self {
            pinned_range: None,
            block: Block(ManuallyDrop::new((arena_block, cache))),
            size,
        }
    }

    /// The requested size, in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// How its memory was obtained.
    pub fn kind(&self) -> Kind {
        self.block.span().kind
    }

    /// The device that created it.
    pub fn owner(&self) -> DeviceId {
        self.block.span().owner.device
    }

    /// The device address of the first byte, for a kernel, a NIC or another library.
    #[inline]
    pub fn address(&self) -> u64 {
        self.block.mark_address_escaped();
        self.block.address()
    }

    /// The underlying block. A clone of it prevents the memory from being reused.
    #[inline]
    pub(crate) fn block(&self) -> &Block {
        &self.block
    }

    /// Rejects a range that is not within the buffer.
    #[inline]
    pub(crate) fn check_range(&self, offset: usize, size: usize) -> Result<()> {
        check_range(offset, size, self.size)
    }
}

#[inline]
pub(crate) fn check_range(offset: usize, size: usize, limit: usize) -> Result<()> {
    require!(
        offset <= limit && size <= limit - offset,
        "{size} bytes at offset {offset} do not fit in {limit} bytes"
    );
    Ok(())
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(pinned_range) = self.pinned_range.take() {
            pinned_range.unpin(&self.block.0.1.heap, self.block.is_shared());
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Buffer({:?}, {} bytes at {:#x})",
            self.kind(),
            self.size,
            self.block.address()
        )
    }
}

/// A counted reference to an allocated block, similar to an `Arc`. The count is stored in the
/// arena's block table, so creating a buffer needs no heap allocation.
pub(crate) struct Block(ManuallyDrop<(ArenaBlock, Arc<ThreadCache>)>);

impl Block {
    #[inline]
    pub(super) fn arena_block(&self) -> &ArenaBlock {
        &self.0.0
    }

    #[inline]
    pub fn span(&self) -> &Span {
        self.arena_block().span()
    }

    /// The device address. The caller must hold a reference until its work on the block completes.
    #[inline]
    pub fn address(&self) -> u64 {
        self.arena_block().address()
    }

    /// Records that untracked GPU work may use the block, so that it is quarantined when freed.
    #[inline]
    pub fn mark_address_escaped(&self) {
        self.arena_block()
            .state()
            .has_address_escaped
            .store(true, Relaxed);
    }

    /// Reverts [`mark_address_escaped`](Self::mark_address_escaped). All untracked work on the
    /// block must complete before its last reference is dropped.
    pub fn clear_address_escaped(&self) {
        self.arena_block()
            .state()
            .has_address_escaped
            .store(false, Relaxed);
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.arena_block().state().reference_count.load(Acquire) > 1
    }

    /// Fails in a forked child, where the driver's mappings may be absent.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.0.1.heap.process.check()
    }

    /// Drops an object whose destructor waits for every kernel, such as a module. While a long
    /// kernel runs, the drop is deferred to the next trim or release of memory to the driver.
    pub fn drop_when_idle(&self, object: impl std::any::Any + Send) {
        match self.check_process() {
            Ok(()) => self.0.1.heap.drop_when_idle(Box::new(object)),
            Err(_) => std::mem::forget(object),
        }
    }

    /// The CPU address, which is valid while the block is referenced.
    pub fn map(&self) -> Result<*mut u8> {
        self.check_process()?;
        Ok(self
            .arena_block()
            .arena
            .memory
            .map()?
            .wrapping_add(self.arena_block().offset()))
    }
}

impl Clone for Block {
    fn clone(&self) -> Self {
        if self
            .arena_block()
            .state()
            .reference_count
            .fetch_add(1, Relaxed)
            > u32::MAX / 2
        {
            // Only leaked references can reach this count. An overflow would free memory in use.
            std::process::abort();
        }
        Self(self.0.clone())
    }
}

impl Drop for Block {
    #[inline]
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        if self.check_process().is_err() {
            return;
        }
        // SAFETY: this is the destructor, so the field is not used after it is moved out.
        let (arena_block, cache) = unsafe { ManuallyDrop::take(&mut self.0) };
        let state = arena_block.state();
        if state.reference_count.load(Acquire) > 1 && state.reference_count.fetch_sub(1, AcqRel) > 1
        {
            return;
        }
        state.size.store(0, Relaxed);
        if state.has_address_escaped.load(Relaxed) && arena_block.span().kind != Kind::Registered {
            cache.heap.quarantine_block(arena_block);
        } else {
            cache.free_block(arena_block);
        }
    }
}
