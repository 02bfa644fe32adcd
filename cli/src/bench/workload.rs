//! Generates ring traffic, and verifies that each packet is processed exactly once per submission.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpudev::ring::{Frame, Room};
use gpudev::{Buffer, Builtin, Consumer, Device, Function, Location, Mode, Producer, Ring};

use super::figure::run_on_threads;
use super::ring_item::RingItem;
use super::traffic_source::{BurstCounts, TrafficSource};

const HEADROOM: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// The CPU does not touch the packets. The function increments a counter in each one.
    Replay,
    /// The CPU writes a new header before each submission and verifies it after completion.
    Fresh,
}

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub traffic: Traffic,
    pub location: Location,
    pub mode: Mode,
    /// Whether the ring may pack headers, as it does by default.
    pub packs_headers: bool,
    pub size: usize,
    pub burst: usize,
    pub queues: usize,
    /// The number of packet slots per queue, used round-robin. At least two bursts.
    pub slots: usize,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            traffic: Traffic::Replay,
            location: Location::Host,
            mode: Mode::Resident,
            packs_headers: true,
            size: 64,
            burst: 32,
            queues: 1,
            slots: 65_536,
        }
    }
}

impl Workload {
    pub fn create_queues<T: RingItem>(self, device: &Device) -> Result<Vec<Queue<T>>> {
        let function = Function::builtin(
            device,
            if self.traffic == Traffic::Replay {
                Builtin::CountedSwap
            } else {
                Builtin::Swap
            },
        )?;
        run_on_threads(0..self.queues, |_| Queue::new(&function, self))
    }
}

/// Saturates `queues`, one thread each, and returns their total rate in Mpps.
pub fn measure_rate<T: RingItem>(queues: &mut [Queue<T>], duration: Duration) -> Result<f64> {
    let intervals = run_on_threads(queues, |queue| {
        let (start, start_count) = (Instant::now(), queue.completed_packets());
        queue.saturate(duration)?;
        queue.drain(|| ())?;
        Ok((
            start,
            Instant::now(),
            queue.completed_packets() - start_count,
        ))
    })?;
    let start = intervals
        .iter()
        .map(|interval| interval.0)
        .min()
        .context("no queue")?;
    let end = intervals
        .iter()
        .map(|interval| interval.1)
        .max()
        .context("no queue")?;
    Ok(
        intervals.iter().map(|interval| interval.2).sum::<u64>() as f64
            / (end - start).as_secs_f64()
            / 1e6,
    )
}

/// Returns the first 16 bytes of frame `packet_number`: MAC addresses, EtherType and IP version.
#[inline]
fn make_header(packet_number: u64) -> u128 {
    u128::from(packet_number.wrapping_mul(0x9e37_79b9_7f4a_7c15)) << 32
        | u128::from(packet_number as u32)
        | 0x0045_0008 << 96
}

/// `make_header` after a swap, with `counts` added to the new destination and source.
#[inline]
fn swap_mac_addresses(header: u128, counts: [u64; 2]) -> u128 {
    let address =
        |shift: u32, count: u64| ((header >> shift) + (u128::from(count) << 16)) & ((1 << 48) - 1);
    header >> 96 << 96 | address(0, counts[1]) << 48 | address(48, counts[0])
}

/// One ring, driven like a NIC's receive queue: slots are used round-robin and items are rebuilt
/// for each burst. Storing an item per slot would measure CPU cache misses instead.
pub struct Queue<T: RingItem = Frame> {
    workload: Workload,
    producer: Producer<T>,
    consumer: Consumer<T>,
    /// Dropped after the ring, which may still hold its packets.
    memory: Buffer,
    base: u64,
    slot_size: usize,
    room: Room,
    /// The number of bursts that the slots hold.
    bursts_per_pool: u64,
    /// The unsubmitted part of the current burst, and the collected part of the oldest burst.
    pending_submit: Vec<T>,
    pending_collect: Vec<T>,
    /// Burst counters. Verification lags by one burst, so that the headers have been prefetched.
    sent_bursts: u64,
    received_bursts: u64,
    checked_bursts: u64,
    /// The first slot of the next burst to submit, and of the next burst to collect.
    send_slot: usize,
    receive_slot: usize,
}

#[allow(unsafe_code)]
impl<T: RingItem> Queue<T> {
    pub fn new(function: &Function, workload: Workload) -> Result<Self> {
        let slot_size = (workload.size + HEADROOM).next_multiple_of(128).max(2176);
        let workload = Workload {
            slots: workload.slots / workload.burst * workload.burst,
            ..workload
        };
        let memory = function.device().allocate(
            workload.location.kind(),
            workload.slots * slot_size,
            4096,
        )?;
        let map = memory.map()?;
        for slot in 0..workload.slots {
            map.write(
                slot * slot_size + HEADROOM,
                &make_header(slot as u64).to_le_bytes(),
            )?;
        }
        let room = Room {
            headroom: HEADROOM as u16,
            capacity: (slot_size - HEADROOM).try_into()?,
        };
        let ring = Ring::builder(function)
            .mode(workload.mode)
            .header_bytes(workload.packs_headers.then_some(size_of::<u128>()));
        // SAFETY: `send` creates every item with `from_address` and this `room`.
        let (producer, consumer) = unsafe { T::build(ring, room) }?;
        Ok(Self {
            workload,
            producer,
            consumer,
            base: memory.address() + HEADROOM as u64,
            memory,
            slot_size,
            room,
            bursts_per_pool: (workload.slots / workload.burst) as u64,
            pending_submit: Vec::new(),
            pending_collect: Vec::new(),
            sent_bursts: 0,
            received_bursts: 0,
            checked_bursts: 0,
            send_slot: 0,
            receive_slot: 0,
        })
    }

