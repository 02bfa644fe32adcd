//! Forwarding between AF_PACKET sockets, with each frame's VLAN tag and offloads intact.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use gpudev::{Device, Packet};
use nix::poll::PollFlags;

use super::fetch::Fetcher;
use super::offloads::Offloads;
use super::packet_socket::{Arrival, FRAME_START, PacketSocket, SLOT_HEADER};
use super::requirements::Requirements;
use super::sender::Sender;
use super::{ADDRESSES, Link, VLAN_TAG, in_turn, opposite, sleep_on};
use crate::forward::Port;
use crate::region::Region;
use crate::stats::{Counts, DropCause};

/// The cores that deliver a port's frames queue up for a socket's lock, so a port with several
/// receive queues gets up to this many sockets for each of ours.
const MOST_SOCKETS: usize = 4;
const SLOTS: usize = 4096;
/// Buffers for frames that outgrow a slot, as TCP's do with segmentation offload.
const LONG_BUFFERS: usize = 32;
const LONG_BUFFER: usize = FRAME_START + Packet::MAX_LEN - VLAN_TAG;
const LONG_STRIDE: usize = LONG_BUFFER.next_multiple_of(64);

/// A slot that is away from the kernel.
struct Lent {
    side: usize,
    /// `None` if the slot gave no packet, and only waits for its turn to go back.
    frame: Option<Frame>,
}

struct Frame {
    is_long: bool,
    start: usize,
    offloads: Offloads,
    /// What the checksum field must hold again for the frame to be segmented.
    unfinished: Option<[u8; 2]>,
}

/// One queue on one port or two.
pub struct PacketPort {
    /// The first port's, then the second's.
    sockets: Vec<PacketSocket>,
    senders: Vec<Sender>,
    links: Vec<Link>,
    /// For each socket, the sender that its frames leave by.
    exits: Vec<usize>,
    long: Region,
    /// Counts of the long buffers filled and sent, ever.
    long_filled: usize,
    long_sent: usize,
    /// Oldest first, as packets come back.
    lent: VecDeque<Lent>,
    /// What tunnels' frames were cut into, until it is sent.
    segments: Vec<Vec<u8>>,
    last_side: usize,
    fetcher: Fetcher,
    finishes_checksums: bool,
}

impl PacketPort {
    /// A function that reads past the addresses needs `finishes_checksums`, or it would find bad
    /// ones in the frames of local senders.
    pub fn open(
        device: &Device,
        links: &[Link],
        queues: usize,
        finishes_checksums: bool,
    ) -> Result<Vec<Self>> {
        let failure = |link: &Link| format!("cannot open a packet socket on {}", link.name);
        let sender = |link| Sender::open(link).with_context(|| failure(link));
        let port = |_| {
            Ok(Self {
                sockets: Vec::new(),
                senders: links.iter().map(sender).collect::<Result<_>>()?,
                links: links.to_vec(),
                exits: Vec::new(),
                long: Region::allocate_pinned(device, LONG_BUFFERS * LONG_STRIDE)?,
                long_filled: 0,
                long_sent: 0,
                lent: VecDeque::new(),
                segments: Vec::new(),
                last_side: 0,
                fetcher: Fetcher::default(),
                finishes_checksums,
            })
        };
        let mut ports = (0..queues).map(port).collect::<Result<Vec<_>>>()?;
        let share =
            |link: &Link| (link.receive_queues().0 as usize / queues).clamp(1, MOST_SOCKETS);
        for (index, link) in links.iter().enumerate() {
            let failure = || failure(link);
            let slots = SLOTS / share(link).min(2);
            let sockets =
                (0..queues * share(link)).map(|_| PacketSocket::open(device, link, slots));
            let mut sockets = sockets.collect::<Result<Vec<_>>>().with_context(failure)?;
            PacketSocket::listen(&mut sockets, link).with_context(failure)?;
            link.start_monitoring(Requirements::Packet)?;
            let exit = opposite(index, links.len());
            for (queue, socket) in (0..queues).cycle().zip(sockets) {
                ports[queue].sockets.push(socket);
                ports[queue].exits.push(exit);
            }
        }
        Ok(ports)
    }

