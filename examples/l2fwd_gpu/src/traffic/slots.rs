//! A circular array of packet buffers that hold the same frame. Packet `n` uses slot `n % count`.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;

use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use gpudev::ring::Monitor;
use gpudev::{Location, Verdict};
use nix::sys::sysinfo::sysinfo;

use crate::engine::{Effect, Engine};
use crate::item::{BufferLayout, Item};
use crate::options::Options;
use crate::region::PinnedBytes;
use crate::stats::Counts;

/// The buffer size of DPDK's default mbuf.
const SLOT_SIZE: usize = 2176;
pub const HEADROOM: usize = 128;
/// The number of slots per queue, when frames fit [`SLOT_SIZE`].
const DEFAULT_SLOT_COUNT: usize = 65_536;
pub const MAC_ADDRESSES_LEN: usize = 12;
/// There are at least this many more slots than packets in flight.
pub const SPARE_SLOTS: usize = 32;

/// Returns the layout of a slot for a frame of `size` bytes.
pub fn compute_layout(size: usize) -> BufferLayout {
    let stride = (HEADROOM + size).next_multiple_of(128).max(SLOT_SIZE);
    BufferLayout {
        location: Location::Host,
        headroom: HEADROOM,
        tailroom: stride - HEADROOM - size,
    }
}

pub struct Slots {
    pub bytes: PinnedBytes,
    pub count: usize,
    pub stride: usize,
    pub frame: Vec<u8>,
    pub layout: BufferLayout,
    pub effect: Effect,
    /// The address at which the first slot's packet starts.
    pub first_address: u64,
    ring: Monitor,
    /// The next slot to send, and the next to complete.
    send_index: usize,
    completion_index: usize,
}

impl Slots {
    pub fn new(options: &Options, engine: &Engine, ring: Monitor, packets: u64) -> Result<Self> {
        let stride = HEADROOM + options.size + compute_layout(options.size).tailroom;
        let default = (DEFAULT_SLOT_COUNT * SLOT_SIZE / stride).max(options.min_slot_count());
        let count = options.slots.unwrap_or(default);
        let count = (count as u64).min(packets).max(1) as usize;
        let (required_bytes, total_ram) = (
            (options.queues * count * stride) as u64,
            sysinfo()?.ram_total(),
        );
        ensure!(
            required_bytes <= total_ram / 2,
            "the traffic needs {} MiB, over half of this machine's memory: lower --queues, --slots, --in-flight or --size",
            required_bytes >> 20
        );
        let (mut bytes, frame) = (
            PinnedBytes::allocate_pinned(&engine.device, count * stride)?,
            build_udp_frame(options.size)?,
        );
        for slot in bytes.chunks_mut(stride) {
            slot[HEADROOM..][..frame.len()].copy_from_slice(&frame);
        }
        Ok(Self {
            first_address: bytes.region().pointer_at(HEADROOM) as u64,
            bytes,
            count,
            stride,
            frame,
            layout: compute_layout(options.size),
            effect: engine.effect,
            ring,
            send_index: 0,
            completion_index: 0,
        })
    }

    pub fn frame_range(&self, slot: usize) -> Range<usize> {
        let start = slot * self.stride + HEADROOM;
        start..start + self.frame.len()
    }

    /// Appends descriptors for the next `count` slots, none of which is in flight.
    /// `build_segments` gets the frame address of each slot.
    #[inline]
    pub fn send<T, const SEGMENTS: usize>(
        &mut self,
        burst: &mut Vec<T>,
        mut count: usize,
        build_segments: impl Fn(u64) -> [T; SEGMENTS],
    ) {
        let stride = self.stride as u64;
        burst.reserve(count * SEGMENTS);
        while count > 0 {
            let run_length = count.min(self.count - self.send_index);
            let mut address = self.address_of(self.send_index);
            // `Iterator::flatten` takes three times as long.
            for descriptors in burst.spare_capacity_mut()[..run_length * SEGMENTS]
                .as_chunks_mut::<SEGMENTS>()
                .0
            {
                *descriptors = build_segments(address).map(MaybeUninit::new);
                address += stride;
            }
            // SAFETY: the loop initialized `run_length * SEGMENTS` elements after the existing ones.
            unsafe { burst.set_len(burst.len() + run_length * SEGMENTS) };
            count -= run_length;
            self.send_index = if self.send_index + run_length == self.count {
                0
            } else {
                self.send_index + run_length
            };
        }
    }

