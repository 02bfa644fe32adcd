//! Stages frames in GPU memory for a source that cannot write there. Each burst costs one
//! host-to-device copy and one device-to-host copy.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use gpudev::compute::Stream;
use gpudev::{Buffer, Device, Packet};

use crate::forward::{Port, RingHalves};
use crate::options::Options;
use crate::queues::Queue;
use crate::region::PinnedBytes;
use crate::stats::Counts;

const ARENA_SIZE: usize = 32 << 20;
/// The maximum headroom, and the maximum tailroom, of a staged copy.
const MAX_PADDING: usize = 128;
/// The maximum number of arena bytes that one chain occupies.
const MAX_CHAIN_SIZE: usize = Packet::MAX_LEN + Packet::MAX_SEGMENTS * 3 * MAX_PADDING;

/// Builds a queue that stages its frames if `--memory gpu` or `--split` requires it.
pub fn build_queue(
    options: &Options,
    device: &Device,
    ring: RingHalves,
    port: impl Port,
) -> Result<Queue> {
    Ok(match options.host_bytes() {
        None => Queue::new(ring, port),
        Some(host_bytes) => Queue::new(ring, StagingPort::new(device, port, host_bytes)?),
    })
}

/// A GPU buffer with a pinned host buffer of the same size to copy through.
pub struct MirroredBuffer {
    pub host: PinnedBytes,
    gpu: Buffer,
    gpu_address: u64,
    stream: Stream,
}

impl MirroredBuffer {
    pub fn new(device: &Device, size: usize) -> Result<Self> {
        let gpu = device.alloc(size)?;
        Ok(Self {
            host: PinnedBytes::allocate_pinned(device, size)?,
            gpu_address: gpu.address(),
            gpu,
            stream: device.stream()?,
        })
    }

    #[inline]
    pub fn address_at(&self, offset: usize) -> u64 {
        self.gpu_address + offset as u64
    }

    pub fn upload(&mut self, range: Range<usize>) -> Result<()> {
        let host = self.host.region().buffer().at(range.start);
        self.stream
            .copy(self.gpu.at(range.start), host, range.len())?;
        Ok(self.stream.synchronize()?)
    }

    pub fn download(&mut self, range: Range<usize>) -> Result<()> {
        let host = self.host.region().buffer().at(range.start);
        self.stream
            .copy(host, self.gpu.at(range.start), range.len())?;
        Ok(self.stream.synchronize()?)
    }
}

/// A segment from the inner port, held while the descriptors that replace it are in the ring.
struct OriginalSegment {
    packet: Packet,
    /// Whether its leading bytes were submitted in place, as a separate segment.
    has_header: bool,
    /// The arena range allocated for the remaining bytes, and the arena offset of the first one.
    payload: Option<(Range<usize>, usize)>,
}

/// A port whose frames are copied to GPU memory, except for their first `host_bytes`.
struct StagingPort<P> {
    inner: P,
    host_bytes: usize,
    /// A circular buffer, which is free from `head` to the oldest of `allocations`.
    arena: MirroredBuffer,
    head: usize,
    allocations: VecDeque<Range<usize>>,
    /// Received packets that wait for free space in the arena.
    pending: VecDeque<Packet>,
    in_flight: VecDeque<OriginalSegment>,
    scratch: Vec<Packet>,
}

impl<P> StagingPort<P> {
    fn new(device: &Device, inner: P, host_bytes: usize) -> Result<Self> {
        Ok(Self {
            inner,
            host_bytes,
            arena: MirroredBuffer::new(device, ARENA_SIZE)?,
            head: 0,
            allocations: VecDeque::new(),
            pending: VecDeque::new(),
            in_flight: VecDeque::new(),
            scratch: Vec::new(),
        })
    }

    /// Returns the number of contiguous free bytes at `head`.
    fn get_free_space(&self) -> usize {
        match self.allocations.front() {
            Some(oldest) if oldest.start >= self.head => oldest.start - self.head,
            _ => ARENA_SIZE - self.head,
        }
    }

