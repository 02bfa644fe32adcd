//! A ring's memory layout, and the state that its producer, consumer and scheduler share.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::{ptr, slice};

use crossbeam_utils::CachePadded;
use gpudev_kernel::ring::{
    COMPLETION_WORDS, CONTROL_WORDS, Completion, ExtendedDescriptor, GROUP_NUMBER_MODULUS,
    GROUP_SIZE, PacketResult, Queue, RingEntry, SLOT_WORDS, StagingConfig, poll_completion,
};

use super::Room;
use super::item::RawItem;
use super::monitor::RingStatus;
use super::state::FunctionState;
use crate::{Buffer, CpuMap, Device, Packet, Result};

/// A ring's first group number. It is just below the wraparound, so every busy ring tests that.
pub(super) const FIRST_GROUP: u64 = GROUP_NUMBER_MODULUS - 1000;

const WORD_SIZE: usize = size_of::<u64>();
const SLOT_SIZE: usize = SLOT_WORDS * WORD_SIZE;
/// Two cache lines, because the CPU prefetches lines in pairs.
const ARRAY_ALIGNMENT: usize = 128;

/// The offsets or addresses of the arrays in host memory. Each has one element for every slot.
#[derive(Clone, Copy)]
struct HostLayout {
    tail: usize,
    slots: usize,
    completions: usize,
    items: usize,
    results: usize,
    packed_headers: usize,
    end: usize,
}

impl HostLayout {
    fn new(base: usize, config: RingConfig) -> Self {
        let array_end = |start: usize, element_size: usize| {
            start + (config.slot_count * element_size).next_multiple_of(ARRAY_ALIGNMENT)
        };
        let slots = base + ARRAY_ALIGNMENT;
        let completions = array_end(slots, SLOT_SIZE);
        let items = array_end(completions, COMPLETION_WORDS * WORD_SIZE);
        let results = array_end(items, GROUP_SIZE * size_of::<ExtendedDescriptor>());
        let packed_headers = array_end(results, GROUP_SIZE * size_of::<PacketResult>());
        Self {
            tail: base,
            slots,
            completions,
            items,
            results,
            packed_headers,
            end: array_end(packed_headers, GROUP_SIZE * config.header_bytes),
        }
    }
}

/// A ring's validated settings.
#[derive(Clone, Copy)]
pub(super) struct RingConfig {
    /// The maximum number of groups in flight, a power of two.
    pub slot_count: usize,
    /// `Some` if the items are frames, which own no memory.
    pub frame_room: Option<Room>,
    /// The number of leading bytes of each packet that the function sees, or 0 for all.
    pub header_bytes: usize,
    pub staging: StagingConfig,
    /// Whether the number of warps follows the backlog.
    pub is_scaled: bool,
    pub max_multiprocessors: Option<u32>,
}

/// What the producer records for the consumer about a group in flight.
#[derive(Clone, Copy)]
pub(super) struct GroupInfo {
    pub packet_count: usize,
    /// Whether the device processes packed copies of the headers.
    pub is_packed: bool,
}

/// The allocations behind a ring's raw addresses.
struct RingMemory {
    _host_map: CpuMap,
    control: Buffer,
    _low_latency_map: Option<CpuMap>,
}

/// The producer, the consumer and the scheduler each hold a reference. The scheduler drops its
/// reference only when no kernel can access the ring, so packets in use are never freed.
pub(super) struct SharedRing {
    pub status: Arc<RingStatus>,
    pub state: Arc<FunctionState>,
    pub entry: RingEntry,
    pub config: RingConfig,
    /// All groups before this one have been published to the device.
    pub submitted: CachePadded<AtomicU64>,
    /// All groups before this one have been returned to the caller.
    pub collected: CachePadded<AtomicU64>,
    /// How many packets of group `collected` had been returned when the consumer was dropped.
    pub partially_collected_count: AtomicUsize,
    /// Whether any packet so far was in device memory.
    pub has_device_packets: AtomicBool,
    /// Set by the consumer when the ring is nearly full and its oldest group is incomplete.
    /// Cleared by the producer.
    pub had_backlog: CachePadded<AtomicBool>,
    group_infos: Box<[AtomicU8]>,
    layout: HostLayout,
    /// The CPU address of the low-latency slot.
    low_latency_address: Option<usize>,
    memory: RingMemory,
}

