//! Notifies subscribers when a device is opened or closed.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwapOption;

use super::DeviceId;
use crate::probe::DeviceInfo;

/// A lifecycle event of a device or a child device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    /// The device was opened.
    New,
    /// The device's last handle was dropped.
    Removed,
}

type Callback = dyn Fn(DeviceEvent, DeviceId, &DeviceInfo) + Send + Sync;

/// Lock-free, so that a forked child cannot inherit a held lock.
static SUBSCRIBERS: ArcSwapOption<Vec<Weak<Callback>>> = ArcSwapOption::const_empty();

/// Keeps a callback subscribed until it is dropped, which the callback itself may do. A call that
/// is in progress on another thread still completes.
#[must_use = "the callback is unsubscribed when this is dropped"]
pub struct Subscription {
    _callback: Arc<Callback>,
}

/// Calls `callback` whenever a device is opened or closed, on the thread that does so, with no lock
/// held.
///
/// ```
/// use gpudev::{Device, DeviceEvent, Selector};
///
/// let (sender, events) = std::sync::mpsc::channel();
/// let _subscription = gpudev::subscribe(move |event, id, _| _ = sender.send((event, id)));
/// let device = Device::open(Selector::Cpu)?;
/// assert_eq!(events.try_recv(), Ok((DeviceEvent::New, device.id())));
/// # Ok::<(), gpudev::Error>(())
/// ```
pub fn subscribe(
    callback: impl Fn(DeviceEvent, DeviceId, &DeviceInfo) + Send + Sync + 'static,
) -> Subscription {
    let callback: Arc<Callback> = Arc::new(callback);
    SUBSCRIBERS.rcu(|previous| {
        let mut subscribers = previous.as_deref().cloned().unwrap_or_default();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&callback));
        Some(Arc::new(subscribers))
    });
    Subscription {
        _callback: callback,
    }
}

pub(super) fn notify_subscribers(event: DeviceEvent, id: DeviceId, info: &DeviceInfo) {
    let subscribers = SUBSCRIBERS.load_full().unwrap_or_default();
    for callback in subscribers.iter().filter_map(Weak::upgrade) {
        callback(event, id, info);
    }
}
