//! Concurrent queues and streams, with timeouts that expire while packets are in flight.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use gpudev::{Gather, GatherConfig};

use crate::common::{self, round_trip};
use crate::fixture::{
    Fixture, build_frame, create_jumbo_pool, get_rejection, long_timeout_config,
    short_timeout_config, take_batch,
};

const QUEUE_COUNT: u64 = 3;

/// Submits each burst of sequence numbers, and returns the numbers that were accepted.
fn submit_bursts(
    gather: &Gather,
    device: &gpudev::Device,
    bursts: impl Iterator<Item = Vec<u64>>,
    retry: bool,
) -> Vec<u64> {
    let (mut ring, pool) = (
        gather.ring().build().unwrap(),
        create_jumbo_pool(device, 256),
    );
    let mut placed = Vec::new();
    for mut burst in bursts {
        while !burst.is_empty() {
            let packet = |&number| {
                common::make_packet(
                    &pool,
                    &build_frame(Fixture::FIELD, &gather.config(), number),
                    0,
                )
            };
            let completed = round_trip(&mut ring, burst.iter().map(packet).collect());
            let (accepted, rejected): (Vec<_>, Vec<_>) = burst
                .iter()
                .zip(&completed)
                .partition(|(_, packet)| get_rejection(packet).is_none());
            placed.extend(accepted.iter().map(|(number, _)| **number));
            burst = rejected
                .iter()
                .filter(|_| retry)
                .map(|(number, _)| **number)
                .collect();
        }
    }
    placed
}

#[test]
fn resubmitting_rejected_packets_loses_nothing() {
    if !common::enter_exclusive_context() {
        return;
    }
    let (device, packet_count) = (common::open_test_device(), 96 * 60);
    let config = GatherConfig {
        restart_after: 0,
        ..long_timeout_config(96, 40)
    };
    let gather = &Gather::new(&device, Fixture::FIELD, config).unwrap();
    let streams = [(); 2].map(|()| device.stream().unwrap());
    thread::scope(|scope| {
        for queue in 0..QUEUE_COUNT {
            let burst = move |start| {
                (start + queue..start + 192)
                    .step_by(QUEUE_COUNT as usize)
                    .collect()
            };
            let device = &device;
            scope.spawn(move || {
                submit_bursts(
                    gather,
                    device,
                    (0..packet_count).step_by(192).map(burst),
                    true,
                )
            });
        }
        for (first, stream) in (0..packet_count).step_by(96).zip(streams.iter().cycle()) {
            assert_eq!(
                take_batch(gather, stream, 4).1,
                Vec::from_iter(first..first + 96)
            );
        }
    });
}

#[test]
fn each_accepted_payload_is_delivered_once_intact_at_its_index() {
    let device = common::open_test_device();
    let config = GatherConfig {
        payload_size: 3000,
        timeout: Duration::from_micros(30),
        restart_after: 2,
        ..short_timeout_config(50, 3)
    };
    let gather = &Gather::new(&device, Fixture::FIELD, config).unwrap();
    let (stream, is_done) = (device.stream().unwrap(), &AtomicBool::new(false));
    let (mut accepted, mut delivered) = thread::scope(|scope| {
        let consumer = scope.spawn(|| {
            let mut numbers = Vec::new();
            while !is_done.load(SeqCst) {
                numbers.extend(take_batch(gather, &stream, 4).1);
            }
            numbers.extend((0..config.depth).flat_map(|_| take_batch(gather, &stream, 4).1));
            numbers
        });
        let producers: Vec<_> = (0..QUEUE_COUNT)
            .map(|queue| {
                let (device, mut random) = (&device, fastrand::Rng::with_seed(queue));
                // Overlapping, shuffled sequence numbers that restart every 1,600.
                let burst =
                    move |step: u64| (0..40).map(|_| step % 80 * 20 + random.u64(..60)).collect();
                scope.spawn(move || submit_bursts(gather, device, (0..160).map(burst), false))
            })
            .collect();
        let results: Vec<_> = producers
            .into_iter()
            .map(|producer| producer.join())
            .collect();
        is_done.store(true, SeqCst);
        let accepted: Vec<u64> = results.into_iter().flat_map(Result::unwrap).collect();
        (accepted, consumer.join().unwrap())
    });
    accepted.sort_unstable();
    delivered.sort_unstable();
    assert!(!accepted.is_empty() && accepted == delivered);
    let stats = gather.stats().unwrap();
    let rejected = stats.late + stats.duplicate + stats.early + stats.stray;
    assert_eq!(
        (stats.placed, stats.placed + rejected),
        (accepted.len() as u64, QUEUE_COUNT * 160 * 40)
    );
}
