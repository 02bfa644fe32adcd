//! The endpoint of a ring that submits packets to the device.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{Ordering, compiler_fence};
use std::{mem, ptr, slice};

use gpudev_kernel::ring::{Descriptor, GROUP_SIZE, GroupHeader, Phase, publish_group};

use super::item::{Item, RawItem};
use super::packing::{PackingController, pack_headers};
use super::shared::{FIRST_GROUP, GroupInfo, SharedRing};
use super::validation::{PacketValidator, ValidatedGroup, count_segments};
use super::{Function, Monitor};
use crate::sys::prefetch::{lines, prefetch_for_write};
use crate::sys::store_fence;
use crate::{Packet, Result};

/// How many slots ahead the producer prefetches. The device's reads take those cache lines out of
/// the core's exclusive ownership.
const PREFETCH_DISTANCE: u64 = 4;

/// How a group is encoded in its slot.
#[derive(Clone, Copy)]
enum GroupFormat {
    /// The descriptors point to the packets.
    Compact,
    /// The descriptors point to contiguous copies of the headers, which start at `address`.
    Packed { address: u64 },
    /// The descriptors are empty, and the device reads the extended descriptors.
    Extended,
}

/// Submits packets to a ring. It can be on a different thread from its
/// [`Consumer`](super::Consumer).
///
/// ```
/// use gpudev::{Builtin, Device, Function, Pool, PoolConfig, Ring, Selector};
///
/// let device = Device::open(Selector::Cpu)?;
/// let pool = Pool::new(&device, PoolConfig::default())?;
/// let function = Function::builtin(&device, Builtin::Pass)?;
/// let (mut producer, _consumer) = Ring::builder(&function).bursts(2).build()?;
///
/// // The ring holds two bursts of 32. The remaining packets stay with the caller.
/// let mut burst = Vec::new();
/// pool.take_burst(&mut burst, 100);
/// assert_eq!(producer.submit(&mut burst)?, 64);
/// assert_eq!((burst.len(), producer.room()), (36, 0));
/// # Ok::<(), gpudev::Error>(())
/// ```
// The alignment prevents false sharing with a `Consumer` that is stored next to it.
#[repr(align(128))]
pub struct Producer<T: Item = Packet> {
    shared: Arc<SharedRing>,
    validator: PacketValidator,
    packing: PackingController,
    next_group: u64,
    /// The number of groups published on each queue.
    main_sequence: u64,
    low_latency_sequence: u64,
    /// The number of descriptors that each slot holds from the previous generation.
    main_descriptor_counts: Box<[u8]>,
    low_latency_descriptor_count: u8,
    /// Whether a NIC's writes to device memory must be flushed before the kernel reads them.
    needs_flush: bool,
    has_avx2: bool,
    function: Function,
    item: PhantomData<T>,
}

impl<T: Item> Producer<T> {
    pub(super) fn new(
        shared: Arc<SharedRing>,
        function: Function,
        needs_flush: bool,
    ) -> Result<Self> {
        Ok(Self {
            validator: PacketValidator::new(
                function.device().owner()?,
                shared.config.frame_room.unwrap_or_default(),
            ),
            packing: PackingController::default(),
            next_group: FIRST_GROUP,
            main_sequence: 0,
            low_latency_sequence: 0,
            main_descriptor_counts: vec![0; shared.slot_count()].into(),
            low_latency_descriptor_count: 0,
            needs_flush,
            has_avx2: is_x86_feature_detected!("avx2"),
            shared,
            function,
            item: PhantomData,
        })
    }

    /// Moves packets from the front of `burst` into the ring, and returns how many. Packets that
    /// do not fit stay in `burst`, which is the ring's backpressure. A chain is submitted whole or not at all.
    ///
    /// The call stops before a packet that is invalid, or that the device cannot access. If that
    /// packet is the first, the call fails with an error for which
    /// [`is_packet_rejection`](crate::Error::is_packet_rejection) is true, and the ring remains
    /// usable. On a stopped ring it fails with [`Error::RingStopped`](crate::Error::RingStopped).
    #[inline]
    pub fn submit(&mut self, burst: &mut Vec<T>) -> Result<usize> {
        // SAFETY: the ring owns the accepted packets, and `forget_prefix` does not drop them.
        unsafe {
            let count = self.submit_array(burst.as_ptr(), burst.len())?;
            forget_prefix(burst, count, burst.len());
            Ok(count)
        }
    }