    /// [`send`](Self::send) for whole frames.
    #[inline]
    pub fn send_unsplit<T: Item>(&mut self, burst: &mut Vec<T>, count: usize) {
        let (len, layout) = (self.frame.len(), self.layout);
        self.send(burst, count, move |address| {
            // SAFETY: the slot is not in flight, and is not accessed until it is collected.
            [unsafe { T::from_buffer(address, len, layout) }]
        });
    }

    /// Counts completed packets, and verifies their order, lengths and verdicts.
    #[inline]
    pub fn complete_packets<T: Item>(&mut self, packets: &mut Vec<T>, counts: &mut Counts) {
        // The budget at the maximum rate is under ten cycles per packet, so only the last packet
        // is checked until the ring has counted a verdict other than `Forward`.
        let (ring, count) = (self.ring.stats(), packets.len());
        let ((address, len, _), slot) = (
            packets[count - 1].get_completion(),
            self.completion_index + count - 1,
        );
        let is_fast_path = ring.dropped + ring.failed == 0 && !packets[0].is_continued();
        if is_fast_path && (address, len) == (self.address_of(slot), self.frame.len()) {
            counts.add_forwarded(count, count * len);
            self.completion_index = if slot + 1 == self.count { 0 } else { slot + 1 };
        } else {
            for chain in packets.split_inclusive(|segment| !segment.is_continued()) {
                self.verify_chain(chain, counts);
            }
        }
        // SAFETY: a length of 0 exposes no element. Packets that are not from a pool need no drop.
        unsafe { packets.set_len(0) };
    }

    fn verify_chain(&mut self, chain: &[impl Item], counts: &mut Counts) {
        let (address, _, verdict) = chain[0].get_completion();
        let len = chain.iter().map(|segment| segment.get_completion().1).sum();
        if counts.check_verdict(verdict) {
            counts.add_forwarded(1, len);
        }
        let slot_start = self.address_of(self.completion_index) - HEADROOM as u64;
        let is_in_order = address.wrapping_sub(slot_start) <= self.stride as u64;
        let is_complete = len == self.frame.len() && verdict != Verdict::Drop;
        counts.wrong += u64::from(!is_in_order || !is_complete && self.effect != Effect::Unknown);
        self.completion_index = (self.completion_index + 1) % self.count;
    }

    #[inline]
    fn address_of(&self, slot: usize) -> u64 {
        self.first_address + (slot * self.stride) as u64
    }

    /// Whether the bytes after the MAC addresses of a slot's frame are unchanged.
    pub fn is_intact(&self, slot: usize) -> bool {
        self.bytes[self.frame_range(slot)][MAC_ADDRESSES_LEN..] == self.frame[MAC_ADDRESSES_LEN..]
    }
}

fn build_udp_frame(size: usize) -> Result<Vec<u8>> {
    // Locally administered MAC addresses, and the IPv4 benchmarking range of RFC 2544.
    let builder = PacketBuilder::ethernet2([6, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1])
        .ipv4([198, 18, 0, 1], [198, 19, 0, 1], 64)
        .udp(9, 9);
    let payload: Vec<_> = (0..size - builder.size(0))
        .map(|index| index as u8)
        .collect();
    let mut frame = Vec::with_capacity(size);
    builder.write(&mut frame, &payload)?;
    Ok(frame)
}
