//! Packet pools.
//!
//! C can copy a descriptor and put it twice, so each slot has a state byte. A slot that is in use
//! records the index of the biased lock under which it was taken, and leaves that state only under
//! the same lock. A thread that takes and puts its own packets therefore executes no atomic
//! read-modify-write. `gpudev_pool_destroy` holds every lock, so any one keeps a pool alive.

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use gpudev::{Error, Pool, PoolConfig};

use crate::biased_lock::{LOCK_COUNT, LockGuard, lock_index, lock_own};
use crate::boundary::{
    Failure, In, Out, Result, VersionedStruct, or_default, return_count, return_status,
};
use crate::device::{get_device, gpudev_device};
use crate::handle::Table;
use crate::memory::decode_location;
use crate::packet::gpudev_packet;

/// A slot state: in the free list. The states below `LOCK_COUNT` are lock indices.
const FREE: u8 = LOCK_COUNT;
/// A slot state: left in a ring or a scatter that was destroyed. It counts as free, but is reused
/// last, because the caller may have kept a copy of its descriptor to put back.
const ABANDONED: u8 = LOCK_COUNT + 1;

/// How many slot indices are converted at a time.
const CHUNK_SIZE: usize = 32;

/// The `headroom` setting for 0 bytes, since 0 selects the default.
pub const GPUDEV_NO_HEADROOM: u32 = 0xffff_ffff;

/// The settings of a pool.
#[repr(C)]
pub struct gpudev_pool_config {
    pub struct_size: usize,
    /// How many packets there are. 16,384 by default.
    pub slots: usize,
    /// The stride of the slots in bytes, including headroom. 2,176 by default.
    pub slot_size: usize,
    /// The headroom of a new packet in bytes, or GPUDEV_NO_HEADROOM. 128 by default.
    pub headroom: u32,
    /// GPUDEV_ON_HOST, the default, or GPUDEV_ON_DEVICE.
    pub location: u32,
}

// SAFETY: `repr(C)`, with `struct_size` first and only integers after it.
unsafe impl VersionedStruct for gpudev_pool_config {}

/// A fixed number of packets, with a cache for each thread.
pub struct gpudev_pool {
    pub(crate) pool: Pool,
    base_address: u64,
    config: PoolConfig,
    /// The descriptor of slot 0. As words it takes three stores, and as fields six.
    first_packet: [u64; 4],
    /// `2^64 / slot_size` rounded up, if multiplying by it divides every offset in the pool exactly.
    reciprocal: Option<u64>,
    states: Box<[AtomicU8]>,
    abandoned_count: AtomicUsize,
}

pub(crate) static POOLS: Table<gpudev_pool> = Table::new("pool");

/// Returns the pool, which stays alive while `_guard` is held.
#[inline(always)]
fn get_locked_pool(handle: *const gpudev_pool, _guard: &LockGuard) -> Result<&gpudev_pool> {
    // SAFETY: `gpudev_pool_destroy` removes a handle only while it holds every lock.
    unsafe { POOLS.get_unguarded(handle) }
}

/// Returns the slots that contain `addresses` to their pools, and ignores other addresses.
pub(crate) fn abandon_slots(addresses: &[u64]) {
    POOLS.find(|pool| {
        let indices = addresses
            .iter()
            .filter_map(|&address| pool.pool.get_slot_index(address));
        for state in indices.map(|index| &pool.states[index as usize]) {
            if let owner @ ..LOCK_COUNT = state.load(Relaxed) {
                let _guard = lock_index(owner);
                if state.load(Relaxed) == owner {
                    pool.abandoned_count.fetch_add(1, Relaxed);
                    state.store(ABANDONED, Relaxed);
                }
            }
        }
        None::<()>
    });
}