    /// Like [`submit`](Self::submit), but moves each packet that the ring rejects, with all of its
    /// segments, to `rejected`, and continues with the next. Use it for traffic from a network.
    pub fn submit_or_reject(&mut self, burst: &mut Vec<T>, rejected: &mut Vec<T>) -> Result<usize> {
        let (items, len) = (burst.as_ptr(), burst.len());
        // SAFETY: a length of 0 is always valid. It makes a panic leak packets, not drop them twice.
        unsafe { burst.set_len(0) };
        let (mut index, mut count) = (0, 0);
        let result = loop {
            // SAFETY: items `index..len` are initialized, and `index` then skips the accepted ones.
            match unsafe { self.submit_array(items.add(index), len - index) } {
                Ok(accepted) => {
                    (index, count) = (index + accepted, count + accepted);
                    if accepted == 0 || index == len || self.room() == 0 {
                        break Ok(count);
                    }
                }
                // SAFETY: items `index..len` are initialized, and `T::Raw` has the layout of `T`.
                // Each segment is read once, because `index` then skips it.
                Err(error) if error.is_packet_rejection() => unsafe {
                    let remaining = items.add(index).cast::<T::Raw>();
                    let end = index + count_segments(slice::from_raw_parts(remaining, len - index));
                    rejected.extend((index..end).map(|segment| items.add(segment).read()));
                    index = end;
                },
                Err(error) if count == 0 => break Err(error),
                Err(_) => break Ok(count),
            }
        };
        // SAFETY: the first `index` items have been moved out, and the others are initialized.
        unsafe { forget_prefix(burst, index, len) };
        result
    }

    /// Like [`submit`](Self::submit), for a raw array such as a C caller's.
    ///
    /// # Safety
    /// `burst` points to `len` packets, and is aligned to at least 8 bytes. The ring owns the
    /// packets that it accepts, so the caller must not use or drop them.
    #[inline]
    pub unsafe fn submit_array(&mut self, burst: *const T, len: usize) -> Result<usize> {
        // SAFETY: `burst` points to `len` items, and `T::Raw` has the layout of `T`.
        let items = unsafe { slice::from_raw_parts(burst.cast::<T::Raw>(), len) };
        self.function.device().check_process()?;
        if let Some(error) = self.shared.status.close_reason.get() {
            return Err(error.clone());
        }
        self.validator.refresh_cache();
        // The device polls this line. Stores commit in order, so a miss would stall all later ones.
        prefetch_for_write(self.shared.tail().as_ptr().cast());
        let free_slots = self.room();
        // The device sees the low-latency slot sooner, but the CPU writes it more slowly, so it is
        // used only for a single group on an empty ring.
        let is_single_burst = free_slots == self.shared.slot_count()
            && items.len() <= GROUP_SIZE
            && self.shared.low_latency_slot().is_some();
        let end_group = self.next_group + free_slots as u64;

        let mut count = 0;
        if self.has_avx2 && self.validator.expects_compact_group() && !self.must_flush() {
            // SAFETY: `has_avx2` is the result of CPU feature detection.
            count = unsafe { self.submit_fast_path(items, end_group, is_single_burst) };
        }
        if count < items.len() {
            match self.submit_slow_path(items, &mut count, end_group, is_single_burst) {
                Err(error) if count == 0 => {
                    let rejected = &self.shared.status.producer.rejected;
                    rejected.add(error.is_packet_rejection().into());
                    return Err(error);
                }
                _ => {}
            }
        }
        if count > 0 {
            let (shared, status) = (&*self.shared, &self.shared.status);
            status.producer.submitted.add(count);
            shared.tail().store(self.main_sequence, Ordering::Release);
            shared.submitted.store(self.next_group, Ordering::Release);
            compiler_fence(Ordering::SeqCst);
            if status.needs_wakeup.load(Ordering::Relaxed) {
                status.scheduler_thread.unpark();
            }
        }
        Ok(count)
    }

    #[inline]
    fn must_flush(&self) -> bool {
        self.needs_flush && self.shared.has_device_packets.load(Ordering::Relaxed)
    }

