//! Flags: 32-bit words that the CPU and the GPU both set and poll.

use std::ffi::c_int;

use gpudev::Flag;

use crate::boundary::{Out, decode_timeout, return_output, return_status};
use crate::device::{get_device, gpudev_device};
use crate::handle::Table;
use crate::memory;

/// A 32-bit word that the CPU and the GPU share. Writes made before a store to it are visible to
/// the side that loads the stored value.
pub struct gpudev_flag(pub(crate) Flag);

pub(crate) static FLAGS: Table<gpudev_flag> = Table::new("flag");

/// Creates a flag whose value is 0.
///
/// @param device The device.
/// @param location GPUDEV_ON_HOST or GPUDEV_ON_DEVICE. The side that polls the flag is fastest.
/// @param flag Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if `location` is invalid.
/// - -ENOTSUP if `location` is GPUDEV_ON_DEVICE, and the device lacks GPUDEV_CAP_CPU_MAP.
/// - -ENOMEM if there is not enough memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_flag_create(
    device: *mut gpudev_device,
    location: u32,
    flag: Out<*mut gpudev_flag>,
) -> c_int {
    FLAGS.create(flag, || {
        Ok(gpudev_flag(Flag::new(
            &get_device(device)?.0,
            memory::decode_location(location)?,
        )?))
    })
}

/// Frees a flag. Its memory is not reused until GPU work queued before this call has completed.
///
/// @param flag The flag, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `flag` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_flag_destroy(flag: *mut gpudev_flag) -> c_int {
    FLAGS.destroy(flag)
}

/// Gets the device address of a flag.
///
/// @param flag The flag.
/// @param word Receives the address.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `flag` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_flag_address(flag: *mut gpudev_flag, word: Out<*mut u32>) -> c_int {
    return_output(word, || Ok(FLAGS.get(flag)?.0.address() as _))
}

/// Stores a value in a flag, with release ordering.
///
/// @param flag The flag.
/// @param value The new value.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `flag` is null.
/// - -EBADF if `flag` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_flag_set(flag: *mut gpudev_flag, value: u32) -> c_int {
    return_status(|| Ok(FLAGS.get(flag)?.0.set(value)?))
}

/// Loads the value of a flag, with acquire ordering.
///
/// @param flag The flag.
/// @param value Receives the value.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `flag` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_flag_get(flag: *mut gpudev_flag, value: Out<u32>) -> c_int {
    return_output(value, || Ok(FLAGS.get(flag)?.0.get()?))
}

/// Waits until a flag has a given value.
///
/// @param flag The flag.
/// @param value The expected value.
/// @param timeout_us The timeout in microseconds, or a negative value for none.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `flag` is null.
/// - -EBADF if `flag` is stale.
/// - -ETIMEDOUT if the timeout expired.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_flag_wait(flag: *mut gpudev_flag, value: u32, timeout_us: i64) -> c_int {
    return_status(|| Ok(FLAGS.get(flag)?.0.wait(value, decode_timeout(timeout_us))?))
}
