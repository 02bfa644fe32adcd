//! The data structures that the host and the device share. See `docs/architecture.md`.

/// The maximum number of packets in a group: one for each lane of a warp.
pub const GROUP_SIZE: usize = 32;

/// The slot stride in 64-bit words: [`GROUP_SIZE`] descriptors, then a [`GroupHeader`]. The header
/// has its own 128-byte line, because the GPU serializes two loads from one line of host memory,
/// each with its own PCIe round trip.
pub const SLOT_WORDS: usize = 48;

/// The completion stride in 64-bit words. One cache line each prevents false sharing between the
/// completion that the CPU polls and the one that the device writes.
pub const COMPLETION_WORDS: usize = 8;

/// The maximum number of rings in one launch.
pub const MAX_RINGS: usize = 64;

/// The maximum number of warps that serve one queue. Each has a cursor.
pub const MAX_WARPS: u32 = 2048;

/// The size of a queue's control block in device memory, in 64-bit words: the tail hint on its own
/// 128-byte line, then the cursors.
pub const CONTROL_WORDS: usize = CURSOR_OFFSET + MAX_WARPS as usize;
/// The index of the first cursor in the control block.
pub const CURSOR_OFFSET: usize = 16;

/// Group numbers in headers and completions wrap at this value.
pub const GROUP_NUMBER_MODULUS: u64 = 1 << 24;

/// The phase bits: the top two bits of each word in a slot. They alternate with each generation
/// (one pass over all slots), and are never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase(pub(super) u64);

impl Phase {
    /// `slot_count` must be a power of two.
    #[inline]
    pub fn from_sequence(sequence: u64, slot_count: u64) -> Self {
        Self(if sequence & slot_count == 0 {
            1 << 62
        } else {
            2 << 62
        })
    }

    /// Branch-free, because a branch would delay the load of `second` until `first` has arrived.
    #[inline]
    pub fn matches_both(self, first: u64, second: u64) -> bool {
        ((first ^ self.0) | (second ^ self.0)) >> 62 == 0
    }
}

/// The fields that all packets of a group share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupHeader(pub(super) u64);

impl GroupHeader {
    pub const MAX_CAPACITY: u32 = u16::MAX as u32;
    const EXTENDED: u64 = 1 << 61;

    /// The header of a group that its 8-byte [`Descriptor`]s describe completely.
    #[inline]
    pub fn compact(group_number: u64, packet_count: usize, headroom: u16, capacity: u16) -> Self {
        Self(
            (packet_count as u64 - 1) << 56
                | (group_number % GROUP_NUMBER_MODULUS) << 32
                | u64::from(headroom) << 16
                | u64::from(capacity),
        )
    }

    /// The header of a group for which the device also reads [`ExtendedDescriptor`]s.
    #[inline]
    pub fn extended(group_number: u64, packet_count: usize) -> Self {
        Self(Self::compact(group_number, packet_count, 0, 0).0 | Self::EXTENDED)
    }

    #[inline]
    pub fn is_extended(self) -> bool {
        self.0 & Self::EXTENDED != 0
    }

    #[inline]
    pub fn packet_count(self) -> u32 {
        (self.0 >> 56) as u32 % GROUP_SIZE as u32 + 1
    }

    /// One bit for each lane that has a packet.
    #[inline]
    pub fn lane_mask(self) -> u32 {
        u32::MAX >> (GROUP_SIZE as u32 - self.packet_count())
    }

    #[inline]
    pub fn group_number(self) -> u64 {
        (self.0 >> 32) % GROUP_NUMBER_MODULUS
    }
}

/// The address and length of one packet in a compact group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Descriptor(pub u64);

impl Descriptor {
    pub const MAX_ADDRESS: u64 = (1 << 48) - 1;
    pub const MAX_LEN: u32 = (1 << 14) - 1;

    #[inline]
    pub fn new(address: u64, len: u32) -> Self {
        Self(u64::from(len) << 48 | address)
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.0 & Self::MAX_ADDRESS
    }

    #[inline]
    pub fn length(self) -> u32 {
        (self.0 >> 48) as u32 & Self::MAX_LEN
    }

    /// Combines this descriptor with the headroom and capacity in `header`.
    #[inline]
    pub fn to_extended(self, header: GroupHeader) -> ExtendedDescriptor {
        ExtendedDescriptor {
            address: self.address(),
            len: self.length(),
            capacity: u32::from(header.0 as u16),
            headroom: (header.0 >> 16) as u16,
            ..ExtendedDescriptor::default()
        }
    }
}

/// The complete description of one packet or segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ExtendedDescriptor {
    pub address: u64,
    pub len: u32,
    /// The number of bytes from `address` to the end of the buffer.
    pub capacity: u32,
    pub headroom: u16,
    pub flags: u8,
    pub verdict: u8,
    pub word: u32,
    /// The caller's cookie or the owning pool. The device ignores it.
    pub owner: u64,
}

const _: () = assert!(size_of::<ExtendedDescriptor>() == 32);

impl ExtendedDescriptor {
    /// Flag: the next descriptor is the next segment of this packet.
    pub const CONTINUED: u8 = 1;

