//! The allocation API: argument validation, thread caches of small blocks, and statistics.

use std::mem;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::arena::{ArenaBlock, ArenaLayout};
use super::heap::{BIN_COUNT, Bin, Heap, MemoryLimits};
use super::registry::{self, Owner, Region};
use super::size_class::{ARENA_GRANULARITY, MIN_BLOCK_SIZE};
use super::{Buffer, Kind, Location};
use crate::device::Layer;
use crate::error::require;
use crate::sys::{Mutex, SHARD_COUNT, get_shard_index};
use crate::{Device, Error, Result};

/// A device's memory usage. Every field but `live_regions` is in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The number of live buffers and registrations, including the library's internal ones.
    pub live_regions: usize,
    /// The requested size of all live buffers in device memory.
    pub device_in_use: usize,
    /// The requested size of all live buffers in pinned host memory.
    pub host_in_use: usize,
    /// The caller's registered memory.
    pub registered: usize,
    /// Device memory allocated from the driver.
    pub device_reserved: usize,
    /// Host memory pinned for arenas.
    pub host_reserved: usize,
    /// The part of the reserved memory that is in empty arenas.
    pub cached: usize,
    /// The part of the reserved memory that was freed, and is waiting for earlier GPU work.
    pub quarantined: usize,
}

/// A higher layer that holds buffers which it can release under memory pressure.
pub(crate) trait Shrinker: Send + Sync {
    /// Releases idle buffers, and waits up to `timeout` for queued work that holds dropped ones.
    fn release_buffers(&self, timeout: Duration);
}

/// The per-device state of the memory layer.
pub(super) struct Allocator {
    caches: [OnceLock<Arc<ThreadCache>>; SHARD_COUNT],
    pub heap: Arc<Heap>,
    shrinker: OnceLock<Weak<dyn Shrinker>>,
}

/// One thread's free small blocks. A buffer references the cache that it came from and returns to
/// it, so threads contend on no reference count and no lock.
#[repr(align(128))]
pub(super) struct ThreadCache {
    pub heap: Arc<Heap>,
    bins: Mutex<[Vec<ArenaBlock>; BIN_COUNT]>,
}

impl ThreadCache {
    #[inline]
    fn allocate_block(&self, bin: Bin) -> Result<ArenaBlock> {
        if let Some(block) = self.bins.lock()[bin.index()].pop() {
            return Ok(block);
        }
        loop {
            let mut batch = self.heap.allocate_batch(bin)?;
            if let Some(block) = batch.pop() {
                self.bins.lock()[bin.index()].append(&mut batch);
                return Ok(block);
            }
        }
    }

    #[inline]
    pub fn free_block(&self, block: ArenaBlock) {
        let Some(bin) = Bin::for_span(block.span()) else {
            return self.heap.free_blocks([block]);
        };
        let mut bins = self.bins.lock();
        let blocks = &mut bins[bin.index()];
        blocks.push(block);
        if blocks.len() > 2 && blocks.len() > 2 * bin.class.batch_size() {
            let oldest: Vec<_> = blocks.drain(..bin.class.batch_size()).collect();
            drop(bins);
            self.heap.free_blocks(oldest);
        }
    }

    fn flush(&self) {
        let blocks: Vec<_> = self.bins.lock().iter_mut().flat_map(mem::take).collect();
        self.heap.free_blocks(blocks);
    }
}

impl Drop for ThreadCache {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Allocator {
    #[inline]
    pub fn get_thread_cache(&self) -> &Arc<ThreadCache> {
        let create_cache = || ThreadCache {
            heap: self.heap.clone(),
            bins: Mutex::new(std::array::from_fn(|_| Vec::new())),
        };
        self.caches[get_shard_index()].get_or_init(|| Arc::new(create_cache()))
    }

    /// `size` must be a multiple of `align`.
    #[inline]
    fn allocate_block(
        &self,
        cache: &ThreadCache,
        kind: Kind,
        size: usize,
        align: usize,
    ) -> Result<ArenaBlock> {
        if let Some(bin) = Bin::new(kind, size) {
            return cache.allocate_block(bin);
        }
        let layout = match kind {
            Kind::Pooled | Kind::Host => {
                ArenaLayout::single_block(kind, size.next_multiple_of(ARENA_GRANULARITY), align)
            }
            // A NIC pins whole pages, so no other allocation may share a page.
            _ => {
                let page_size = self.heap.backend.info().page_size.max(MIN_BLOCK_SIZE);
                ArenaLayout::single_block(
                    kind,
                    size.next_multiple_of(page_size),
                    align.max(page_size),
                )
            }
        };
        self.heap
            .acquire_arena(layout)
            .map(ArenaBlock::from_whole_arena)
    }

    /// Returns false if GPU work still holds freed memory after `timeout`.
    fn trim(&self, timeout: Duration) -> Result<bool> {
        if let Some(shrinker) = self.shrinker.get().and_then(Weak::upgrade) {
            shrinker.release_buffers(timeout);
        }
        self.caches
            .iter()
            .filter_map(OnceLock::get)
            .for_each(|cache| cache.flush());
        self.heap.trim(timeout)
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        // Nothing can reuse the memory of buffers that outlive the device, so stop caching it.
        self.heap.update_limits(|limits| limits.cached = 0);
    }
}

impl Device {
    #[inline]
    pub(super) fn allocator(&self) -> Result<&Allocator> {
        self.get_layer(Layer::Memory, |backend| {
            let owner = Owner {
                device: self.id(),
                backend: backend.info().backend,
                context: Arc::as_ptr(backend).addr(),
            };
            Allocator {
                caches: [const { OnceLock::new() }; SHARD_COUNT],
                heap: Arc::new(Heap::new(backend.clone(), owner)),
                shrinker: OnceLock::new(),
            }
        })
    }

