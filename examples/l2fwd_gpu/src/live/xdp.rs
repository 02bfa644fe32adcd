//! Forwarding between AF_XDP sockets. A thread's sockets share one region, so a frame leaves
//! from the buffer that it arrived in, which then returns to the socket that owns it.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpudev::{Packet, Verdict};
use libc::XDP_PKT_CONTD;
use nix::poll::PollFlags;

use super::checksum::finish_chain;
use super::fetch::Fetcher;
use super::xdp_layout::Layout;
use super::xdp_side::Side;
use super::{ETHERNET_HEADER, ends_frame, in_turn, sleep_on};
use crate::forward::Port;
use crate::region::Region;
use crate::stats::Counts;

/// How soon to try again when a port does not take what is queued for it.
const RETRY: Duration = Duration::from_millis(1);

/// How long the end of a run waits for a port that is up, but sends nothing.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Splits off the leading segments that pass a test.
fn take_while<'a>(rest: &mut &'a [Packet], test: impl Fn(&Packet) -> bool) -> &'a [Packet] {
    let taken;
    (taken, *rest) = rest.split_at(rest.iter().take_while(|segment| test(segment)).count());
    taken
}

/// One thread's share of the receive queues of one port or two.
pub struct XdpPort {
    sides: Vec<Side>,
    region: Region,
    layout: Layout,
    /// A side's buffers take 2 to this power of bytes.
    share_bits: u32,
    /// Whether the kernel copies the frames of any port. Otherwise only NICs read them.
    is_copied: bool,
    fetcher: Fetcher,
    last_side: usize,
    /// Buffers that the kernel has sent from.
    sent: Vec<usize>,
    /// A chain's bytes in one piece.
    joined: Vec<u8>,
}

impl XdpPort {
    pub(super) fn new(sides: Vec<Side>, region: Region, layout: Layout) -> Self {
        let share = region.len() / sides.len();
        Self {
            share_bits: share.ilog2(),
            is_copied: sides.iter().any(|side| !side.is_zero_copy),
            fetcher: Fetcher::default(),
            sides,
            region,
            layout,
            last_side: 0,
            sent: Vec::new(),
            joined: Vec::new(),
        }
    }

    /// The start of a packet's buffer. An empty packet may lie at its very end.
    #[inline]
    fn buffer_of(&self, packet: &Packet) -> usize {
        self.region.get_range(packet).start - packet.headroom()
    }

    /// Queues frames from one side on its exit, and recycles the buffers of those that cannot go.
    fn route(&mut self, from: usize, mut rest: &[Packet], counts: &mut Counts) {
        let exit = self.sides[from].exit;
        let (mtu, outage) = (self.sides[exit].link.mtu(), self.sides[exit].get_outage());
        let is_ordinary = |segment: &Packet| {
            segment.verdict() == Verdict::Forward
                && !segment.is_continued()
                && (ETHERNET_HEADER..=ETHERNET_HEADER + mtu).contains(&segment.len())
        };
        loop {
            let ordinary = take_while(&mut rest, |segment| {
                outage.is_none() && is_ordinary(segment)
            });
            self.sides[exit].queue(&self.region, ordinary, ordinary.len(), counts);
            let Some(chain) = rest.split_inclusive(ends_frame).next() else {
                return;
            };
            rest = &rest[chain.len()..];
            if self.sides[exit].admits(chain, outage, counts) {
                self.sides[exit].queue(&self.region, chain, 1, counts);
                continue;
            }
            for segment in chain {
                let buffer = self.buffer_of(segment);
                self.sides[from].recycle([buffer]);
            }
        }
    }

    /// Sends what is queued as far as the ports take it, and recycles the buffers that are done.
    fn push_out(&mut self, counts: &mut Counts) -> Result<()> {
        for index in 0..self.sides.len() {
            let side = &self.sides[index];
            side.socket.to_send.commit_pushes();
            // Only a kick tells that a port is up again.
            let backlog = side.socket.to_send.backlog();
            let most_kicks = match side.is_zero_copy {
                // The kick only wakes the driver, which then empties the ring.
                true => u32::from(backlog > 0 || side.is_down),
                false => backlog + u32::from(backlog > 0 || side.is_down),
            };
            for _ in 0..most_kicks {
                let has_moved = self.sides[index].kick(counts);
                if !(self.sides[index].has_backlog() && (has_moved || self.recycle_sent(index))) {
                    break;
                }
            }
            self.recycle_sent(index);
        }
        self.sides
            .iter()
            .for_each(|side| side.socket.commit_fill_ring());
        Ok(())
    }

