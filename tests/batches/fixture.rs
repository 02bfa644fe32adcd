//! Helpers that submit packets to a gather and verify its batches.

use std::time::Duration;

use gpudev::batch::{BatchSummary, Refusal};
use gpudev::{
    Consumer, Device, Field, Gather, GatherConfig, Packet, Pool, PoolConfig, Producer, Stream,
    Verdict,
};

use crate::common::{self, round_trip};

pub fn create_jumbo_pool(device: &Device, slots: usize) -> Pool {
    let config = PoolConfig {
        slots,
        slot_size: 10_240,
        ..PoolConfig::default()
    };
    Pool::new(device, config).unwrap()
}

/// Splits `bytes` into `segment_count` segments, each randomly aligned between non-zero guard bytes.
pub fn build_chain(
    pool: &Pool,
    bytes: &[u8],
    segment_count: usize,
    random: &mut fastrand::Rng,
) -> Vec<Packet> {
    let mut boundaries: Vec<_> = (1..segment_count)
        .map(|_| random.usize(..=bytes.len()))
        .collect();
    boundaries.extend([0, bytes.len()]);
    boundaries.sort_unstable();
    let segment = |(index, bounds): (usize, &[usize])| {
        let (misalignment, data) = (random.usize(1..=16), &bytes[bounds[0]..bounds[1]]);
        let padded = [&vec![0xa5; misalignment], data, &[0xa5; 16]].concat();
        let mut packet = common::make_packet(pool, &padded, 0);
        packet
            .set_bounds(misalignment as isize, data.len())
            .unwrap();
        packet.set_continued(index + 1 < segment_count);
        packet
    };
    boundaries.windows(2).enumerate().map(segment).collect()
}

pub fn get_rejection(packet: &Packet) -> Option<Refusal> {
    match packet.verdict() {
        Verdict::Forward => None,
        Verdict::Drop => Some(Refusal::ALL[packet.word() as usize - 1]),
        Verdict::Failed => panic!("{packet:?}"),
    }
}

/// Returns `size` non-zero bytes that depend on `sequence`.
pub fn generate_payload(sequence: u64, size: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(sequence);
    (0..size).map(|_| random.u8(1..)).collect()
}

/// With this timeout a batch completes only when it is full.
pub fn long_timeout_config(packets: usize, depth: usize) -> GatherConfig {
    GatherConfig {
        payload_offset: 11,
        payload_size: 100,
        packets,
        depth,
        timeout: GatherConfig::MAX_TIMEOUT,
        ..GatherConfig::default()
    }
}

/// With this timeout a batch completes soon after a stream requests it, and stays open until then.
pub fn short_timeout_config(packets: usize, depth: usize) -> GatherConfig {
    GatherConfig {
        timeout: Duration::from_millis(2),
        ..long_timeout_config(packets, depth)
    }
}

pub fn build_frame(field: Field, config: &GatherConfig, sequence: u64) -> Vec<u8> {
    let mut bytes = vec![0xee; config.payload_offset];
    let number = &mut bytes[field.offset..][..field.width];
    number.copy_from_slice(&sequence.to_le_bytes()[..field.width]);
    if field == Field::big_endian(field.offset, field.width) {
        number.reverse();
    }
    let sequence = sequence & u64::MAX >> (64 - 8 * field.width);
    [bytes, generate_payload(sequence, config.payload_size)].concat()
}

/// Takes the next batch and verifies its data and bitmap. Returns the sequence numbers present.
pub fn take_batch(gather: &Gather, stream: &Stream, width: usize) -> (BatchSummary, Vec<u64>) {
    let (config, batch) = (gather.config(), gather.next(stream).unwrap());
    let (mut data, mut bitmap) = (vec![0; batch.data().size()], vec![0; batch.bitmap().size()]);
    stream.read(batch.data(), &mut data).unwrap();
    stream.read(batch.bitmap(), &mut bitmap).unwrap();
    assert!(batch.is_ready().unwrap());
    let (summary, mut numbers) = (batch.summary().unwrap(), Vec::new());
    for (index, bytes) in data.chunks(config.payload_size).enumerate() {
        if bitmap[index / 8] >> (index % 8) & 1 == 0 {
            assert!(
                bytes.iter().all(|&byte| byte == 0),
                "missing payload {index} is not zero-filled"
            );
            continue;
        }
        let number =
            summary.first.unwrap().wrapping_add(index as u64) & u64::MAX >> (64 - 8 * width);
        assert!(
            bytes == generate_payload(number, bytes.len()),
            "payload {number} has unexpected contents"
        );
        numbers.push(number);
    }
    let set_bit_count: u32 = bitmap.iter().map(|byte| byte.count_ones()).sum();
    assert_eq!(
        [summary.present, set_bit_count as usize],
        [numbers.len(); 2]
    );
    // The next generation must not depend on the array's previous contents.
    stream.fill(batch.data(), 0x77, data.len()).unwrap();
    batch.give_back().unwrap();
    stream.synchronize().unwrap();
    (summary, numbers)
}

/// A gather with one ring and one stream.
pub struct Fixture {
    pub ring: (Producer, Consumer),
    pub gather: Gather,
    pub stream: Stream,
    pub pool: Pool,
    field: Field,
}

impl Fixture {
    pub const FIELD: Field = Field::big_endian(3, 4);

    pub fn new(config: GatherConfig) -> Self {
        Self::with_field(Self::FIELD, config)
    }

    pub fn with_field(field: Field, config: GatherConfig) -> Self {
        let device = common::open_test_device();
        let gather = Gather::new(&device, field, config).unwrap();
        Self {
            ring: gather.ring().build().unwrap(),
            gather,
            stream: device.stream().unwrap(),
            pool: create_jumbo_pool(&device, 1024),
            field,
        }
    }

    pub fn build_frame(&self, sequence: u64) -> Vec<u8> {
        build_frame(self.field, &self.gather.config(), sequence)
    }

    /// Submits the packets as one burst, and returns the rejection reason of each.
    pub fn send(&mut self, numbers: impl IntoIterator<Item = u64>) -> Vec<Option<Refusal>> {
        let packet = |number| common::make_packet(&self.pool, &self.build_frame(number), 0);
        let packets = numbers.into_iter().map(packet).collect();
        round_trip(&mut self.ring, packets)
            .iter()
            .map(get_rejection)
            .collect()
    }

    #[track_caller]
    pub fn send_accepted(&mut self, numbers: impl IntoIterator<Item = u64>) {
        let refusals = self.send(numbers);
        assert!(refusals.iter().all(Option::is_none), "{refusals:?}");
    }

    pub fn take_batch(&self) -> (BatchSummary, Vec<u64>) {
        take_batch(&self.gather, &self.stream, self.field.width)
    }

    /// Asserts that the next batch starts at `first` and contains `numbers`. Returns `is_restart`.
    #[track_caller]
    pub fn assert_next_batch(&self, first: u64, numbers: impl IntoIterator<Item = u64>) -> bool {
        let (summary, actual) = self.take_batch();
        assert_eq!(
            (summary.first, actual),
            (Some(first), Vec::from_iter(numbers))
        );
        summary.is_restart
    }
}
