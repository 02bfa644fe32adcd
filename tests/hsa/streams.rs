//! Stream ordering, copies, peer access, faults and `fork`.

use std::sync::atomic::Ordering::SeqCst;

use gpudev::{Error, Flag, Location};

use crate::common::wait_until;
use crate::mock::*;
use crate::scale::*;

#[test]
fn launches_are_batched_but_never_overtake_a_copy() {
    with_mock("", |mock| {
        let device = open_gpu(GFX942);
        let (stream, scale) = (device.stream().unwrap(), ScaleKernel::new(&device));
        let [output, earlier] = [(); 2].map(|()| allocate_list(&device).unwrap());
        let flag = Flag::new(&device, Location::Host).unwrap();
        scale
            .launch(&stream, Operation::Wait, flag.buffer(), 1)
            .unwrap();
        for number in 0..500 {
            if number == 203 {
                stream.copy(&earlier, &output, 4096).unwrap();
            }
            scale
                .launch(&stream, Operation::Append, &output, number)
                .unwrap();
        }
        assert_eq!(stream.is_idle(), Ok(false));
        flag.set(1).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(read_entries(&device, &earlier), Ok((0..203).collect()));
        assert_eq!(read_entries(&device, &output), Ok((0..500).collect()));
        assert!(mock.get_counter("max_queue_depth").load(SeqCst) > 1);
    });
}

#[test]
fn stream_waits_for_another_stream_that_was_dropped() {
    with_mock("", |_| {
        let device = open_gpu(GFX942);
        let [first, second] = [(); 2].map(|()| device.stream().unwrap());
        let (scale, output) = (ScaleKernel::new(&device), allocate_list(&device).unwrap());
        let flag = Flag::new(&device, Location::Host).unwrap();
        scale
            .launch(&first, Operation::Wait, flag.buffer(), 1)
            .unwrap();
        scale.launch(&first, Operation::Append, &output, 2).unwrap();
        scale
            .launch(&second, Operation::Append, &output, 1)
            .unwrap();
        second.wait_for(&first).unwrap();
        scale
            .launch(&second, Operation::Append, &output, 3)
            .unwrap();
        drop((first, scale));
        wait_until("the first entry is written", || {
            read_entries(&device, &output) == Ok(vec![1])
        });
        flag.set(1).unwrap();
        second.synchronize().unwrap();
        assert_eq!(read_entries(&device, &output), Ok(vec![1, 2, 3]));
    });
}

#[test]
fn fills_and_copies_are_exact_in_every_kind_of_memory() {
    with_mock("small_bar", |_| {
        const SIZE: usize = 300_000;
        let device = open_gpu(GFX942);
        let stream = device.stream().unwrap();
        let registered = [(); 2].map(|()| device.register(vec![0_u8; SIZE]).unwrap());
        let (pooled, host) = (
            device.alloc(SIZE).unwrap(),
            device.alloc_host(SIZE).unwrap(),
        );
        let chain = [&pooled, &*registered[0], &*registered[1], &host];
        for first in 0..chain.len() {
            for (offset, size) in [(1, 1), (3, 6), (5, 65_537), (7, SIZE - 9)] {
                stream.fill(chain[first], 0, SIZE).unwrap();
                stream.fill(chain[first].at(offset), 0x5a, size).unwrap();
                let mut last = chain[first];
                for next in chain.iter().cycle().skip(first + 1).take(3) {
                    stream.copy(*next, last, SIZE).unwrap();
                    last = next;
                }
                stream.synchronize().unwrap();
                let (mut actual, mut expected) = (vec![1; SIZE], vec![0; SIZE]);
                expected[offset..][..size].fill(0x5a);
                device.read(last, &mut actual).unwrap();
                assert!(actual == expected, "{size} at {offset} from buffer {first}");
            }
        }
    });
}

#[test]
fn peer_access_covers_existing_and_new_memory_and_preserves_cpu_maps() {
    with_mock("", |_| {
        let (peer, owner) = (open_gpu(GFX942), open_gpu(GFX90A));
        let old = allocate_list(&owner).unwrap();
        let old_map = old.map().unwrap();
        peer.enable_peer(&owner).unwrap();
        peer.enable_peer(&owner).unwrap();
        let [new, unmapped] = [(); 2].map(|()| owner.alloc(8 << 20).unwrap());
        let new_map = new.map().unwrap();

        let (stream, scale) = (peer.stream().unwrap(), ScaleKernel::new(&peer));
        for buffer in [&old, &new, &unmapped] {
            scale
                .launch(&stream, Operation::Append, &buffer.address(), 7)
                .unwrap();
        }
        stream.synchronize().unwrap();
        assert_eq!((old_map.read_u32(4), new_map.read_u32(4)), (Ok(7), Ok(7)));

        let unlinked_gpu = open_gpu(GFX1100);
        assert!(expect_error(unlinked_gpu.enable_peer(&owner)).contains("no peer access"));
        let copy = allocate_list(&unlinked_gpu).unwrap();
        unlinked_gpu
            .copy_from_peer(&copy, &owner, &unmapped, 4096)
            .unwrap();
        assert_eq!(read_entries(&unlinked_gpu, &copy), Ok(vec![7]));
    });
}

