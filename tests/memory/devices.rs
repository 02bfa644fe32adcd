//! Opening, closing, children and events.

use std::sync::{Arc, Mutex};

use gpudev::{Device, DeviceEvent, Error, Selector, subscribe};

use crate::common::*;

#[test]
fn equivalent_selectors_open_same_device() {
    let device = get_root_device();
    let mut names = vec![get_test_selector().to_string()];
    if let Some(address) = device.info().pci {
        names.extend([address.to_string(), device.info().uuid.to_string()]);
    }
    for name in names {
        assert_eq!(
            Device::open(name.parse().unwrap()).unwrap(),
            device,
            "{name}"
        );
    }
    assert!(matches!(
        Device::open(Selector::Index(99)),
        Err(Error::NoDevice(_))
    ));
    assert!("gpu".parse::<Selector>().is_err());
    assert_eq!(
        "3B:00.1".parse::<Selector>().unwrap().to_string(),
        "0000:3b:00.1"
    );
}

#[test]
fn closing_reports_leaks_and_leaves_buffers_and_children_valid() {
    let device = open_test_device();
    let leaked = device.alloc(10).unwrap();
    let address = leaked.address();
    let buffer = device.alloc_host(20).unwrap();
    assert_eq!(device.clone().close(), []);
    let mut sizes: Vec<_> = device.close().iter().map(|region| region.size).collect();
    sizes.sort();
    assert_eq!(sizes, [10, 20]);
    drop(leaked);
    assert!(gpudev::memory::lookup(address).is_none_or(|region| region.owner != buffer.owner()));
    buffer.map().unwrap().write_u32(0, 1).unwrap();

    let parent = crate::common::open_test_device();
    let child = parent.child().unwrap();
    assert_eq!(child.parent(), Some(&parent));
    drop(parent);
    child.alloc(1).unwrap();
    child.wmb().unwrap();
}

#[test]
fn subscribers_receive_events_and_can_unsubscribe_in_callback() {
    if !enter_subprocess() {
        return;
    }
    let received_events = Arc::new(Mutex::new(Vec::new()));
    let log = received_events.clone();
    let _subscription = subscribe(move |event, id, _| log.lock().unwrap().push((event, id)));
    let one_shot_subscription = Arc::new(Mutex::new(None));
    let (subscription, log) = (one_shot_subscription.clone(), received_events.clone());
    *one_shot_subscription.lock().unwrap() = Some(subscribe(move |event, id, _| {
        subscription.lock().unwrap().take();
        assert_eq!(Device::open(get_test_selector()).unwrap().id(), id);
        log.lock().unwrap().push((event, id));
    }));

    let parent = Device::open(get_test_selector()).unwrap();
    let child = parent.child().unwrap();
    let (parent_id, child_id) = (parent.id(), child.id());
    drop((parent, child));
    let (new, removed) = (DeviceEvent::New, DeviceEvent::Removed);
    assert_eq!(
        *received_events.lock().unwrap(),
        [
            (new, parent_id),
            (new, parent_id),
            (new, child_id),
            (removed, child_id),
            (removed, parent_id)
        ]
    );
}

#[test]
fn a_device_can_be_closed_from_atexit() {
    if !enter_subprocess() {
        return;
    }
    static OPEN_DEVICE: Mutex<Option<(Device, [gpudev::Buffer; 2])>> = Mutex::new(None);
    extern "C" fn close_device() {
        // A failure here ends the process with a signal, which the parent reports.
        let (device, _buffers) = OPEN_DEVICE.lock().unwrap().take().unwrap();
        assert_eq!(device.close().len(), 2);
    }
    // SAFETY: `close_device` is a valid handler. It is registered first, so it runs after
    // the driver's exit handlers.
    unsafe { libc::atexit(close_device) };
    let device = Device::open(get_test_selector()).unwrap();
    let buffers = [device.alloc(100), device.alloc_host(100)].map(Result::unwrap);
    assert!(buffers.iter().all(|buffer| buffer.address() != 0));
    *OPEN_DEVICE.lock().unwrap() = Some((device, buffers));
}
