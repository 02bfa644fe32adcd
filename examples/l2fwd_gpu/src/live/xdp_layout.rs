//! How a thread's AF_XDP buffers lie in its region: an equal share for each socket.

use super::{ETHERNET_HEADER, VLAN_TAG};

/// The largest MTUs whose frames fit a small buffer, and one large buffer, after the kernel's
/// headroom and a driver's own needs.
const SMALL_MTU: usize = 1700;
const UNCHAINED_MTU: usize = 3000;
/// `XDP_PACKET_HEADROOM`, which the kernel leaves before any that we ask for.
const KERNEL_HEADROOM: usize = 256;
const DENSE_FRAME: usize = 1536;
const DENSE_MTU: usize = DENSE_FRAME - ETHERNET_HEADER - 2 * VLAN_TAG;

#[derive(Clone, Copy)]
pub struct Layout {
    /// Of a buffer, as the kernel sees it. A power of two.
    pub size: usize,
    /// Whether a frame may span buffers.
    pub is_chained: bool,
    /// By how much each buffer overlaps the last, so that full frames lie end to end for
    /// [`super::fetch`]. It is all of the buffer's headroom, or none.
    pub overlap: usize,
}

impl Layout {
    /// A zero-copy driver rounds the space after the headroom down to its NIC's granularity, which
    /// leaves igb 1,024 bytes of a small buffer. So only veths, which always copy, get small ones.
    pub fn new(mtu: usize, is_veth_only: bool) -> Self {
        Self {
            size: if is_veth_only && mtu <= SMALL_MTU {
                2048
            } else {
                4096
            },
            is_chained: mtu > UNCHAINED_MTU,
            overlap: 0,
        }
    }

    /// Overlaps the buffers, if the MTU is small. Then nothing may write before a frame: no
    /// function, no NIC, and no XDP program's metadata.
    pub fn condense(&mut self, mtu: usize) {
        if mtu <= DENSE_MTU {
            self.overlap = self.size - DENSE_FRAME;
        }
    }

    /// The largest MTU whose frames fit.
    pub fn max_mtu(self) -> usize {
        match self.size {
            _ if self.is_chained => usize::MAX,
            _ if self.overlap > 0 => DENSE_MTU,
            2048 => SMALL_MTU,
            _ => UNCHAINED_MTU,
        }
    }

    /// The headroom to ask for, which makes the kernel refuse a frame that would reach the next.
    pub fn extra_headroom(self) -> usize {
        self.overlap.saturating_sub(KERNEL_HEADROOM)
    }

    /// Where each of a socket's buffers begins, past the overlap.
    pub fn buffers(self, socket: usize, count: usize) -> impl Iterator<Item = usize> + Clone {
        let first = socket * count * self.size + self.overlap;
        (0..count).map(move |index| first + index * (self.size - self.overlap))
    }

    /// Where a segment starts, from its address in the receive ring.
    #[inline]
    pub fn start(self, address: u64) -> usize {
        let buffer = (address & libc::XSK_UNALIGNED_BUF_ADDR_MASK) as usize;
        // Some kernels from 6.13 on count the extra headroom twice, so the offset is of no use. But
        // an overlapping buffer starts at a multiple of the overlap, which is a power of two.
        (buffer & !self.overlap.saturating_sub(1)) + self.overlap
    }

    /// The headroom and tailroom of a frame that has just arrived.
    #[inline]
    pub fn room(self, start: usize, len: usize) -> (usize, usize) {
        let headroom = if self.overlap == 0 {
            start & (self.size - 1)
        } else {
            0
        };
        (headroom, self.size - self.overlap - headroom - len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_found_whether_or_not_the_kernel_counts_its_headroom_twice() {
        let mut layout = Layout::new(1500, true);
        assert_eq!(layout.start(2048 + 256), 2048 + 256);
        layout.condense(1500);
        let extra = layout.extra_headroom();
        let offset = ((KERNEL_HEADROOM + extra) as u64) << libc::XSK_UNALIGNED_BUF_OFFSET_SHIFT;
        for start in layout.buffers(3, 2048) {
            let filled = (start - layout.overlap) as u64;
            assert_eq!(layout.start(filled | offset), start);
            assert_eq!(layout.start((filled + extra as u64) | offset), start);
        }
    }
}