    /// Publishes groups before `end_group` while they are within the fast-path bounds. Returns the
    /// number of packets published.
    #[target_feature(enable = "avx2")]
    fn submit_fast_path(
        &mut self,
        burst: &[T::Raw],
        end_group: u64,
        is_single_burst: bool,
    ) -> usize {
        let mut count = 0;
        while count < burst.len() && self.next_group < end_group {
            let remaining = &burst[count..];
            // SAFETY: this function requires AVX2, and `next_group < end_group` means a free slot.
            let published_count = unsafe {
                match remaining.first_chunk::<GROUP_SIZE>() {
                    // The same code, specialized for a constant length.
                    Some(full_group) => self.try_publish_compact(full_group, is_single_burst),
                    None => self.try_publish_compact(remaining, is_single_burst),
                }
            };
            if published_count == 0 {
                break;
            }
            count += published_count;
        }
        count
    }

    /// Returns the number of packets published: all of `items`, or 0.
    ///
    /// # Safety
    /// The CPU has AVX2, the ring has a free slot, and `items` is at most one group.
    #[inline(always)]
    unsafe fn try_publish_compact(&mut self, items: &[T::Raw], is_single_burst: bool) -> usize {
        let destination = self.shared.items(self.next_group);
        // SAFETY: the slot is free, so the producer owns its aligned storage. The CPU has AVX2.
        if !unsafe { self.validator.copy_and_validate(items, destination) } {
            return 0;
        }
        if !(self.should_pack(is_single_burst) && self.try_publish_packed(items, is_single_burst)) {
            self.publish(items, GroupFormat::Compact, is_single_burst);
        }
        items.len()
    }

    #[inline(always)]
    fn should_pack(&mut self, is_single_burst: bool) -> bool {
        let shared = &*self.shared;
        let take_backlog_flag = || {
            shared.had_backlog.load(Ordering::Relaxed)
                && shared.had_backlog.swap(false, Ordering::Relaxed)
        };
        shared.config.header_bytes != 0
            && self.validator.is_fast_path_in_host_memory()
            && match is_single_burst {
                // Saves the device one PCIe round trip, but requires it to see writes in order.
                true => !self.needs_flush,
                false => self.packing.should_pack(take_backlog_flag),
            }
    }

    /// Packs the headers of a validated compact group in host memory, and publishes it. Returns
    /// false if a packet is shorter than `header_bytes`.
    #[inline(never)]
    fn try_publish_packed(&mut self, items: &[T::Raw], is_single_burst: bool) -> bool {
        let shared = &*self.shared;
        let header_bytes = shared.config.header_bytes;
        let (destination, address) = shared.packing_destination(self.next_group, is_single_burst);
        if !is_single_burst {
            let next_headers = shared.packed_headers(self.next_group + 1);
            lines(next_headers, items.len() * header_bytes).for_each(prefetch_for_write);
        }
        // SAFETY: the items are validated host packets that the ring owns. The slot is free, so
        // the producer owns its header storage.
        if !unsafe { pack_headers(items, header_bytes, destination) } {
            return false;
        }
        shared.status.producer.packed.add(items.len());
        self.publish(items, GroupFormat::Packed { address }, is_single_burst);
        true
    }

    /// Publishes groups of any format before `end_group`. Starts at `burst[*count]`, and adds the
    /// number of packets published to `count`, even if it then fails.
    #[inline(never)]
    fn submit_slow_path(
        &mut self,
        burst: &[T::Raw],
        count: &mut usize,
        end_group: u64,
        is_single_burst: bool,
    ) -> Result<()> {
        let mut has_flushed = false;
        while *count < burst.len() && self.next_group < end_group {
            let copies = self.shared.items::<T::Raw>(self.next_group);
            // SAFETY: the slot is free, so the producer owns its storage for a whole group.
            let ValidatedGroup {
                packet_count,
                is_compact,
                has_device_packets,
            } = unsafe { self.validator.copy_group(&burst[*count..], copies) }?;
            let device_packets_flag = &self.shared.has_device_packets;
            if has_device_packets && !device_packets_flag.load(Ordering::Relaxed) {
                device_packets_flag.store(true, Ordering::Relaxed);
            }
            if self.must_flush() && !has_flushed {
                self.function.device().wmb()?;
                has_flushed = true;
            }
            self.publish(
                // SAFETY: `copy_group` initialized `packet_count` items.
                unsafe { slice::from_raw_parts(copies, packet_count) },
                if is_compact {
                    GroupFormat::Compact
                } else {
                    GroupFormat::Extended
                },
                is_single_burst && packet_count == burst.len(),
            );
            *count += packet_count;
        }
        let counters = &self.shared.status.producer;
        counters.pushed_back.add(burst.len() - *count);
        Ok(())
    }

