//! Model-checks the ring's hand-off protocol with loom. Packets are cells that detect data races.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gpudev_kernel::ring::{
    Completion, Descriptor, GroupHeader, Phase, Word, complete_group, poll_completion, poll_slot,
    publish_group,
};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};

/// If `FENCED` is false, the protocol's release fences are omitted.
#[derive(Default)]
struct LoomWord<const FENCED: bool>(AtomicU64);

impl<const FENCED: bool> Word for LoomWord<FENCED> {
    fn read(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn acquire(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    fn write(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    fn release_fence() {
        if FENCED {
            fence(Ordering::Release);
        }
    }
}

/// A ring of one slot for two packets.
#[derive(Default)]
struct Ring<const FENCED: bool> {
    slot: [LoomWord<FENCED>; 3],
    completion: LoomWord<FENCED>,
    packets: [UnsafeCell<u64>; 2],
}

// SAFETY: loom checks every access to the cells.
unsafe impl<const FENCED: bool> Sync for Ring<FENCED> {}

fn spin_until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => loom::thread::yield_now(),
        }
    }
}

/// Runs three generations, with a short group between two full ones. The third generation has the
/// same phase bits as the first.
fn check_model<const FENCED: bool>() {
    const PACKET_COUNTS: [usize; 3] = [2, 1, 2];
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let ring = Arc::new(Ring::<FENCED>::default());
        let device_ring = ring.clone();
        let device = loom::thread::spawn(move || {
            for generation in 0..PACKET_COUNTS.len() as u64 {
                let (header, descriptors) = spin_until(|| {
                    poll_slot(&device_ring.slot, Phase::from_sequence(generation, 1))
                });
                assert_eq!(header.group_number(), generation);
                descriptors.map(|lane, descriptor| {
                    if lane < header.packet_count() {
                        assert_eq!(
                            descriptor.to_extended(header).address,
                            generation,
                            "stale descriptor from another generation"
                        );
                        // SAFETY: loom fails the test if this access races with another.
                        device_ring.packets[lane as usize]
                            .with_mut(|packet| unsafe { *packet += 100 });
                    }
                });
                complete_group(
                    &device_ring.completion,
                    Completion::new(generation, 0, false),
                );
            }
        });
        let mut previous_count = 0;
        for (generation, count) in (0..).zip(PACKET_COUNTS) {
            let packets = &ring.packets[..count];
            // SAFETY: loom fails the test if this access races with another.
            packets
                .iter()
                .for_each(|cell| cell.with_mut(|packet| unsafe { *packet = generation }));
            let descriptors = packets.iter().map(|_| Descriptor::new(generation, 0));
            publish_group(
                &ring.slot,
                Phase::from_sequence(generation, 1),
                GroupHeader::compact(generation, count, 0, 0),
                descriptors,
                previous_count,
            );
            previous_count = count;
            spin_until(|| poll_completion(&ring.completion, generation));
            packets.iter().for_each(|cell| {
                // SAFETY: loom fails the test if this access races with another.
                cell.with(|packet| assert_eq!(unsafe { *packet }, generation + 100))
            });
        }
        device.join().unwrap();
    });
}

#[test]
fn no_interleaving_observes_a_stale_packet_or_descriptor() {
    check_model::<true>();
}

#[test]
#[should_panic(expected = "Causality violation")]
fn model_detects_missing_fences() {
    check_model::<false>();
}