    pub(crate) fn owner(&self) -> Result<Owner> {
        Ok(self.allocator()?.heap.owner)
    }

    /// Sets the shrinker that runs before each trim. Only the first call has an effect.
    pub(crate) fn set_shrinker(&self, shrinker: Weak<dyn Shrinker>) {
        if let Ok(allocator) = self.allocator() {
            allocator.shrinker.get_or_init(|| shrinker);
        }
    }

    /// Allocates pooled device memory. It is aligned to 256 bytes, and is not zeroed.
    #[inline]
    pub fn alloc(&self, size: usize) -> Result<Buffer> {
        self.allocate(Kind::Pooled, size, 1)
    }

    /// Allocates pinned host memory. It is aligned to 256 bytes, and is not zeroed.
    #[inline]
    pub fn alloc_host(&self, size: usize) -> Result<Buffer> {
        self.allocate(Kind::Host, size, 1)
    }

    /// Allocates memory of any kind. It is aligned to `align`, which must be a power of two, and
    /// to at least 256 bytes. It is not zeroed.
    pub fn allocate(&self, kind: Kind, size: usize, align: usize) -> Result<Buffer> {
        require!(size > 0, "cannot allocate 0 bytes");
        require!(
            align.is_power_of_two(),
            "align={align} is not a power of two"
        );
        require!(
            !matches!(kind, Kind::Registered | Kind::Imported),
            "kind={kind:?} cannot be allocated: use register or import"
        );
        let align = align.max(MIN_BLOCK_SIZE);
        require!(
            size.checked_add(align)
                .is_some_and(|padded_size| isize::try_from(padded_size).is_ok())
                && align <= 1 << 48,
            "size={size} and align={align} overflow the address space"
        );
        let aligned_size = (size + align - 1) & !(align - 1);
        let allocator = self.allocator()?;
        let cache = allocator.get_thread_cache();
        let block = match allocator.allocate_block(cache, kind, aligned_size, align) {
            Err(Error::OutOfMemory { cause, .. }) => {
                retry_after_trim(self, (kind, aligned_size, align), size, cause)
            }
            result => result,
        }?;
        Ok(Buffer::new(block, cache.clone(), size))
    }

    /// Releases all unused memory to the driver. If earlier GPU work may still access freed
    /// memory, it waits for that work.
    pub fn trim(&self) -> Result<()> {
        let allocator = self.allocator()?;
        let timeout = allocator.heap.limits.lock().wait;
        if allocator.trim(timeout)? {
            Ok(())
        } else {
            Err(Error::TimedOut(format!(
                "a trim: {}",
                allocator.heap.describe_quarantine()
            )))
        }
    }

    /// Sets how much freed memory the device retains. A cache that exceeds its new limit shrinks
    /// immediately.
    pub fn set_memory_limits(&self, limits: MemoryLimits) -> Result<()> {
        self.allocator()?
            .heap
            .update_limits(|current| *current = limits);
        Ok(())
    }

    /// Every live buffer and registration of this device, sorted by address.
    pub fn regions(&self) -> Vec<Region> {
        let spans = registry::get_device_spans(self.id());
        spans
            .iter()
            .flat_map(|span| (0..span.blocks.len()).filter_map(|index| span.get_region(index)))
            .collect()
    }

    /// Computes the device's memory usage. It visits every block, so keep it off the fast path.
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        let heap = &self.allocator()?.heap;
        let mut stats = MemoryStats {
            cached: heap.cached_bytes(),
            quarantined: heap.quarantine.total_bytes(),
            ..MemoryStats::default()
        };
        for span in registry::get_device_spans(self.id()) {
            match (span.kind, span.kind.location()) {
                (Kind::Registered, _) => {}
                (_, Location::Host) => stats.host_reserved += span.size(),
                (_, Location::Device) => stats.device_reserved += span.size(),
            }
        }
        for region in self.regions() {
            stats.live_regions += 1;
            *match region.kind {
                Kind::Registered => &mut stats.registered,
                Kind::Host => &mut stats.host_in_use,
                _ => &mut stats.device_in_use,
            } += region.size;
        }
        Ok(stats)
    }

    /// Drops this handle. If it was the last handle, returns the leaks, that is, the regions that
    /// are still live. A [`Buffer`] stays valid until it is dropped.
    pub fn close(mut self) -> Vec<Region> {
        if self.drop_upper_layers() {
            self.regions()
        } else {
            Vec::new()
        }
    }
}

#[cold]
fn retry_after_trim(
    device: &Device,
    (kind, size, align): (Kind, usize, usize),
    requested: usize,
    cause: String,
) -> Result<ArenaBlock> {
    let allocator = device.allocator()?;
    let heap = &allocator.heap;
    let limits = *heap.limits.lock();
    let exceeds_total_memory =
        kind.location() == Location::Device && size as u64 > device.info().total_memory;
    // If the quarantine is over its limit, the first attempt has already waited for it.
    if exceeds_total_memory || heap.quarantine.total_bytes() > limits.quarantined {
        return Err(Error::OutOfMemory { requested, cause });
    }
    let is_trimmed = allocator.trim(limits.wait)?;
    allocator
        .allocate_block(allocator.get_thread_cache(), kind, size, align)
        .map_err(|error| match error {
            Error::OutOfMemory { cause, .. } if is_trimmed => {
                Error::OutOfMemory { requested, cause }
            }
            Error::OutOfMemory { cause, .. } => Error::OutOfMemory {
                requested,
                cause: format!("{cause}; {}", heap.describe_quarantine()),
            },
            other => other,
        })
}
