//! One AF_XDP socket and its four rings.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::thread::sleep;
use std::time::Duration;

use libc::{SOL_XDP, xdp_desc};
use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use super::sys::{self, Plain};
use super::xdp_layout::Layout;
use super::xdp_ring::Ring;
use crate::region::Region;

// From <linux/if_xdp.h>.
const MAX_TX_SKB_BUDGET: libc::c_int = 9;

pub struct XdpSocket {
    pub fill: Ring<u64>,
    pub received: Ring<xdp_desc>,
    pub to_send: Ring<xdp_desc>,
    pub sent: Ring<u64>,
    fd: OwnedFd,
}

/// Where a socket's buffers lie.
#[derive(Clone, Copy)]
pub enum Buffers<'a> {
    New {
        region: &'a Region,
        layout: Layout,
        allows_zero_copy: bool,
    },
    /// The socket inherits the owner's bind flags, and its copy or zero-copy mode.
    SharedWith(&'a XdpSocket),
}

impl XdpSocket {
    /// No ring can overflow if the socket `owns` so many buffers, and `sends` from so many.
    pub fn open(
        port: u32,
        queue: u32,
        buffers: Buffers<'_>,
        owns: usize,
        sends: usize,
    ) -> Result<Self> {
        let fd = sys::raw_socket(libc::AF_XDP)?;
        let mut address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_ifindex: port,
            sxdp_queue_id: queue,
            ..Plain::zeroed()
        };
        match buffers {
            Buffers::New {
                region,
                layout,
                allows_zero_copy,
            } => {
                let area = libc::xdp_umem_reg {
                    addr: region.pointer_at(0) as u64,
                    len: region.len() as u64,
                    chunk_size: layout.size as u32,
                    headroom: layout.extra_headroom() as u32,
                    flags: match layout.overlap {
                        0 => 0,
                        _ => libc::XDP_UMEM_UNALIGNED_CHUNK_FLAG,
                    },
                    ..Plain::zeroed()
                };
                sys::set_option(&fd, SOL_XDP, libc::XDP_UMEM_REG, area)?;
                // Without this flag, a zero-copy driver busy-polls while the fill ring is empty.
                address.sxdp_flags = libc::XDP_USE_NEED_WAKEUP;
                if layout.is_chained {
                    address.sxdp_flags |= libc::XDP_USE_SG;
                }
                if !allows_zero_copy {
                    address.sxdp_flags |= libc::XDP_COPY;
                }
            }
            Buffers::SharedWith(owner) => {
                address.sxdp_flags = libc::XDP_SHARED_UMEM;
                address.sxdp_shared_umem_fd = owner.fd.as_raw_fd() as u32;
            }
        }
        let [inward, outward] = [owns, sends].map(|count| count.next_power_of_two() as u32);
        for (ring, size) in [
            (libc::XDP_UMEM_FILL_RING, inward),
            (libc::XDP_RX_RING, inward),
            (libc::XDP_TX_RING, outward),
            (libc::XDP_UMEM_COMPLETION_RING, outward),
        ] {
            sys::set_option(&fd, SOL_XDP, ring, size)?;
        }
        // Before Linux 6.17 a kick sends 32 frames at most.
        let _ = sys::set_option(&fd, SOL_XDP, MAX_TX_SKB_BUDGET, outward);
        let offsets: libc::xdp_mmap_offsets = sys::option(&fd, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let socket = Self {
            fill: Ring::map(&fd, libc::XDP_UMEM_PGOFF_FILL_RING, offsets.fr, inward)?,
            received: Ring::map(&fd, libc::XDP_PGOFF_RX_RING as u64, offsets.rx, inward)?,
            to_send: Ring::map(&fd, libc::XDP_PGOFF_TX_RING as u64, offsets.tx, outward)?,
            sent: Ring::map(
                &fd,
                libc::XDP_UMEM_PGOFF_COMPLETION_RING,
                offsets.cr,
                outward,
            )?,
            fd,
        };
        // The kernel frees a queue a little after its last socket has closed.
        for _ in 0..100 {
            match sys::bind(&socket, &address) {
                Err(Errno::EBUSY) => sleep(Duration::from_millis(20)),
                bound => return bound.map(|()| socket),
            }
        }
        Err(Errno::EBUSY)
    }

    /// Asks the kernel to send from the ring. It may stop after a few dozen frames.
    pub fn kick(&self) -> Result<()> {
        send(self.fd.as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT).map(drop)
    }

    /// Publishes the fill ring's new entries, and wakes a driver that has run out of buffers.
    #[inline]
    pub fn commit_fill_ring(&self) {
        self.fill.commit_pushes();
        if self.fill.needs_wakeup() && self.fill.backlog() > 0 {
            self.wake_receiver();
        }
    }

    pub fn wake_receiver(&self) {
        // This fails only while the port is down, and its driver refills when it comes up.
        let _ = recv(self.fd.as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
    }

    pub fn is_zero_copy(&self) -> bool {
        sys::option::<u32>(&self.fd, SOL_XDP, libc::XDP_OPTIONS)
            .is_ok_and(|flags| flags & libc::XDP_OPTIONS_ZEROCOPY != 0)
    }

    /// The total of frames that found no free buffer. In zero-copy mode the NIC drops those instead.
    pub fn missed(&self) -> Result<u64> {
        let stats: libc::xdp_statistics = sys::option(&self.fd, SOL_XDP, libc::XDP_STATISTICS)?;
        Ok(stats.rx_dropped + stats.rx_ring_full)
    }
}

impl AsFd for XdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
