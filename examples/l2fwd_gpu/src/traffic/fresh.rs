//! Traffic whose header the CPU writes before each submit and verifies on completion. Accessing
//! a header costs a cache miss, so one access verifies it and writes the slot's next header.
#![allow(unsafe_code)]

use anyhow::Result;
use gpudev::ring::Monitor;

use super::slots::{SPARE_SLOTS, Slots};
use crate::engine::{Effect, Engine};
use crate::forward::Port;
use crate::item::Item;
use crate::options::Options;
use crate::stats::Counts;

/// The MAC addresses, the EtherType and the first two bytes of IPv4, as little-endian numbers.
type Header = [u64; 2];

/// A header is verified this many packets after it was prefetched.
const PREFETCH_DISTANCE: u64 = SPARE_SLOTS as u64;

pub struct Fresh {
    slots: Slots,
    /// Cumulative packet counts.
    completed_count: u64,
    verified_count: u64,
    /// The offsets of the next header to prefetch, and of the next to verify.
    prefetch_offset: usize,
    verify_offset: usize,
}

impl Fresh {
    pub fn new(options: &Options, engine: &Engine, ring: Monitor, packets: u64) -> Result<Self> {
        let mut slots = Slots::new(options, engine, ring, packets)?;
        for slot in 0..slots.count {
            let (range, header) = (
                slots.frame_range(slot),
                build_header(slot as u64, false).map(u64::to_le_bytes),
            );
            slots.bytes[range][..size_of::<Header>()].copy_from_slice(header.as_flattened());
        }
        let (verify_offset, prefetch_offset) = (
            slots.frame_range(0).start,
            slots
                .frame_range(PREFETCH_DISTANCE as usize % slots.count)
                .start,
        );
        Ok(Self {
            slots,
            completed_count: 0,
            verified_count: 0,
            prefetch_offset,
            verify_offset,
        })
    }

    /// Verifies and rewrites the headers of the packets before sequence number `end`.
    #[inline]
    fn refresh_headers(&mut self, end: u64, counts: &mut Counts) {
        let slots = &self.slots;
        let (region, stride, slot_count) = (slots.bytes.region(), slots.stride, slots.count as u64);
        let (size, is_swapped) = (region.len(), slots.effect == Effect::Swap);
        let next_offset =
            |offset: usize| offset + stride - if offset + stride < size { 0 } else { size };
        let (mut prefetch_offset, mut verify_offset, mut wrong) =
            (self.prefetch_offset, self.verify_offset, 0);
        for sequence in self.verified_count..end {
            region.prefetch(prefetch_offset);
            // SAFETY: the slot is aligned and has been collected, and is not resubmitted before this.
            let actual = unsafe {
                region
                    .pointer_at(verify_offset)
                    .cast::<Header>()
                    .replace(build_header(sequence + slot_count, false))
            };
            wrong += u64::from(actual != build_header(sequence, is_swapped));
            (prefetch_offset, verify_offset) =
                (next_offset(prefetch_offset), next_offset(verify_offset));
        }
        (
            self.prefetch_offset,
            self.verify_offset,
            self.verified_count,
        ) = (prefetch_offset, verify_offset, end);
        if slots.effect != Effect::Unknown {
            counts.wrong += wrong;
        }
    }
}

/// The two MAC addresses are unicast and distinct, and repeat only after 2⁴⁰ sequence numbers.
#[inline]
fn build_header(sequence: u64, is_swapped: bool) -> Header {
    const IPV4: u64 = u32::from_le_bytes([0x08, 0x00, 0x45, 0x00]) as u64;
    let number = sequence << 24 >> 16;
    let (first, second) = if is_swapped { (6, 2) } else { (2, 6) };
    [
        number | first | (number | second) << 48,
        number >> 16 | IPV4 << 32,
    ]
}

impl<T: Item> Port<T> for Fresh {
    #[inline]
    fn receive(&mut self, burst: &mut Vec<T>, max_count: usize, _: &mut Counts) -> Result<usize> {
        self.slots.send_unsplit(burst, max_count);
        Ok(max_count)
    }

    #[inline]
    fn transmit(&mut self, packets: &mut Vec<T>, counts: &mut Counts) -> Result<()> {
        self.completed_count += packets.len() as u64;
        self.slots.complete_packets(packets, counts);
        self.refresh_headers(
            self.completed_count.saturating_sub(PREFETCH_DISTANCE),
            counts,
        );
        Ok(())
    }

    fn verify(&mut self, counts: &mut Counts) -> Result<()> {
        self.refresh_headers(self.completed_count, counts);
        if self.slots.effect != Effect::Unknown {
            counts.wrong += (0..self.slots.count)
                .filter(|&slot| !self.slots.is_intact(slot))
                .count() as u64;
        }
        Ok(())
    }
}
