//! CPU maps, flags and shared buffers.

use std::os::fd::AsFd;
use std::time::Duration;

use gpudev::probe::Capabilities;
use gpudev::{Error, Flag, Kind, Location};

use crate::common::*;

#[test]
fn maps_of_buffers_in_one_page_are_independent() {
    let device = open_test_device();
    if skip_if_missing(&device, Capabilities::CPU_MAP) {
        return;
    }
    let buffers = [4, 4, 40, 65_544].map(|size| device.alloc(size).unwrap());
    let maps = buffers.each_ref().map(|buffer| buffer.map().unwrap());
    assert!(buffers[0].map_range(0, 5).is_err() && buffers[0].map_range(usize::MAX, 2).is_err());
    drop(buffers);
    for (map, byte) in maps.iter().zip(1..) {
        map.fill(0, map.size(), byte).unwrap();
    }
    for (map, byte) in maps.iter().zip(1..) {
        let mut bytes = vec![0; map.size()];
        map.read(0, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&actual| actual == byte));
        assert!(map.write(map.size(), &[0]).is_err() && map.read_u32(1).is_err());
    }
}

#[test]
fn mapped_copies_do_not_modify_adjacent_bytes() {
    let device = open_test_device();
    if skip_if_missing(&device, Capabilities::CPU_MAP) {
        return;
    }
    let map = device.alloc(384).unwrap().map().unwrap();
    let source: Vec<u8> = (0..257).map(|index| (index % 255) as u8).collect();
    for offset in 0..64 {
        for len in 0..=257 {
            map.fill(0, 384, 0xff).unwrap();
            map.write(offset, &source[..len]).unwrap();
            let (mut actual, mut expected) = ([0; 384], [0xff; 384]);
            expected[offset..][..len].copy_from_slice(&source[..len]);
            map.read(0, &mut actual).unwrap();
            assert_eq!(actual, expected);
        }
    }
}

#[test]
fn flag_is_zero_on_reused_memory_and_wakes_waiter() {
    let device = open_test_device();
    for location in [Location::Host, Location::Device] {
        if location == Location::Device && skip_if_missing(&device, Capabilities::CPU_MAP) {
            return;
        }
        Flag::new(&device, location).unwrap().set(7).unwrap();
        let flag = Flag::new(&device, location).unwrap();
        assert_eq!(flag.get(), Ok(0));
        assert!(matches!(
            flag.wait(1, Duration::from_millis(1)),
            Err(Error::TimedOut(_))
        ));
        std::thread::scope(|scope| {
            scope.spawn(|| flag.set(1).unwrap());
            flag.wait(1, TIMEOUT).unwrap();
        });
    }
}

#[test]
fn only_dedicated_buffer_is_shareable_and_outlives_exporter() {
    let device = open_test_device();
    if skip_if_missing(&device, Capabilities::SHARE | Capabilities::CPU_MAP) {
        return;
    }
    assert!(
        device
            .alloc(100)
            .unwrap()
            .share()
            .unwrap_err()
            .to_string()
            .contains("only a dedicated buffer")
    );
    let buffer = device.allocate(Kind::Dedicated, 100, 1).unwrap();
    buffer.map().unwrap().write_u32(96, 42).unwrap();
    let fd = buffer.share().unwrap();
    drop(buffer);
    assert!(device.import(fd.as_fd(), 1 << 30).is_err());
    assert!(
        device
            .import(tempfile::tempfile().unwrap().as_fd(), 100)
            .is_err()
    );
    let imported = device.import(fd.as_fd(), 100).unwrap();
    assert_eq!(
        (imported.kind(), imported.map().unwrap().read_u32(96)),
        (Kind::Imported, Ok(42))
    );
}