impl gpudev_pool {
    fn new(pool: Pool) -> Result<Self> {
        let (config, mut states) = (pool.config(), Vec::new());
        states
            .try_reserve_exact(config.slots)
            .map_err(|error| Error::OutOfMemory {
                requested: config.slots,
                cause: format!("the pool's slot states: {error}"),
            })?;
        states.resize_with(config.slots, || AtomicU8::new(FREE));
        // SAFETY: only the buffer's address is read.
        let base_address = unsafe { pool.buffer() }.address();
        let first_packet = gpudev_packet {
            data: (base_address + config.headroom as u64) as _,
            len: 0,
            capacity: (config.slot_size - config.headroom) as u32,
            headroom: config.headroom as u16,
            flags: 0,
            verdict: 0,
            word: 0,
            cookie: 0,
        };
        // The rounding error is below `slot_size`, and is multiplied by the offset.
        let slot_size = config.slot_size as u64;
        let max_error = (config.slots as u64 * slot_size).checked_mul(slot_size);
        Ok(Self {
            reciprocal: max_error.and((u64::MAX / slot_size).checked_add(1)),
            base_address,
            // SAFETY: `gpudev_packet` is 32 bytes with no padding.
            first_packet: unsafe { transmute::<gpudev_packet, [u64; 4]>(first_packet) },
            config,
            states: states.into(),
            abandoned_count: AtomicUsize::new(0),
            pool,
        })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.base_address as _
    }

    pub(crate) fn size(&self) -> usize {
        self.config.slots * self.config.slot_size
    }

    fn count_free_slots(&self) -> usize {
        self.pool.available() + self.abandoned_count.load(Relaxed)
    }

    #[inline(always)]
    fn take_packets(&self, packets: &mut [MaybeUninit<gpudev_packet>], guard: &LockGuard) -> usize {
        // Locals, which the stores below cannot alias.
        let (states, owner, slot_size) = (&*self.states, guard.index, self.config.slot_size);
        let [first_data, lengths, headroom, cookie] = self.first_packet;
        let (mut indices, mut total) = ([0; CHUNK_SIZE], 0);
        for chunk in packets.chunks_mut(CHUNK_SIZE) {
            let count = self.pool.take_slots(&mut indices[..chunk.len()]);
            for (packet, &index) in chunk.iter_mut().zip(&indices[..count]) {
                // SAFETY: `states` has an entry for every slot index of the pool.
                unsafe { states.get_unchecked(index as usize) }.store(owner, Relaxed);
                let words = [
                    first_data + u64::from(index) * slot_size as u64,
                    lengths,
                    headroom,
                    cookie,
                ];
                // SAFETY: any 32 bytes are a `gpudev_packet`.
                packet.write(unsafe { transmute::<[u64; 4], gpudev_packet>(words) });
            }
            total += count;
            if count < chunk.len() {
                break;
            }
        }
        total
    }

    /// Frees the leading packets that were taken under the lock of `guard`, and returns how many.
    #[inline(always)]
    fn put_packets(&self, packets: &[gpudev_packet], guard: &LockGuard) -> usize {
        let base_address = self.base_address;
        match self.reciprocal {
            // Fewer instructions than `get_slot_index`, which corrects for rounding.
            Some(reciprocal) => self.put_indexed_packets(packets, guard, |address| {
                let offset = address.wrapping_sub(base_address);
                ((u128::from(offset) * u128::from(reciprocal)) >> 64) as usize
            }),
            None => self.put_indexed_packets(packets, guard, |address| {
                self.pool
                    .get_slot_index(address)
                    .map_or(usize::MAX, |index| index as usize)
            }),
        }
    }

