//! Copies a group's packets into scratch memory before the packet function runs, and writes back
//! the bytes that it changed.
//!
//! Every access to host memory is a PCIe round trip. A warp therefore loads whole cache lines with
//! coalesced 16-byte loads, and the function's own byte accesses hit the GPU's caches.

use core::ops::Range;

use super::{ExtendedDescriptor, GROUP_SIZE};
use crate::arch::{self, Lanes};

/// Bytes in one load or store. A staged packet keeps its alignment modulo this.
const UNIT: u32 = 16;
const CACHE_LINE: u32 = 128;

/// Bytes of packets that a warp stages at once. A larger group takes several passes, and a larger
/// packet runs in place.
pub const STAGING_CAPACITY: u32 = 64 << 10;

/// Scratch memory for one warp: the function's copy of the packets, an unmodified copy to compare
/// with, and the descriptors of chained segments.
pub const SCRATCH_BYTES_PER_WARP: usize =
    2 * STAGING_CAPACITY as usize + GROUP_SIZE * size_of::<ExtendedDescriptor>();

/// Loads that each lane keeps in flight. More would need more than 64 registers.
const LOADS_IN_FLIGHT: usize = 4;

/// A packet runs in place if staging would copy more than this many bytes of headroom and tailroom,
/// and more than [`MAX_ROOM_RATIO`] times its length.
const CHEAP_ROOM_BYTES: u32 = 512;
const MAX_ROOM_RATIO: u32 = 16;

/// The parts of a packet's buffer, besides its data, that a packet function may access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RoomAccess {
    pub headroom: bool,
    pub tailroom: bool,
}

impl RoomAccess {
    pub const ALL: Self = Self {
        headroom: true,
        tailroom: true,
    };
    pub const NONE: Self = Self {
        headroom: false,
        tailroom: false,
    };
}

/// A ring's staging settings, in one word. The default runs every packet in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct StagingConfig(pub u64);

impl StagingConfig {
    const HEADROOM: u64 = 1 << 32;
    const TAILROOM: u64 = 1 << 33;

    /// Stages the first `read_bytes` bytes of each packet, which is not 0, and the room in `access`.
    pub fn new(read_bytes: u32, access: RoomAccess) -> Self {
        Self(
            u64::from(read_bytes)
                | (u64::from(access.headroom) * Self::HEADROOM)
                | (u64::from(access.tailroom) * Self::TAILROOM),
        )
    }

    #[inline(always)]
    pub fn is_enabled(self) -> bool {
        self.0 as u32 != 0
    }

    #[inline(always)]
    fn read_bytes(self) -> u32 {
        self.0 as u32
    }
}

/// The bytes of one packet or segment that are staged. Positions count from `base`.
#[derive(Clone, Copy, Default)]
struct Window {
    /// The address of the first unit in the packet's own memory.
    base: u64,
    /// The position of the packet's first byte.
    data_position: u32,
    /// The positions that are copied, as `end << 4 | start`. The range is rounded out to whole
    /// units, but never past the packet's buffer: a neighbouring frame may share a unit.
    copied: u32,
    /// Bytes of scratch memory that the window takes; 0 for a packet that runs in place.
    size: u32,
    /// Whether the function can address bytes that are not copied.
    is_truncated: bool,
}

impl Window {
    /// `visible` is the part of `buffer` that the function is shown.
    #[inline(always)]
    fn new(
        config: StagingConfig,
        buffer: ExtendedDescriptor,
        visible: ExtendedDescriptor,
        is_head: bool,
    ) -> Self {
        let has_access = |flag| is_head && config.0 & flag != 0;
        let headroom = if has_access(StagingConfig::HEADROOM) {
            visible.headroom.into()
        } else {
            0
        };
        let reach = if has_access(StagingConfig::TAILROOM) {
            visible.capacity
        } else {
            visible.len
        };
        let reach = reach.min(STAGING_CAPACITY);
        let copied_len = reach.min(config.read_bytes());
        let room = headroom + copied_len.saturating_sub(visible.len);

        let data_position = headroom + (buffer.address as u32).wrapping_sub(headroom) % UNIT;
        let round_up = |position: u32| (position + UNIT - 1) & !(UNIT - 1);
        // An odd number of units spreads the lanes' accesses over the banks of the L1 cache.
        let size = round_up(data_position + reach) | UNIT;
        // `read_bytes` counts from the start of a chain, so later segments are rarely read.
        let is_unread = !is_head && config.read_bytes() != u32::MAX;
        let is_mostly_room = room > CHEAP_ROOM_BYTES && room / MAX_ROOM_RATIO > visible.len;
        if size > STAGING_CAPACITY || is_unread || is_mostly_room {
            return Self::default();
        }
        let start = data_position.saturating_sub(buffer.headroom.into());
        let end =
            round_up(data_position + copied_len).min(data_position.saturating_add(buffer.capacity));
        Self {
            base: buffer.address - u64::from(data_position),
            data_position,
            copied: end * UNIT + start,
            size,
            is_truncated: copied_len < reach,
        }
    }
}

