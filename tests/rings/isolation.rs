//! One packet, burst or closure cannot stall or break other rings, or the call that replaces state.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use gpudev::{Builtin, Device, Function, Mode, Ring, Selector, Verdict};

use crate::common::scripted::BUSY_WAIT;
use crate::common::*;

/// Closures run only on the CPU device, whichever device the other tests use.
fn open_cpu_device() -> Device {
    Device::open(Selector::Cpu).unwrap().child().unwrap()
}

#[test]
fn publish_does_not_wait_for_the_backlog() {
    const PACKET_COUNT: usize = 8192;
    for mode in [Mode::Launch, Mode::Resident] {
        let device = open_cpu_device();
        let pool = create_pool(&device, PACKET_COUNT);
        let call_count = Arc::new(AtomicUsize::new(0));
        let is_slow = Arc::new(AtomicBool::new(true));
        let (calls, slow) = (call_count.clone(), is_slow.clone());
        let function = Function::from_fn(&device, move |_| {
            calls.fetch_add(1, SeqCst);
            if slow.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(2));
            }
            Verdict::Forward
        })
        .unwrap();
        let old_state = Arc::new(device.alloc(64).unwrap());
        function.publish(Some(old_state.clone())).unwrap();
        let (mut producer, mut consumer) = Ring::builder(&function).mode(mode).build().unwrap();
        let mut burst = Vec::new();
        pool.take_burst(&mut burst, PACKET_COUNT);
        assert_eq!(producer.submit(&mut burst), Ok(PACKET_COUNT));
        wait_until("the function runs", || call_count.load(SeqCst) > 0);

        let returned = function.publish(None).unwrap().unwrap();
        assert!(Arc::ptr_eq(&returned, &old_state));
        assert!(call_count.load(SeqCst) < PACKET_COUNT);

        // The preempted kernel's remaining packets are processed, exactly once.
        is_slow.store(false, SeqCst);
        while burst.len() < PACKET_COUNT {
            assert!(consumer.wait(TIMEOUT).unwrap());
            consumer.collect(&mut burst, PACKET_COUNT).unwrap();
        }
        assert_eq!(consumer.monitor().stats().forwarded, PACKET_COUNT as u64);
        assert_eq!(call_count.load(SeqCst), PACKET_COUNT);
    }
}

#[test]
fn launch_mode_resumes_after_each_publish() {
    let device = open_test_device();
    let pool = create_pool(&device, 200);
    let function = load_scripted_function(&device);
    let mut ring = Ring::builder(&function).mode(Mode::Launch).build().unwrap();
    // One group for each packet, and more groups than the launch has warps.
    for _ in 0..200 {
        let mut burst = vec![make_packet(&pool, &[0; 4], BUSY_WAIT | 1)];
        assert_eq!(ring.0.submit(&mut burst), Ok(1));
    }
    let mut collected = Vec::new();
    while collected.len() < 200 {
        function.publish(None).unwrap();
        assert!(ring.1.wait(TIMEOUT).unwrap());
        ring.1.collect(&mut collected, 200).unwrap();
    }
    let expected = Some(&[0xee; 4][..]);
    assert!(collected.iter().all(|packet| packet.data() == expected));
}

#[test]
fn blocked_burst_does_not_stall_other_rings_of_its_function() {
    let device = open_cpu_device();
    let pool = create_pool(&device, 2);
    let barrier = Arc::new(Barrier::new(2));
    let function_barrier = barrier.clone();
    let function = Function::from_fn(&device, move |packet| {
        for _ in 0..packet.word() {
            function_barrier.wait();
        }
        Verdict::Forward
    })
    .unwrap();
    let [mut blocked, mut sibling] = [(); 2].map(|()| Ring::builder(&function).build().unwrap());
    blocked
        .0
        .submit(&mut vec![make_packet(&pool, &[], 2)])
        .unwrap();
    barrier.wait();

    sibling
        .0
        .submit(&mut vec![make_packet(&pool, &[], 0)])
        .unwrap();
    let results = (sibling.1.wait(TIMEOUT), sibling.1.stop(TIMEOUT));
    barrier.wait();
    assert_eq!(results, (Ok(true), Ok(())));
    assert!(blocked.1.wait(TIMEOUT).unwrap());
}

#[test]
fn closure_panic_fails_only_its_packet() {
    let (device, sibling_device) = (open_cpu_device(), open_cpu_device());
    let function = Function::from_fn(&device, |packet| {
        assert!(packet.word() != 40, "expected panic");
        Verdict::Forward
    })
    .unwrap();
    let mut ring = Ring::builder(&function).build().unwrap();
    let (own_pool, sibling_pool) = (create_pool(&device, 100), create_pool(&sibling_device, 1));
    for _ in 0..2 {
        let burst = (0..100)
            .map(|word| make_packet(&own_pool, &[], word))
            .collect();
        for packet in round_trip(&mut ring, burst) {
            assert_eq!(packet.verdict() == Verdict::Failed, packet.word() == 40);
        }
    }
    assert_eq!(ring.1.monitor().stats().failed, 2);

    let pass = Function::builtin(&sibling_device, Builtin::Pass).unwrap();
    let mut sibling = Ring::builder(&pass).build().unwrap();
    let collected = round_trip(&mut sibling, vec![make_packet(&sibling_pool, &[], 0)]);
    assert_eq!(collected[0].verdict(), Verdict::Forward);
    assert_eq!(sibling_device.synchronize(), Ok(()));
}

#[test]
fn closure_that_owns_memory_of_its_device_is_dropped() {
    if !enter_subprocess() {
        return;
    }
    // A kernel that is still running would defer the drop of a GPU module.
    let other_device = open_cpu_device();
    let other_pool = create_pool(&other_device, 1);
    let barrier = Arc::new(Barrier::new(2));
    let function_barrier = barrier.clone();
    let blocking = Function::from_fn(&other_device, move |_| {
        function_barrier.wait();
        function_barrier.wait();
        Verdict::Forward
    })
    .unwrap();

    let device = open_cpu_device();
    let token = Arc::new(());
    let buffer = device.alloc_host(64).unwrap();
    let captured = (token.clone(), buffer.map().unwrap(), buffer, device.clone());
    let function = Function::from_fn(&device, move |_| {
        let _ = &captured;
        Verdict::Forward
    })
    .unwrap();
    let mut ring = Ring::builder(&function).build().unwrap();
    round_trip(
        &mut ring,
        vec![make_packet(&create_pool(&device, 1), &[], 0)],
    );

    let (mut producer, _consumer) = Ring::builder(&blocking).build().unwrap();
    let mut burst = vec![make_packet(&other_pool, &[], 0)];
    producer.submit(&mut burst).unwrap();
    barrier.wait();
    drop((device, function, ring));
    let reference_count = Arc::strong_count(&token);
    barrier.wait();
    assert_eq!(reference_count, 1);
}
