//! Reads a packet with coalesced loads from a whole warp, in few PCIe round trips.
//!
//! A round trip takes over a microsecond regardless of its size. Each lane therefore issues several
//! aligned 16-byte loads at once, and adjacent lanes load adjacent units. The first tile stays in
//! registers, and header fields are read from it with shuffles.

use core::ops::Range;

use crate::Packet;
use crate::ring::ExtendedDescriptor;
use crate::warp::{self, LANES};

/// The bytes that one lane loads in one instruction.
pub(crate) const UNIT_SIZE: u32 = 16;
/// The bytes that the warp loads in one instruction.
const ROW_SIZE: u32 = UNIT_SIZE * LANES;
const ROWS_PER_TILE: usize = 4;
/// The bytes that the warp has in flight at once.
const TILE_SIZE: u32 = ROW_SIZE * ROWS_PER_TILE as u32;

/// Rows are aligned to a cache line, because two loads of one line in host memory are serialised.
const CACHE_LINE_SIZE: u32 = if ROW_SIZE < 128 { ROW_SIZE } else { 128 };

/// Sixteen bytes with a validity mask.
#[derive(Clone, Copy)]
pub(crate) struct MaskedUnit {
    pub words: [u32; 4],
    /// Bit `i` is set if byte `i` is valid.
    pub mask: u32,
}

impl MaskedUnit {
    /// `bytes` is little-endian.
    #[inline(always)]
    pub fn new(bytes: u128, mask: u32) -> Self {
        Self {
            words: core::array::from_fn(|index| (bytes >> (32 * index)) as u32),
            mask,
        }
    }

    /// Returns the mask of the bytes of `range` in the unit that starts at `position`.
    #[inline(always)]
    pub fn range_mask(position: u32, range: &Range<u32>) -> u32 {
        let mask_below = |end: u32| (1 << end.saturating_sub(position).min(UNIT_SIZE)) - 1;
        mask_below(range.end) & !mask_below(range.start)
    }

    /// Returns the sum of the little-endian 32-bit words, with invalid bytes read as zero.
    #[inline(always)]
    fn sum(self) -> u64 {
        (0..4).fold(0, |sum, index| {
            let bytes = (((self.mask >> (4 * index) & 0xf) * 0x0020_4081) & 0x0101_0101) * 0xff;
            sum + u64::from(self.words[index] & bytes)
        })
    }

    /// Shifts the bytes to higher addresses by `shift` (1 to 15). Returns this unit and the overflow.
    #[inline(always)]
    fn shift_up(self, shift: u32) -> [Self; 2] {
        let bytes = (self.words.iter()).rfold(0, |bytes, &word| bytes << 32 | u128::from(word));
        [
            Self::new(bytes << (8 * shift), self.mask << shift & 0xffff),
            Self::new(
                bytes >> (8 * (UNIT_SIZE - shift)),
                self.mask >> (UNIT_SIZE - shift),
            ),
        ]
    }

    /// Writes the valid bytes, in the widest stores that the alignment allows.
    ///
    /// # Safety
    /// The caller has exclusive write access to the bytes at `destination` that the mask selects.
    #[inline(always)]
    pub unsafe fn store(self, destination: *mut u8) {
        let Self { words, mask } = self;
        if mask == 0 {
            return;
        }
        if mask == 0xffff && destination.addr().is_multiple_of(16) {
            #[repr(align(16))]
            struct Aligned(#[allow(dead_code)] [u32; 4]);
            // SAFETY: the mask selects all 16 bytes, so they are writable, and the address is aligned.
            return unsafe { destination.cast::<Aligned>().write(Aligned(words)) };
        }
        for (index, word) in words.into_iter().enumerate() {
            let (destination, mask) = (
                destination.wrapping_add(4 * index),
                mask >> (4 * index) & 0xf,
            );
            // SAFETY: each store is aligned and covers only bytes that the mask selects. Volatile
            // stores keep the compiler from merging the three cases.
            unsafe {
                if mask == 0xf && destination.addr().is_multiple_of(4) {
                    destination.cast::<u32>().write_volatile(word);
                } else if mask == 0xf && destination.addr().is_multiple_of(2) {
                    destination.cast::<u16>().write_volatile(word as u16);
                    destination
                        .add(2)
                        .cast::<u16>()
                        .write_volatile((word >> 16) as u16);
                } else if mask != 0 {
                    for byte in (0..4).filter(|byte| mask >> byte & 1 != 0) {
                        destination
                            .wrapping_add(byte)
                            .write((word >> (8 * byte)) as u8);
                    }
                }
            }
        }
    }
}

/// Bytes `start..end` from the cache-line-aligned address `base`.
#[derive(Clone, Copy)]
struct Segment {
    base: *const u8,
    start: u32,
    end: u32,
    next: *const ExtendedDescriptor,
}

impl Segment {
    #[inline(always)]
    fn new(data: *const u8, len: u32, next: *const ExtendedDescriptor) -> Self {
        let start = data.addr() as u32 % CACHE_LINE_SIZE;
        Self {
            base: data.wrapping_sub(start as usize),
            start,
            end: start + len,
            next,
        }
    }