impl SharedRing {
    pub fn new(
        device: &Device,
        config: RingConfig,
        has_low_latency_warp: bool,
        status: Arc<RingStatus>,
        state: Arc<FunctionState>,
    ) -> Result<Self> {
        let offsets = HostLayout::new(0, config);
        let host = device.alloc_host(offsets.end)?;
        let host_map = host.map()?;
        host_map.fill(0, offsets.items, 0)?;
        let addresses = HostLayout::new(host.block().address() as usize, config);

        // Device memory holds the two queues' control blocks, then the low-latency slot.
        let control_size = CONTROL_WORDS * WORD_SIZE;
        let low_latency_size = SLOT_SIZE + GROUP_SIZE * config.header_bytes;
        let control = device.alloc(2 * control_size + low_latency_size)?;
        let control_address =
            |index: usize| control.block().address() + (index * control_size) as u64;
        // The slot is only an optimization, so it is omitted if device memory cannot be mapped.
        let low_latency_map = has_low_latency_warp
            .then(|| control.map_range(2 * control_size, low_latency_size).ok())
            .flatten();
        let mut low_latency_address = None;
        if let Some(map) = &low_latency_map {
            map.fill(0, map.size(), 0)?;
            // A PCIe read flushes the posted writes, so no kernel sees the previous contents.
            map.read_u64(0)?;
            low_latency_address = Some(map.range(0, map.size())? as usize);
        }
        Ok(Self {
            status,
            state,
            config,
            entry: RingEntry {
                main: Queue {
                    slots: addresses.slots as u64,
                    slot_count: config.slot_count as u64,
                    control: control_address(0),
                },
                low_latency: Queue {
                    slots: low_latency_address.map_or(0, |_| control_address(2)),
                    slot_count: 1,
                    control: control_address(1),
                },
                tail: addresses.tail as u64,
                extended_descriptors: addresses.items as u64,
                results: addresses.results as u64,
                completions: addresses.completions as u64,
                packed_headers: addresses.packed_headers as u64,
                header_bytes: config.header_bytes as u64,
                ..RingEntry::default()
            },
            submitted: CachePadded::new(FIRST_GROUP.into()),
            collected: CachePadded::new(FIRST_GROUP.into()),
            partially_collected_count: AtomicUsize::new(0),
            has_device_packets: AtomicBool::new(false),
            had_backlog: CachePadded::default(),
            group_infos: (0..config.slot_count).map(|_| AtomicU8::new(0)).collect(),
            layout: HostLayout::new(host_map.range(0, offsets.end)? as usize, config),
            low_latency_address,
            memory: RingMemory {
                _host_map: host_map,
                control,
                _low_latency_map: low_latency_map,
            },
        })
    }

    #[inline]
    pub fn slot_count(&self) -> usize {
        self.group_infos.len()
    }

    /// The array index for a group number or a sequence number.
    #[inline]
    pub fn slot_index(&self, number: u64) -> usize {
        number as usize & (self.slot_count() - 1)
    }

    /// The element for `number` in `array`, whose elements each consist of `stride` `T`s.
    #[inline]
    fn element<T>(&self, array: usize, stride: usize, number: u64) -> *mut T {
        (array as *mut T).wrapping_add(self.slot_index(number) * stride)
    }

    #[inline]
    pub fn group_info(&self, group: u64) -> GroupInfo {
        let byte = self.group_infos[self.slot_index(group)].load(Ordering::Relaxed);
        GroupInfo {
            packet_count: usize::from(byte >> 1),
            is_packed: byte & 1 != 0,
        }
    }

    #[inline]
    pub fn set_group_info(&self, group: u64, info: GroupInfo) {
        let byte = (info.packet_count as u8) << 1 | u8::from(info.is_packed);
        self.group_infos[self.slot_index(group)].store(byte, Ordering::Relaxed);
    }

    /// The number of groups published on the main queue.
    #[inline]
    pub fn tail(&self) -> &AtomicU64 {
        // SAFETY: the host memory starts with this aligned word, and lives as long as `self`.
        unsafe { &*(self.layout.tail as *const AtomicU64) }
    }

    #[inline]
    pub fn main_slot(&self, sequence: u64) -> &[AtomicU64] {
        let slot = self.element(self.layout.slots, SLOT_WORDS, sequence);
        // SAFETY: the slot is within the slot array, which is only accessed atomically.
        unsafe { slice::from_raw_parts(slot, 1 + GROUP_SIZE) }
    }

