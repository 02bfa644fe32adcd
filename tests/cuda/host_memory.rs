//! Host memory has one address, also where registered memory would have two, as under WSL2.

use gpudev::probe::Capabilities;
use gpudev::{Device, Error, Kind, Selector};

use crate::driver::{can_access, get_call_count, get_object_count};
use crate::failures::fail_every_call;
use crate::harness::{assert_contains, make_pattern, open_gpu};
use crate::mock::MockDriver;

const UNIFIED_ADDRESSING: u32 = 41;
const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: u32 = 91;
const HOST_REGISTER_SUPPORTED: u32 = 99;

fn make_wsl2_driver() -> MockDriver {
    MockDriver::new().with_setting(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 0)
}

/// Asserts that GPU `ordinal` accesses host allocations of `device` at their CPU addresses.
fn assert_one_address(device: &Device, ordinal: i32) {
    for (size, align) in [(1, 256), (100_000, 4096), (5 << 20, 4 << 20)] {
        let buffer = device.allocate(Kind::Host, size, align).unwrap();
        let address = buffer.map().unwrap().as_ptr() as u64;
        assert_eq!((buffer.address(), address % align as u64), (address, 0));
        assert!(can_access(ordinal, address) && can_access(ordinal, address + size as u64 - 1));
    }
}

#[test]
fn host_allocations_have_one_address_and_registration_is_unsupported() {
    for mock_driver in [
        make_wsl2_driver(),
        MockDriver::new().with_setting(HOST_REGISTER_SUPPORTED, 0),
    ] {
        mock_driver.run(|| {
            let device = open_gpu();
            assert_one_address(&device, 0);
            assert!(!device.info().capabilities.contains(Capabilities::REGISTER));
            let error = Error::from(device.register(vec![0_u8; 100]).unwrap_err());
            assert!(matches!(error, Error::Unsupported(_)), "{error}");
            assert_contains(error, "allocate pinned host memory instead");
            drop(device);
            assert_eq!(get_object_count(), 0);
        });
    }
}

#[test]
fn host_allocations_are_registered_pages_where_the_addresses_match() {
    MockDriver::new().run(|| {
        assert_one_address(&open_gpu(), 0);
        assert_eq!(get_call_count(c"cuMemHostAlloc"), 0);
    });
}

#[test]
fn host_memory_has_one_address_if_another_gpu_cannot_use_host_pointers() {
    let mock_driver = MockDriver::new()
        .with_setting("GPUS", 2)
        .with_setting("NO_HOST_POINTER_GPU", 1);
    mock_driver.run(|| {
        let device = open_gpu();
        assert_one_address(&device, 0);
        assert_one_address(&device, 1);
        let bytes = vec![0_u8; 100];
        let address = bytes.as_ptr() as u64;
        let registration = device.register(bytes).unwrap();
        assert_eq!(registration.address(), address);
        assert!(can_access(0, address));
    });
}

#[test]
fn host_allocation_is_unsupported_without_unified_addressing() {
    make_wsl2_driver()
        .with_setting(UNIFIED_ADDRESSING, 0)
        .run(|| {
            assert!(matches!(
                open_gpu().alloc_host(1),
                Err(Error::Unsupported(_))
            ));
        });
}

#[test]
fn failure_of_any_call_with_driver_host_memory_leaks_nothing() {
    make_wsl2_driver().run(|| {
        fail_every_call(|| {
            let device = Device::open(Selector::Index(0))?;
            let (expected, mut actual) = (make_pattern(100_000), vec![0; 100_000]);
            let buffer = device.alloc(expected.len())?;
            device.write(&buffer, &expected)?;
            device.read(&buffer, &mut actual)?;
            assert!(actual == expected);
            device.trim()
        });
    });
}
