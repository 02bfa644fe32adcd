//! Sends on one port through AF_PACKET.
//!
//! Most frames go through a mapped ring, which is cheaper for the kernel than a message each, and
//! lets any VLAN tags pass the MTU. The rest go one by one through a second socket. Both hand each
//! frame to the port's queueing discipline before they return, so order is kept.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Result;
use libc::{SOL_PACKET, TP_STATUS_AVAILABLE, TP_STATUS_SEND_REQUEST, tpacket2_hdr};
use memmap2::MmapRaw;
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::socket::{MsgFlags, send, sendmsg};

use super::carrier::CarrierMonitor;
use super::offloads::Offloads;
use super::packet_socket::{address, enlarge, map_ring, offloading_socket, slot_size};
use super::{ETHERNET_HEADER, Link, VLAN_TAG, fits_mtu, sleep_on, sys};
use crate::stats::{Counts, DropCause};

const SLOTS: usize = 256;
/// About as many frames as fit the socket's send buffer.
const OVERFLOW_RING_BYTES: usize = 32 << 20;
/// Where a frame's offload header starts in its slot, so that the frame starts on a cache line.
const HEADER_START: usize = 64 - Offloads::SIZE;
/// How long a full transmit queue may hold up the loop before frames are dropped.
const PATIENCE: Duration = Duration::from_millis(1);

pub struct Sender {
    ring: SendRing,
    /// For frames that pass the MTU by VLAN tags while `ring` is full, because `socket` would
    /// reject most of those. It is opened on first use.
    overflow_ring: Option<SendRing>,
    socket: OwnedFd,
    link: Link,
    carrier: CarrierMonitor,
    queued: Vec<Outgoing>,
}

struct Outgoing(Offloads, *const [u8]);

// SAFETY: the pointer refers to memory of the `PacketPort` that owns the sender, so both move
// between threads together.
unsafe impl Send for Outgoing {}

impl Outgoing {
    fn frame(&self) -> &[u8] {
        // SAFETY: `Sender::queue` requires the frame to stay valid and unchanged until `send`
        // returns, and `send` removes every `Outgoing`.
        unsafe { &*self.1 }
    }

    /// The kernel checks no length in the ring. A frame that it refuses there is offered again,
    /// which would repeat any of its segments that did leave.
    fn suits_ring(&self, mtu: usize) -> bool {
        let (frame, len) = (self.frame(), self.frame().len());
        len >= ETHERNET_HEADER && fits_mtu(frame, len, mtu) && !self.0.is_segmented()
    }
}

impl Sender {
    pub fn open(link: &Link) -> Result<Self> {
        Ok(Self {
            ring: SendRing::open(link, SLOTS)?,
            overflow_ring: None,
            carrier: CarrierMonitor::new(link),
            socket: sending_socket(link)?,
            link: link.clone(),
            queued: Vec::new(),
        })
    }

    /// # Safety
    /// The frame stays valid and unchanged until [`send`](Self::send) returns.
    #[inline]
    pub unsafe fn queue(&mut self, offloads: Offloads, frame: *const [u8]) {
        self.queued.push(Outgoing(offloads, frame));
    }

    /// Sends or drops all that is queued.
    pub fn send(&mut self, counts: &mut Counts) -> Result<()> {
        if self.queued.is_empty() {
            return Ok(());
        }
        if let Some(cause) = self.carrier.get_outage() {
            counts.add_dropped(cause, self.queued.drain(..).len() as u64);
            return Ok(());
        }
        let mtu = self.link.mtu();
        let (mut rest, mut accepted_count, mut accepted_bytes) = (&self.queued[..], 0, 0);
        while let Some(first) = rest.first() {
            let sent = match self.ring.send(rest, mtu) {
                Ok(0) if first.frame().len() > ETHERNET_HEADER + mtu && first.suits_ring(mtu) => {
                    let slot_count = OVERFLOW_RING_BYTES / slot_size(&self.link);
                    let ring = match &mut self.overflow_ring {
                        Some(ring) if ring.slot_size >= slot_size(&self.link) => ring,
                        ring => ring.insert(SendRing::open(&self.link, slot_count)?),
                    };
                    match ring.send(&rest[..1], mtu) {
                        Ok(0) => send_message(&self.socket, &self.link, first),
                        sent => sent,
                    }
                }
                Ok(0) => send_message(&self.socket, &self.link, first),
                sent => sent,
            };
            // A veth refuses more than one tag past the MTU as if its queue were full.
            let is_too_long =
                !first.0.is_segmented() && first.frame().len() > ETHERNET_HEADER + mtu + VLAN_TAG;
            let (count, cause) = match sent {
                Ok(count) => (count, None),
                Err(Errno::EINTR) => continue,
                Err(Errno::EAGAIN)
                    if sleep_on([self.socket.as_fd()], PollFlags::POLLOUT, PATIENCE)? =>
                {
                    continue;
                }
                Err(Errno::EAGAIN) => (rest.len(), Some(DropCause::KernelSend)),
                Err(Errno::ENETDOWN | Errno::ENXIO) => (1, Some(DropCause::PortDown)),
                Err(error) if error == Errno::EMSGSIZE || is_too_long => {
                    (1, Some(DropCause::TooLong))
                }
                Err(_) => (1, Some(DropCause::KernelSend)),
            };
            let lengths = rest[..count].iter().map(|sent| sent.frame().len());
            match cause {
                None => {
                    accepted_count += count;
                    accepted_bytes += lengths.sum::<usize>();
                }
                Some(cause) => counts.add_dropped(cause, count as u64),
            }
            rest = &rest[count..];
        }
        self.queued.clear();
        if accepted_count > 0 {
            // The kernel does not tell which frames it discarded, so they count at the mean length.
            let discarded_count = self.carrier.count_discarded(accepted_count as u64);
            let sent_count = accepted_count - discarded_count as usize;
            counts.add_forwarded(sent_count, accepted_bytes * sent_count / accepted_count);
            counts.add_dropped(DropCause::KernelSend, discarded_count);
        }
        Ok(())
    }
}

