//! Registration of the caller's memory.

use gpudev::memory::lookup;
use gpudev::probe::Capabilities;
use gpudev::{Buffer, Device, Error, Packet, Ring};
use memmap2::MmapMut;

use crate::common::*;

/// Increments every byte of `buffer` on the device.
fn increment_on_device(device: &Device, buffer: &Buffer) -> Packet {
    let mut ring = Ring::builder(&load_scripted_function(device))
        .build()
        .unwrap();
    round_trip(&mut ring, vec![wrap_buffer(buffer, 0, buffer.size())]).remove(0)
}

#[test]
fn owner_is_returned_after_unregister_and_after_error() {
    let device = open_test_device();
    let registration = device.register(vec![1_u8; 100]).unwrap();
    let map = registration.map().unwrap();
    map.write(99, &[2]).unwrap();
    let registration = registration.unregister().unwrap_err();
    drop(map);
    assert_eq!(registration.unregister().unwrap()[98..], [1, 2]);
    assert_eq!(
        device
            .register(Vec::with_capacity(77))
            .unwrap_err()
            .owner
            .capacity(),
        77
    );
    assert_eq!(device.regions(), []);
}

#[test]
fn ranges_may_share_a_page_but_not_a_byte() {
    let device = open_test_device();
    let mut page = MmapMut::map_anon(4096).unwrap();
    let start = page.as_mut_ptr();
    // SAFETY: the page outlives the registrations.
    let register = |offset: usize, size| unsafe { device.register_raw(start.add(offset), size) };
    let (first, second) = (register(100, 80).unwrap(), register(180, 20).unwrap());
    for (offset, size) in [(100, 80), (99, 2), (179, 1), (0, 4096), (199, 10)] {
        assert!(
            matches!(register(offset, size), Err(Error::Overlap { .. })),
            "{size} at {offset}"
        );
    }
    assert_eq!(lookup(start as u64 + 179).unwrap().size, 80);
    assert_eq!(lookup(start as u64 + 99), None);
    drop(first);
    if !skip_if_missing(&device, Capabilities::RINGS) {
        assert_eq!(
            increment_on_device(&device, &second).data(),
            Some(&[1; 20][..])
        );
    }
}

#[test]
fn registering_remapped_address_uses_new_pages() {
    let device = open_test_device();
    if skip_if_missing(&device, Capabilities::RINGS) {
        return;
    }
    let mut reservation = MmapMut::map_anon(4096).unwrap();
    let start = reservation.as_mut_ptr();
    for byte in [10, 20] {
        // SAFETY: `MAP_FIXED` replaces only the page of `reservation`, which nothing else uses.
        let registration = unsafe {
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            assert_eq!(
                libc::mmap(
                    start.cast(),
                    4096,
                    libc::PROT_READ | libc::PROT_WRITE,
                    flags,
                    -1,
                    0
                ),
                start.cast()
            );
            start.write_bytes(byte, 64);
            device.register_raw(start, 64).unwrap()
        };
        assert_eq!(
            increment_on_device(&device, &registration).data(),
            Some(&[byte + 1; 64][..])
        );
    }
}

#[test]
fn unmapped_range_is_rejected() {
    let device = open_test_device();
    for (address, size) in [(0, 8), (4096, 8), (usize::MAX - 3, 8), (4096, 0)] {
        // SAFETY: each range is invalid, so the call registers nothing.
        assert!(unsafe { device.register_raw(address as *mut u8, size) }.is_err());
    }
    assert_eq!(device.regions(), []);
}

#[test]
fn registration_errors_convert_to_boxed_errors() {
    fn register_and_unregister(owner: Vec<u8>) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
        let registration = open_test_device().register(owner)?;
        let _map = registration.map()?;
        Ok(registration.unregister()?)
    }
    let get_message = |owner| register_and_unregister(owner).unwrap_err().to_string();
    assert_eq!(get_message(Vec::new()), "cannot register 0 bytes");
    assert!(get_message(vec![0; 8]).contains("still references it"));
}
