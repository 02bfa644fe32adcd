//! The memory layout of a gather: a [`GatherState`], an [`ArrayState`] for each batch that can be
//! open, and then the slots, bitmaps and payloads. All but the [`GatherParams`] is initially zero.
//!
//! Batch number `n` uses array `n % depth` in generation `n / depth`. Two invariants keep every
//! payload at its correct index under any interleaving:
//! - An array's sequence range is set once per generation.
//! - A slot goes from free to claimed, to written, to free in the next generation, and only the
//!   packet that claimed it writes its payload. Finalizing a batch moves a free slot directly to
//!   the next generation.

use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::Counter;
use crate::ring::Word;

/// The maximum number of arrays.
pub const MAX_DEPTH: usize = 1024;

/// The position and byte order of an unsigned integer in a packet.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(bytemuck::Pod, bytemuck::Zeroable)
)]
#[repr(C)]
pub struct Field {
    pub offset: u32,
    /// Up to 8 bytes.
    pub width: u16,
    pub is_little_endian: u16,
}

impl Field {
    /// The maximum value of the field.
    #[inline(always)]
    pub fn mask(&self) -> u64 {
        u64::MAX
            .checked_shr(64 - 8 * u32::from(self.width))
            .unwrap_or(0)
    }

    /// Converts between a value and its bytes in packet order, packed as a little-endian integer.
    #[inline(always)]
    pub fn convert(&self, value: u64) -> u64 {
        match self.is_little_endian {
            0 => (value & self.mask()).swap_bytes() >> ((64 - 8 * u32::from(self.width)) % 64),
            _ => value & self.mask(),
        }
    }
}

/// The reason that a gather rejected a packet. It is returned as the packet's result word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Refusal {
    /// The packet's batch had already completed.
    Late = 1,
    /// A packet with the same sequence number arrived first.
    Duplicate,
    /// No array was free for the packet's batch. The packet may be resubmitted.
    Early,
    /// The sequence number was far from all recent ones.
    Stray,
    /// The packet ended before the end of its sequence field or payload.
    Short,
}

impl Refusal {
    /// All reasons, in the order of their discriminants.
    pub const ALL: [Self; 5] = [
        Self::Late,
        Self::Duplicate,
        Self::Early,
        Self::Stray,
        Self::Short,
    ];
}

/// The constant parameters of a gather.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(bytemuck::Pod, bytemuck::Zeroable)
)]
#[repr(C)]
pub struct GatherParams {
    /// The address of the slots: one 32-bit state for each payload of each array.
    pub slots: u64,
    pub data: u64,
    /// The distance in bytes between the payloads of consecutive arrays.
    pub data_stride: u64,
    /// The state of the user's sequence function, or 0.
    pub user_state: u64,
    /// The initial sequence number.
    pub first: u64,
    pub timeout_ns: u64,
    pub sequence: Field,
    pub payload_offset: u32,
    pub payload_size: u32,
    pub packets: u32,
    pub depth: u32,
    pub restart_after: u32,
    /// Whether all lanes call the user's function.
    pub is_warp_function: u32,
}

#[repr(C, align(128))]
pub struct GatherState {
    pub params: GatherParams,
    pub window: Window,
    pub counters: GatherCounters,
    /// Every packet reads these, so they have a fixed offset and share no cache line with counters.
    sequence_ranges: [SequenceRange; MAX_DEPTH],
}

/// Which batches have been opened. All but the last four words change only under the lock.
#[repr(C, align(128))]
pub struct Window {
    /// The lock: odd while it is held, and new each time.
    pub version: AtomicU64,
    /// How many batches have been opened, or have ended unopened.
    pub opened: AtomicU64,
    /// The run that opened the latest batch, and the one before it.
    pub runs: [Run; 2],
    /// `restarts_asked` when the latest run began.
    pub restarts_seen: AtomicU64,
    /// Written by the host.
    pub restarts_asked: AtomicU64,
    /// The latest stray's number, and how many before it were near it.
    pub stray: AtomicU64,
    pub strays: AtomicU64,
    /// `opened` when a packet of the latest run last found no array.
    pub overrun: AtomicU64,
}

/// Batches whose sequence numbers follow on.
#[repr(C)]
pub struct Run {
    /// The first number of its next batch.
    pub next: AtomicU64,
    /// [`Window::opened`] after its latest batch; 0 if there is no such run.
    pub opened: AtomicU64,
}

#[repr(C, align(128))]
pub struct GatherCounters {
    pub batches: Counter,
    pub placed: Counter,
    pub missing: Counter,
    pub restarts: Counter,
    pub rejected: [Counter; Refusal::ALL.len()],
}

