//! Ordering between streams, and the lifetime of buffers that queued work uses.

use gpudev::memory::lookup;
use gpudev::{Device, Error};

use crate::common::{self, open_test_device};
use crate::kernels::{StreamBlocker, read_u32};

fn get_device_bytes_in_use(device: &Device) -> usize {
    device.memory_stats().unwrap().device_in_use
}

#[test]
fn event_blocks_waiting_stream() {
    if !common::enter_exclusive_context() {
        return;
    }
    let device = open_test_device();
    let [first, second, third] = [(); 3].map(|()| device.stream().unwrap());
    let (buffer, event) = (device.alloc(4).unwrap(), device.event().unwrap());
    let blocker = StreamBlocker::new(&first);
    first.fill(&buffer, 1, 4).unwrap();
    first.record(&event).unwrap();
    second.wait(&event).unwrap();
    second.fill(&buffer, 2, 2).unwrap();
    third.wait_for(&second).unwrap();
    third.fill(&buffer, 3, 1).unwrap();
    assert_eq!(
        [event.is_complete(), third.is_idle()],
        [Ok(false), Ok(false)]
    );
    drop(blocker);
    assert_eq!(read_u32(&third, &buffer), 0x0101_0203);
    event.synchronize().unwrap();
}

#[test]
fn pooled_streams_and_events_have_no_stale_state() {
    if !common::enter_exclusive_context() {
        return;
    }
    let device = open_test_device();
    let (busy, event) = (device.stream().unwrap(), device.event().unwrap());
    let _blocker = StreamBlocker::new(&busy);
    busy.record(&event).unwrap();
    drop((busy, event));
    let (stream, event) = (device.stream().unwrap(), device.event().unwrap());
    stream.wait(&event).unwrap();
    assert_eq!(
        [event.is_complete(), stream.is_idle()],
        [Ok(true), Ok(true)]
    );
    let handle = stream.handle();
    drop(stream);
    assert_eq!(device.stream().unwrap().handle(), handle);
}

#[test]
fn queued_work_retains_buffers_after_stream_is_dropped() {
    if !common::enter_exclusive_context() {
        return;
    }
    let device = open_test_device();
    let (stream, done) = (device.stream().unwrap(), device.event().unwrap());
    let blocker = StreamBlocker::new(&stream);
    stream.fill(&device.alloc(4).unwrap(), 0xee, 4).unwrap();
    stream.record(&done).unwrap();
    drop(stream);
    let next = device.alloc(4).unwrap();
    device.write(&next, &[0; 4]).unwrap();
    assert_eq!(get_device_bytes_in_use(&device), 8);
    drop(blocker);
    done.synchronize().unwrap();
    assert_eq!(read_u32(&device.stream().unwrap(), &next), 0);
    device.trim().unwrap();
    assert_eq!(get_device_bytes_in_use(&device), 4);
}

#[test]
fn unsynchronized_stream_retains_bounded_memory() {
    let device = open_test_device();
    let (stream, done) = (device.stream().unwrap(), device.event().unwrap());
    for (size, iteration_count) in [(256, 1000), (8 << 20, 20)] {
        for _ in 0..iteration_count {
            stream.fill(&device.alloc(size).unwrap(), 0, 4).unwrap();
            stream.record(&done).unwrap();
            done.synchronize().unwrap();
        }
        assert!(get_device_bytes_in_use(&device) <= size * iteration_count / 5);
    }
    device.trim().unwrap();
    assert_eq!(get_device_bytes_in_use(&device), 0);
}

#[test]
fn stream_free_waits_only_for_its_stream() {
    if !common::enter_exclusive_context() {
        return;
    }
    let device = open_test_device();
    let [stream, other] = [(); 2].map(|()| device.stream().unwrap());
    let (blocker, buffer) = (StreamBlocker::new(&stream), device.alloc(1000).unwrap());
    let address = buffer.address();
    // SAFETY: no work uses the address.
    unsafe { stream.free(buffer) }.unwrap();
    assert!(lookup(address).is_some());
    drop(blocker);
    let _blocker = StreamBlocker::new(&other);
    stream.synchronize().unwrap();
    assert_eq!(device.alloc(1000).unwrap().address(), address);
}

#[test]
fn borrowed_stream_shares_order_and_is_not_destroyed() {
    if !common::enter_exclusive_context() {
        return;
    }
    let device = open_test_device();
    let (owned, buffer) = (device.stream().unwrap(), device.alloc(4).unwrap());
    // SAFETY: `owned` is a stream of this device, and outlives `borrowed`.
    let borrowed = match unsafe { device.borrow_stream(owned.handle()) } {
        Err(Error::Unsupported(reason)) => return common::skip_test(&reason),
        borrowed => borrowed.unwrap(),
    };
    let blocker = StreamBlocker::new(&owned);
    owned.fill(&buffer, 1, 4).unwrap();
    borrowed.fill(&buffer, 2, 1).unwrap();
    drop((borrowed, blocker));
    assert_eq!(read_u32(&owned, &buffer), 0x0101_0102);
}

#[test]
fn close_releases_staging_and_stream_memory() {
    let device = open_test_device();
    let buffer = device.alloc(3 << 20).unwrap();
    device.write(&buffer, &vec![1; 3 << 20]).unwrap();
    device
        .stream()
        .unwrap()
        .write(&buffer, &[2; 70_000])
        .unwrap();
    drop(buffer);
    assert_eq!(device.close(), []);
}