    fn stage_segment(
        &mut self,
        mut packet: Packet,
        is_first: bool,
        burst: &mut Vec<Packet>,
    ) -> Result<()> {
        let (word, first_index) = (packet.word(), burst.len());
        let (headroom, tailroom, is_continued) =
            (packet.headroom(), packet.tailroom(), packet.is_continued());
        let data = packet
            .data_mut()
            .context("the source is in GPU memory already")?;
        let header_len = if is_first {
            self.host_bytes.min(data.len())
        } else {
            0
        };
        let (header, payload_bytes) = data.split_at_mut(header_len);
        let has_header = header_len > 0 || payload_bytes.is_empty();
        if has_header {
            let tailroom = if payload_bytes.is_empty() {
                tailroom
            } else {
                0
            };
            // SAFETY: `in_flight` holds the original, unaccessed, until this segment is collected.
            let mut header =
                unsafe { Packet::from_raw(header.as_mut_ptr(), header_len, headroom, tailroom, 0) };
            header.set_continued(is_continued || !payload_bytes.is_empty());
            burst.push(header);
        }
        let payload = (!payload_bytes.is_empty()).then(|| {
            let (headroom, tailroom) = if has_header {
                (0, 0)
            } else {
                (headroom.min(MAX_PADDING), tailroom.min(MAX_PADDING))
            };
            let start = (self.head + headroom).next_multiple_of(16);
            let allocation = self.head..start + payload_bytes.len() + tailroom;
            self.head = allocation.end;
            self.allocations.push_back(allocation.clone());
            self.arena.host[start..][..payload_bytes.len()].copy_from_slice(payload_bytes);
            // SAFETY: this arena range stays in `allocations` until the packet is collected.
            let mut payload = unsafe {
                Packet::from_device_raw(
                    self.arena.address_at(start),
                    payload_bytes.len(),
                    headroom,
                    tailroom,
                    0,
                )
            };
            payload.set_continued(is_continued);
            burst.push(payload);
            (allocation, start)
        });
        burst[first_index].set_word(word);
        self.in_flight.push_back(OriginalSegment {
            packet,
            has_header,
            payload,
        });
        Ok(())
    }

    /// Copies the oldest `count` allocations to the host, in one copy or two if they wrap around.
    fn download(&mut self, count: usize) -> Result<()> {
        let mut allocations = self.allocations.drain(..count).peekable();
        while let Some(mut range) = allocations.next() {
            while let Some(next) = allocations.next_if(|next| next.start == range.end) {
                range.end = next.end;
            }
            self.arena.download(range)?;
        }
        Ok(())
    }

    /// Applies the verdict, bounds and bytes of the completed segments to the oldest original.
    fn restore_original(&mut self, completed: &mut impl Iterator<Item = Packet>) -> Option<Packet> {
        let OriginalSegment {
            mut packet,
            has_header,
            payload,
        } = self.in_flight.pop_front()?;
        let first = completed.next()?;
        let (origin, header_len) = match &payload {
            Some((_, start)) if !has_header => (self.arena.address_at(*start), 0),
            _ => (packet.address(), first.len()),
        };
        let offset = first.address().wrapping_sub(origin) as isize;
        packet.set_verdict(first.verdict());
        let payload_bytes = match payload {
            Some(_) => {
                let staged = if has_header { completed.next()? } else { first };
                &self.arena.host[(staged.address() - self.arena.address_at(0)) as usize..]
                    [..staged.len()]
            }
            None => &[],
        };
        packet
            .set_bounds(offset, header_len + payload_bytes.len())
            .ok()?;
        packet.data_mut()?[header_len..].copy_from_slice(payload_bytes);
        Some(packet)
    }
}

impl<P: Port> Port for StagingPort<P> {
    fn receive(
        &mut self,
        burst: &mut Vec<Packet>,
        max_count: usize,
        counts: &mut Counts,
    ) -> Result<usize> {
        let mut received = 0;
        if self.pending.is_empty() {
            received = self.inner.receive(&mut self.scratch, max_count, counts)?;
            self.pending.extend(self.scratch.drain(..));
        }
        let may_wrap = self
            .allocations
            .front()
            .is_none_or(|oldest| oldest.start < self.head);
        if self.get_free_space() < MAX_CHAIN_SIZE && may_wrap {
            self.head = 0;
        }
        let (start, mut is_first) = (self.head, true);
        while !is_first || self.get_free_space() >= MAX_CHAIN_SIZE {
            let Some(packet) = self.pending.pop_front() else {
                break;
            };
            let is_last = !packet.is_continued();
            self.stage_segment(packet, is_first, burst)?;
            is_first = is_last;
        }
        if self.head > start {
            self.arena.upload(start..self.head)?;
        }
        Ok(received)
    }

    fn transmit(&mut self, packets: &mut Vec<Packet>, counts: &mut Counts) -> Result<()> {
        self.download(
            packets
                .iter()
                .filter(|packet| packet.data().is_none())
                .count(),
        )?;
        let mut completed = packets.drain(..);
        while completed.len() > 0 {
            let original = self
                .restore_original(&mut completed)
                .context("the ring returned a segment that was not submitted")?;
            self.scratch.push(original);
        }
        self.inner.transmit(&mut self.scratch, counts)
    }

    fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.inner.wait(timeout)
    }

    fn stop(&mut self) -> u64 {
        self.inner.stop()
    }

    fn count_missed(&mut self, counts: &mut Counts) -> Result<()> {
        self.inner.count_missed(counts)
    }

    fn flush(&mut self, counts: &mut Counts) -> Result<()> {
        self.inner.flush(counts)
    }

    fn verify(&mut self, counts: &mut Counts) -> Result<()> {
        self.inner.verify(counts)
    }
}