    /// The addresses of the burst that starts at `slot`.
    #[inline]
    fn get_burst_addresses(&self, slot: usize) -> impl ExactSizeIterator<Item = u64> + use<T> {
        let step = self.slot_size as u64;
        let mut next = self.base + slot as u64 * step;
        (0..self.workload.burst).map(move |_| {
            next += step;
            next - step
        })
    }

    #[inline]
    fn get_next_burst_slot(&self, slot: usize) -> usize {
        if slot + self.workload.burst == self.workload.slots {
            0
        } else {
            slot + self.workload.burst
        }
    }

    /// For fresh traffic: verifies the previous burst's headers and writes new ones, while
    /// prefetching the addresses in `next`.
    #[inline]
    fn check_and_refill(&mut self, mut next: impl Iterator<Item = u64>) -> Result<()> {
        if self.workload.traffic == Traffic::Replay {
            return Ok(());
        }
        if self.checked_bursts < self.received_bursts {
            let first = self.checked_bursts * self.workload.burst as u64;
            for (address, packet_number) in self
                .get_burst_addresses((first % self.workload.slots as u64) as usize)
                .zip(first..)
            {
                next.next().inspect(prefetch);
                // SAFETY: `address` is a 16-byte-aligned header in host memory, and is not in
                // flight.
                let actual = unsafe {
                    (address as *mut u128)
                        .replace(make_header(packet_number + self.workload.slots as u64))
                };
                check_header(
                    packet_number,
                    actual,
                    swap_mac_addresses(make_header(packet_number), [0, 0]),
                )?;
            }
            self.checked_bursts += 1;
        }
        next.for_each(|address| prefetch(&address));
        Ok(())
    }

    pub fn wait_until_parked(&self) {
        while !self.consumer.monitor().stats().is_parked {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Verifies the ring's statistics, and the pass counter in each replayed packet.
    pub fn verify(&mut self) -> Result<()> {
        let (stats, packets) = (
            self.consumer.monitor().stats(),
            self.sent_bursts * self.workload.burst as u64,
        );
        ensure!(
            stats.forwarded == packets,
            "{packets} packets were sent, but {stats:?}"
        );
        if self.workload.traffic == Traffic::Fresh {
            return self.check_and_refill(std::iter::empty());
        }
        let (map, slots) = (self.memory.map()?, self.workload.slots as u64);
        for slot in 0..slots {
            let pass_count = packets / slots + u64::from(slot < packets % slots);
            let after_even_passes = swap_mac_addresses(
                swap_mac_addresses(make_header(slot), [0, 0]),
                [pass_count / 2; 2],
            );
            let mut actual = [0; 16];
            map.read(slot as usize * self.slot_size + HEADROOM, &mut actual)?;
            check_header(
                slot,
                u128::from_le_bytes(actual),
                if pass_count % 2 == 1 {
                    swap_mac_addresses(after_even_passes, [0, 1])
                } else {
                    after_even_passes
                },
            )?;
        }
        Ok(())
    }
}

#[allow(unsafe_code)]
impl<T: RingItem> TrafficSource for Queue<T> {
    type Item = T;

    #[inline]
    fn send(&mut self, may_start: bool) -> Result<()> {
        if self.pending_submit.is_empty() {
            if !may_start || self.sent_bursts - self.checked_bursts == self.bursts_per_pool {
                return Ok(());
            }
            let (size, room) = (self.workload.size, self.room);
            // SAFETY: these slots are not in flight, and the memory outlives the ring.
            let packet = |address| unsafe { T::from_address(address, size, room) };
            self.pending_submit
                .extend(self.get_burst_addresses(self.send_slot).map(packet));
            (self.sent_bursts, self.send_slot) = (
                self.sent_bursts + 1,
                self.get_next_burst_slot(self.send_slot),
            );
        }
        self.producer.submit(&mut self.pending_submit)?;
        Ok(())
    }

    #[inline]
    fn receive(&mut self) -> Result<bool> {
        let remaining = self.workload.burst - self.pending_collect.len();
        if self
            .consumer
            .collect(&mut self.pending_collect, remaining)?
            < remaining
        {
            return Ok(false);
        }
        let first = self.get_burst_addresses(self.receive_slot).next();
        ensure!(
            self.pending_collect.first().map(T::data_address) == first,
            "burst {} completed out of order",
            self.received_bursts
        );
        // SAFETY: length 0 is always valid. No item belongs to a pool, so skipping `drop` leaks
        // nothing.
        unsafe { self.pending_collect.set_len(0) };
        self.check_and_refill(self.get_burst_addresses(self.receive_slot))?;
        (self.received_bursts, self.receive_slot) = (
            self.received_bursts + 1,
            self.get_next_burst_slot(self.receive_slot),
        );
        if self.workload.traffic == Traffic::Replay {
            self.checked_bursts = self.received_bursts;
        }
        Ok(true)
    }

    #[inline]
    fn burst_counts(&self) -> BurstCounts {
        BurstCounts {
            sent: self.sent_bursts,
            received: self.received_bursts,
        }
    }

    #[inline]
    fn burst_size(&self) -> usize {
        self.workload.burst
    }

    fn consumer_mut(&mut self) -> &mut Consumer<T> {
        &mut self.consumer
    }
}

#[inline]
fn check_header(packet_number: u64, actual: u128, expected: u128) -> Result<()> {
    ensure!(
        actual == expected,
        "packet {packet_number} has header {:02x?}, expected {:02x?}",
        actual.to_le_bytes(),
        expected.to_le_bytes()
    );
    Ok(())
}

/// Prefetches into L2, which supports more outstanding misses than L1.
#[inline]
#[allow(unsafe_code)]
fn prefetch(address: &u64) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    // SAFETY: a prefetch has no effect but on timing.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(*address as *const i8) };
}
