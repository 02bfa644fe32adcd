//! The process-wide registry of all allocated and registered memory, indexed by address. It is
//! copy-on-write, so lookups take no lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};

use arc_swap::ArcSwapOption;
use crossbeam_utils::CachePadded;

use super::{Kind, Location};
use crate::probe::BackendKind;
use crate::sys::PerProcess;
use crate::{DeviceId, Error, Result};

/// A live buffer or registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The address of its first byte.
    pub start: u64,
    /// The requested size, in bytes.
    pub size: usize,
    /// How its memory was obtained.
    pub kind: Kind,
    /// The device that created it.
    pub owner: DeviceId,
}

/// Returns the region that contains `address`, on any device.
#[inline]
pub fn lookup(address: u64) -> Option<Region> {
    with_span(address, |span| {
        let region = span.get_region((address - span.start) as usize / span.block_size)?;
        (address - region.start < region.size as u64).then_some(region)
    })
}

/// A device, and the properties that determine which other devices can access its memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub device: DeviceId,
    pub backend: BackendKind,
    /// Equal for all devices that share a driver context.
    pub context: usize,
}

/// A contiguous range of equal-sized blocks. It describes memory, and does not keep it alive.
pub(crate) struct Span {
    /// The CPU address for registered memory, and the device address for other kinds.
    pub start: u64,
    pub device_address: u64,
    pub block_size: usize,
    pub kind: Kind,
    pub owner: Owner,
    pub(super) blocks: Box<[BlockState]>,
}

#[derive(Default)]
pub(super) struct BlockState {
    /// The requested size, or 0 while the block is free.
    pub size: AtomicUsize,
    /// Counts the buffer, its CPU maps, and the streams with queued work on it.
    pub reference_count: AtomicU32,
    /// Set once `Buffer::address()` has been called. The block is then quarantined when freed.
    pub has_address_escaped: AtomicBool,
}

impl Span {
    pub fn size(&self) -> usize {
        self.block_size * self.blocks.len()
    }

    pub fn end(&self) -> u64 {
        self.start + self.size() as u64
    }

    /// Whether device code on `user` can access this memory at the addresses in the registry.
    pub fn is_reachable_by(&self, user: Owner) -> bool {
        self.start == self.device_address
            && match self.kind.location() {
                Location::Host => self.owner.backend == user.backend,
                Location::Device => self.owner.context == user.context,
            }
    }

    #[inline]
    pub(super) fn get_region(&self, index: usize) -> Option<Region> {
        let size = self.blocks[index].size.load(Ordering::Relaxed);
        let start = self.start + (index * self.block_size) as u64;
        (size > 0).then_some(Region {
            start,
            size,
            kind: self.kind,
            owner: self.owner.device,
        })
    }
}

/// A node of a two-level tree, sorted by address. A writer copies only the root and one leaf.
struct Node<T> {
    starts: Vec<u64>,
    items: Vec<Arc<T>>,
}

type Leaf = Node<Span>;
const MAX_LEAF_SIZE: usize = 128;

impl<T> Default for Node<T> {
    fn default() -> Self {
        Self {
            starts: Vec::new(),
            items: Vec::new(),
        }
    }
}

impl<T> Node<T> {
    /// The number of items that start at or before `address`.
    #[inline]
    fn count_at_or_before(&self, address: u64) -> usize {
        self.starts.partition_point(|&start| start <= address)
    }

    #[inline]
    fn find_at_or_before(&self, address: u64) -> Option<&T> {
        self.items
            .get(self.count_at_or_before(address).checked_sub(1)?)
            .map(|item| &**item)
    }
}

impl Node<Leaf> {
    #[inline]
    fn find_span_at_or_before(&self, address: u64) -> Option<&Span> {
        self.find_at_or_before(address)?.find_at_or_before(address)
    }

    fn check_no_overlap(&self, address: u64, size: usize) -> Result<()> {
        match self.find_span_at_or_before(address + (size as u64 - 1)) {
            Some(span) if span.end() > address => Err(Error::Overlap { address, size }),
            _ => Ok(()),
        }
    }

    /// Returns a copy of the tree in which `update` has modified the leaf for `address`.
    fn clone_with_update(&self, address: u64, update: impl FnOnce(&mut Vec<Arc<Span>>)) -> Self {
        let mut leaves = self.items.clone();
        let leaf_index = self.count_at_or_before(address).saturating_sub(1);
        let mut spans = if leaves.is_empty() {
            Vec::new()
        } else {
            leaves.remove(leaf_index).items.clone()
        };
        update(&mut spans);
        let leaf_size = if spans.len() > MAX_LEAF_SIZE {
            spans.len().div_ceil(2)
        } else {
            MAX_LEAF_SIZE
        };
        let create_leaf = |spans: &[Arc<Span>]| {
            Arc::new(Leaf {
                starts: spans.iter().map(|span| span.start).collect(),
                items: spans.to_vec(),
            })
        };
        leaves.splice(
            leaf_index..leaf_index,
            spans.chunks(leaf_size).map(create_leaf),
        );
        Self {
            starts: leaves.iter().map(|leaf| leaf.starts[0]).collect(),
            items: leaves,
        }
    }
}

/// The tree, under the writers' lock. A forked child starts with an empty one.
static WRITER_TREE: PerProcess<Arc<Node<Leaf>>> = PerProcess::new();
/// The same tree, published for lock-free readers.
static READER_TREE: ArcSwapOption<Node<Leaf>> = ArcSwapOption::const_empty();
static REMOVAL_COUNT: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));

#[inline]
pub(crate) fn with_span<R>(address: u64, read: impl FnOnce(&Span) -> Option<R>) -> Option<R> {
    READER_TREE
        .load()
        .as_ref()?
        .find_span_at_or_before(address)
        .filter(|span| address < span.end())
        .and_then(read)
}

/// Increases whenever a span is removed. While it is unchanged, a cached result of [`with_span`]
/// remains valid.
#[inline]
pub(crate) fn get_removal_count() -> u64 {
    REMOVAL_COUNT.load(Ordering::Acquire)
}

pub(super) fn get_device_spans(device: DeviceId) -> Vec<Arc<Span>> {
    let tree = READER_TREE.load_full().unwrap_or_default();
    tree.items
        .iter()
        .flat_map(|leaf| &leaf.items)
        .filter(|span| span.owner.device == device)
        .cloned()
        .collect()
}

pub(super) fn check_no_overlap(address: u64, size: usize) -> Result<()> {
    WRITER_TREE.with(|tree| tree.check_no_overlap(address, size))
}

fn update_tree(tree: &mut Arc<Node<Leaf>>, address: u64, update: impl FnOnce(&mut Vec<Arc<Span>>)) {
    *tree = Arc::new(tree.clone_with_update(address, update));
    READER_TREE.store(Some(tree.clone()));
}

/// Keeps a span in the registry until it is dropped.
pub(super) struct RegistryEntry(u64);

impl RegistryEntry {
    pub fn insert(span: Arc<Span>) -> Result<Self> {
        WRITER_TREE.with(|tree| {
            let start = span.start;
            tree.check_no_overlap(start, span.size())?;
            update_tree(tree, start, |spans| {
                spans.insert(spans.partition_point(|other| other.start < start), span)
            });
            Ok(Self(start))
        })
    }
}

impl Drop for RegistryEntry {
    fn drop(&mut self) {
        let remove_span = |spans: &mut Vec<Arc<Span>>| spans.retain(|span| span.start != self.0);
        WRITER_TREE.with(|tree| update_tree(tree, self.0, remove_span));
        REMOVAL_COUNT.fetch_add(1, Ordering::Release);
    }
}