    #[inline(always)]
    fn len(&self) -> u32 {
        self.end - self.start
    }

    /// Moves to the next segment, or returns false after the last one.
    ///
    /// Returning an `Option<Self>` would leave undefined registers in each inlined loop. ptxas keeps
    /// those live for the whole function, which multiplies its register count.
    #[inline(always)]
    fn advance(&mut self) -> bool {
        // SAFETY: a chain's descriptors are unchanged while it is in flight.
        let Some(descriptor) = (unsafe { self.next.as_ref() }) else {
            return false;
        };
        let next = descriptor.next(self.next);
        *self = Self::new(descriptor.address as *const u8, descriptor.len, next);
        true
    }

    #[inline(always)]
    fn load_tile(&self, position: u32) -> [[u32; 4]; ROWS_PER_TILE] {
        core::array::from_fn(|row| {
            self.load(position + row as u32 * ROW_SIZE + warp::lane() * UNIT_SIZE)
        })
    }

    /// The GPU loads the whole unit if any of it is in the segment: it lies in one page. A branch
    /// here would serialise the loads, so the load is predicated.
    #[cfg(target_arch = "nvptx64")]
    #[inline(always)]
    fn load(&self, position: u32) -> [u32; 4] {
        let mut words = [0; 4];
        // SAFETY: the unit is aligned, and is read only if it shares a byte with the segment.
        unsafe {
            core::arch::asm!(
                "{{ .reg .pred inside; setp.ne.u32 inside, {is_inside}, 0; @inside ld.v4.u32 {{{0}, {1}, {2}, {3}}}, [{unit}]; }}",
                inout(reg32) words[0], inout(reg32) words[1], inout(reg32) words[2], inout(reg32) words[3],
                is_inside = in(reg32) u32::from(self.start.max(position) < self.end.min(position + UNIT_SIZE)),
                unit = in(reg64) self.base.wrapping_add(position as usize),
                options(readonly),
            );
        }
        words
    }

    #[cfg(not(target_arch = "nvptx64"))]
    #[inline(always)]
    fn load(&self, position: u32) -> [u32; 4] {
        let mut words = [0; 4];
        let (start, end) = (self.start.max(position), self.end.min(position + UNIT_SIZE));
        let source = self.base.wrapping_add(start as usize);
        let destination = words.as_mut_ptr().cast::<u8>();
        // SAFETY: `start..end` lies within both the segment and the 16 bytes of `words`.
        unsafe {
            match end.saturating_sub(start) {
                0 => {}
                UNIT_SIZE => source.copy_to_nonoverlapping(destination, UNIT_SIZE as usize),
                len => source.copy_to_nonoverlapping(
                    destination.add((start - position) as usize),
                    len as usize,
                ),
            }
        }
        words
    }
}

/// Reads all segments of a packet as one byte sequence. All lanes must make each call together,
/// with the same arguments.
pub(crate) struct WarpReader {
    first: Segment,
    tile: [[u32; 4]; ROWS_PER_TILE],
}

impl WarpReader {
    /// Issues the loads of the first tile.
    ///
    /// # Safety
    /// The reader is dropped before the packet function returns.
    #[inline(always)]
    pub unsafe fn from_packet(packet: &Packet) -> Self {
        Self::from_segment(Segment::new(packet.data, packet.len, packet.next))
    }

    /// # Safety
    /// `data` is readable for `len` bytes until the reader is dropped.
    #[inline(always)]
    pub unsafe fn from_raw(data: *const u8, len: u32) -> Self {
        Self::from_segment(Segment::new(data, len, core::ptr::null()))
    }

