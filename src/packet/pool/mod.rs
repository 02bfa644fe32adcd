//! Packet pools: equal-sized slots in one buffer.
#![allow(unsafe_code)]

mod free_list;
mod thread_cache;

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use gpudev_kernel::ring::ExtendedDescriptor;

use self::free_list::FreeList;
use self::thread_cache::CACHE_CAPACITY;
use super::Packet;
use crate::error::require;
use crate::memory::{Buffer, CpuMap, Location};
use crate::{Device, Result};

const MAX_SLOT_SIZE: usize = 1 << 30;
const BUFFER_ALIGNMENT: usize = 4096;

/// The configuration of a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolConfig {
    /// Where the slots are allocated. The default is host memory.
    pub location: Location,
    /// The number of slots, at most [`Pool::MAX_SLOTS`]. The default is 16,384.
    pub slots: usize,
    /// The size of a slot in bytes, including the headroom. The default is 2,176, as in DPDK.
    pub slot_size: usize,
    /// The headroom of a new packet, in bytes. The default is 128.
    pub headroom: usize,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            location: Location::Host,
            slots: 16_384,
            slot_size: 2176,
            headroom: 128,
        }
    }
}

/// A fixed number of [`Packet`]s, like an mbuf pool. Clones refer to the same pool, and any thread
/// can use them. The memory is freed when the last clone and the last packet have been dropped.
///
/// Each thread has a cache of free slots. Taking a packet from it and dropping a packet into it
/// need no lock and no atomic read-modify-write operation.
///
/// ```
/// use gpudev::{Device, Pool, PoolConfig, Selector};
///
/// let pool = Pool::new(&Device::open(Selector::Cpu)?, PoolConfig::default())?;
/// let mut burst = Vec::new();
/// assert_eq!(pool.take_burst(&mut burst, 32), 32);
/// burst[0].set_len(5)?;
/// burst[0].write(0, b"hello")?;
/// assert_eq!(pool.available(), pool.config().slots - 32);
///
/// // Dropping a packet returns it to its pool.
/// burst.clear();
/// assert_eq!(pool.available(), pool.config().slots);
/// # Ok::<(), gpudev::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Handle>);

/// Closes the free list when dropped. The outstanding packets then own the [`Slots`], so a packet
/// needs no reference count while the pool is open.
struct Handle(*const Slots);

// SAFETY: the pointer is a shared reference to `Slots`, which is `Send` and `Sync`.
unsafe impl Send for Handle where Slots: Send + Sync {}
// SAFETY: `&Handle` provides only `&Slots`, and `Slots` is `Sync`.
unsafe impl Sync for Handle where Slots: Sync {}

/// The state of a pool. Each of its packets points to it.
pub(super) struct Slots {
    buffer: Buffer,
    base_address: u64,
    /// `u64::MAX / slot_size`, which replaces a division with a multiplication.
    slot_size_reciprocal: u64,
    config: PoolConfig,
    /// The empty packet of slot 0. Those of other slots differ only in their address.
    first_packet: ExtendedDescriptor,
    map: OnceLock<CpuMap>,
    free_list: FreeList,
    /// One for each slot, and one for the [`Handle`]. It decreases only after the pool is closed.
    reference_count: AtomicUsize,
}

impl Pool {
    /// The maximum of [`PoolConfig::slots`].
    pub const MAX_SLOTS: usize = i32::MAX as usize;

    /// Allocates a pool, and zeroes its memory. A slot is not zeroed again when it is reused.
    pub fn new(device: &Device, config: PoolConfig) -> Result<Self> {
        let PoolConfig {
            location,
            slots,
            slot_size,
            headroom,
        } = config;
        require!(
            (1..=Self::MAX_SLOTS).contains(&slots),
            "slots={slots} is out of range: a pool has 1 to {} slots",
            Self::MAX_SLOTS
        );
        require!(
            headroom <= Packet::MAX_HEADROOM,
            "headroom={headroom} exceeds the maximum of {} bytes",
            Packet::MAX_HEADROOM
        );
        require!(
            headroom < slot_size && slot_size <= MAX_SLOT_SIZE,
            "slot_size={slot_size} must be greater than headroom={headroom}, and at most 1 GiB"
        );
        let buffer = device.allocate(location.kind(), slots * slot_size, BUFFER_ALIGNMENT)?;
        let free_list = FreeList::new(slots as u32)?;
        // `Packet::set_len` exposes unwritten bytes, which must not come from a freed buffer.
        match location {
            Location::Host => buffer.map()?.fill(0, buffer.size(), 0),
            Location::Device => device.fill(&buffer, 0, buffer.size()),
        }?;
        let first_packet = ExtendedDescriptor {
            address: buffer.address() + headroom as u64,
            capacity: (slot_size - headroom) as u32,
            headroom: headroom as u16,
            flags: match location {
                Location::Host => Packet::POOLED,
                Location::Device => Packet::POOLED | Packet::ON_DEVICE,
            },
            ..ExtendedDescriptor::default()
        };
        let state = Box::into_raw(Box::new(Slots {
            base_address: buffer.address(),
            buffer,
            slot_size_reciprocal: u64::MAX / slot_size as u64,
            config,
            first_packet,
            map: OnceLock::new(),
            free_list,
            reference_count: AtomicUsize::new(slots + 1),
        }));
        // SAFETY: `state` was just allocated, and is not shared yet.
        unsafe { (*state).first_packet.owner = state as u64 };
        Ok(Self(Arc::new(Handle(state))))
    }

