//! A device's arenas: their free lists, and the policy for releasing memory to the driver.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::Kind;
use super::arena::{Arena, ArenaBlock, ArenaLayout};
use super::quarantine::Quarantine;
use super::registry::{Owner, Span};
use super::size_class::{CLASS_COUNT, SizeClass};
use crate::backend::{Backend, Source};
use crate::sys::{Mutex, Process};
use crate::{Error, Result};

/// Limits on the freed memory that a device retains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimits {
    /// Bytes of empty arenas that are cached for reuse. The default is 256 MiB.
    pub cached: usize,
    /// Freed bytes that may wait for earlier GPU work. Above this, an allocation that needs new
    /// memory blocks until that work completes. The default is 1 GiB.
    pub quarantined: usize,
    /// The timeout of such an allocation, and of a trim. The default is 10 s.
    pub wait: Duration,
}

impl Default for MemoryLimits {
    fn default() -> Self {
        Self {
            cached: 256 << 20,
            quarantined: 1 << 30,
            wait: Duration::from_secs(10),
        }
    }
}

/// How long closing a device waits for quarantined memory before leaking it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Each size class has one bin for pooled memory and one for pinned host memory.
pub(super) const BIN_COUNT: usize = 2 * CLASS_COUNT;

/// Identifies the free list for small blocks of one kind and size class.
#[derive(Clone, Copy)]
pub(super) struct Bin {
    pub kind: Kind,
    pub class: SizeClass,
}

impl Bin {
    #[inline]
    pub fn new(kind: Kind, size: usize) -> Option<Self> {
        matches!(kind, Kind::Pooled | Kind::Host).then_some(())?;
        Some(Self {
            kind,
            class: SizeClass::for_size(size)?,
        })
    }

    #[inline]
    pub fn for_span(span: &Span) -> Option<Self> {
        Self::new(span.kind, span.block_size)
    }

    #[inline]
    pub fn index(self) -> usize {
        2 * self.class.0 + usize::from(self.kind == Kind::Host)
    }
}

/// The free block indices of each partially allocated arena, keyed by address. Allocating from
/// the lowest address first lets the other arenas become empty.
type FreeList = BTreeMap<u64, (Arc<Arena>, Vec<u32>)>;

pub(super) struct Heap {
    pub backend: Arc<dyn Backend>,
    pub owner: Owner,
    pub process: Process,
    pub limits: Mutex<MemoryLimits>,
    pub quarantine: Quarantine,
    free_lists: [Mutex<FreeList>; BIN_COUNT],
    arena_cache: Mutex<ArenaCache>,
}

/// Empty arenas, oldest first.
#[derive(Default)]
struct ArenaCache {
    arenas: VecDeque<Arc<Arena>>,
    total_bytes: usize,
}

impl Heap {
    pub fn new(backend: Arc<dyn Backend>, owner: Owner) -> Self {
        Self {
            quarantine: Quarantine::new(backend.clone()),
            backend,
            owner,
            process: Process::current(),
            limits: Mutex::default(),
            free_lists: std::array::from_fn(|_| Mutex::default()),
            arena_cache: Mutex::default(),
        }
    }

    pub fn cached_bytes(&self) -> usize {
        self.arena_cache.lock().total_bytes
    }

    /// Allocates at least one block, and at most the size class's batch size.
    pub fn allocate_batch(&self, bin: Bin) -> Result<Vec<ArenaBlock>> {
        let take_batch = |free_list: &mut FreeList| {
            let mut first = free_list.first_entry()?;
            let (arena, indices) = first.get_mut();
            let blocks = indices
                .drain(indices.len().saturating_sub(bin.class.batch_size())..)
                .map(|index| ArenaBlock {
                    arena: arena.clone(),
                    index: index as usize,
                })
                .collect();
            if indices.is_empty() {
                first.remove();
            }
            Some(blocks)
        };
        let free_list = &self.free_lists[bin.index()];
        if let Some(blocks) = take_batch(&mut free_list.lock()) {
            return Ok(blocks);
        }
        self.reclaim_completed_blocks();
        if let Some(blocks) = take_batch(&mut free_list.lock()) {
            return Ok(blocks);
        }
        let block_size = bin.class.block_size();
        let block_count = bin.class.arena_size() / block_size;
        let arena = self.acquire_arena(ArenaLayout {
            kind: bin.kind,
            block_size,
            block_count,
            align: 1 << block_size.trailing_zeros(),
        })?;
        // Allocate from this arena even if other threads have added free blocks. Empty arenas are
        // detected on free, so one from which nothing was allocated would never be released.
        let mut new_list = FreeList::from([(
            arena.span.start,
            (arena, (0..block_count as u32).rev().collect()),
        )]);
        let blocks = take_batch(&mut new_list).unwrap_or_default();
        free_list.lock().extend(new_list);
        Ok(blocks)
    }