/// One 16-byte unit of a window.
#[derive(Clone, Copy)]
struct Unit {
    address: u64,
    scratch_offset: u32,
    /// The range of bytes that belong to the packet's buffer. It is empty for an idle lane.
    start: u32,
    end: u32,
}

/// The packets of one pass, in scratch memory.
pub(super) struct StagedPackets {
    scratch: u64,
    bases: Lanes<u64>,
    copied: Lanes<u32>,
    scratch_offsets: Lanes<u32>,
}

impl StagedPackets {
    /// Stages the first packets of `pending`, in whole chains. Returns their lanes, which include
    /// the lowest of `pending`, and for each lane the address at which the function finds its bytes.
    ///
    /// # Safety
    /// The warp owns the buffers of `pending` and [`SCRATCH_BYTES_PER_WARP`] bytes at `scratch`,
    /// which is 16-byte aligned. All lanes call this together.
    #[inline(always)]
    pub unsafe fn stage(
        config: StagingConfig,
        scratch: u64,
        descriptors: &Lanes<ExtendedDescriptor>,
        get_visible_part: impl Fn(ExtendedDescriptor) -> ExtendedDescriptor,
        pending: u32,
        heads: u32,
    ) -> (Self, u32, Lanes<u64>) {
        let windows = descriptors.map(|lane, buffer| match pending >> lane & 1 {
            0 => Window::default(),
            _ => {
                let is_head = heads >> lane & 1 != 0;
                Window::new(
                    config,
                    buffer,
                    if is_head {
                        get_visible_part(buffer)
                    } else {
                        buffer
                    },
                    is_head,
                )
            }
        });
        let (scratch_offsets, total_size) = windows.map(|_, window| window.size).prefix_sum();
        let placed = windows.map(|lane, window| (window, scratch_offsets.get_own(lane)));
        let overflowing = placed.ballot(|(window, offset)| offset + window.size > STAGING_CAPACITY);
        // The pass ends at the first head that does not fit. Later segments that do not fit run in place.
        let deferred = overflowing & heads;
        let lanes = pending & deferred.wrapping_sub(1) & !deferred;
        let placed = placed.map(|lane, (window, offset)| match overflowing >> lane & 1 {
            0 => (window, offset),
            _ => (Window::default(), 0),
        });

        if placed.ballot(|(window, _)| window.is_truncated) != 0 {
            // SAFETY: the range is within the warp's scratch memory.
            unsafe { clear(scratch, total_size.min(STAGING_CAPACITY)) };
        }
        let staged = Self {
            scratch,
            bases: placed.map(|_, (window, _)| window.base),
            copied: placed.map(|_, (window, _)| window.copied),
            scratch_offsets,
        };
        // SAFETY: each window lies in a buffer of `pending`, and fits in the scratch memory.
        unsafe { staged.copy_in() };
        let addresses = descriptors.map(|lane, buffer| match placed.get_own(lane) {
            (Window { size: 0, .. }, _) => buffer.address,
            (window, offset) => scratch + u64::from(offset + window.data_position),
        });
        (staged, lanes, addresses)
    }

    /// Returns the scratch array of [`GROUP_SIZE`] descriptors, for the segments of staged chains.
    #[inline(always)]
    pub fn get_descriptor_array(&self) -> *mut ExtendedDescriptor {
        (self.scratch + 2 * u64::from(STAGING_CAPACITY)) as *mut ExtendedDescriptor
    }

