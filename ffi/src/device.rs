//! Opening devices, synchronization, and device event callbacks.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use gpudev::{Device, DeviceEvent, Subscription};

use crate::allocations::Allocations;
use crate::boundary::{Failure, In, Out, Result, return_status};
use crate::handle::{ObjectGuard, Table};
use crate::info::gpudev_info;

/// An open GPU, or the CPU device.
pub struct gpudev_device(pub(crate) Device, pub(crate) Allocations);

impl gpudev_device {
    fn new(device: Device) -> Self {
        let allocations = Allocations::new(&device);
        Self(device, allocations)
    }
}

/// Keeps a callback subscribed.
pub struct gpudev_subscription {
    _subscription: Subscription,
}

pub(crate) static DEVICES: Table<gpudev_device> = Table::new("device");
static SUBSCRIPTIONS: Table<gpudev_subscription> = Table::new("subscription");

pub(crate) fn get_device(device: *const gpudev_device) -> Result<ObjectGuard<gpudev_device>> {
    DEVICES.get(device)
}

/// Returns the version of the library.
///
/// @return A static string such as "0.1.0".
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Opens a device. Opening one twice gives two handles to the same device.
///
/// @param name "cpu", or the index, PCI address or UUID of a GPU.
/// @param device Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null; or if `name` has none of these forms.
/// - -ENODEV if there is no such GPU, or its driver is unusable.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_open(name: In<c_char>, device: Out<*mut gpudev_device>) -> c_int {
    DEVICES.create(device, || {
        Ok(gpudev_device::new(Device::open(name.as_str()?.parse()?)?))
    })
}

/// Creates a child device, which has its own allocations and rings.
///
/// @param parent The parent device.
/// @param context A CUcontext on the same GPU that outlives every object of the child, or null to
///   use the parent's context.
/// @param child Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `parent` is stale.
/// - -EINVAL if a required pointer is null; or if `context` belongs to another GPU.
/// - -ENOTSUP if the backend has no contexts.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_open_child(
    parent: *mut gpudev_device,
    context: *mut c_void,
    child: Out<*mut gpudev_device>,
) -> c_int {
    DEVICES.create(child, || {
        let parent = &get_device(parent)?.0;
        Ok(gpudev_device::new(match context.is_null() {
            true => parent.child()?,
            // SAFETY: the header requires `context` to be a CUcontext that outlives the child's
            // objects.
            false => unsafe { parent.child_in_context(context) }?,
        }))
    })
}

/// Destroys a device handle. The device closes once its last handle, ring, function and stream are
/// gone. Memory that is still allocated is then freed, and logged as a warning.
///
/// @param device The device, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_close(device: *mut gpudev_device) -> c_int {
    if device.is_null() {
        return 0;
    }
    return_status(|| DEVICES.remove(device).map(drop))
}

/// Waits for all work queued so far in the device's context, including that of other libraries.
/// Rings keep running.
///
/// @param device The device.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `device` is null.
/// - -EBADF if `device` is stale.
/// - -ENOTRECOVERABLE if device code has crashed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_synchronize(device: *mut gpudev_device) -> c_int {
    return_status(|| Ok(get_device(device)?.0.synchronize()?))
}

/// Issues a write memory barrier. Earlier writes to device memory, by this thread or by a NIC whose
/// completion it has seen, become visible to running kernels before any later write. Rings issue
/// their own barriers.
///
/// @param device The device.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `device` is null.
/// - -EBADF if `device` is stale.
/// - -ENOTSUP if the device can neither order nor flush a NIC's writes.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_wmb(device: *mut gpudev_device) -> c_int {
    return_status(|| Ok(get_device(device)?.0.wmb()?))
}

/// A device or a child was opened.
pub const GPUDEV_DEVICE_NEW: u32 = 0;
/// A device or a child was closed.
pub const GPUDEV_DEVICE_REMOVED: u32 = 1;

/// Runs on the thread that opens or closes a device. It may call this library.
pub type gpudev_device_fn =
    Option<unsafe extern "C" fn(event_type: u32, info: *const gpudev_info, user: *mut c_void)>;

/// Registers a callback for every device that opens or closes from now on.
///
/// @param callback The function to call.
/// @param user Passed to `callback`.
/// @param subscription Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_subscribe(
    callback: gpudev_device_fn,
    user: *mut c_void,
    subscription: Out<*mut gpudev_subscription>,
) -> c_int {
    SUBSCRIPTIONS.create(subscription, || {
        let callback = callback.ok_or_else(|| Failure::invalid("the callback is null"))?;
        let user = user.expose_provenance();
        let _subscription = gpudev::subscribe(move |event, id, info| {
            let event_type = match event {
                DeviceEvent::New => GPUDEV_DEVICE_NEW,
                DeviceEvent::Removed => GPUDEV_DEVICE_REMOVED,
            };
            let info = gpudev_info {
                id: id.0,
                ..info.into()
            };
            // SAFETY: the caller registered `callback` with `user`, and `info` outlives the call.
            unsafe { callback(event_type, &info, ptr::with_exposed_provenance_mut(user)) };
        });
        Ok(gpudev_subscription { _subscription })
    })
}

/// Unregisters a callback. A call that is already running on another thread still finishes.
///
/// @param subscription The subscription, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `subscription` is stale.
///
/// Threads: any, and the callback itself.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_unsubscribe(subscription: *mut gpudev_subscription) -> c_int {
    SUBSCRIPTIONS.destroy(subscription)
}