fn assert_fault_is_reported(operation: Operation, output: impl Fn(&Flag) -> u64, expected: &str) {
    with_mock("", |mock| {
        let device = open_gpu(GFX942);
        let [faulting_stream, other_stream] = [(); 2].map(|()| device.stream().unwrap());
        let (scale, flag) = (
            ScaleKernel::new(&device),
            Flag::new(&device, Location::Host).unwrap(),
        );
        scale
            .launch(&other_stream, Operation::Wait, flag.buffer(), 1)
            .unwrap();
        scale
            .launch(&faulting_stream, operation, &output(&flag), 0)
            .unwrap();
        for stream in [&faulting_stream, &other_stream] {
            let error = stream.synchronize().unwrap_err();
            assert!(
                matches!(&error, Error::Faulted(reason) if reason == expected),
                "{error}"
            );
        }
        assert_eq!(mock.get_counter("live_queues").load(SeqCst), 0);
        assert!(
            expect_error(scale.launch(&faulting_stream, operation, &0_u64, 0)).contains("restart")
        );
        allocate_list(&open_gpu(GFX90A)).unwrap();
    });
}

#[test]
fn a_trap_ends_every_wait_with_an_error() {
    assert_fault_is_reported(Operation::Trap, Flag::address, "hardware exception");
}

#[test]
fn a_memory_fault_ends_every_wait_with_an_error() {
    assert_fault_is_reported(Operation::Append, |_| 0x1000, "memory fault at 0x1000");
}

#[test]
fn a_failed_copy_stops_every_kernel_before_it_is_reported() {
    with_mock("", |mock| {
        let device = open_gpu(GFX942);
        let [copying, running] = [(); 2].map(|()| device.stream().unwrap());
        let (scale, output) = (ScaleKernel::new(&device), allocate_list(&device).unwrap());
        for _ in 0..3 {
            scale.launch(&running, Operation::Wait, &output, 1).unwrap();
        }
        let next = mock.get_counter("calls").load(SeqCst) + 1;
        mock.get_counter("failing_call").store(next, SeqCst);
        // The error may come from any call that follows the failure.
        let _ = copying.fill(output.at(8), 0, 8);
        assert!(expect_error(running.synchronize()).contains("hsa_memory_copy failed"));
        assert_eq!(mock.get_counter("live_queues").load(SeqCst), 0);
    });
}

#[test]
fn memory_fault_of_another_library_is_not_handled() {
    with_mock("", |mock| {
        let device = open_gpu(GFX942);
        let (stream, output) = (device.stream().unwrap(), allocate_list(&device).unwrap());
        ScaleKernel::new(&device)
            .launch(&stream, Operation::Append, &output, 1)
            .unwrap();
        stream.synchronize().unwrap();
        assert!(!mock.raise_memory_fault());
        assert_eq!(read_entries(&device, &output), Ok(vec![1]));
    });
}

#[test]
fn a_forked_child_gets_errors_and_never_calls_the_runtime() {
    with_mock("", |mock| {
        let device = open_gpu(GFX942);
        let (stream, scale) = (device.stream().unwrap(), ScaleKernel::new(&device));
        let (output, registered) = (
            allocate_list(&device).unwrap(),
            device.register(vec![0_u8; 8]).unwrap(),
        );
        scale
            .launch(&stream, Operation::Append, &output, 1)
            .unwrap();
        stream.synchronize().unwrap();
        run_in_fork(move || {
            let calls = mock.get_counter("calls").load(SeqCst);
            assert_eq!(
                scale.launch(&stream, Operation::Append, &output, 2),
                Err(Error::Forked)
            );
            assert!(try_open_gpu(GFX942).unwrap_err().contains("fork"));
            drop((stream, scale, output, registered, device));
            assert_eq!(mock.get_counter("calls").load(SeqCst), calls);
            true
        });
    });
}
