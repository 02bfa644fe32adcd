//! Validates packets, and decides how many form the next group and in which format.
//!
//! An access to an invalid address would fault the whole GPU context, so every packet is checked.
//! Most bursts resemble the previous one, and are checked with a few vector instructions.
#![allow(unsafe_code)]

use std::ops::Range;

use gpudev_kernel::ring::{Descriptor, ExtendedDescriptor, GROUP_SIZE, GroupHeader};

use super::{Room, item::RawItem};
use crate::memory::registry::{self, Owner};
use crate::{Error, Location, Packet, PacketError, Result};

const REGION_CACHE_SIZE: usize = 8;

/// An address range that the device can access.
#[derive(Clone, Default)]
struct CachedRegion {
    range: Range<u64>,
    is_in_host_memory: bool,
}

/// An item is valid for a compact group if each of its fields is between `min` and `max`.
struct FastPathBounds {
    min: ExtendedDescriptor,
    max: ExtendedDescriptor,
    is_in_host_memory: bool,
}

impl FastPathBounds {
    /// Bounds that no item satisfies.
    fn empty() -> Self {
        Self {
            min: ExtendedDescriptor {
                address: 1,
                ..ExtendedDescriptor::default()
            },
            max: ExtendedDescriptor::default(),
            is_in_host_memory: false,
        }
    }

    /// Matches items in `region` that have the headroom, capacity and flags of `template`, a word
    /// of 0, and a length that fits in a [`Descriptor`].
    fn new(template: &ExtendedDescriptor, region: &CachedRegion) -> Self {
        let min = ExtendedDescriptor {
            address: region.range.start + u64::from(template.headroom),
            len: 0,
            verdict: 0,
            word: 0,
            ..*template
        };
        let max_address = region.range.end - u64::from(template.capacity);
        Self {
            min,
            max: ExtendedDescriptor {
                address: max_address.min(Descriptor::MAX_ADDRESS),
                len: template.capacity.min(Descriptor::MAX_LEN),
                ..min
            },
            is_in_host_memory: region.is_in_host_memory,
        }
    }
}

/// The number of segments of the first packet in `burst`.
pub(super) fn count_segments<R: RawItem>(burst: &[R]) -> usize {
    let last = burst.iter().position(|item| !item.is_continued());
    last.map_or(burst.len(), |index| index + 1)
}

/// The leading packets of a burst that form one group.
pub(super) struct ValidatedGroup {
    pub packet_count: usize,
    /// Whether 8-byte descriptors describe the packets completely.
    pub is_compact: bool,
    pub has_device_packets: bool,
}

struct GroupSummary {
    /// Whether the items are whole chains of valid segments, all in one region. If not, they may
    /// still be valid.
    is_valid: bool,
    is_compact: bool,
}

/// Copies `items` to `destination` with their verdicts reset. The loop has no branch: a violated
/// bound sets a high bit in one of its accumulators.
///
/// # Safety
/// `items` is not empty, and `destination` is writable for all of them.
#[inline(always)]
unsafe fn copy_and_summarize<R: RawItem>(
    items: &[R],
    destination: *mut R,
    frame_room: Room,
    region: &CachedRegion,
) -> GroupSummary {
    let first = items[0].to_extended(frame_room);
    let region_size = region.range.end - region.range.start;
    let (mut margins, mut addresses, mut lengths, mut differences) = (0, 0, 0, 0);
    for (index, item) in items.iter().enumerate() {
        // SAFETY: `index < items.len()`.
        unsafe { destination.add(index).write(item.without_verdict()) };
        let descriptor = item.to_extended(frame_room);
        let offset = descriptor.address.wrapping_sub(region.range.start);
        let capacity = u64::from(descriptor.capacity);
        margins |= offset.wrapping_sub(descriptor.headroom.into())
            | region_size.wrapping_sub(offset).wrapping_sub(capacity)
            | capacity.wrapping_sub(descriptor.len.into());
        addresses |= descriptor.address;
        lengths |= descriptor.len;
        differences |= (descriptor.capacity ^ first.capacity)
            | u32::from(descriptor.headroom ^ first.headroom)
            | u32::from(descriptor.is_continued())
            | descriptor.word;
    }
    // With addresses below 2^48, no margin can wrap around to a positive value.
    let has_short_addresses = addresses <= Descriptor::MAX_ADDRESS;
    GroupSummary {
        is_valid: has_short_addresses
            && region_size != 0
            && margins.cast_signed() >= 0
            && lengths as usize <= Packet::MAX_LEN
            && !items[items.len() - 1].is_continued(),
        is_compact: has_short_addresses
            && differences == 0
            && lengths <= Descriptor::MAX_LEN
            && first.capacity <= GroupHeader::MAX_CAPACITY,
    }
}

pub(super) struct PacketValidator {
    /// The device that must be able to access the packets.
    accessor: Owner,
    /// The headroom and capacity of frames, which do not store their own.
    pub frame_room: Room,
    /// The registry's removal count when `regions` was last known to be valid.
    removal_count: u64,
    regions: [CachedRegion; REGION_CACHE_SIZE],
    bounds: FastPathBounds,
    was_last_group_compact: bool,
}

impl PacketValidator {
    pub fn new(accessor: Owner, frame_room: Room) -> Self {
        Self {
            accessor,
            frame_room,
            removal_count: 0,
            regions: Default::default(),
            bounds: FastPathBounds::empty(),
            was_last_group_compact: false,
        }
    }

    /// Invalidates the cached regions if any region has been removed from the registry.
    #[inline(always)]
    pub fn refresh_cache(&mut self) {
        let removal_count = registry::get_removal_count();
        if removal_count != self.removal_count {
            *self = Self {
                removal_count,
                ..Self::new(self.accessor, self.frame_room)
            };
        }
    }