    /// `get_index` maps an address to its slot index, or to a larger one if it is outside the pool.
    #[inline(always)]
    fn put_indexed_packets(
        &self,
        packets: &[gpudev_packet],
        guard: &LockGuard,
        get_index: impl Fn(u64) -> usize,
    ) -> usize {
        let (states, owner) = (&*self.states, guard.index);
        let try_free = |packet: &gpudev_packet, freed_index: &mut u32| {
            let index = get_index(packet.get_buffer_address());
            *freed_index = index as u32;
            let state = states
                .get(index)
                .filter(|state| state.load(Relaxed) == owner);
            state.map(|state| state.store(FREE, Relaxed)).is_some()
        };
        let (mut indices, mut total) = ([0; CHUNK_SIZE], 0);
        for chunk in packets.chunks(CHUNK_SIZE) {
            let mut pairs = chunk.iter().zip(&mut indices);
            let first_kept = pairs.position(|(packet, index)| !try_free(packet, index));
            let count = first_kept.unwrap_or(chunk.len());
            // SAFETY: each of these slots was in use, and became free once, under its lock.
            unsafe { self.pool.put_slots(&indices[..count]) };
            total += count;
            if count < chunk.len() {
                break;
            }
        }
        total
    }

    /// Moves a slot to the free list if it is abandoned.
    fn try_reclaim_slot(&self, index: u32) -> bool {
        let state = &self.states[index as usize];
        let is_reclaimed = state.load(Relaxed) == ABANDONED
            && state
                .compare_exchange(ABANDONED, FREE, Relaxed, Relaxed)
                .is_ok();
        if is_reclaimed {
            self.abandoned_count.fetch_sub(1, Relaxed);
            // SAFETY: the slot was taken, and only this thread has changed its state to `FREE`.
            unsafe { self.pool.put_slots(&[index]) };
        }
        is_reclaimed
    }

    /// Moves every abandoned slot to the free list, and returns whether there were any.
    #[cold]
    fn reclaim_abandoned_slots(&self) -> bool {
        let has_abandoned_slots = self.abandoned_count.load(Relaxed) > 0;
        if has_abandoned_slots {
            (0..self.config.slots as u32).for_each(|index| _ = self.try_reclaim_slot(index));
        }
        has_abandoned_slots
    }

    /// For a packet at which `put_packets` stopped: returns the lock that it was taken under, or
    /// `None` if it was abandoned and is now free.
    fn find_owner_or_reclaim(&self, packet: &gpudev_packet) -> Result<Option<u8>> {
        let reject = |reason| Failure::invalid(format!("the packet at {:p} {reason}", packet.data));
        let index = self.pool.get_slot_index(packet.get_buffer_address());
        let index = index.ok_or_else(|| reject("is not from this pool"))?;
        match self.states[index as usize].load(Relaxed) {
            owner @ ..LOCK_COUNT => Ok(Some(owner)),
            _ if self.try_reclaim_slot(index) => Ok(None),
            _ => Err(reject("is already free")),
        }
    }
}

impl Drop for gpudev_pool {
    fn drop(&mut self) {
        self.reclaim_abandoned_slots();
    }
}

/// Puts packets that other threads took, or that are abandoned or invalid.
#[inline(never)]
fn put_slow_path(
    handle: *const gpudev_pool,
    mut packets: &[gpudev_packet],
    mut guard: LockGuard,
) -> Result<()> {
    let mut outcome = Ok(());
    while let Some(packet) = packets.first() {
        match get_locked_pool(handle, &guard)?.find_owner_or_reclaim(packet) {
            Ok(Some(owner)) => {
                if owner != guard.index {
                    drop(guard);
                    guard = lock_index(owner);
                }
                let count = get_locked_pool(handle, &guard)?.put_packets(packets, &guard);
                packets = &packets[count..];
            }
            result => {
                outcome = outcome.and(result.map(drop));
                packets = &packets[1..];
            }
        }
    }
    outcome
}