    /// Publishes a group whose items have been copied into the ring.
    #[inline(always)]
    fn publish(&mut self, items: &[T::Raw], format: GroupFormat, is_single_burst: bool) {
        let (shared, group, packet_count) = (&*self.shared, self.next_group, items.len());
        let info = GroupInfo {
            packet_count,
            is_packed: matches!(format, GroupFormat::Packed { .. }),
        };
        shared.set_group_info(group, info);
        let first = items[0].to_extended(self.validator.frame_room);
        let header = match format {
            GroupFormat::Extended => GroupHeader::extended(group, packet_count),
            _ => GroupHeader::compact(group, packet_count, first.headroom, first.capacity as u16),
        };
        let stride = shared.config.header_bytes;
        let descriptors = items.iter().enumerate().map(|(lane, item)| match format {
            GroupFormat::Compact => item.descriptor(),
            GroupFormat::Packed { address } => {
                Descriptor::new(address + (lane * stride) as u64, item.descriptor().length())
            }
            GroupFormat::Extended => Descriptor::default(),
        });
        let replace_count = |count: &mut u8| usize::from(mem::replace(count, packet_count as u8));
        if is_single_burst && let Some(slot) = shared.low_latency_slot() {
            // The first fence orders the write-combined stores after the stores to the packets.
            // The second drains the write-combining buffers.
            store_fence();
            publish_group(
                slot,
                Phase::from_sequence(self.low_latency_sequence, 1),
                header,
                descriptors,
                replace_count(&mut self.low_latency_descriptor_count),
            );
            store_fence();
            self.low_latency_sequence += 1;
        } else {
            let later_items = shared.items::<T::Raw>(group + 2);
            lines(later_items.cast(), size_of_val(items)).for_each(prefetch_for_write);
            let sequence = self.main_sequence;
            let later_slot = shared.main_slot(sequence + PREFETCH_DISTANCE);
            let descriptor_bytes = packet_count * size_of::<Descriptor>();
            lines(later_slot.as_ptr().cast(), descriptor_bytes).for_each(prefetch_for_write);
            prefetch_for_write(later_slot[GROUP_SIZE].as_ptr().cast());
            publish_group(
                shared.main_slot(sequence),
                Phase::from_sequence(sequence, shared.slot_count() as u64),
                header,
                descriptors,
                replace_count(&mut self.main_descriptor_counts[shared.slot_index(sequence)]),
            );
            self.main_sequence += 1;
        }
        self.next_group += 1;
    }

    /// The number of free slots. Each holds a burst of up to 32 packets.
    #[inline]
    pub fn room(&self) -> usize {
        let in_flight = self.next_group - self.shared.collected.load(Ordering::Acquire);
        self.shared.slot_count() - in_flight as usize
    }

    /// A handle to the ring's counters.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.shared.status.clone())
    }
}

/// Removes the first `count` items without dropping them.
///
/// # Safety
/// `count <= len <= burst.capacity()`, and items `count..len` are initialized.
#[inline]
unsafe fn forget_prefix<T>(burst: &mut Vec<T>, count: usize, len: usize) {
    let remaining = len - count;
    // SAFETY: both ranges are within the allocation, and `remaining` initialized items are moved.
    unsafe {
        if remaining > 0 && count > 0 {
            let start = burst.as_mut_ptr();
            ptr::copy(start.add(count), start, remaining);
        }
        burst.set_len(remaining);
    }
}

impl<T: Item> Drop for Producer<T> {
    fn drop(&mut self) {
        let status = &self.shared.status;
        status.is_producer_dropped.store(true, Ordering::Release);
        status.scheduler_thread.unpark();
    }
}

impl<T: Item> std::fmt::Debug for Producer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Producer")
            .field(&self.monitor().stats())
            .finish()
    }
}