    /// Returns an empty arena: a cached one with this layout or a slightly larger block, or else
    /// a new one.
    pub fn acquire_arena(&self, layout: ArenaLayout) -> Result<Arc<Arena>> {
        if let Some(arena) = self.take_cached_arena(layout) {
            return Ok(arena);
        }
        self.reclaim_completed_blocks();
        self.enforce_quarantine_limit(layout)?;
        self.take_cached_arena(layout)
            .map_or_else(|| self.allocate_arena(layout), Ok)
    }

    fn take_cached_arena(&self, layout: ArenaLayout) -> Option<Arc<Arena>> {
        let max_excess = if layout.block_count == 1 {
            layout.block_size / 8
        } else {
            0
        };
        let mut cache = self.arena_cache.lock();
        let index = cache.arenas.iter().rposition(|arena| {
            arena.span.kind == layout.kind
                && arena
                    .span
                    .block_size
                    .checked_sub(layout.block_size)
                    .is_some_and(|excess| excess <= max_excess)
                && arena.span.start.is_multiple_of(layout.align as u64)
        })?;
        let arena = cache.arenas.remove(index)?;
        cache.total_bytes -= arena.span.size();
        Some(arena)
    }

    fn enforce_quarantine_limit(&self, layout: ArenaLayout) -> Result<()> {
        let limits = *self.limits.lock();
        if self.quarantine.total_bytes() <= limits.quarantined
            || self.wait_and_reclaim(limits.wait)?
        {
            return Ok(());
        }
        Err(Error::OutOfMemory {
            requested: layout.block_size,
            cause: self.describe_quarantine(),
        })
    }

    pub fn describe_quarantine(&self) -> String {
        format!(
            "{} freed bytes are held in quarantine, because earlier GPU work has not completed",
            self.quarantine.total_bytes()
        )
    }

    fn allocate_arena(&self, layout: ArenaLayout) -> Result<Arc<Arena>> {
        let source = match layout.kind {
            Kind::Dedicated => Source::Dedicated,
            Kind::Plain => Source::Plain,
            Kind::Host => Source::Host,
            _ => Source::Arena,
        };
        let granularity = self.backend.get_granularity(source);
        let size = (layout.block_size * layout.block_count).next_multiple_of(granularity)
            + layout.align.saturating_sub(granularity);
        let total_memory = self.backend.info().total_memory;
        if source != Source::Host && size as u64 > total_memory {
            return Err(Error::OutOfMemory {
                requested: layout.block_size,
                cause: format!("the device has total_memory={total_memory} bytes"),
            });
        }
        Arena::new(self.backend.allocate(source, size)?, layout, self.owner)
    }

    /// Frees a block whose address has escaped, so that untracked GPU work may still access it.
    pub fn quarantine_block(&self, block: ArenaBlock) {
        let span = block.span();
        let will_be_released = Bin::for_span(span).is_none() && !self.is_cacheable(span);
        let is_batch_full = self.quarantine.defer_free(block);
        if will_be_released {
            self.reclaim_with_short_timeout();
        } else if is_batch_full {
            // After an error the blocks stay pending, and the next event covers them.
            let _ = self.quarantine.record_pending_frees();
            self.reclaim_completed_blocks();
        }
    }

    /// Frees blocks that no GPU work can access.
    pub fn free_blocks(&self, blocks: impl IntoIterator<Item = ArenaBlock>) {
        if self.recycle_blocks(blocks) {
            self.reclaim_with_short_timeout();
        }
    }

    /// Drops an object whose destructor waits for all kernels. The drop is deferred if a long
    /// kernel is running.
    pub fn drop_when_idle(&self, object: Box<dyn Any + Send>) {
        self.quarantine.defer_drop(object, 0);
        self.reclaim_with_short_timeout();
    }

    /// Returns whether the release of an arena was deferred to
    /// [`wait_and_reclaim`](Self::wait_and_reclaim).
    fn recycle_blocks(&self, blocks: impl IntoIterator<Item = ArenaBlock>) -> bool {
        let mut has_deferred_drops = false;
        for block in blocks {
            let Some(arena) = self.add_to_free_list(block) else {
                continue;
            };
            has_deferred_drops |= if self.is_cacheable(&arena.span) {
                self.update_arena_cache(Some(arena))
            } else {
                self.release_arena(arena)
            };
        }
        has_deferred_drops
    }

