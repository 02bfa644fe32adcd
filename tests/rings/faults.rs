//! Kernels that crash or hang, and `fork`. Each test runs in a subprocess.

use std::time::Duration;

use gpudev::{Error, Kernel, Ring, Verdict};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::common::scripted::{BUSY_WAIT, TRAP};
use crate::common::*;

#[test]
fn device_fault_fails_packets_in_flight_and_requests_a_restart() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    let pool = create_pool(&device, 200);
    let mut ring = Ring::builder(&load_scripted_function(&device))
        .build()
        .unwrap();
    let mut burst: Vec<_> = (0..100)
        .map(|index| make_packet(&pool, &[index], if index == 40 { TRAP } else { 0 }))
        .collect();
    if is_cpu() {
        // A panic in a packet function does not fault the CPU device, but one in a kernel does.
        let kernel = Kernel::from_fn(&device, |_, _| panic!("expected panic")).unwrap();
        let stream = device.stream().unwrap();
        // SAFETY: the kernel accesses no memory.
        unsafe { stream.launch(&kernel, kernel.grid_for(1).unwrap(), &[]) }.unwrap();
        assert!(matches!(stream.synchronize(), Err(Error::Faulted(_))));
    }
    assert_eq!(ring.0.submit(&mut burst), Ok(100));
    let mut collected = Vec::new();
    while collected.len() < 100 {
        assert!(ring.1.wait(TIMEOUT).unwrap());
        ring.1.collect(&mut collected, 100).unwrap();
    }
    assert_eq!(collected[40].verdict(), Verdict::Failed);
    for (packet, index) in collected.iter().zip(0..) {
        assert!(packet.verdict() == Verdict::Failed || packet.data() == Some(&[index + 1]));
    }
    for error in [
        ring.1.collect(&mut Vec::new(), 1),
        ring.0.submit(&mut vec![make_packet(&pool, &[], 0)]),
    ]
    .map(Result::unwrap_err)
    {
        assert!(
            matches!(error, Error::Faulted(_)) && error.to_string().contains("restart the process"),
            "{error}"
        );
    }
    drop((ring, collected));
    assert_eq!(pool.available(), 200);
}

#[test]
fn hung_function_keeps_its_memory_and_waits_time_out() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    let pool = create_pool(&device, 1);
    let (mut producer, mut consumer) = Ring::builder(&load_scripted_function(&device))
        .staging(false)
        .build()
        .unwrap();
    let mut burst = vec![make_packet(&pool, &[0; 4], BUSY_WAIT | 1500)];
    let first_word = burst[0].address() as *const u32;
    producer.submit(&mut burst).unwrap();
    // SAFETY: `pool` keeps the packet's memory allocated, and the device writes the word atomically.
    wait_until(
        "the function runs",
        || unsafe { first_word.read_volatile() } != 0,
    );

    assert_eq!(consumer.wait(Duration::from_millis(20)), Ok(false));
    assert!(matches!(
        consumer.stop(Duration::from_millis(20)),
        Err(Error::TimedOut(_))
    ));
    assert_eq!(consumer.collect(&mut burst, 1), Ok(0));
    drop((producer, consumer));
    assert_eq!(pool.available(), 0);
    wait_until("the function returns and releases its packet", || {
        pool.available() == 1
    });
}

#[test]
fn forked_child_gets_errors_and_the_parent_ring_keeps_working() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    let pool = create_pool(&device, 64);
    let mut ring = Ring::builder(&load_scripted_function(&device))
        .build()
        .unwrap();
    let registration = device.register(vec![0_u8; 100]).unwrap();
    let packets = round_trip(&mut ring, vec![make_packet(&pool, &[1], 0)]);
    // SAFETY: the child only makes calls that fail early, drops, and exits.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let errors = [
                ring.0.submit(&mut Vec::new()).err(),
                ring.1.collect(&mut Vec::new(), 1).err(),
                device.alloc(1).err(),
            ];
            let is_correct =
                errors.iter().all(|error| *error == Some(Error::Forked)) && pool.take().is_none();
            drop((packets, ring, registration, pool, device));
            // SAFETY: `_exit` terminates the child without running the test harness's cleanup.
            unsafe { libc::_exit(i32::from(!is_correct)) }
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)))
        }
    }
    assert_eq!(round_trip(&mut ring, packets)[0].data(), Some(&[3][..]));
    assert_eq!(
        round_trip(&mut ring, vec![wrap_buffer(&registration, 0, 1)])[0].data(),
        Some(&[1][..])
    );
}

#[test]
fn publish_waits_for_kernels_that_use_any_earlier_state() {
    if !enter_subprocess() {
        return;
    }
    let device = open_test_device();
    let function = load_scripted_function(&device);
    let (mut producer, _consumer) = Ring::builder(&function).staging(false).build().unwrap();
    let memory = device.alloc_host(4).unwrap();
    let map = memory.map().unwrap();
    map.write_u32(0, 0).unwrap();
    let mut slow = wrap_buffer(&memory, 0, 4);
    slow.set_word(BUSY_WAIT | 500);
    producer.submit(&mut vec![slow]).unwrap();
    wait_until("the function runs", || map.read_u32(0) != Ok(0));

    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                function.publish(None).unwrap();
                assert_eq!(map.read_u32(0), Ok(0xeeee_eeee));
            });
        }
    });
}