    #[inline(always)]
    fn from_segment(first: Segment) -> Self {
        Self {
            first,
            tile: first.load_tile(0),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> u32 {
        let (mut segment, mut len) = (self.first, self.first.len());
        while segment.advance() {
            len += segment.len();
        }
        len
    }

    /// The byte at `offset`, or 0 past the end.
    #[inline(always)]
    pub fn read_u8(&self, offset: u32) -> u8 {
        let position = self.first.start + offset;
        if position < self.first.end.min(ROW_SIZE) {
            let [a, b, c, d] = self.tile[0];
            let (low, high) = if position & 8 == 0 { (a, b) } else { (c, d) };
            let word = if position & 4 == 0 { low } else { high };
            return (warp::broadcast(word, position / UNIT_SIZE) >> (position % 4 * 8)) as u8;
        }
        load_byte(self.first, offset)
    }

    /// Distributes the bytes of `range` over the lanes. `visit` receives each unit and the packet
    /// offset of its first byte, which may be negative.
    #[inline(always)]
    pub fn for_each_unit(&self, range: Range<u32>, mut visit: impl FnMut(MaskedUnit, i32)) {
        let (mut segment, mut offset, mut is_first) = (self.first, 0, true);
        loop {
            let to_local =
                |position: u32| segment.start + position.saturating_sub(offset).min(segment.len());
            let local_range = to_local(range.start)..to_local(range.end);
            let mut position = local_range.start - local_range.start % TILE_SIZE;
            while position < local_range.end && !local_range.is_empty() {
                let tile = match is_first && position == 0 {
                    true => self.tile,
                    false => segment.load_tile(position),
                };
                let mut visit_row = |row: u32, words| {
                    let start = position + row * ROW_SIZE;
                    if start < local_range.end && start + ROW_SIZE > local_range.start {
                        let start = start + warp::lane() * UNIT_SIZE;
                        let mask = MaskedUnit::range_mask(start, &local_range);
                        let packet_offset = (offset + start).wrapping_sub(segment.start);
                        visit(MaskedUnit { words, mask }, packet_offset as i32);
                    }
                };
                // A loop would index the tile dynamically, which would move it to local memory.
                let [a, b, c, d] = tile;
                visit_row(0, a);
                visit_row(1, b);
                visit_row(2, c);
                visit_row(3, d);
                position += TILE_SIZE;
            }
            offset += segment.len();
            if offset >= range.end || !segment.advance() {
                return;
            }
            is_first = false;
        }
    }

    /// Returns this lane's part of the Internet checksum of `range`, for [`reduce_checksum`].
    #[inline(always)]
    pub fn partial_sum(&self, range: Range<u32>) -> u64 {
        let (start, mut sum) = (range.start as i32, 0);
        self.for_each_unit(
            range,
            #[inline(always)]
            |unit, offset| {
                // In ones'-complement arithmetic, multiplying by 256 swaps the bytes of each word.
                sum += unit.sum() << if (offset ^ start) & 1 == 0 { 8 } else { 0 };
            },
        );
        sum
    }

    /// Copies `range` to `destination`.
    ///
    /// # Safety
    /// This warp has exclusive access to `range.len()` bytes at `destination`.
    #[inline(always)]
    pub unsafe fn copy(&self, range: Range<u32>, destination: *mut u8) {
        let destination = destination.wrapping_sub(range.start as usize);
        const NONE: MaskedUnit = MaskedUnit {
            words: [0; 4],
            mask: 0,
        };
        // Lane 0 keeps the overflow of the previous row's last lane, and that row's end address.
        let (mut carry, mut carry_address) = (NONE, core::ptr::null_mut::<u8>());
        let align_down =
            |position: *mut u8| position.wrapping_sub(position.addr() % UNIT_SIZE as usize);
        self.for_each_unit(
            range,
            #[inline(always)]
            // SAFETY: the masks cover only bytes of the range.
            |unit, offset| unsafe {
                let position = destination.wrapping_offset(offset as isize);
                if position == align_down(position) {
                    return unit.store(position);
                }
                // A misaligned unit would take up to 16 stores, so overflow moves to the next lane.
                let [mut merged, end] = unit.shift_up(position.addr() as u32 % UNIT_SIZE);
                let shuffle_up = |value| {
                    warp::broadcast(value, warp::lane().checked_sub(1).unwrap_or(LANES - 1))
                };
                let mut previous = MaskedUnit {
                    words: end.words.map(shuffle_up),
                    mask: shuffle_up(end.mask),
                };
                if warp::lane() == 0 {
                    core::mem::swap(&mut previous, &mut carry);
                    let previous_address = core::mem::replace(
                        &mut carry_address,
                        position.wrapping_add(ROW_SIZE as usize),
                    );
                    if previous_address != position {
                        core::mem::replace(&mut previous, NONE).store(align_down(previous_address));
                    }
                }
                merged.words =
                    core::array::from_fn(|index| merged.words[index] | previous.words[index]);
                merged.mask |= previous.mask;
                merged.store(align_down(position))
            },
        );
        // SAFETY: the mask of `carry` covers only bytes of the range.
        unsafe { carry.store(align_down(carry_address)) };
    }
}

#[inline(always)]
fn load_byte(mut segment: Segment, mut offset: u32) -> u8 {
    while offset >= segment.len() {
        offset -= segment.len();
        if !segment.advance() {
            return 0;
        }
    }
    // SAFETY: `offset < segment.len()`.
    unsafe { *segment.base.wrapping_add((segment.start + offset) as usize) }
}

/// Folds a sum of big-endian 16-bit words into their ones'-complement sum.
#[inline(always)]
pub fn fold_checksum(sum: u64) -> u16 {
    let sum = (sum >> 32) + (sum & 0xffff_ffff);
    let sum = ((sum >> 16) + (sum & 0xffff)) as u32;
    let sum = (sum >> 16) + (sum & 0xffff);
    ((sum >> 16) + sum) as u16
}

/// Returns the ones'-complement sum of every lane's `lane_sum`, plus `addend` once.
#[inline(always)]
pub(crate) fn reduce_checksum(lane_sum: u64, addend: u64) -> u16 {
    fold_checksum(u64::from(warp::sum(fold_checksum(lane_sum).into())) + addend)
}
