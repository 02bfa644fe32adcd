//! Reading GPU code without loading it.

use std::ffi::{c_char, c_int, c_void};

use gpudev::image;

use crate::boundary::{Failure, In, return_count, return_status, to_c_string};
use crate::device::{get_device, gpudev_device};

/// Device code for one target. The strings are valid until the callback returns.
#[repr(C)]
pub struct gpudev_image {
    pub struct_size: usize,
    /// Such as "PTX 8.0" or "cubin".
    pub format: *const c_char,
    /// Such as "sm_90a".
    pub target: *const c_char,
    /// The names of its kernels.
    pub kernels: *const *const c_char,
    pub kernel_count: usize,
}

/// The callback of gpudev_image_read().
pub type gpudev_image_fn =
    Option<unsafe extern "C" fn(image: *const gpudev_image, user: *mut c_void)>;

/// Lists the images in a file of device code. It needs no GPU.
///
/// @param file The contents of a file in any format that gpudev_module_load() accepts.
/// @param size The size of `file` in bytes.
/// @param visit Called once for each image.
/// @param user Passed to `visit`.
/// @return The number of images, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -ENOEXEC if the file is malformed, or its format is unknown.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_image_read(
    file: In<c_void>,
    size: usize,
    visit: gpudev_image_fn,
    user: *mut c_void,
) -> c_int {
    return_count(|| {
        let visit = visit.ok_or_else(|| Failure::invalid("the callback is null"))?;
        let images = image::read(file.as_bytes(size)?)?;
        for image in &images {
            let (format, target) = (
                to_c_string(&image.format.to_string()),
                to_c_string(&image.target),
            );
            let names: Vec<_> = image
                .kernels
                .iter()
                .map(|kernel| to_c_string(&kernel.name))
                .collect();
            let kernels: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
            let description = gpudev_image {
                struct_size: size_of::<gpudev_image>(),
                format: format.as_ptr(),
                target: target.as_ptr(),
                kernels: kernels.as_ptr(),
                kernel_count: kernels.len(),
            };
            // SAFETY: the caller passed `visit` with `user`, and the strings outlive the call.
            unsafe { visit(&description, user) };
        }
        Ok(images.len())
    })
}

/// Checks that a file of device code has an image that is compatible with a device.
///
/// @param device The device.
/// @param file The contents of the file.
/// @param size The size of `file` in bytes.
/// @return 0 if it has one, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
/// - -ENOEXEC if the file is malformed, or no image is compatible. The message gives the reason.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_image_check(
    device: *mut gpudev_device,
    file: In<c_void>,
    size: usize,
) -> c_int {
    return_status(|| {
        image::best(
            &image::read(file.as_bytes(size)?)?,
            get_device(device)?.0.info(),
        )?;
        Ok(())
    })
}