    #[inline]
    fn slots(&self) -> &Slots {
        // SAFETY: the handle holds a reference count until it is dropped.
        unsafe { &*self.0.0 }
    }

    /// The pool's configuration.
    #[inline]
    pub fn config(&self) -> PoolConfig {
        self.slots().config
    }

    /// The buffer that contains all slots, for export to a NIC or for copies. Slot `index` starts
    /// at offset `index * slot_size`.
    ///
    /// # Safety
    /// No access through the buffer overlaps a packet while a slice of that packet exists, or while
    /// the packet is in a ring.
    pub unsafe fn buffer(&self) -> &Buffer {
        &self.slots().buffer
    }

    /// Takes an empty packet, or returns `None` if the pool is exhausted.
    #[inline]
    pub fn take(&self) -> Option<Packet> {
        let mut indices = [0];
        (self.take_slots(&mut indices) == 1).then(|| self.get_packet_constructor()(indices[0]))
    }

    /// Appends up to `count` empty packets to `burst`, and returns how many it appended.
    #[inline]
    pub fn take_burst(&self, burst: &mut Vec<Packet>, count: usize) -> usize {
        if burst.capacity() - burst.len() < count {
            self.reserve_capacity(burst, count);
        }
        let (old_len, create_packet) = (burst.len(), self.get_packet_constructor());
        let count = count.min(burst.capacity() - old_len);
        let write_packet = move |element: &mut MaybeUninit<Packet>, index| {
            element.write(create_packet(index));
        };
        let elements = &mut burst.spare_capacity_mut()[..count];
        let taken_count = self.slots().free_list.take(elements, write_packet);
        // SAFETY: `take` initialized the first `taken_count` elements of the spare capacity.
        unsafe { burst.set_len(old_len + taken_count) };
        taken_count
    }

    #[cold]
    fn reserve_capacity(&self, burst: &mut Vec<Packet>, count: usize) {
        // A large count, such as `usize::MAX`, must not reserve more than the pool can supply.
        let max_count = if count > CACHE_CAPACITY {
            self.available()
        } else {
            self.config().slots
        };
        // If this fails, the burst is limited to the existing capacity.
        let _ = burst.try_reserve(count.min(max_count));
    }

    /// Returns a function that creates the empty packet for a slot that has been taken.
    #[inline(always)]
    fn get_packet_constructor(&self) -> impl Fn(u32) -> Packet + use<> {
        let (first_packet, slot_size) = (self.slots().first_packet, self.config().slot_size);
        move |index| {
            let address = first_packet.address + u64::from(index) * slot_size as u64;
            Packet(
                ExtendedDescriptor {
                    address,
                    ..first_packet
                }
                .packed(),
            )
        }
    }

    /// Drops every packet of `burst`. It is equivalent to `burst.clear()`, and slightly faster.
    #[inline]
    pub fn put_burst(burst: &mut Vec<Packet>) {
        let Some(pool) = burst.first().and_then(Packet::pool) else {
            return burst.clear();
        };
        if burst.iter().any(|packet| packet.pool() != Some(pool)) {
            return burst.clear();
        }
        // SAFETY: every packet came from `pool`, and setting the length to 0 forgets them.
        unsafe {
            Slots::put(pool, burst);
            burst.set_len(0);
        }
    }

    /// Takes slots without creating packets, for code that has its own descriptors, such as
    /// [`Frame`](super::Frame)s. Stores up to `indices.len()` slot indices, and returns how many.
    ///
    /// The pool's memory is leaked unless each slot is returned with [`put_slots`](Self::put_slots).
    #[inline]
    pub fn take_slots(&self, indices: &mut [u32]) -> usize {
        self.slots()
            .free_list
            .take(indices, |element, index| *element = index)
    }