    #[inline]
    pub fn low_latency_slot(&self) -> Option<&[AtomicU64]> {
        let slot = self.low_latency_address? as *const AtomicU64;
        // SAFETY: `self.memory` keeps the slot mapped, and it is only accessed atomically.
        Some(unsafe { slice::from_raw_parts(slot, 1 + GROUP_SIZE) })
    }

    #[inline]
    pub fn completion_word(&self, group: u64) -> &AtomicU64 {
        // SAFETY: the word is within the completion array, which is only accessed atomically.
        unsafe { &*self.element(self.layout.completions, COMPLETION_WORDS, group) }
    }

    #[inline]
    pub fn poll_completion(&self, group: u64) -> Option<Completion> {
        poll_completion(self.completion_word(group), group)
    }

    /// The storage for a group's items. The producer owns it until the group is submitted, and the
    /// consumer owns it from the group's completion until it is collected.
    #[inline]
    pub fn items<R: RawItem>(&self, group: u64) -> *mut R {
        self.element(self.layout.items, GROUP_SIZE, group)
    }

    #[inline]
    pub fn results(&self, group: u64) -> *const PacketResult {
        self.element(self.layout.results, GROUP_SIZE, group)
    }

    /// The storage for a group's packed headers, with the same ownership as its
    /// [`items`](Self::items).
    #[inline]
    pub fn packed_headers(&self, group: u64) -> *mut u8 {
        let stride = GROUP_SIZE * self.config.header_bytes;
        self.element(self.layout.packed_headers, stride, group)
    }

    /// The CPU address and the device address at which to pack a group's headers. For the
    /// low-latency slot they follow the slot, and the device copies them to
    /// [`packed_headers`](Self::packed_headers) afterwards.
    #[inline]
    pub fn packing_destination(&self, group: u64, is_low_latency: bool) -> (*mut u8, u64) {
        match self.low_latency_address.filter(|_| is_low_latency) {
            Some(slot) => (
                (slot + SLOT_SIZE) as *mut u8,
                self.entry.low_latency.slots + SLOT_SIZE as u64,
            ),
            None => {
                let headers = self.packed_headers(group);
                let offset = headers as usize - self.layout.packed_headers;
                (headers, self.entry.packed_headers + offset as u64)
            }
        }
    }

    /// Whether the oldest uncollected group is complete. Any thread may call this.
    pub fn has_completion(&self) -> bool {
        let oldest = self.collected.load(Ordering::Acquire);
        oldest < self.submitted.load(Ordering::Acquire) && self.poll_completion(oldest).is_some()
    }

    /// Whether the producer has been dropped and all of its packets have been collected.
    pub fn is_at_end_of_stream(&self) -> bool {
        self.status.is_producer_dropped.load(Ordering::Acquire)
            && self.groups_in_flight().is_empty()
    }

    /// Estimates the number of incomplete groups by binary search. Groups complete roughly in order.
    pub fn estimate_backlog(&self) -> u64 {
        let in_flight = self.groups_in_flight();
        let (mut low, mut high) = (in_flight.start, in_flight.end);
        while low < high {
            let middle = low.midpoint(high);
            match self.poll_completion(middle) {
                Some(_) => low = middle + 1,
                None => high = middle,
            }
        }
        in_flight.end.saturating_sub(low)
    }

    pub fn groups_in_flight(&self) -> std::ops::Range<u64> {
        self.collected.load(Ordering::Acquire)..self.submitted.load(Ordering::Acquire)
    }
}

impl Drop for SharedRing {
    fn drop(&mut self) {
        let is_forked = self.memory.control.block().check_process().is_err();
        if self.config.frame_room.is_some() || is_forked {
            return;
        }
        let mut start = *self.partially_collected_count.get_mut();
        for group in self.groups_in_flight() {
            let packets = ptr::slice_from_raw_parts_mut(
                (self.items::<ExtendedDescriptor>(group).cast::<Packet>()).wrapping_add(start),
                self.group_info(group).packet_count - start,
            );
            // SAFETY: the ring owns these uncollected packets, and no kernel can access them.
            unsafe { ptr::drop_in_place(packets) };
            start = 0;
        }
    }
}