    /// Calls `load` on `N` units for each lane and then `store` on each, until all are visited.
    /// The units of all windows are numbered consecutively, so every lane has work whatever the sizes.
    #[inline(always)]
    fn for_each_unit<const N: usize, T: Copy>(
        &self,
        load: impl Fn(Unit) -> T,
        store: impl Fn(Unit, T),
    ) {
        // The GPU serves two loads of one host cache line in turn, so one instruction covers each
        // line. Groups of minimum-size packets need only half of a line each.
        let get_span = |lane, copied: u32, granule: u32| match copied {
            0 => 0,
            _ => (self.bases.get_own(lane) as u32 & (granule - 1)) + copied / UNIT,
        };
        let half_line_spans = self
            .copied
            .map(|lane, copied| get_span(lane, copied, CACHE_LINE / 2));
        let granule = match half_line_spans.ballot(|span| span > CACHE_LINE / 2) {
            0 => CACHE_LINE / 2,
            _ => CACHE_LINE,
        };
        let unit_counts = self.copied.map(|lane, copied| {
            ((get_span(lane, copied, granule) + granule - 1) & !(granule - 1)) / UNIT
        });
        let (first_units, unit_count) = unit_counts.prefix_sum();

        let find_unit = |index: u32| {
            let owner = [16, 8, 4, 2, 1].into_iter().fold(0, |owner, step| {
                owner
                    + if first_units.get(owner + step) <= index {
                        step
                    } else {
                        0
                    }
            });
            let (base, copied) = (self.bases.get(owner), self.copied.get(owner));
            // It wraps for the units of a line that precede the window.
            let position =
                ((index - first_units.get(owner)) * UNIT).wrapping_sub(base as u32 & (granule - 1));
            Unit {
                address: base + u64::from(position),
                scratch_offset: self.scratch_offsets.get(owner).wrapping_add(position),
                start: (copied % UNIT).saturating_sub(position),
                end: (copied / UNIT).saturating_sub(position).min(UNIT),
            }
        };
        let mut first_index = 0;
        while first_index < unit_count {
            let loaded: [_; N] = core::array::from_fn(|step| {
                Lanes::new(|lane| {
                    let unit = find_unit(first_index + (step * GROUP_SIZE) as u32 + lane);
                    (unit, load(unit))
                })
            });
            for lanes in &loaded {
                lanes.map(|_, (unit, value)| {
                    if unit.start < unit.end {
                        store(unit, value);
                    }
                });
            }
            first_index += (N * GROUP_SIZE) as u32;
        }
    }

    #[inline(always)]
    fn get_copies(&self, unit: Unit) -> [u64; 2] {
        let working = self.scratch + u64::from(unit.scratch_offset);
        [working, working + u64::from(STAGING_CAPACITY)]
    }

    /// # Safety
    /// The warp owns every window, and the scratch memory.
    #[inline(always)]
    unsafe fn copy_in(&self) {
        self.for_each_unit::<LOADS_IN_FLIGHT, _>(
            // SAFETY: the range lies in a window.
            |unit| unsafe { arch::load_unit(unit.address, unit.start..unit.end) },
            |unit, bytes| {
                for copy in self.get_copies(unit) {
                    // SAFETY: each unit of scratch memory is aligned, and has one writer.
                    unsafe { arch::store_unit(copy, bytes) };
                }
            },
        );
        arch::sync_warp();
    }

    /// Writes back the units that differ from the unmodified copy. Others may be read-only.
    ///
    /// # Safety
    /// The warp still owns what [`stage`](Self::stage) requires, and all lanes call this together.
    #[inline(always)]
    pub unsafe fn write_back(&self) {
        arch::sync_warp();
        self.for_each_unit::<{ LOADS_IN_FLIGHT / 2 }, _>(
            |unit| {
                // SAFETY: `copy_in` wrote both copies of every unit that is not empty.
                let load = |copy| unsafe { arch::load_unit(copy, unit.start..unit.end) };
                self.get_copies(unit).map(load)
            },
            |unit, [working, original]| {
                if working != original {
                    // SAFETY: the range lies in the packet's buffer.
                    unsafe { store_changes(unit.address, unit.start..unit.end, working, original) };
                }
            },
        );
        // The next pass reuses the scratch memory.
        arch::sync_warp();
    }
}

/// # Safety
/// `address` is 16-byte aligned, and the bytes of `range` after it are writable.
#[inline(always)]
unsafe fn store_changes(address: u64, range: Range<u32>, working: u128, original: u128) {
    if range == (0..UNIT) {
        // SAFETY: the whole unit is writable.
        return unsafe { arch::store_unit(address, working) };
    }
    for index in range {
        let byte = (working >> (8 * index)) as u8;
        if byte != (original >> (8 * index)) as u8 {
            // SAFETY: `index` is in `range`.
            unsafe { ((address + u64::from(index)) as *mut u8).write_volatile(byte) };
        }
    }
}

/// Zeroes scratch memory, so that bytes which are not copied never show an earlier packet.
///
/// # Safety
/// The warp owns `size` bytes at `address`, and both are multiples of 16.
#[inline(always)]
unsafe fn clear(address: u64, size: u32) {
    Lanes::new(|lane| {
        let mut offset = lane * UNIT;
        while offset < size {
            // SAFETY: the unit is in the range, and this lane is its only writer.
            unsafe { arch::store_unit(address + u64::from(offset), 0) };
            offset += GROUP_SIZE as u32 * UNIT;
        }
    });
    arch::sync_warp();
}
