//! Copies and fills, on every copy path.

use std::time::Duration;

use gpudev::compute::Place;
use gpudev::{Device, Error, Kind, Selector};

use crate::common::{self, open_test_device};
use crate::kernels::{StreamBlocker, read_u32};

const MIB: usize = 1 << 20;

fn generate_random_bytes(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    bytes
}

#[test]
fn every_copy_path_transfers_exactly_the_requested_bytes() {
    let device = open_test_device();
    device.set_copy_threads(3).unwrap();
    let stream = device.stream().unwrap();
    for kind in [Kind::Pooled, Kind::Plain, Kind::Host] {
        for size in [
            0,
            1,
            64,
            256,
            257,
            16_384,
            16_385,
            MIB,
            MIB + 1,
            2 * MIB,
            13 * MIB + 5,
        ] {
            let (bytes, buffer) = (
                generate_random_bytes(size),
                device.allocate(kind, size + 4, 1).unwrap(),
            );
            let expected = [&[7; 3], &bytes[..], &[7]].concat();
            let mut actual = vec![0; size + 4];
            device.fill(&buffer, 7, size + 4).unwrap();
            device.write(buffer.at(3), &bytes).unwrap();
            stream.read(&buffer, &mut actual).unwrap();
            assert!(actual == expected, "{kind:?}, {size}");

            stream.fill(&buffer, 7, size + 4).unwrap();
            stream.write(buffer.at(3), &bytes).unwrap();
            stream.synchronize().unwrap();
            actual[3..][..size].fill(0);
            device.read(buffer.at(3), &mut actual[3..][..size]).unwrap();
            assert!(actual == expected, "{kind:?}, {size}");
        }
    }
}

#[test]
fn concurrent_copies_do_not_mix_data() {
    let device = &open_test_device();
    std::thread::scope(|scope| {
        for size in [100, 70_000, 3 * MIB, 9 * MIB] {
            scope.spawn(move || {
                let (bytes, buffer) = (generate_random_bytes(size), device.alloc(size).unwrap());
                for _ in 0..5 {
                    let mut actual = vec![0; size];
                    device.write(&buffer, &bytes).unwrap();
                    device.read(&buffer, &mut actual).unwrap();
                    assert!(actual == bytes);
                }
            });
        }
    });
}

#[test]
fn small_write_keeps_stream_order_and_copies_its_source() {
    if !common::enter_exclusive_context() {
        return;
    }
    let device = open_test_device();
    let stream = device.stream().unwrap();
    let [buffer, before] = [(); 2].map(|()| device.alloc(4).unwrap());
    stream.write(&buffer, b"old!").unwrap();
    let blocker = StreamBlocker::new(&stream);
    stream.copy(&before, &buffer, 4).unwrap();
    let mut bytes = *b"new!";
    stream.write(&buffer, &bytes).unwrap();
    device.read(&buffer, &mut bytes).unwrap();
    assert_eq!(&bytes, b"old!");
    drop(blocker);
    for (buffer, expected) in [(&before, b"old!"), (&buffer, b"new!")] {
        stream.read(buffer, &mut bytes).unwrap();
        assert_eq!(&bytes, expected);
    }
}

#[test]
fn copies_run_between_host_registered_device_and_foreign_memory() {
    let (device, bytes) = (open_test_device(), generate_random_bytes(5000));
    let (stream, pinned) = (device.stream().unwrap(), device.alloc_host(5000).unwrap());
    let [first, second] = [(); 2].map(|()| device.alloc(5000).unwrap());
    let registered = device.register(vec![0; 5000]).unwrap();
    // SAFETY: the buffer outlives the copies.
    let foreign = unsafe { Place::raw(second.address(), 5000) };
    pinned.map().unwrap().write(0, &bytes).unwrap();
    device.copy(&first, &pinned, 5000).unwrap();
    stream.copy(foreign, &first, 5000).unwrap();
    stream.copy(&*registered, foreign, 5000).unwrap();
    let registered = registered.unregister().unwrap_err();
    stream.synchronize().unwrap();
    assert!(registered.unregister().unwrap() == bytes);
}

#[test]
fn out_of_bounds_and_overlapping_ranges_are_rejected() {
    let device = open_test_device();
    let (stream, buffer) = (device.stream().unwrap(), device.alloc(100).unwrap());
    for result in [
        device.write(&buffer, &[0; 101]),
        device.read(buffer.at(100), &mut [0]),
        device.fill(buffer.at(101), 0, 0),
        stream.write(buffer.at(usize::MAX).at(2), &[0]),
        stream.read(buffer.at(1).take(4), &mut [0; 5]),
        stream.fill(buffer.at(1), 0, usize::MAX),
        stream.copy(&buffer, buffer.at(49), 50),
        device.set_copy_threads(0),
    ] {
        assert!(
            matches!(result, Err(Error::InvalidArgument(_))),
            "{result:?}"
        );
    }
    device.copy(&buffer, buffer.at(50), 50).unwrap();
}

#[test]
fn buffer_of_another_device_requires_peer_access() {
    let (device_under_test, cpu) = (open_test_device(), Device::open(Selector::Cpu).unwrap());
    // SAFETY: the CPU device ignores the context.
    let peer = unsafe { cpu.child_in_context(std::ptr::null_mut()) }.unwrap();
    let (bytes, mut actual) = (generate_random_bytes(17 * MIB), vec![0; 17 * MIB]);
    let [to, from] = [&device_under_test, &peer].map(|device| device.alloc(bytes.len()).unwrap());
    peer.write(&from, &bytes).unwrap();
    let message = device_under_test
        .copy(&to, &from, 1)
        .unwrap_err()
        .to_string();
    assert!(message.contains("copy_from_peer"), "{message}");
    device_under_test
        .copy_from_peer(&to, &peer, &from, bytes.len())
        .unwrap();
    device_under_test.read(&to, &mut actual).unwrap();
    assert!(actual == bytes);
    assert_eq!(
        device_under_test.copy(&to, &from, 1).is_ok(),
        common::is_cpu()
    );
}

/// Each write waits behind a blocked stream until the backlog limit stops the writer.
#[test]
fn stream_write_backlog_is_bounded() {
    const MAX_BACKLOG: usize = 64 * MIB;
    if !common::enter_exclusive_context() {
        return;
    }
    for is_stream_dropped in [false, true] {
        let device = open_test_device();
        let (blocked_stream, buffer) = (device.stream().unwrap(), device.alloc(MIB).unwrap());
        let blocker = StreamBlocker::new(&blocked_stream);
        let get_host_bytes = || device.memory_stats().unwrap().host_in_use;
        let initial_bytes = get_host_bytes();
        let write_mebibyte = |byte| {
            let stream = match is_stream_dropped {
                true => device.stream().unwrap(),
                false => blocked_stream.clone(),
            };
            stream.wait_for(&blocked_stream).unwrap();
            stream.write(&buffer, &vec![byte; MIB]).unwrap();
        };
        (0..64).for_each(write_mebibyte);
        assert_eq!(get_host_bytes() - initial_bytes, MAX_BACKLOG);

        std::thread::scope(|scope| {
            let writer = scope.spawn(|| write_mebibyte(64));
            std::thread::sleep(Duration::from_millis(100));
            let (is_finished, host_bytes) = (writer.is_finished(), get_host_bytes());
            drop(blocker);
            assert!(!is_finished);
            assert_eq!(host_bytes - initial_bytes, MAX_BACKLOG);
        });
        device.synchronize().unwrap();
        if !is_stream_dropped {
            assert_eq!(read_u32(&blocked_stream, &buffer), 0x4040_4040);
        }
    }
}
