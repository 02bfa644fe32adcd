//! Benchmarks of functions that read whole packets, and of a user-written function.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpudev::probe::Capabilities;
use gpudev::{
    Buffer, Builtin, Consumer, Device, Event, Field, Function, Gather, GatherConfig, Packet,
    Producer, Ring, Stream, Verdict,
};

use super::figure::Bench;
use super::workload::{Queue, Workload, measure_rate};
use crate::timeout::wait_in_steps;

/// One slot per value of the 16-bit sequence number, so that replaying the slots gives a continuous
/// sequence. Together they exceed a GPU's L2 cache.
const SLOT_COUNT: usize = 1 << 16;
const BURST_SIZE: usize = 32;
const HEADROOM: usize = 128;

/// Ethernet, IPv4 and UDP, then eight bytes that start with the sequence number.
const SEQUENCE_OFFSET: usize = 42;
const PAYLOAD_OFFSET: usize = 50;

/// One packet in this many has a wrong checksum.
const CORRUPTION_INTERVAL: usize = 1021;

const STALL_TIMEOUT: Duration = Duration::from_secs(10);

pub fn run(bench: &mut Bench) -> Result<()> {
    measure_checksum(bench)?;
    measure_gather(bench, "gather, 1,024-byte payloads", 1024)?;
    measure_gather(bench, "gather, 8,192-byte payloads", 8192)?;
    measure_user_swap(bench)
}

fn measure_checksum(bench: &mut Bench) -> Result<()> {
    let (name, len) = ("checksum, 1,024-byte host packets", 1024);
    if !bench.should_run(name, Capabilities::RINGS)? {
        return Ok(());
    }
    let function = Function::builtin(&bench.device, Builtin::Checksum)?;
    let ring = Ring::builder(&function);
    let mut source = UdpSource::new(&bench.device, ring, len, CORRUPTION_INTERVAL)?;
    let duration = bench.duration;
    bench.measure_figure(name, "Gb/s", || {
        let (start, before) = (Instant::now(), source.sent);
        while start.elapsed() < duration {
            source.send_up_to(source.sent + 4096)?;
        }
        source.drain()?;
        Ok(compute_gbps((source.sent - before) * len, start))
    })
}

fn measure_gather(bench: &mut Bench, name: &str, payload_size: usize) -> Result<()> {
    if !bench.should_run(name, Capabilities::RINGS)? {
        return Ok(());
    }
    let config = GatherConfig {
        payload_offset: PAYLOAD_OFFSET,
        payload_size,
        timeout: STALL_TIMEOUT,
        ..GatherConfig::default()
    };
    let (device, duration) = (bench.device.clone(), bench.duration);
    let gather = Gather::new(&device, Field::big_endian(SEQUENCE_OFFSET, 2), config)?;
    let mut source = UdpSource::new(
        &device,
        gather.ring(),
        PAYLOAD_OFFSET + payload_size,
        usize::MAX,
    )?;
    let stream = device.stream()?;
    let release_events = (0..config.depth).map(|_| device.event());
    let release_events: Vec<Event> = release_events.collect::<gpudev::Result<_>>()?;
    bench.measure_figure(name, "Gb/s", || {
        let (start, before) = (Instant::now(), source.sent);
        while start.elapsed() < duration {
            // Applies backpressure: waits until the next batch's array has been released.
            let release_event = &release_events[source.sent / config.packets % config.depth];
            release_event.synchronize()?;
            source.send_up_to(source.sent + config.packets)?;
            gather.next(&stream)?.give_back()?;
            stream.record(release_event)?;
        }
        source.drain()?;
        stream.synchronize()?;
        let rate = compute_gbps((source.sent - before) * payload_size, start);
        check_arrays(&gather, &stream, &mut source)?;
        Ok(rate)
    })
}

/// Checks the counts so far, then fills every array at full speed and compares each byte.
fn check_arrays(gather: &Gather, stream: &Stream, source: &mut UdpSource) -> Result<()> {
    let (config, stats, first) = (gather.config(), gather.stats()?, source.sent);
    ensure!(
        (stats.placed, stats.missing) == (first as u64, 0),
        "{first} packets were sent, but {stats:?}"
    );
    source.send_up_to(first + config.depth * config.packets)?;
    source.drain()?;
    let (mut array, mut sent) = (vec![0; config.batch_size()], vec![0; config.payload_size]);
    let (map, mut packet_numbers) = (source.memory.map()?, first..);
    for _ in 0..config.depth {
        stream.read(gather.next(stream)?.data(), &mut array)?;
        for (payload, packet_number) in array.chunks(config.payload_size).zip(&mut packet_numbers) {
            map.read(source.offset(packet_number) + PAYLOAD_OFFSET, &mut sent)?;
            ensure!(payload == sent, "payload {packet_number} is wrong");
        }
    }
    Ok(stream.synchronize()?)
}