/// Sends one frame without a ring, and returns the count of 1.
fn send_message(socket: &OwnedFd, link: &Link, outgoing: &Outgoing) -> nix::Result<usize> {
    let parts = [&outgoing.0.0[..], outgoing.frame()].map(IoSlice::new);
    match sendmsg::<()>(
        socket.as_raw_fd(),
        &parts,
        &[],
        MsgFlags::MSG_DONTWAIT,
        None,
    ) {
        Err(Errno::ENOBUFS) => {
            link.record_tx_drop();
            Err(Errno::ENOBUFS)
        }
        result => result.map(|_| 1),
    }
}

struct SendRing {
    socket: OwnedFd,
    map: MmapRaw,
    link: Link,
    slot_size: usize,
    /// A power of two.
    slot_count: usize,
    /// The count of frames that the kernel has taken, ever.
    taken: usize,
    /// The most to offer at once. Those behind a frame that is refused were copied in vain.
    window: usize,
}

impl SendRing {
    fn open(link: &Link, slot_count: usize) -> Result<Self> {
        let (socket, slot_size) = (sending_socket(link)?, slot_size(link));
        sys::set_option(&socket, SOL_PACKET, libc::PACKET_TX_HAS_OFF, 1)?;
        Ok(Self {
            map: map_ring(
                &socket,
                libc::PACKET_TX_RING,
                slot_count * slot_size,
                slot_size,
            )?,
            socket,
            link: link.clone(),
            slot_count,
            slot_size,
            taken: 0,
            window: SLOTS,
        })
    }

    /// Says how many of the first frames went, or why the very first did not. None go if that one
    /// does not suit the ring, or the port still holds its slot.
    fn send(&mut self, frames: &[Outgoing], mtu: usize) -> nix::Result<usize> {
        let suitable = frames
            .iter()
            .take(self.window)
            .take_while(|frame| frame.suits_ring(mtu));
        let offered = (suitable.enumerate())
            .take_while(|(ahead, frame)| self.offer(*ahead, frame))
            .count();
        if offered == 0 {
            return Ok(0);
        }
        let outcome = send(self.socket.as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT);
        if outcome == Err(Errno::ENOBUFS) {
            self.link.record_tx_drop();
        }
        // The kernel stops at a frame that fails, and reads the ring only during the call.
        let (mut taken, refused) = (
            offered,
            TP_STATUS_SEND_REQUEST | libc::TP_STATUS_WRONG_FORMAT,
        );
        while taken > 0 && self.status(taken - 1).load(Ordering::Relaxed) & refused != 0 {
            taken -= 1;
            self.status(taken)
                .store(TP_STATUS_AVAILABLE, Ordering::Relaxed);
        }
        self.taken += taken;
        self.window = match taken == offered {
            true => SLOTS.min(self.window * 2),
            false => taken.max(1),
        };
        match outcome {
            Err(error) if taken == 0 && error != Errno::EAGAIN => Err(error),
            _ => Ok(taken),
        }
    }

    #[inline]
    fn offer(&self, ahead: usize, outgoing: &Outgoing) -> bool {
        let (frame, status) = (outgoing.frame(), self.status(ahead));
        let len = Offloads::SIZE + frame.len();
        if HEADER_START + len > self.slot_size
            || status.load(Ordering::Acquire) & libc::TP_STATUS_SENDING != 0
        {
            return false;
        }
        let offloads = outgoing.0.in_one_piece(frame.len());
        // SAFETY: the slot is not `TP_STATUS_SENDING`, so the kernel does not read it. It starts with
        // an aligned `tpacket2_hdr`, and `HEADER_START + len` is at most `slot_size`.
        unsafe {
            let (header, to) = (self.slot(ahead), self.slot(ahead).cast::<u8>());
            ((*header).tp_len, (*header).tp_mac) = (len as u32, HEADER_START as u16);
            to.add(HEADER_START).cast::<Offloads>().write(offloads);
            (to.add(HEADER_START + Offloads::SIZE))
                .copy_from_nonoverlapping(frame.as_ptr(), frame.len());
        }
        status.store(TP_STATUS_SEND_REQUEST, Ordering::Release);
        true
    }

    fn slot(&self, ahead: usize) -> *mut tpacket2_hdr {
        let start = ((self.taken + ahead) & (self.slot_count - 1)) * self.slot_size;
        self.map.as_mut_ptr().wrapping_add(start).cast()
    }

    fn status(&self, ahead: usize) -> &AtomicU32 {
        // SAFETY: each slot starts with its aligned status word, which the kernel shares.
        unsafe { AtomicU32::from_ptr(self.slot(ahead).cast()) }
    }
}

/// It receives nothing, so a finished send wakes nobody.
fn sending_socket(link: &Link) -> nix::Result<OwnedFd> {
    let socket = offloading_socket()?;
    enlarge(&socket, libc::SO_SNDBUF, libc::SO_SNDBUFFORCE)?;
    sys::bind(&socket, &address(link, 0))?;
    Ok(socket)
}