/// The layout of `Batch::raw_summary`.
#[repr(C)]
pub struct Summary {
    pub first: AtomicU64,
    pub present: AtomicU32,
    pub flags: AtomicU32,
}

impl Summary {
    /// The batch has sequence numbers.
    pub const NUMBERED: u32 = 1;
    /// The batch's sequence numbers are not contiguous with those of the previous batch.
    pub const RESTARTED: u32 = 2;
}

#[repr(C, align(64))]
pub struct ArrayState {
    pub summary: Summary,
    pub opened_at: AtomicU64,
    /// The number of slots claimed in this generation.
    pub claimed: AtomicU64,
    /// The number of generations that the user has released, in the low 32 bits.
    pub release_count: AtomicU64,
}

/// A generation number as stored in a slot: shifted left by two bits, which hold the slot's state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Generation(pub u32);

impl Generation {
    pub const CLAIMED: u32 = 1;
    pub const WRITTEN: u32 = 2;

    #[inline(always)]
    pub fn new(generation: u64) -> Self {
        Self((generation as u32) << 2)
    }

    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(4))
    }
}

/// An array's first sequence number. Each word holds half of it and the generation, so that a reader
/// can detect a torn pair. Both words are zero while the array is closed.
#[repr(C)]
pub(super) struct SequenceRange([AtomicU64; 2]);

impl SequenceRange {
    #[inline(always)]
    pub fn get(&self) -> Option<(Generation, u64)> {
        let (low, high) = (self.0[0].read(), self.0[1].acquire());
        let phase_bits = (low >> 32) as u32;
        (phase_bits & 1 != 0 && phase_bits == (high >> 32) as u32)
            .then_some((Generation(phase_bits & !1), high << 32 | low & 0xffff_ffff))
    }

    #[inline(always)]
    pub fn set(&self, range: Option<(Generation, u64)>) {
        let (phase_bits, first) = range.map_or((0, 0), |(generation, first)| {
            (u64::from(generation.0 | 1), first)
        });
        self.0[0].write(phase_bits << 32 | first & 0xffff_ffff);
        self.0[1].write(phase_bits << 32 | first >> 32);
    }
}

/// Typed access to a gather's memory.
#[derive(Clone, Copy)]
pub(super) struct GatherView<'a> {
    /// A copy, because a separate load of each field would queue behind other warps' PCIe reads.
    pub params: GatherParams,
    pub window: &'a Window,
    pub counters: &'a GatherCounters,
    sequence_ranges: &'a [SequenceRange; MAX_DEPTH],
    arrays: *const ArrayState,
}

impl<'a> GatherView<'a> {
    /// # Safety
    /// `address` points to an initialised gather's memory, which outlives the view.
    #[inline(always)]
    pub unsafe fn from_address(address: *const u8) -> Self {
        let gather_state = address.cast::<GatherState>();
        // SAFETY: a gather's memory starts with a `GatherState`, and is valid for `'a`.
        let GatherState {
            params,
            window,
            counters,
            sequence_ranges,
        } = unsafe { &*gather_state };
        Self {
            params: *params,
            window,
            counters,
            sequence_ranges,
            arrays: gather_state.wrapping_add(1).cast(),
        }
    }

    /// Returns the array index and the generation of `batch`.
    #[inline(always)]
    pub fn locate(&self, batch: u64) -> (u32, u64) {
        let depth = u64::from(self.params.depth);
        ((batch % depth) as u32, batch / depth)
    }

    #[inline(always)]
    pub fn sequence_range(&self, array: u32) -> &'a SequenceRange {
        &self.sequence_ranges[array as usize % MAX_DEPTH]
    }

    /// Requires `array < depth`.
    #[inline(always)]
    pub fn array(&self, array: u32) -> &'a ArrayState {
        // SAFETY: `depth` array states follow the `GatherState`, and `array < depth`.
        unsafe { &*self.arrays.add(array as usize) }
    }

    /// Requires `array < depth` and `index < packets`.
    #[inline(always)]
    pub fn slot(&self, array: u32, index: u32) -> &'a AtomicU32 {
        let slot = array as usize * self.params.packets as usize + index as usize;
        // SAFETY: there are `depth * packets` slots, and `slot` is less than that.
        unsafe { &*(self.params.slots as *const AtomicU32).add(slot) }
    }

    #[inline(always)]
    pub fn payload(&self, array: u32, index: u32) -> *mut u8 {
        let offset = u64::from(index) * u64::from(self.params.payload_size);
        (self.params.data + u64::from(array) * self.params.data_stride + offset) as *mut u8
    }

    /// Returns `sequence - from`, modulo the range of the sequence field.
    #[inline(always)]
    pub fn distance(&self, from: u64, sequence: u64) -> u64 {
        sequence.wrapping_sub(from) & self.params.sequence.mask()
    }
}
