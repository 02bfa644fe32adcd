//! The 8-byte packet descriptor.

use std::fmt;

use gpudev_kernel::Verdict;
use gpudev_kernel::ring::{Descriptor, ExtendedDescriptor, GroupHeader};

/// An 8-byte packet descriptor, for buffers that all have the same [`Room`] and are identified by
/// their address, like AF_XDP frames. It costs less than half the CPU time of a
/// [`Packet`](super::Packet), and has no word, cookie or chain.
///
/// It owns no memory. From the least significant bit, it holds a 48-bit address, a 14-bit length
/// and a 2-bit verdict.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Frame(pub(crate) u64);

/// The headroom and capacity that every [`Frame`] of a ring has when it is submitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// The number of buffer bytes before the frame's address.
    pub headroom: u16,
    /// The number of buffer bytes from the frame's address to the end of the buffer.
    pub capacity: u16,
}

impl Room {
    /// The maximum of `headroom + capacity`.
    pub const MAX: usize = Descriptor::MAX_LEN as usize - 1;
}

impl Frame {
    pub(crate) const VERDICT_SHIFT: u32 = 62;

    /// Describes a frame in host or device memory. An `address` or `len` that is out of range is
    /// replaced with a value that every ring rejects.
    #[inline]
    pub fn new(address: u64, len: usize) -> Self {
        let len = len.min(Descriptor::MAX_LEN as usize) as u32;
        // An out-of-range address sets the top 48 bits. This uses no comparison, because callers
        // create frames in vectorized loops and SSE2 cannot compare 64-bit integers.
        let excess = (address >> Descriptor::MAX_ADDRESS.count_ones()).wrapping_neg();
        Self(Descriptor::new(address | excess, len).0)
    }

    /// The address of the first byte. The packet function may have moved it.
    #[inline]
    pub fn address(self) -> u64 {
        self.to_extended(Room::default()).address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.to_extended(Room::default()).len as usize
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The packet function's verdict from the last pass through a ring.
    #[inline]
    pub fn verdict(self) -> Verdict {
        Verdict::from_code((self.0 >> Self::VERDICT_SHIFT) as u32)
    }

    #[inline(always)]
    pub(crate) fn to_extended(self, room: Room) -> ExtendedDescriptor {
        let verdict = (self.0 >> Self::VERDICT_SHIFT) as u8;
        ExtendedDescriptor {
            verdict,
            ..Descriptor(self.0).to_extended(GroupHeader::compact(
                0,
                1,
                room.headroom,
                room.capacity,
            ))
        }
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Frame({} bytes at {:#x}, {:?})",
            self.len(),
            self.address(),
            self.verdict()
        )
    }
}