    /// Returns the block's arena if it is now empty.
    fn add_to_free_list(&self, block: ArenaBlock) -> Option<Arc<Arena>> {
        let Some(bin) = Bin::for_span(block.span()) else {
            return Some(block.arena);
        };
        let (start, block_count) = (block.span().start, block.span().blocks.len());
        let mut free_list = self.free_lists[bin.index()].lock();
        let (_, indices) = free_list.entry(start).or_insert((block.arena, Vec::new()));
        indices.push(block.index as u32);
        if indices.len() == block_count {
            free_list.remove(&start).map(|(arena, _)| arena)
        } else {
            None
        }
    }

    fn is_cacheable(&self, span: &Span) -> bool {
        matches!(span.kind, Kind::Pooled | Kind::Host) && span.size() <= self.limits.lock().cached
    }

    /// Applies `update` to the limits, and evicts cached arenas that exceed the new limit.
    pub fn update_limits(&self, update: impl FnOnce(&mut MemoryLimits)) {
        update(&mut self.limits.lock());
        if self.update_arena_cache(None) {
            self.reclaim_with_short_timeout();
        }
    }

    /// Caches `new_arena`, and evicts the oldest arenas until the cache is within its limit.
    /// Returns whether the release of an arena was deferred.
    fn update_arena_cache(&self, new_arena: Option<Arc<Arena>>) -> bool {
        let limit = self.limits.lock().cached;
        let mut evicted = Vec::new();
        let mut cache = self.arena_cache.lock();
        if let Some(arena) = new_arena {
            cache.total_bytes += arena.span.size();
            cache.arenas.push_back(arena);
        }
        while cache.total_bytes > limit
            && let Some(oldest) = cache.arenas.pop_front()
        {
            cache.total_bytes -= oldest.span.size();
            evicted.push(oldest);
        }
        drop(cache);
        evicted
            .into_iter()
            .fold(false, |has_deferred_drops, arena| {
                self.release_arena(arena) | has_deferred_drops
            })
    }

    /// Releases an arena to the driver. If that would block, defers it and returns true.
    fn release_arena(&self, arena: Arc<Arena>) -> bool {
        let is_blocking = arena.memory.is_release_blocking();
        if is_blocking {
            let size = arena.span.size();
            self.quarantine.defer_drop(Box::new(arena), size);
        }
        is_blocking
    }

    /// Returns quarantined blocks whose event has completed to the free lists.
    fn reclaim_completed_blocks(&self) {
        self.free_blocks(self.quarantine.take_completed_blocks());
    }

    fn wait_and_reclaim(&self, timeout: Duration) -> Result<bool> {
        self.quarantine.wait_and_reclaim(timeout, |blocks| {
            self.recycle_blocks(blocks);
        })
    }

    fn reclaim_with_short_timeout(&self) {
        self.recycle_blocks(self.quarantine.take_completed_blocks());
        // A free cannot fail. Memory that stays quarantined is counted, and later calls retry.
        let _ = match self.quarantine.get_free_timeout() {
            Some(timeout) => self.wait_and_reclaim(timeout).map(drop),
            None => self.quarantine.record_pending_frees(),
        };
    }

    /// Releases every empty arena to the driver. Returns false if some remain in quarantine.
    pub fn trim(&self, timeout: Duration) -> Result<bool> {
        let is_reclaimed = self.quarantine.is_empty() || self.wait_and_reclaim(timeout)?;
        let cache = mem::take(&mut *self.arena_cache.lock());
        for arena in cache.arenas {
            self.release_arena(arena);
        }
        Ok(is_reclaimed
            && (!self.quarantine.has_deferred_drops() || self.wait_and_reclaim(timeout)?))
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // Retry once, in case the driver error is transient.
        let trim_result = self
            .trim(CLOSE_TIMEOUT)
            .or_else(|_| self.trim(CLOSE_TIMEOUT));
        if trim_result != Ok(true) {
            tracing::warn!(
                bytes = self.quarantine.total_bytes(),
                "leaking freed memory that GPU work may still access"
            );
            mem::forget(mem::take(self.arena_cache.get_mut()));
            for free_list in &mut self.free_lists {
                mem::forget(mem::take(free_list.get_mut()));
            }
        }
    }
}
