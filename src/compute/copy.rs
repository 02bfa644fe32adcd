//! Synchronous and asynchronous copies and fills, and the selection of a copy path.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::{Place, Stream, staging};
use crate::error::require;
use crate::{CpuMap, Device, Error, Kind, Location, Result};

/// Up to these sizes a CPU map is faster than the copy engine. A mapped read is a PCIe round trip.
const MAX_MAPPED_WRITE_SIZE: usize = 16 << 10;
const MAX_MAPPED_READ_SIZE: usize = 256;

/// A small copy never maps a larger arena, because the BAR1 aperture can be small.
const MAX_MAPPED_ARENA_SIZE: usize = 64 << 20;

/// A stream write up to this size is copied to one staging buffer and queued.
const MAX_QUEUED_WRITE_SIZE: usize = 1 << 20;

/// The staging memory that a stream's queued writes may retain. The writes of dropped streams count
/// too, but those of other live streams do not, so that a blocked stream never blocks another.
const MAX_STAGING_BACKLOG: usize = 64 << 20;

/// The bounce buffer size for a copy between devices that have no peer-to-peer path.
const BOUNCE_BUFFER_SIZE: usize = 16 << 20;

impl Device {
    /// Copies from pageable memory to the device, and waits for completion.
    pub fn write<'a>(&self, to: impl Into<Place<'a>>, from: &[u8]) -> Result<()> {
        let to = to.into();
        let address = to.resolve(self, from.len())?;
        match self.try_map_for_copy(to, from.len(), MAX_MAPPED_WRITE_SIZE) {
            _ if from.is_empty() => Ok(()),
            Some(map) => write_and_flush(&map, from),
            // SAFETY: `resolve` checked the range, and `to` borrows its owner during the copy.
            None => unsafe { staging::upload(self, address, from) }
                .inspect_err(|_| quarantine_after_error(to)),
        }
    }

    /// Copies from the device to pageable memory, and waits for completion.
    pub fn read<'a>(&self, from: impl Into<Place<'a>>, to: &mut [u8]) -> Result<()> {
        let from = from.into();
        let address = from.resolve(self, to.len())?;
        match self.try_map_for_copy(from, to.len(), MAX_MAPPED_READ_SIZE) {
            _ if to.is_empty() => Ok(()),
            Some(map) => map.read(0, to),
            // SAFETY: `resolve` checked the range, and `from` borrows its owner during the copy.
            None => unsafe { staging::download(self, address, to) }
                .inspect_err(|_| quarantine_after_error(from)),
        }
    }

    /// Copies between any two ranges that the device can access, and waits for completion. The
    /// ranges must not overlap.
    pub fn copy<'a>(
        &self,
        to: impl Into<Place<'a>>,
        from: impl Into<Place<'a>>,
        size: usize,
    ) -> Result<()> {
        let stream = self.stream()?;
        stream.copy(to, from, size)?;
        stream.synchronize()
    }

    /// Sets `size` bytes to `byte`, and waits for completion.
    pub fn fill<'a>(&self, to: impl Into<Place<'a>>, byte: u8, size: usize) -> Result<()> {
        let stream = self.stream()?;
        stream.fill(to, byte, size)?;
        stream.synchronize()
    }

    /// Copies from another device of any backend, and waits for completion. The copy is direct if
    /// [`enable_peer`](Self::enable_peer) succeeds, and otherwise goes through host memory.
    pub fn copy_from_peer<'a>(
        &self,
        to: impl Into<Place<'a>>,
        peer: &Self,
        from: impl Into<Place<'a>>,
        size: usize,
    ) -> Result<()> {
        let (to, from) = (to.into(), from.into());
        to.resolve(self, size)?;
        from.resolve(peer, size)?;
        match self.enable_peer(peer) {
            Ok(()) if from.resolve(self, size).is_ok() => return self.copy(to, from, size),
            Ok(()) | Err(Error::Unsupported(_)) => {}
            Err(error) => return Err(error),
        }
        let mut bounce_buffer = vec![0; size.min(BOUNCE_BUFFER_SIZE)];
        (0..size)
            .step_by(BOUNCE_BUFFER_SIZE)
            .try_for_each(|offset| {
                let chunk = &mut bounce_buffer[..BOUNCE_BUFFER_SIZE.min(size - offset)];
                peer.read(from.at(offset), chunk)?;
                self.write(to.at(offset), chunk)
            })
    }

    /// Sets the number of threads, including the caller, that perform one large copy to or from
    /// pageable memory. The default is 12, or the number of available cores if that is less.
    pub fn set_copy_threads(&self, threads: usize) -> Result<()> {
        self.compute_resources()?.staging.set_thread_count(threads)
    }

    /// Maps the range if a CPU copy is faster than the copy engine.
    fn try_map_for_copy(&self, place: Place<'_>, size: usize, max_size: usize) -> Option<CpuMap> {
        let (buffer, can_map) = (place.buffer?, &self.compute_resources().ok()?.can_map);
        let span = buffer.block().span();
        let is_map_faster = span.kind.location() == Location::Host
            || (span.kind == Kind::Pooled
                && (1..=max_size).contains(&size)
                && span.size() <= MAX_MAPPED_ARENA_SIZE
                && can_map.load(Relaxed));
        let map = is_map_faster.then(|| buffer.map_range(place.offset, size))?;
        map.inspect_err(|_| can_map.store(false, Relaxed)).ok()
    }
}