    /// Says whether there were any.
    fn recycle_sent(&mut self, index: usize) -> bool {
        let (ring, bits) = (&mut self.sides[index].socket.sent, self.share_bits);
        self.sent.clear();
        self.sent.extend(ring.pop(usize::MAX).map(|at| at as usize));
        ring.commit_pops();
        for run in self.sent.chunk_by(|a, b| (a ^ b) >> bits == 0) {
            self.sides[run[0] >> bits].recycle(run.iter().copied());
        }
        !self.sent.is_empty()
    }

    /// The number of unsent segments on the ports that can send.
    fn count_sendable(&mut self) -> usize {
        let count = |side: &mut Side| match side.count_unsent() {
            count if count > 0 && side.get_outage().is_none() => count,
            _ => 0,
        };
        self.sides.iter_mut().map(count).sum()
    }
}

impl Port for XdpPort {
    fn receive(
        &mut self,
        burst: &mut Vec<Packet>,
        most: usize,
        counts: &mut Counts,
    ) -> Result<usize> {
        let mut received = 0;
        for index in in_turn(self.last_side, self.sides.len()) {
            let (side, first) = (&mut self.sides[index], burst.len());
            // The kernel publishes a frame's segments together.
            while received < most {
                let entries = side.socket.received.pop(most - received);
                if entries.len() == 0 {
                    break;
                }
                burst.extend(entries.map(|entry| {
                    let (start, len) = (self.layout.start(entry.addr), entry.len as usize);
                    let (headroom, tailroom) = self.layout.room(start, len);
                    // SAFETY: the segment, headroom and tailroom lie in a buffer that the RX ring has
                    // handed over. Nothing else accesses it until `transmit` gets the packet.
                    let mut segment = unsafe {
                        self.region
                            .make_packet(start..start + len, headroom, tailroom)
                    };
                    segment.set_continued(entry.options & XDP_PKT_CONTD != 0);
                    received += usize::from(ends_frame(&segment));
                    segment
                }));
            }
            let segments = &mut burst[first..];
            if segments.is_empty() {
                continue;
            }
            side.socket.received.commit_pops();
            if (side.suspicion.as_mut()).is_some_and(|suspicion| suspicion.covers(segments.len())) {
                self.fetcher.fetch(segments);
                for chain in segments.split_inclusive_mut(ends_frame) {
                    finish_chain(chain, &mut self.joined);
                }
            }
            self.last_side = index;
            if received == most {
                break;
            }
        }
        if received == 0 {
            self.push_out(counts)?;
        }
        Ok(received)
    }

    fn transmit(&mut self, packets: &mut Vec<Packet>, counts: &mut Counts) -> Result<()> {
        if self.is_copied {
            self.fetcher.fetch_for_kernel(packets);
        }
        let mut rest = &packets[..];
        while let Some(first) = rest.first() {
            let owner = |segment: &Packet| self.buffer_of(segment) >> self.share_bits;
            let from = owner(first);
            let run = take_while(&mut rest, |segment| owner(segment) == from);
            self.route(from, run, counts);
        }
        packets.clear();
        self.push_out(counts)
    }

    fn wait(&mut self, timeout: Duration) -> Result<bool> {
        // A completion does not wake `poll`, and the fill rings may need its buffer.
        let is_sending = self.count_sendable() > 0;
        // Polling a socket sends its backlog too, and would not tell of a frame that was dropped.
        let idle = self.sides.iter().filter(|side| !side.has_backlog());
        sleep_on(
            idle.map(|side| side.socket.as_fd()),
            PollFlags::POLLIN,
            if is_sending { RETRY } else { timeout },
        )?;
        Ok(true)
    }

    fn stop(&mut self) -> u64 {
        (self.region.len() / self.layout.size) as u64
    }

    fn count_missed(&mut self, counts: &mut Counts) -> Result<()> {
        (self.sides.iter_mut()).try_for_each(|side| side.count_missed(counts))
    }

    fn flush(&mut self, counts: &mut Counts) -> Result<()> {
        self.push_out(counts)?;
        let (mut previous_count, mut last_progress) = (0, Instant::now());
        while let count @ 1.. = self.count_sendable() {
            if count != previous_count {
                (previous_count, last_progress) = (count, Instant::now());
            } else if last_progress.elapsed() > FLUSH_TIMEOUT {
                break;
            }
            std::thread::sleep(RETRY);
            self.push_out(counts)?;
        }
        self.sides.iter().for_each(|side| side.give_up(counts));
        (self
            .sides
            .chunk_by(|first, second| first.link.index == second.link.index))
        .try_for_each(|sides| sides[0].link.update_statistics().map(drop))
    }
}
