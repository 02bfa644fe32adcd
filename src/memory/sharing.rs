//! Export of device memory to NICs and other processes, and import from other processes.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::arena::{Arena, ArenaBlock, ArenaLayout};
use super::{Buffer, Kind};
use crate::backend::Source;
use crate::error::require;
use crate::{Device, Result};

const HOST_PAGE_SIZE: usize = 4096;

/// A range of a buffer, in the form that `ibv_reg_dmabuf_mr` takes.
#[derive(Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The dma-buf, which covers every page that the range overlaps.
    pub fd: OwnedFd,
    /// The offset of the range in the dma-buf.
    pub offset: u64,
    /// The size of the range, in bytes.
    pub size: usize,
}

impl Buffer {
    /// Exports a range at any alignment. Keep the buffer for as long as the importer uses it.
    pub fn dma_buf(&self, offset: usize, size: usize) -> Result<DmaBuf> {
        require!(size > 0, "cannot export 0 bytes");
        self.check_range(offset, size)?;
        self.block().check_process()?;
        self.block().mark_address_escaped();
        let arena_block = self.block().arena_block();
        let start = arena_block.offset() + offset;
        let page_offset = start % HOST_PAGE_SIZE;
        let (fd, first_page_offset) = arena_block.arena.memory.dma_buf(
            start - page_offset,
            (page_offset + size).next_multiple_of(HOST_PAGE_SIZE),
        )?;
        Ok(DmaBuf {
            fd,
            offset: first_page_offset + page_offset as u64,
            size,
        })
    }

    /// Returns a file descriptor that another process passes to [`Device::import`], with this
    /// buffer's size. Only a [`Kind::Dedicated`] buffer can be shared, so the descriptor exposes
    /// no other buffer.
    pub fn share(&self) -> Result<OwnedFd> {
        let arena_block = self.block().arena_block();
        require!(
            self.kind() == Kind::Dedicated,
            "only a dedicated buffer can be shared, not kind={:?}",
            self.kind()
        );
        require!(
            arena_block.offset() == 0,
            "a buffer aligned beyond the device's allocation granularity cannot be shared"
        );
        self.block().check_process()?;
        arena_block.arena.memory.share()
    }
}

impl Device {
    /// Maps a buffer that another process [shared](Buffer::share). `size` is that buffer's size.
    pub fn import(&self, fd: BorrowedFd<'_>, size: usize) -> Result<Buffer> {
        let total_memory = self.info().total_memory;
        require!(
            size > 0 && size as u64 <= total_memory,
            "cannot import size={size}: the valid range is 1 to {total_memory} bytes"
        );
        let allocator = self.allocator()?;
        let heap = &allocator.heap;
        let memory = heap.backend.import(
            fd,
            size.next_multiple_of(heap.backend.get_granularity(Source::Dedicated)),
        )?;
        let arena = Arena::new(
            memory,
            ArenaLayout::single_block(Kind::Imported, size, 1),
            heap.owner,
        )?;
        Ok(Buffer::new(
            ArenaBlock::from_whole_arena(arena),
            allocator.get_thread_cache().clone(),
            size,
        ))
    }
}