    /// Finds the whole frame of an arrival: its buffer, and its place in that.
    fn locate(
        &mut self,
        side: usize,
        arrival: &Arrival,
    ) -> Result<(bool, Range<usize>, usize), DropCause> {
        let header = &arrival.header;
        if header.tp_status & libc::TP_STATUS_COPY != 0 {
            let start = self.long_filled % LONG_BUFFERS * LONG_STRIDE;
            let buffer = start..start + LONG_BUFFER;
            // SAFETY: `receive` takes a slot only while fewer than `LONG_BUFFERS` long buffers are
            // in flight, so no packet refers to this one.
            let bytes = unsafe { self.long.bytes_mut(buffer.clone()) };
            if !self.sockets[side].read_long_frame(&mut bytes[FRAME_START - Offloads::SIZE..]) {
                return Err(DropCause::TooLong);
            }
            Ok((true, buffer, FRAME_START))
        } else if header.tp_snaplen < header.tp_len {
            // The socket's buffer had no room for the whole of it.
            Err(DropCause::KernelReceive)
        } else {
            Ok((false, arrival.slot.clone(), header.tp_mac.into()))
        }
    }

    /// Makes an arrival look as it would on a wire.
    fn admit(
        &mut self,
        side: usize,
        arrival: &Arrival,
        counts: &mut Counts,
    ) -> Option<(Packet, Frame)> {
        let located = self.locate(side, arrival);
        if arrival.is_outgoing {
            return None;
        }
        let (is_long, buffer, mut start) = located
            .inspect_err(|cause| counts.add_missed(*cause, 1))
            .ok()?;
        self.long_filled += usize::from(is_long);
        let header = &arrival.header;
        let end = start + header.tp_len as usize;
        let region = if is_long {
            &self.long
        } else {
            &self.sockets[side].ring
        };
        // SAFETY: the kernel does not access the buffer until `release`, and no packet refers to it yet.
        let bytes = unsafe { region.bytes_mut(buffer.clone()) };
        let mut offloads = Offloads(*bytes[..start].last_chunk()?);
        if header.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
            bytes.copy_within(start..start + ADDRESSES, start - VLAN_TAG);
            start -= VLAN_TAG;
            let tag = u32::from(header.tp_vlan_tpid) << 16 | u32::from(header.tp_vlan_tci);
            bytes[start + ADDRESSES..][..VLAN_TAG].copy_from_slice(&tag.to_be_bytes());
            offloads.shift(VLAN_TAG as isize);
        }
        let mut unfinished = None;
        // The offload header cannot ask the next port for a CRC.
        if let Some(checksum) = offloads.checksum()
            && (self.finishes_checksums || checksum.is_crc())
        {
            unfinished = checksum.finish(&mut bytes[start..end]);
            if !offloads.is_segmented() {
                (offloads.0[0], unfinished) = (0, None);
            } else if let Some(tunnel) = offloads.tunnel(&bytes[start..end]) {
                tunnel.finish_outer_checksum(&mut bytes[start..end]);
            }
        }
        let (headroom, tailroom) = (start - SLOT_HEADER, bytes.len() - end);
        let (start, end) = (buffer.start + start, buffer.start + end);
        // SAFETY: the frame, headroom and tailroom lie in `buffer`, which is not accessed or released
        // until `transmit` gets the packet.
        let packet = unsafe { region.make_packet(start..end, headroom, tailroom) };
        Some((
            packet,
            Frame {
                is_long,
                start,
                offloads,
                unfinished,
            },
        ))
    }

    /// Queues a packet that is back on the port that it leaves by.
    fn queue(&mut self, side: usize, frame: &Frame, packet: &Packet, counts: &mut Counts) {
        let region = if frame.is_long {
            &self.long
        } else {
            &self.sockets[side].ring
        };
        let place = region.get_range(packet);
        let mut offloads = frame.offloads;
        offloads.shift(frame.start.wrapping_sub(place.start) as isize);
        // SAFETY: the packet has been collected and its buffer is not yet released, so neither the
        // device nor the kernel accesses it.
        let data = unsafe { region.bytes_mut(place) };
        let sender = &mut self.senders[self.exits[side]];
        if let Some(tunnel) = offloads.tunnel(data) {
            let first = self.segments.len();
            self.segments
                .extend(tunnel.segments(data, offloads.segment_size()));
            // Each is counted as it leaves.
            counts.received += (self.segments.len() - first - 1) as u64;
            for segment in &self.segments[first..] {
                // SAFETY: `self.segments` keeps the bytes unchanged until `transmit` has called `send`.
                unsafe { sender.queue(Offloads::NONE, &segment[..]) };
            }
            return;
        }
        if let (Some(sum), Some(checksum)) = (frame.unfinished, offloads.checksum())
            && let Some(field) = data.get_mut(checksum.field..checksum.field + 2)
        {
            field.copy_from_slice(&sum);
        }
        // SAFETY: the buffer stays unchanged until `release`, which `transmit` calls after `send`.
        unsafe { sender.queue(offloads, data) };
    }

    /// Gives back the oldest `count` slots, and any after them that gave no packet.
    fn release(&mut self, mut count: usize) {
        while let Some(lent) = self
            .lent
            .front()
            .filter(|lent| count > 0 || lent.frame.is_none())
        {
            self.sockets[lent.side].release();
            self.long_sent += usize::from(lent.frame.as_ref().is_some_and(|frame| frame.is_long));
            self.lent.pop_front();
            count = count.saturating_sub(1);
        }
    }
}