    /// Copies `items`, at most one group, to `destination`. Returns whether they are within the
    /// fast-path bounds. If not, the copy must be discarded.
    ///
    /// # Safety
    /// `destination` is writable for `items.len()` items and 32-byte aligned. The CPU has AVX2.
    #[inline(always)]
    pub unsafe fn copy_and_validate<R: RawItem>(&self, items: &[R], destination: *mut R) -> bool {
        // SAFETY: `destination` is large enough and aligned, and the CPU has AVX2.
        unsafe { R::copy_and_compare(items, destination, &self.bounds.min, &self.bounds.max) }
    }

    /// Whether the CPU can access items that pass [`copy_and_validate`](Self::copy_and_validate).
    #[inline(always)]
    pub fn is_fast_path_in_host_memory(&self) -> bool {
        self.bounds.is_in_host_memory
    }

    /// Whether the last group was compact, so that the next one may be within the fast-path bounds.
    #[inline(always)]
    pub fn expects_compact_group(&self) -> bool {
        self.was_last_group_compact
    }

    /// Finds the longest valid prefix of `burst` that fits in a group and ends with a whole chain,
    /// and copies it to `destination` with its verdicts reset. Fails only if the first packet, or
    /// one of its segments, is invalid.
    ///
    /// # Safety
    /// `burst` is not empty, and `destination` is writable for a whole group.
    #[inline(always)]
    pub unsafe fn copy_group<R: RawItem>(
        &mut self,
        burst: &[R],
        destination: *mut R,
    ) -> Result<ValidatedGroup> {
        let first = burst[0].to_extended(self.frame_room);
        let items = &burst[..burst.len().min(GROUP_SIZE)];
        let region = self.find_region(&first).unwrap_or_default();
        // SAFETY: `items` is at most one group.
        let mut summary =
            unsafe { copy_and_summarize(items, destination, self.frame_room, &region) };
        let mut has_device_packets = !region.is_in_host_memory;
        let mut packet_count = items.len();
        if !summary.is_valid {
            (packet_count, has_device_packets) = self.validate_each_segment(burst)?;
            // SAFETY: the valid prefix is at most one group.
            summary = unsafe {
                copy_and_summarize(
                    &items[..packet_count],
                    destination,
                    self.frame_room,
                    &region,
                )
            };
        }
        if summary.is_compact {
            self.bounds = FastPathBounds::new(&first, &region);
        }
        self.was_last_group_compact = summary.is_compact;
        Ok(ValidatedGroup {
            packet_count,
            is_compact: summary.is_compact,
            has_device_packets,
        })
    }

    /// Returns the length of the valid prefix, and whether any packet is in device memory.
    #[inline(never)]
    fn validate_each_segment<R: RawItem>(&mut self, burst: &[R]) -> Result<(usize, bool)> {
        let frame_room = self.frame_room;
        let descriptors = burst.iter().map(|item| item.to_extended(frame_room));
        let (mut packet_count, mut first_error) = (0, None);
        let mut has_device_packets = false;
        for (index, descriptor) in descriptors.take(GROUP_SIZE).enumerate() {
            match self.validate_segment(&descriptor) {
                Ok(region) => has_device_packets |= !region.is_in_host_memory,
                Err(error) => {
                    first_error = Some(error);
                    break;
                }
            }
            if !descriptor.is_continued() {
                packet_count = index + 1;
            }
        }
        if packet_count == 0 {
            return Err(first_error.unwrap_or_else(|| {
                Error::InvalidPacket(match count_segments(burst) {
                    ..=GROUP_SIZE => PacketError::UnterminatedChain,
                    segment_count => PacketError::TooManySegments {
                        segment_count,
                        max_count: GROUP_SIZE,
                    },
                })
            }));
        }
        Ok((packet_count, has_device_packets))
    }

    #[inline]
    fn validate_segment(&mut self, descriptor: &ExtendedDescriptor) -> Result<CachedRegion> {
        let (len, capacity) = (descriptor.len as usize, descriptor.capacity as usize);
        let max_len = Packet::MAX_LEN;
        if len > max_len {
            return Err(Error::InvalidPacket(PacketError::TooLong { len, max_len }));
        }
        // Checked first, because an out-of-range address also corrupts a frame's length field.
        let region = self.find_region(descriptor)?;
        if len > capacity {
            return Err(Error::InvalidPacket(PacketError::ExceedsCapacity {
                len,
                capacity,
            }));
        }
        Ok(region)
    }

    /// Finds the accessible region that contains the packet, its headroom and its tailroom.
    #[inline]
    fn find_region(&mut self, descriptor: &ExtendedDescriptor) -> Result<CachedRegion> {
        let address = descriptor.address;
        let start = address.saturating_sub(descriptor.headroom.into());
        let end = address.saturating_add(descriptor.capacity.into());
        let mut regions = self.regions.iter();
        match regions.find(|region| region.range.contains(&start) && end <= region.range.end) {
            Some(region) => Ok(region.clone()),
            None => self.query_registry(start, end),
        }
    }

    fn query_registry(&mut self, start: u64, end: u64) -> Result<CachedRegion> {
        let region = registry::with_span(start, |span| {
            (span.is_reachable_by(self.accessor) && end <= span.end()).then(|| CachedRegion {
                range: span.start..span.end(),
                is_in_host_memory: span.kind.location() == Location::Host,
            })
        })
        .ok_or(Error::Unreachable {
            address: start,
            size: (end - start) as usize,
        })?;
        self.regions.rotate_right(1);
        self.regions[0] = region.clone();
        Ok(region)
    }
}
