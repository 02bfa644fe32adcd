//! An AF_PACKET socket that receives into a mapped ring.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use gpudev::Device;
use libc::{SOL_PACKET, SOL_SOCKET, tpacket2_hdr};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

use super::Link;
use super::offloads::Offloads;
use super::sys::{self, Plain};
use crate::region::Region;

/// Where an untagged frame starts in its slot: on a cache line.
pub const FRAME_START: usize = 192;
/// The kernel's own header ends before this.
pub const SLOT_HEADER: usize = 64;
/// Where the kernel would start a frame with no reserve.
const UNRESERVED_START: usize = 76;

/// A larger ring rides out longer stalls, but costs the kernel more cache misses.
const MOST_RING_BYTES: usize = 32 << 20;
/// How many slots ahead of the reader their headers are fetched.
const AHEAD: usize = 6;
const BLOCK_BYTES: usize = 64 << 10;
const SOCKET_BUFFER: libc::c_int = 16 << 20;
const FANOUT_IGNORE_OUTGOING: u32 = 0x4000;

/// A slot that the kernel has filled.
pub struct Arrival {
    pub slot: Range<usize>,
    pub header: tpacket2_hdr,
    pub is_outgoing: bool,
}

pub struct PacketSocket {
    pub ring: Region,
    receiver: OwnedFd,
    slot_size: usize,
    /// Counts of the slots taken from the kernel, and given back, ever.
    taken: usize,
    released: usize,
}

impl PacketSocket {
    /// `slots` is a power of two.
    pub fn open(device: &Device, link: &Link, slots: usize) -> Result<Self> {
        let receiver = offloading_socket()?;
        let set = |name, value: u32| sys::set_option(&receiver, SOL_PACKET, name, value);
        set(
            libc::PACKET_RESERVE,
            (FRAME_START - UNRESERVED_START) as u32,
        )?;
        set(libc::PACKET_IGNORE_OUTGOING, 1)?;
        // A frame that is too long for a slot also waits, whole, in the socket's buffer.
        set(libc::PACKET_COPY_THRESH, 1)?;
        enlarge(&receiver, libc::SO_RCVBUF, libc::SO_RCVBUFFORCE)?;
        let slot_size = slot_size(link);
        let ring_bytes = (slots * slot_size).min(MOST_RING_BYTES);
        let ring = map_ring(&receiver, libc::PACKET_RX_RING, ring_bytes, slot_size)?;
        Ok(Self {
            ring: Region::register_mapping(device, ring)?,
            receiver,
            slot_size,
            taken: 0,
            released: 0,
        })
    }

    /// Starts to receive on all of one port's sockets, with each flow on one of them.
    pub fn listen(sockets: &mut [Self], link: &Link) -> Result<()> {
        let everything = address(link, libc::ETH_P_ALL as u16);
        if let [only] = sockets {
            return Ok(sys::bind(&only.receiver, &everything)?);
        }
        let kind = libc::PACKET_FANOUT_HASH | FANOUT_IGNORE_OUTGOING;
        let mut group = (kind | libc::PACKET_FANOUT_FLAG_UNIQUEID) << 16;
        for socket in &*sockets {
            sys::bind(&socket.receiver, &everything)?;
            sys::set_option(&socket.receiver, SOL_PACKET, libc::PACKET_FANOUT, group)?;
            let id: u32 = sys::option(&socket.receiver, SOL_PACKET, libc::PACKET_FANOUT)?;
            group = kind << 16 | id & 0xffff;
        }
        // Between its bind and its joining the group, a socket saw the others' frames too.
        for socket in sockets {
            for _ in 0..socket.slots() {
                let Some(arrival) = socket.take() else { break };
                if arrival.header.tp_status & libc::TP_STATUS_COPY != 0 {
                    socket.read_long_frame(&mut [0; Offloads::SIZE]);
                }
                socket.release();
            }
        }
        Ok(())
    }

    pub fn slots(&self) -> usize {
        self.ring.len() / self.slot_size
    }