/// Allocates a packet pool, whose memory is zeroed.
///
/// @param device The device.
/// @param config The settings, or null for the defaults.
/// @param pool Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if a setting is out of range.
/// - -ENOMEM if there is not enough memory.
/// - -E2BIG if a setting is newer than the library.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_pool_create(
    device: *mut gpudev_device,
    config: In<gpudev_pool_config>,
    pool: Out<*mut gpudev_pool>,
) -> c_int {
    POOLS.create(pool, || {
        let (config, default) = (config.read_config()?, PoolConfig::default());
        let config = PoolConfig {
            location: decode_location(config.location)?,
            slots: or_default(config.slots, default.slots),
            slot_size: or_default(config.slot_size, default.slot_size),
            headroom: match config.headroom {
                GPUDEV_NO_HEADROOM => 0,
                bytes => or_default(bytes as usize, default.headroom),
            },
        };
        gpudev_pool::new(Pool::new(&get_device(device)?.0, config)?)
    })
}

/// Frees a pool.
///
/// @param pool The pool, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `pool` is stale.
/// - -EBUSY if some of its packets are in use. The pool is unchanged.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_pool_destroy(pool: *mut gpudev_pool) -> c_int {
    if pool.is_null() {
        return 0;
    }
    return_status(|| {
        // Declared first, so that the memory is freed after the locks are released.
        let object = POOLS.get(pool)?;
        let _guards: Vec<_> = (0..LOCK_COUNT).map(lock_index).collect();
        let used_count = object
            .config
            .slots
            .saturating_sub(object.count_free_slots());
        // In a forked child, the pool has no free list to count.
        if used_count > 0 && object.pool.check_process().is_ok() {
            let message = format!("{used_count} of the pool's packets are still in use");
            return Err(Failure::new(libc::EBUSY, message));
        }
        POOLS.remove(pool)?;
        Ok(())
    })
}

/// Allocates empty packets from a pool.
///
/// @param pool The pool.
/// @param packets Receives up to `max_count` packets.
/// @param max_count The length of `packets`.
/// @return The number of packets stored, which is 0 if the pool is empty, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `pool` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_pool_take(
    pool: *mut gpudev_pool,
    mut packets: Out<gpudev_packet>,
    max_count: usize,
) -> c_int {
    return_count(|| {
        let packets = packets.as_slice(max_count)?;
        let guard = lock_own();
        let pool = get_locked_pool(pool, &guard)?;
        let mut count = 0;
        loop {
            count += pool.take_packets(&mut packets[count..], &guard);
            if count == max_count || !pool.reclaim_abandoned_slots() {
                return Ok(count);
            }
        }
    })
}

/// Returns packets to their pool.
///
/// @param pool The pool.
/// @param packets Packets from gpudev_pool_take(). Their bounds may have moved.
/// @param count The length of `packets`.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `pool` is stale.
/// - -EINVAL if a required pointer is null; or if a packet is not from `pool`, or is already free.
///   The other packets are still returned.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_pool_put(
    pool: *mut gpudev_pool,
    packets: In<gpudev_packet>,
    count: usize,
) -> c_int {
    return_status(|| {
        let packets = packets.as_slice(count)?;
        let guard = lock_own();
        match &packets[get_locked_pool(pool, &guard)?.put_packets(packets, &guard)..] {
            [] => Ok(()),
            remaining => put_slow_path(pool, remaining, guard),
        }
    })
}

/// Counts the free packets of a pool.
///
/// @param pool The pool.
/// @return The number of free packets, or a negative errno:
/// - -EINVAL if `pool` is null.
/// - -EBADF if `pool` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_pool_available(pool: *mut gpudev_pool) -> c_int {
    return_count(|| Ok(POOLS.get(pool)?.count_free_slots()))
}

/// Gets the address range that contains all slots of a pool.
///
/// @param pool The pool.
/// @param start Receives the start address.
/// @param size Receives the size in bytes.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `pool` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_pool_memory(
    pool: *mut gpudev_pool,
    start: Out<*mut c_void>,
    size: Out<usize>,
) -> c_int {
    return_status(|| {
        let pool = POOLS.get(pool)?;
        start.set(pool.start().cast())?;
        size.set(pool.size())
    })
}