    /// The same value, assembled in two SSE registers so that storing it takes two instructions
    /// instead of seven.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn packed(self) -> Self {
        use core::arch::x86_64::_mm_set_epi64x;
        let lengths = u64::from(self.capacity) << 32 | u64::from(self.len);
        let metadata = u64::from(self.word) << 32
            | u64::from(self.verdict) << 24
            | u64::from(self.flags) << 16
            | u64::from(self.headroom);
        // SAFETY: the four words hold the fields in `repr(C)` order, any bit pattern is a valid
        // `Self`, and every x86-64 CPU has SSE2.
        unsafe {
            core::mem::transmute([
                _mm_set_epi64x(lengths as i64, self.address as i64),
                _mm_set_epi64x(self.owner as i64, metadata as i64),
            ])
        }
    }

    #[inline]
    pub fn is_continued(&self) -> bool {
        self.flags & Self::CONTINUED != 0
    }

    /// The next segment's descriptor, or null. `location` is this descriptor's address in the ring.
    #[inline]
    pub fn next(&self, location: *const Self) -> *const Self {
        if self.is_continued() {
            location.wrapping_add(1)
        } else {
            core::ptr::null()
        }
    }
}

/// A packet function's output for one packet. Written only if a [`Completion`] cannot encode it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(16))]
pub struct PacketResult {
    /// The signed distance from the packet's old start to its new start, in bytes.
    pub offset: i32,
    pub len: u32,
    pub word: u32,
    pub verdict: u32,
}

/// The word that the device writes when it has finished a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion(pub(super) u64);

impl Completion {
    const VALID: u64 = 1 << 62;
    const HAS_RESULTS: u64 = 1 << 63;

    #[inline]
    pub fn new(group_number: u64, drop_mask: u32, has_results: bool) -> Self {
        let flags = Self::VALID | if has_results { Self::HAS_RESULTS } else { 0 };
        Self(flags | (group_number % GROUP_NUMBER_MODULUS) << 32 | u64::from(drop_mask))
    }

    #[inline]
    pub(super) fn matches_group(self, group_number: u64) -> bool {
        (self.0 & !Self::HAS_RESULTS) >> 32 == Self::new(group_number, 0, false).0 >> 32
    }

    /// Whether every packet was forwarded with its bounds and word unchanged.
    #[inline]
    pub fn is_all_forwarded(self) -> bool {
        self.drop_mask() == 0 && !self.has_results()
    }

    /// One bit for each packet that was dropped.
    #[inline]
    pub fn drop_mask(self) -> u32 {
        self.0 as u32
    }

    /// Whether the device wrote the group's [`PacketResult`]s.
    #[inline]
    pub fn has_results(self) -> bool {
        self.0 & Self::HAS_RESULTS != 0
    }
}

/// A circular array of slots that carries groups to the device.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Queue {
    /// The address of the slots, or 0 if the ring does not have this queue.
    pub slots: u64,
    /// A power of two.
    pub slot_count: u64,
    /// The address of the control block: [`CONTROL_WORDS`] words of device memory.
    pub control: u64,
}

/// One ring's entry in a launch's ring table. Its arrays are indexed by the group number modulo
/// `main.slot_count`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct RingEntry {
    /// The queue in host memory, where CPU writes are fastest.
    pub main: Queue,
    /// One slot in device memory, where the device sees a write with the lowest latency. The
    /// buffer for its packed headers follows it.
    pub low_latency: Queue,
    /// The address of the number of groups published on `main`.
    pub tail: u64,
    pub extended_descriptors: u64,
    pub results: u64,
    pub completions: u64,
    /// The address of the packed headers: [`GROUP_SIZE`] × `header_bytes` bytes for each group.
    pub packed_headers: u64,
    /// The address of the function's state, or 0.
    pub state: u64,
    /// The number of leading bytes of each packet that the function sees, or 0 for all.
    pub header_bytes: u64,
    pub staging: super::StagingConfig,
    /// Nonzero in the ring's first launch, which resets the cursors.
    pub is_first_launch: u64,
}

/// The serve kernel's argument.
///
/// The kernel's warps are, in order: the tail poller, `warps_per_ring` workers for each ring, and
/// one low-latency warp for each ring. A launch with no tail poller has no low-latency warps.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ServeArguments {
    /// The address of `ring_count` [`RingEntry`]s.
    pub rings: u64,
    pub launch_id: u64,
    /// The address of a word in host memory. A launch exits once `launch_id` is below its value.
    pub preempt_before: u64,
    /// The address that workers poll for that value: the tail poller's copy, or `preempt_before`.
    pub preempt_before_copy: u64,
    pub lease_ns: u64,
    /// Workers exit when they reach this sequence number.
    pub end_sequence: u64,
    /// Address of [`SCRATCH_BYTES_PER_WARP`](super::SCRATCH_BYTES_PER_WARP) bytes of device memory
    /// for each warp; 0 if no ring stages its packets.
    pub scratch: u64,
    pub ring_count: u32,
    /// A power of two, at most [`MAX_WARPS`].
    pub warps_per_ring: u32,
    /// 0 or 1.
    pub tail_poller_count: u32,
    /// Nonzero for a function of the `warp` shape.
    pub is_warp_per_packet: u32,
}

impl ServeArguments {
    #[inline]
    pub fn worker_count(&self) -> u32 {
        self.ring_count * self.warps_per_ring
    }

    #[inline]
    pub fn warp_count(&self) -> u32 {
        self.worker_count() + self.tail_poller_count * (1 + self.ring_count)
    }
}