    /// Returns slots to the pool.
    ///
    /// # Safety
    /// Each index came from [`take_slots`](Self::take_slots) of this pool, and is returned only
    /// once. Nothing accesses its slot afterwards.
    #[inline]
    pub unsafe fn put_slots(&self, indices: &[u32]) {
        // SAFETY: the caller owns these slots and gives them up, as `# Safety` requires.
        unsafe { Slots::free_slots(self.0.0, indices, |_, &index| index) }
    }

    /// The index of the slot that contains `address`, or `None` if it is outside the pool.
    #[inline]
    pub fn get_slot_index(&self, address: u64) -> Option<u32> {
        let slots = self.slots();
        let offset = address.wrapping_sub(slots.base_address);
        (offset < slots.buffer.size() as u64).then(|| {
            let estimate = multiply_high(offset, slots.slot_size_reciprocal);
            // The reciprocal is rounded down, so the estimate is exact or too low by 1.
            let is_low = offset >= (estimate + 1) * slots.config.slot_size as u64;
            estimate as u32 + u32::from(is_low)
        })
    }

    /// Fails in a forked child, where the pool returns no packets.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.slots().buffer.block().check_process()
    }

    /// The number of free slots, including those in the caches of all threads.
    pub fn available(&self) -> usize {
        self.slots().free_list.len()
    }
}

/// The high 64 bits of the 128-bit product.
#[inline(always)]
fn multiply_high(left: u64, right: u64) -> u64 {
    ((u128::from(left) * u128::from(right)) >> 64) as u64
}

impl Slots {
    pub fn get_offset(&self, address: u64) -> usize {
        (address - self.base_address) as usize
    }

    pub fn get_or_create_map(&self) -> Result<&CpuMap> {
        if let Some(map) = self.map.get() {
            return Ok(map);
        }
        let map = self.buffer.map()?;
        Ok(self.map.get_or_init(|| map))
    }

    /// # Safety
    /// The packets came from `this`, and are not used or dropped afterwards.
    #[inline(always)]
    pub unsafe fn put(this: *const Self, packets: &[Packet]) {
        // SAFETY: the packets own their slots and are forgotten, as `# Safety` requires.
        unsafe { Self::free_slots(this, packets, Self::get_packet_index) }
    }

    #[inline(always)]
    fn get_packet_index(&self, packet: &Packet) -> u32 {
        // However its bounds have moved, a packet's capacity extends to the end of its slot. That
        // offset is `(index + 1) * slot_size`, so the product is slightly less than `index + 1`.
        let slot_end = packet.0.address + u64::from(packet.0.capacity);
        multiply_high(slot_end - self.base_address, self.slot_size_reciprocal) as u32
    }

    /// # Safety
    /// The caller owns the slot of each item, and gives it up. This call may free `this`.
    #[inline(always)]
    unsafe fn free_slots<T>(this: *const Self, items: &[T], get_index: impl Fn(&Self, &T) -> u32) {
        // SAFETY: each outstanding slot holds a reference count, and `FreeList::close` waits for a
        // push that is in progress.
        unsafe {
            if !(*this)
                .free_list
                .try_put(items, |item| get_index(&*this, item))
            {
                Self::free_slots_slow_path(this, items, get_index);
            }
        }
    }

    /// # Safety
    /// As for [`free_slots`](Self::free_slots).
    #[cold]
    #[inline(never)]
    unsafe fn free_slots_slow_path<T>(
        this: *const Self,
        items: &[T],
        get_index: impl Fn(&Self, &T) -> u32,
    ) {
        // SAFETY: each outstanding slot holds a reference count. If the list is closed, the handle
        // did not count these slots as free, so their references are still held.
        unsafe {
            let indices = items.iter().map(|item| get_index(&*this, item));
            if !(*this).free_list.put_slow_path(indices) {
                Self::release_references(this, items.len());
            }
        }
    }

    /// # Safety
    /// The caller holds `count` references, and does not use `this` afterwards.
    unsafe fn release_references(this: *const Self, count: usize) {
        // SAFETY: `this` came from `Box::into_raw`, and only the last release sees the count reach 0.
        unsafe {
            if (*this).reference_count.fetch_sub(count, Ordering::AcqRel) == count {
                drop(Box::from_raw(this.cast_mut()));
            }
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle holds one reference, and takes over those of the free slots, whose
        // number is final once the list is closed.
        unsafe {
            if let Some(free_count) = (*self.0).free_list.close() {
                Slots::release_references(self.0, free_count + 1);
            }
        }
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pool").field(&self.config()).finish()
    }
}