impl Port for PacketPort {
    fn receive(
        &mut self,
        burst: &mut Vec<Packet>,
        most: usize,
        counts: &mut Counts,
    ) -> Result<usize> {
        for side in in_turn(self.last_side, self.sockets.len()) {
            while burst.len() < most && self.long_filled - self.long_sent < LONG_BUFFERS {
                let Some(arrival) = self.sockets[side].take() else {
                    break;
                };
                let (packet, frame) = self.admit(side, &arrival, counts).unzip();
                burst.extend(packet);
                self.lent.push_back(Lent { side, frame });
                self.last_side = side;
            }
        }
        self.release(0);
        Ok(burst.len())
    }

    fn transmit(&mut self, packets: &mut Vec<Packet>, counts: &mut Counts) -> Result<()> {
        self.fetcher.fetch(packets);
        let lent = std::mem::take(&mut self.lent);
        let frames = lent.iter().enumerate();
        let frames =
            frames.filter_map(|(index, lent)| Some((index, lent.side, lent.frame.as_ref()?)));
        let mut slots = 0;
        for (packet, (index, side, frame)) in packets.drain(..).zip(frames) {
            if counts.check_verdict(packet.verdict()) {
                self.queue(side, frame, &packet, counts);
            }
            slots = index + 1;
        }
        self.lent = lent;
        for sender in &mut self.senders {
            sender.send(counts)?;
        }
        self.segments.clear();
        self.release(slots);
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<bool> {
        sleep_on(
            self.sockets.iter().map(AsFd::as_fd),
            PollFlags::POLLIN,
            timeout,
        )?;
        Ok(true)
    }

    fn count_missed(&mut self, counts: &mut Counts) -> Result<()> {
        for socket in &self.sockets {
            counts.add_missed(DropCause::KernelReceive, socket.missed()?);
        }
        for link in &self.links {
            counts.add_missed(DropCause::KernelReceive, link.take_nic_drop_count());
        }
        Ok(())
    }

    fn flush(&mut self, _counts: &mut Counts) -> Result<()> {
        (self.links.iter()).try_for_each(|link| link.update_statistics().map(drop))
    }

    fn stop(&mut self) -> u64 {
        self.sockets
            .iter()
            .map(|socket| socket.slots() as u64)
            .sum()
    }
}
