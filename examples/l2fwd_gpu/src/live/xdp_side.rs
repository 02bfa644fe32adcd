//! One queue of one port, as AF_XDP gives it to a thread.

use anyhow::Result;
use gpudev::Packet;
use libc::{XDP_PKT_CONTD, xdp_desc};
use nix::errno::Errno;

use super::carrier::CarrierMonitor;
use super::screen::Suspicion;
use super::xdp_layout::Layout;
use super::xdp_socket::XdpSocket;
use super::xdp_stock::Stock;
use super::{ETHERNET_HEADER, Link, ends_frame, fits_mtu};
use crate::region::Region;
use crate::stats::{Counts, DropCause};

pub struct Side {
    pub socket: XdpSocket,
    /// The side that this one's frames leave by.
    pub exit: usize,
    pub link: Link,
    /// `None` where checksums arrive finished.
    pub suspicion: Option<Suspicion>,
    pub is_down: bool,
    pub is_zero_copy: bool,
    carrier: CarrierMonitor,
    layout: Layout,
    stock: Stock,
    missed: u64,
}

impl Side {
    /// Gives the kernel the socket's `buffers`.
    pub fn new(
        socket: XdpSocket,
        link: &Link,
        exit: usize,
        suspicion: Option<Suspicion>,
        layout: Layout,
        buffers: impl Iterator<Item = usize> + Clone,
    ) -> Self {
        let mut side = Self {
            is_zero_copy: socket.is_zero_copy(),
            carrier: CarrierMonitor::new(link),
            socket,
            exit,
            link: link.clone(),
            suspicion,
            is_down: false,
            layout,
            stock: Stock::new(buffers.clone()),
            missed: 0,
        };
        side.recycle(buffers);
        side.socket.fill.commit_pushes();
        side.socket.wake_receiver();
        side
    }

    pub fn has_backlog(&self) -> bool {
        self.socket.to_send.backlog() > 0
    }

    /// The number of queued segments that have not been sent. In copy mode a segment is sent when
    /// the kernel takes it. In zero-copy mode it is sent when the NIC completes it.
    pub fn count_unsent(&self) -> usize {
        let tx_ring = &self.socket.to_send;
        match self.is_zero_copy {
            true => tx_ring.count_uncompleted(&self.socket.sent) as usize,
            false => tx_ring.backlog() as usize,
        }
    }

    /// Returns the reason if the port cannot send. In copy mode [`kick`](Self::kick) counts each
    /// frame for a port with no carrier.
    #[inline]
    pub fn get_outage(&mut self) -> Option<DropCause> {
        if self.is_zero_copy {
            return self.carrier.get_outage();
        }
        self.is_down.then_some(DropCause::PortDown)
    }

    /// Takes any place in an aligned buffer, but only the start of an overlapping one.
    #[inline]
    pub fn recycle(&mut self, buffers: impl IntoIterator<Item = usize>) {
        let wanted = buffers.into_iter().filter(|&at| self.stock.passes(at));
        let entries = wanted.map(|at| (at - self.layout.overlap) as u64);
        self.socket.fill.push(entries);
    }

    /// Whether a frame may leave by this side. If not, it is counted as dropped.
    pub fn admits(&self, chain: &[Packet], outage: Option<DropCause>, counts: &mut Counts) -> bool {
        let (first, len) = (&chain[0], chain.iter().map(Packet::len).sum());
        if !counts.check_verdict(first.verdict()) {
        } else if let Some(cause) = outage {
            counts.add_dropped(cause, 1);
        } else if !fits_mtu(first.data().unwrap_or_default(), len, self.link.mtu()) {
            counts.add_dropped(DropCause::TooLong, 1);
        } else if first.len() < ETHERNET_HEADER {
            counts.add_dropped(DropCause::KernelSend, 1);
        } else {
            return true;
        }
        false
    }

    /// Queues the segments of so many frames, and counts those as forwarded.
    #[inline]
    pub fn queue(
        &mut self,
        region: &Region,
        segments: &[Packet],
        frames: usize,
        counts: &mut Counts,
    ) {
        counts.add_forwarded(frames, segments.iter().map(Packet::len).sum());
        self.socket
            .to_send
            .push(segments.iter().map(|segment| xdp_desc {
                addr: region.get_range(segment).start as u64,
                len: segment.len() as u32,
                options: u32::from(!ends_frame(segment)) * XDP_PKT_CONTD,
            }));
    }

    /// Asks the kernel to send, and says whether it took or dropped a frame. It stops at each that it
    /// drops, and after its budget, and may not move the ring's index until it has reached the end.
    pub fn kick(&mut self, counts: &mut Counts) -> bool {
        let before = self.socket.to_send.backlog();
        let kicked = self.socket.kick();
        self.is_down = matches!(kicked, Err(Errno::ENETDOWN | Errno::ENXIO));
        let has_dropped = kicked == Err(Errno::EBUSY);
        if has_dropped {
            counts.reclassify_as_dropped(DropCause::KernelSend, 1, self.get_last_taken_length());
        }
        has_dropped || self.socket.to_send.backlog() < before
    }

    /// The length of the last frame that the kernel took from the TX ring.
    fn get_last_taken_length(&self) -> u64 {
        // Either index may lag behind the kernel's position.
        let tx_ring = &self.socket.to_send;
        let untaken_count = tx_ring
            .backlog()
            .min(tx_ring.count_uncompleted(&self.socket.sent));
        let taken = tx_ring.iter_newest_first().skip(untaken_count as usize);
        (taken.enumerate())
            .take_while(|(index, segment)| *index == 0 || segment.options & XDP_PKT_CONTD != 0)
            .map(|(_, segment)| u64::from(segment.len))
            .sum()
    }

    pub fn count_missed(&mut self, counts: &mut Counts) -> Result<()> {
        let missed = self.socket.missed()?;
        counts.add_missed(DropCause::KernelReceive, missed - self.missed);
        counts.add_missed(DropCause::KernelReceive, self.link.take_nic_drop_count());
        let waiting = self.socket.received.waiting() as usize;
        let wanted = self.stock.note(missed > self.missed, waiting);
        self.missed = missed;
        self.recycle(wanted);
        self.socket.commit_fill_ring();
        Ok(())
    }

    /// Counts the frames that are still queued as dropped.
    pub fn give_up(&self, counts: &mut Counts) {
        let (mut frame_count, mut byte_count) = (0, 0);
        for segment in self
            .socket
            .to_send
            .iter_newest_first()
            .take(self.count_unsent())
        {
            frame_count += u64::from(segment.options & XDP_PKT_CONTD == 0);
            byte_count += u64::from(segment.len);
        }
        let cause = match self.is_down {
            true => DropCause::PortDown,
            false => DropCause::KernelSend,
        };
        counts.reclassify_as_dropped(cause, frame_count, byte_count);
    }
}