fn write_and_flush(map: &CpuMap, from: &[u8]) -> Result<()> {
    map.write(0, from)?;
    // A PCIe read cannot pass posted writes, so they have completed when it returns.
    map.read(from.len() - 1, &mut [0])
}

/// Quarantines the buffer on free, because part of a failed transfer may still be running.
fn quarantine_after_error(place: Place<'_>) {
    place.block().inspect(|block| block.mark_address_escaped());
}

impl Stream {
    /// Queues a copy between any two ranges that the device can access. They must not overlap.
    /// A copy between a pinned host buffer and the device never blocks.
    pub fn copy<'a>(
        &self,
        to: impl Into<Place<'a>>,
        from: impl Into<Place<'a>>,
        size: usize,
    ) -> Result<()> {
        let (to, from) = (to.into(), from.into());
        let destination = to.resolve(self.device(), size)?;
        let source = from.resolve(self.device(), size)?;
        require!(
            destination.abs_diff(source) >= size as u64,
            "source {source:#x} overlaps destination {destination:#x} in a copy of {size} bytes"
        );
        if size == 0 {
            return Ok(());
        }
        self.enqueue(to.block().into_iter().chain(from.block()), |stream| {
            // SAFETY: `resolve` checked both ranges, and `enqueue` retains their blocks.
            unsafe { stream.copy(destination, source, size) }
        })
    }

    /// Queues a fill that sets `size` bytes to `byte`.
    pub fn fill<'a>(&self, to: impl Into<Place<'a>>, byte: u8, size: usize) -> Result<()> {
        let to = to.into();
        let destination = to.resolve(self.device(), size)?;
        if size == 0 {
            return Ok(());
        }
        // SAFETY: `resolve` checked the range, and `enqueue` retains its block.
        self.enqueue(to.block(), |stream| unsafe {
            stream.fill(destination, byte, size)
        })
    }

    /// Copies from pageable memory, in stream order. `from` can be reused on return. A write of up
    /// to 1 MiB is queued. A larger one synchronizes the stream, and completes before it returns. So
    /// does any write while 64 MiB of earlier writes are still queued.
    pub fn write<'a>(&self, to: impl Into<Place<'a>>, from: &[u8]) -> Result<()> {
        let (to, device) = (to.into(), self.device());
        to.resolve(device, from.len())?;
        if from.is_empty() {
            return Ok(());
        }
        if let Some(map) = device.try_map_for_copy(to, from.len(), MAX_MAPPED_WRITE_SIZE)
            && self.enqueue([], |stream| stream.is_idle())?
        {
            return write_and_flush(&map, from);
        }
        if from.len() > MAX_QUEUED_WRITE_SIZE || self.is_staging_backlog_full()? {
            self.synchronize()?;
            return device.write(to, from);
        }
        let staging_buffer = device.alloc_host(from.len())?;
        staging_buffer.map()?.write(0, from)?;
        self.tracked().add_staging_block(staging_buffer.block());
        self.copy(to, &staging_buffer, from.len())
    }

    fn is_staging_backlog_full(&self) -> Result<bool> {
        let (tracked, resources) = (self.tracked(), self.device().compute_resources()?);
        let is_full = || {
            tracked.staging_bytes() + resources.count_detached_staging_bytes()
                >= MAX_STAGING_BACKLOG
        };
        Ok(is_full() && {
            tracked.release_completed_blocks(resources);
            resources.release_detached_work();
            is_full()
        })
    }

    /// Waits for the work queued so far, then copies to pageable memory.
    pub fn read<'a>(&self, from: impl Into<Place<'a>>, to: &mut [u8]) -> Result<()> {
        let from = from.into();
        from.resolve(self.device(), to.len())?;
        self.synchronize()?;
        self.device().read(from, to)
    }
}
