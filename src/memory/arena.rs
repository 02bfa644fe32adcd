//! An arena: one driver allocation, divided into blocks of equal size.

use std::sync::Arc;

use super::Kind;
use super::registry::{BlockState, Owner, RegistryEntry, Span};
use crate::Result;
use crate::backend::Memory;

/// How an arena is divided into blocks.
#[derive(Clone, Copy, Debug)]
pub(super) struct ArenaLayout {
    pub kind: Kind,
    pub block_size: usize,
    pub block_count: usize,
    pub align: usize,
}

impl ArenaLayout {
    pub fn single_block(kind: Kind, size: usize, align: usize) -> Self {
        Self {
            kind,
            block_size: size,
            block_count: 1,
            align,
        }
    }

    pub fn create_span(self, start: u64, device_address: u64, owner: Owner) -> Arc<Span> {
        let blocks = (0..self.block_count)
            .map(|_| BlockState::default())
            .collect();
        Arc::new(Span {
            start,
            device_address,
            block_size: self.block_size,
            kind: self.kind,
            owner,
            blocks,
        })
    }
}

pub(super) struct Arena {
    pub span: Arc<Span>,
    /// Dropped before `memory`, because the driver may reuse a freed address immediately.
    _registry_entry: Option<RegistryEntry>,
    pub memory: Box<dyn Memory>,
}

impl Arena {
    /// Creates an arena and adds it to the registry. `memory` must be large enough for all blocks
    /// after its start has been aligned to `layout.align`.
    pub fn new(memory: Box<dyn Memory>, layout: ArenaLayout, owner: Owner) -> Result<Arc<Self>> {
        let start = memory.address().next_multiple_of(layout.align as u64);
        let span = layout.create_span(start, start, owner);
        Ok(Arc::new(Self {
            _registry_entry: Some(RegistryEntry::insert(span.clone())?),
            span,
            memory,
        }))
    }

    /// For registered memory, whose registry entry is removed before its last reference is dropped.
    pub fn without_registry_entry(memory: Box<dyn Memory>, span: Arc<Span>) -> Arc<Self> {
        Arc::new(Self {
            span,
            _registry_entry: None,
            memory,
        })
    }
}

/// One block of an arena, free or allocated.
#[derive(Clone)]
pub(super) struct ArenaBlock {
    pub arena: Arc<Arena>,
    pub index: usize,
}

impl ArenaBlock {
    /// The block of a single-block arena.
    pub fn from_whole_arena(arena: Arc<Arena>) -> Self {
        Self { arena, index: 0 }
    }

    #[inline]
    pub fn span(&self) -> &Span {
        &self.arena.span
    }

    #[inline]
    pub fn state(&self) -> &BlockState {
        &self.span().blocks[self.index]
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.span().device_address + (self.index * self.span().block_size) as u64
    }

    /// The block's offset in the driver allocation.
    pub fn offset(&self) -> usize {
        (self.address() - self.arena.memory.address()) as usize
    }
}
