//! The header that a packet socket puts before each frame.

use super::checksum::Unfinished;
use super::tunnel::Tunnel;

/// A `virtio_net_hdr`: the work that a frame still expects of a NIC.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Offloads(pub [u8; Self::SIZE]);

impl Offloads {
    pub const SIZE: usize = 10;
    pub const NONE: Self = Self([0; Self::SIZE]);
    const NEEDS_CHECKSUM: u8 = 1;
    const HEADERS_LEN: usize = 2;
    const SEGMENT_SIZE: usize = 4;
    const CHECKSUM_START: usize = 6;
    const CHECKSUM_OFFSET: usize = 8;

    fn field(&self, at: usize) -> u16 {
        u16::from_ne_bytes([self.0[at], self.0[at + 1]])
    }

    pub fn checksum(&self) -> Option<Unfinished> {
        let start = self.field(Self::CHECKSUM_START).into();
        let field = start + usize::from(self.field(Self::CHECKSUM_OFFSET));
        (self.0[0] & Self::NEEDS_CHECKSUM != 0).then_some(Unfinished { start, field })
    }

    /// Follows a frame that has grown at its front.
    pub fn shift(&mut self, by: isize) {
        for at in [Self::HEADERS_LEN, Self::CHECKSUM_START] {
            if self.field(at) != 0 {
                let moved = self.field(at).wrapping_add_signed(by as i16);
                self.0[at..at + 2].copy_from_slice(&moved.to_ne_bytes());
            }
        }
    }

    /// Has the kernel take all `len` bytes as headers. It would otherwise refer to the sending
    /// ring's pages, which costs more than a copy.
    pub fn in_one_piece(mut self, len: usize) -> Self {
        self.0[Self::HEADERS_LEN..][..2].copy_from_slice(&(len as u16).to_ne_bytes());
        self
    }

    pub fn segment_size(&self) -> usize {
        self.field(Self::SEGMENT_SIZE).into()
    }

    pub fn is_segmented(&self) -> bool {
        self.0[1] != 0
    }

    /// The tunnel inside which a frame is still to be segmented.
    #[inline]
    pub fn tunnel(&self, frame: &[u8]) -> Option<Tunnel> {
        if !self.is_segmented() {
            return None;
        }
        Tunnel::find(frame, self.checksum()?.start)
    }
}