    /// The next filled slot. It is the caller's until [`release`](Self::release).
    #[inline]
    pub fn take(&mut self) -> Option<Arrival> {
        let start = self.slot_start(self.taken);
        let is_lent = (self.taken - self.released) * self.slot_size == self.ring.len();
        if is_lent || self.status(start).load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
            return None;
        }
        self.taken += 1;
        let coming = self.slot_start(self.taken + AHEAD);
        self.ring.prefetch(coming);
        self.ring.prefetch(coming + FRAME_START - Offloads::SIZE);
        // SAFETY: the kernel has handed over the slot, which starts with these two structures.
        let (header, from) = unsafe {
            let header = self.ring.pointer_at(start).cast::<tpacket2_hdr>();
            (
                header.read(),
                header.add(1).cast::<libc::sockaddr_ll>().read(),
            )
        };
        Some(Arrival {
            slot: start..start + self.slot_size,
            header,
            is_outgoing: from.sll_pkttype == libc::PACKET_OUTGOING,
        })
    }

    /// Gives the oldest taken slot back to the kernel.
    #[inline]
    pub fn release(&mut self) {
        let status = self.status(self.slot_start(self.released));
        status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
        self.released += 1;
    }

    /// Reads the offload header and frame of a slot marked `TP_STATUS_COPY`. Says whether they fit.
    pub fn read_long_frame(&self, to: &mut [u8]) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
        loop {
            match recv(self.receiver.as_raw_fd(), to, flags) {
                // The port went down at some time, and the frame is still there.
                Err(Errno::ENETDOWN) => {}
                size => return size.is_ok_and(|size| size <= to.len()),
            }
        }
    }

    /// Frames that found the ring full since the last call.
    pub fn missed(&self) -> Result<u64> {
        let stats: libc::tpacket_stats =
            sys::option(&self.receiver, SOL_PACKET, libc::PACKET_STATISTICS)?;
        Ok(stats.tp_drops.into())
    }

    fn slot_start(&self, count: usize) -> usize {
        count.wrapping_mul(self.slot_size) & (self.ring.len() - 1)
    }

    fn status(&self, slot_start: usize) -> &AtomicU32 {
        // SAFETY: each slot starts with its aligned status word, which the kernel shares.
        unsafe { AtomicU32::from_ptr(self.ring.pointer_at(slot_start).cast()) }
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}

/// A socket whose frames each follow their [`Offloads`].
pub fn offloading_socket() -> nix::Result<OwnedFd> {
    let socket = sys::raw_socket(libc::AF_PACKET)?;
    let version = libc::tpacket_versions::TPACKET_V2 as u32;
    sys::set_option(&socket, SOL_PACKET, libc::PACKET_VERSION, version)?;
    sys::set_option(&socket, SOL_PACKET, libc::PACKET_VNET_HDR, 1)?;
    Ok(socket)
}

pub fn slot_size(link: &Link) -> usize {
    (FRAME_START + link.mtu() + 32)
        .next_power_of_two()
        .clamp(2048, 16384)
}

pub fn map_ring(
    socket: &OwnedFd,
    ring: libc::c_int,
    bytes: usize,
    slot_size: usize,
) -> Result<MmapRaw> {
    let shape = libc::tpacket_req {
        tp_block_size: BLOCK_BYTES as u32,
        tp_block_nr: (bytes / BLOCK_BYTES) as u32,
        tp_frame_size: slot_size as u32,
        tp_frame_nr: (bytes / slot_size) as u32,
    };
    sys::set_option(socket, SOL_PACKET, ring, shape)?;
    Ok(MmapOptions::new().len(bytes).map_raw(socket)?)
}

pub fn address(link: &Link, protocol: u16) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: link.index as i32,
        ..Plain::zeroed()
    }
}

/// Only CAP_NET_ADMIN may go past the system's limit.
pub fn enlarge(socket: &OwnedFd, buffer: libc::c_int, past_limit: libc::c_int) -> nix::Result<()> {
    sys::set_option(socket, SOL_SOCKET, past_limit, SOCKET_BUFFER)
        .or_else(|_| sys::set_option(socket, SOL_SOCKET, buffer, SOCKET_BUFFER))
}