fn measure_user_swap(bench: &mut Bench) -> Result<()> {
    let (name, device) = ("a user's swap in CUDA C++", bench.device.clone());
    if !bench.should_run_cuda_cpp(name)? {
        return Ok(());
    }
    // SAFETY: the function accesses only the first 16 bytes of its packet, after checking the
    // length.
    let user = unsafe { Function::from_ptx(&device, include_str!("user_swap.ptx")) }?;
    let builtin = Function::builtin(&device, Builtin::CountedSwap)?;
    let duration = bench.duration;
    let rate = |function| {
        let mut queue = [<Queue>::new(function, Workload::default())?];
        let rate = measure_rate(&mut queue, duration)?;
        queue[0].verify().map(|()| rate)
    };
    bench.measure_figures(name, [("", "Mpps"), (", of the built-in one", "%")], || {
        let (user, builtin) = (rate(&user)?, rate(&builtin)?);
        Ok([user, 100.0 * user / builtin])
    })
}

fn compute_gbps(bytes: usize, start: Instant) -> f64 {
    8.0 * bytes as f64 / start.elapsed().as_nanos() as f64
}

/// Submits a fixed set of UDP packets round-robin from one core, and verifies every verdict.
struct UdpSource {
    producer: Producer,
    consumer: Consumer,
    /// Dropped after the ring, which may still hold its packets.
    memory: Buffer,
    len: usize,
    corruption_interval: usize,
    sent: usize,
    received: usize,
    burst: Vec<Packet>,
}

impl UdpSource {
    fn new(
        device: &Device,
        ring: Ring<'_>,
        len: usize,
        corruption_interval: usize,
    ) -> Result<Self> {
        let (producer, consumer) = ring.build()?;
        let source = Self {
            producer,
            consumer,
            memory: device.alloc_host(SLOT_COUNT * get_slot_size(len))?,
            len,
            corruption_interval,
            sent: 0,
            received: 0,
            burst: Vec::new(),
        };
        let (map, mut frame) = (source.memory.map()?, vec![0; len]);
        for slot in 0..SLOT_COUNT {
            write_udp_frame(&mut frame, slot as u16);
            frame[len - 1] ^= u8::from(source.is_corrupted(slot));
            map.write(source.offset(slot), &frame)?;
        }
        Ok(source)
    }

    fn offset(&self, packet_number: usize) -> usize {
        packet_number % SLOT_COUNT * get_slot_size(self.len) + HEADROOM
    }

    fn is_corrupted(&self, packet_number: usize) -> bool {
        (packet_number % SLOT_COUNT + 1).is_multiple_of(self.corruption_interval)
    }

    /// `end` is a multiple of the burst.
    fn send_up_to(&mut self, end: usize) -> Result<()> {
        let base = self.memory.address() as usize;
        while self.sent < end {
            while self.producer.room() == 0 {
                self.receive()?;
            }
            for packet_number in self.sent..self.sent + BURST_SIZE {
                let data = (base + self.offset(packet_number)) as *mut u8;
                // SAFETY: the slot is not in flight, because the ring holds fewer than `SLOT_COUNT`
                // packets, and `memory` outlives the ring.
                let packet = unsafe { Packet::from_raw(data, self.len, HEADROOM, 0, 0) };
                self.burst.push(packet);
            }
            self.sent += self.producer.submit(&mut self.burst)?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        if self.consumer.collect(&mut self.burst, BURST_SIZE)? == 0 {
            ensure!(
                wait_in_steps(STALL_TIMEOUT, |step| self.consumer.wait(step))?,
                "the ring has stalled"
            );
        }
        for (packet, packet_number) in self.burst.iter().zip(self.received..) {
            let expected = if self.is_corrupted(packet_number) {
                Verdict::Drop
            } else {
                Verdict::Forward
            };
            ensure!(
                packet.verdict() == expected,
                "packet {packet_number} completed as {packet:?}, expected {expected:?}"
            );
        }
        self.received += self.burst.len();
        self.burst.clear();
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while self.received < self.sent {
            self.receive()?;
        }
        Ok(())
    }
}

fn get_slot_size(len: usize) -> usize {
    (len + HEADROOM).next_multiple_of(128).max(2176)
}

/// Fills `frame`, whose length is even, with valid UDP headers and a random payload.
fn write_udp_frame(frame: &mut [u8], sequence: u16) {
    let len = frame.len() as u16;
    fastrand::fill(frame);
    let write_u16 = |frame: &mut [u8], offset: usize, word: u16| {
        frame[offset..offset + 2].copy_from_slice(&word.to_be_bytes());
    };
    let checksum = |bytes: &[u8], initial_sum: u16| {
        let words = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&pair| u16::from_be_bytes(pair));
        !((words.map(u32::from).sum::<u32>() + u32::from(initial_sum)) % 0xffff) as u16
    };
    let fields = [
        (12, 0x0800),
        (14, 0x4500),
        (16, len - 14),
        (20, 0),
        (22, 0x4011),
        (24, 0),
    ];
    for (offset, word) in [
        &fields[..],
        &[(38, len - 34), (40, 0), (SEQUENCE_OFFSET, sequence)],
    ]
    .concat()
    {
        write_u16(frame, offset, word);
    }
    write_u16(frame, 24, checksum(&frame[14..34], 0));
    write_u16(frame, 40, checksum(&frame[26..], 17 + len - 34));
}
