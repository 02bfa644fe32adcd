//! Runs a GPU's launch plan on the CPU device: a shared kernel, a tail poller, low-latency slots,
//! and several warps per ring, whose number changes as rings unpark.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::plan::LaunchPlan;
use crate::{Builtin, Device, Function, Pool, PoolConfig, Ring, Selector, Verdict};

const TIMEOUT: Duration = Duration::from_secs(60);

fn open_device_with_gpu_plan() -> Device {
    let device = Device::open(Selector::Cpu).unwrap().child().unwrap();
    device
        .get_or_create_scheduler(|model| LaunchPlan {
            has_tail_poller: true,
            is_kernel_shared: true,
            max_blocks: 8,
            ..LaunchPlan::new(model)
        })
        .unwrap();
    device
}

#[test]
fn stop_unpacks_headers_and_nothing_is_written_afterwards() {
    let device = open_device_with_gpu_plan();
    let function = Function::builtin(&device, Builtin::Swap).unwrap();
    let pool = Pool::new(&device, PoolConfig::default()).unwrap();
    let (original, swapped) = (b"DDDDDDSSSSSSty..", b"SSSSSSDDDDDDty..");
    for races_with_submit in [false, true] {
        let (mut producer, mut consumer) = Ring::builder(&function).build().unwrap();
        let mut collected = Vec::new();
        // The first burst takes the slow path, and so is not packed.
        for _ in 0..2 {
            consumer.collect(&mut collected, 1).unwrap();
            let mut burst = Vec::from_iter(pool.take());
            burst[0].set_len(original.len()).unwrap();
            burst[0].write(0, original).unwrap();
            producer.submit(&mut burst).unwrap();
            assert!(consumer.wait(TIMEOUT).unwrap());
        }
        assert_eq!(producer.monitor().stats().packed, 1);
        // The device can complete a group before `submit` has updated `submitted`.
        let shared = consumer.shared.clone();
        let submitted = shared.submitted.fetch_sub(races_with_submit.into(), SeqCst);
        consumer.stop(TIMEOUT).unwrap();
        shared.submitted.store(submitted, SeqCst);
        consumer.collect(&mut collected, 1).unwrap();
        let expected = match races_with_submit {
            true => (Verdict::Failed, original),
            false => (Verdict::Forward, swapped),
        };
        assert_eq!(
            (collected[1].verdict(), collected[1].data().unwrap()),
            (expected.0, &expected.1[..])
        );
    }
}

#[test]
fn every_packet_is_processed_once_as_warp_counts_change() {
    let device = open_device_with_gpu_plan();
    let increment_header = |packet: &mut crate::kernel::Packet| {
        packet.data_mut()[..32]
            .iter_mut()
            .for_each(|byte| *byte = byte.wrapping_add(1));
        Verdict::Forward
    };
    let function = Function::from_fn(&device, increment_header).unwrap();
    let pool = Pool::new(&device, PoolConfig::default()).unwrap();
    let run_traffic = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let header_bytes = seed.is_multiple_of(3).then_some(32);
        let ring = Ring::builder(&function).header_bytes(header_bytes);
        let (mut producer, mut consumer) = ring.bursts(16).build().unwrap();
        for _ in 0..20 * seed {
            // A single group uses the low-latency slot, and several use the main queue.
            let count = if random.bool() {
                random.usize(1..=32)
            } else {
                random.usize(33..1000)
            };
            let (mut burst, mut collected) = (Vec::new(), Vec::new());
            pool.take_burst(&mut burst, count);
            for (packet, number) in burst.iter_mut().zip(0..) {
                packet.set_len(40).unwrap();
                packet.write(0, &[number as u8; 40]).unwrap();
            }
            while collected.len() < count {
                producer.submit(&mut burst).unwrap();
                assert!(consumer.wait(TIMEOUT).unwrap());
                consumer.collect(&mut collected, count).unwrap();
            }
            for (packet, number) in collected.iter().zip(0..) {
                let (header, rest) = packet.data().unwrap().split_at(32);
                assert_eq!(
                    (header, rest),
                    (&[(number + 1) as u8; 32][..], &[number as u8; 8][..])
                );
            }
        }
        assert_eq!(
            producer.monitor().stats().packed > 0,
            header_bytes.is_some()
        );
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run_traffic(15));
        scope.spawn(|| (1..=4).for_each(run_traffic));
        (1..=3).for_each(run_traffic);
    });
}
