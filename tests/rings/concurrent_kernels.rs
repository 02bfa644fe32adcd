//! Rings that run concurrently with other kernels and driver calls on the same device.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use gpudev::{Builtin, Function, Kind, Ring};

use crate::common::*;

#[test]
fn free_load_and_synchronize_complete_while_a_ring_is_busy() {
    let device = open_test_device();
    let pool = create_pool(&device, 256);
    let mut ring = Ring::builder(&load_scripted_function(&device))
        .build()
        .unwrap();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let collected = round_trip(
                    &mut ring,
                    (0..200)
                        .map(|index| make_packet(&pool, &[index], 0))
                        .collect(),
                );
                assert!(
                    collected
                        .iter()
                        .zip(1..)
                        .all(|(packet, byte)| packet.data() == Some(&[byte]))
                );
            }
        });
        let work = scope.spawn(|| {
            let other = crate::common::open_test_device();
            for _ in 0..10 {
                other.allocate(Kind::Plain, 1 << 20, 1).unwrap().address();
                drop(load_scripted_function(&other));
                other.synchronize().unwrap();
                other.trim().unwrap();
            }
            // DPDK registers each item of a communication list in this way.
            let registrations: Vec<_> = (0..if is_cpu() { 128 } else { 4096 })
                .map(|_| other.register(vec![0_u8; 80]).unwrap())
                .collect();
            drop(registrations);
            assert_eq!(other.memory_stats().unwrap().registered, 0);
        });
        let result = work.join();
        is_done.store(true, SeqCst);
        result.unwrap();
    });
}

#[test]
fn free_and_ring_drop_do_not_wait_for_a_foreign_kernel() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    let pool = create_pool(&device, 1);
    let mut rings = [
        load_scripted_function(&device),
        Function::builtin(&device, Builtin::Pass).unwrap(),
    ]
    .map(|function| Ring::builder(&function).build().unwrap());
    let buffers = [
        (Kind::Pooled, 300 << 20),
        (Kind::Host, 300 << 20),
        (Kind::Plain, 1 << 20),
        (Kind::Dedicated, 1 << 20),
    ]
    .map(|(kind, size)| device.allocate(kind, size, 1).unwrap());
    let mut foreign = ForeignKernel::start(2000);

    for ring in &mut rings {
        round_trip(ring, vec![make_packet(&pool, &[], 0)]);
    }
    drop((rings, buffers, pool));
    assert!(foreign.is_running());
    foreign.join();
    assert_eq!(device.close(), []);
}
