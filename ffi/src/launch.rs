//! Kernels and their launches.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use gpudev::compute::{Argument, Grid, Kernel};

use crate::boundary::{Failure, In, Out, Result, return_count, return_status, write_list};
use crate::device::{get_device, gpudev_device};
use crate::handle::Table;
use crate::module::{MODULES, gpudev_module};
use crate::stream::{STREAMS, gpudev_stream};

/// A function that a stream can launch.
pub struct gpudev_kernel(Kernel);

static KERNELS: Table<gpudev_kernel> = Table::new("kernel");

/// The dimensions of a launch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gpudev_grid {
    /// Blocks in each dimension; 1 in those that are not used.
    pub blocks: [u32; 3],
    /// Threads of a block in each dimension.
    pub threads: [u32; 3],
    /// Bytes of dynamic shared memory for each block.
    pub shared_bytes: u32,
}

/// One kernel argument, by value. For a pointer argument, `value` points to the pointer.
#[repr(C)]
pub struct gpudev_argument {
    pub value: In<c_void>,
    pub size: usize,
}

/// Runs one block on the CPU device, on any thread. Values may be unaligned: read them with memcpy.
pub type gpudev_kernel_fn = Option<
    unsafe extern "C" fn(
        block: u32,
        arguments: *const gpudev_argument,
        count: usize,
        user: *mut c_void,
    ),
>;

/// Finds a kernel in a module.
///
/// @param module The module.
/// @param name The symbol name, which is mangled unless the kernel was declared extern "C".
/// @param kernel Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `module` is stale.
/// - -ENOENT if the module has no such kernel.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_kernel_find(
    module: *mut gpudev_module,
    name: In<c_char>,
    kernel: Out<*mut gpudev_kernel>,
) -> c_int {
    KERNELS.create(kernel, || {
        Ok(gpudev_kernel(
            MODULES.get(module)?.module.kernel(name.as_str()?)?,
        ))
    })
}

/// Creates a kernel for the CPU device from a C function.
///
/// @param device The CPU device.
/// @param code The function to call for each block.
/// @param user Passed to `code`.
/// @param kernel Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
/// - -ENOTSUP if `device` is a GPU.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_kernel_from_host(
    device: *mut gpudev_device,
    code: gpudev_kernel_fn,
    user: *mut c_void,
    kernel: Out<*mut gpudev_kernel>,
) -> c_int {
    KERNELS.create(kernel, || {
        let code = code.ok_or_else(|| Failure::invalid("the kernel's function is null"))?;
        let user = user.expose_provenance();
        let run = move |block, values: &[Vec<u8>]| {
            // SAFETY: `values` outlives the call, and the caller registered `code` with `user`.
            unsafe {
                let to_argument = |value: &Vec<u8>| gpudev_argument {
                    value: In::new(value.as_ptr().cast()),
                    size: value.len(),
                };
                let arguments: Vec<_> = values.iter().map(to_argument).collect();
                code(
                    block,
                    arguments.as_ptr(),
                    arguments.len(),
                    ptr::with_exposed_provenance_mut(user),
                );
            }
        };
        Ok(gpudev_kernel(Kernel::from_fn(&get_device(device)?.0, run)?))
    })
}

/// Destroys a kernel handle. Queued launches still run.
///
/// @param kernel The kernel, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `kernel` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_kernel_destroy(kernel: *mut gpudev_kernel) -> c_int {
    KERNELS.destroy(kernel)
}

/// Gets the maximum block size of a kernel.
///
/// @param kernel The kernel.
/// @return The maximum number of threads in a block, or a negative errno:
/// - -EINVAL if `kernel` is null.
/// - -EBADF if `kernel` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_kernel_max_threads(kernel: *mut gpudev_kernel) -> c_int {
    return_count(|| Ok(KERNELS.get(kernel)?.0.max_threads() as usize))
}

/// Lists the sizes of a kernel's arguments.
///
/// @param kernel The kernel.
/// @param sizes Receives up to `max_count` sizes, in bytes.
/// @param max_count The length of `sizes`. It may be 0.
/// @return The total number of arguments, which may exceed `max_count`, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `kernel` is stale.
/// - -ENOTSUP if neither the driver nor the image has parameter metadata.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_kernel_argument_sizes(
    kernel: *mut gpudev_kernel,
    sizes: Out<usize>,
    max_count: usize,
) -> c_int {
    return_count(|| match KERNELS.get(kernel)?.0.argument_sizes() {
        Some(known) => write_list(sizes, max_count, known.iter().copied()),
        None => Err(Failure::new(
            libc::ENOTSUP,
            "argument sizes are unavailable for this kernel: no parameter metadata",
        )),
    })
}

/// Computes a one-dimensional grid with a thread for each item, rounded up to whole blocks.
///
/// @param kernel The kernel.
/// @param items The number of items.
/// @param grid Receives the grid.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `kernel` is stale.
/// - -EINVAL if a required pointer is null; or if `items` is out of range.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_kernel_grid_for(
    kernel: *mut gpudev_kernel,
    items: u64,
    grid: Out<gpudev_grid>,
) -> c_int {
    return_status(|| {
        let Grid {
            blocks,
            threads,
            shared_bytes,
        } = KERNELS.get(kernel)?.0.grid_for(items)?;
        grid.set(gpudev_grid {
            blocks,
            threads,
            shared_bytes,
        })
    })
}

/// Queues a kernel launch. The arguments are copied, and memory that they point to may be freed as
/// soon as this returns.
///
/// @param stream The stream.
/// @param kernel A kernel of the stream's device.
/// @param grid The launch dimensions.
/// @param arguments The kernel's arguments, in order.
/// @param count The length of `arguments`.
/// @return 0 on success, or a negative errno:
/// - -EBADF if a handle is stale.
/// - -EINVAL if a required pointer is null; or if the grid exceeds the device's limits, or the
///   number or sizes of the arguments do not match the kernel's.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_launch(
    stream: *mut gpudev_stream,
    kernel: *mut gpudev_kernel,
    grid: In<gpudev_grid>,
    arguments: In<gpudev_argument>,
    count: usize,
) -> c_int {
    return_status(|| {
        let gpudev_grid {
            blocks,
            threads,
            shared_bytes,
        } = grid.as_slice(1)?[0];
        let values = arguments
            .as_slice(count)?
            .iter()
            .map(|argument| argument.value.as_bytes(argument.size));
        let values = values.collect::<Result<Vec<_>>>()?;
        let arguments: Vec<_> = values.iter().map(|value| value as &dyn Argument).collect();
        let (stream, kernel) = (STREAMS.get(stream)?, KERNELS.get(kernel)?);
        // SAFETY: the C caller is responsible for the kernel accessing only valid memory.
        Ok(unsafe {
            stream.0.launch(
                &kernel.0,
                Grid {
                    blocks,
                    threads,
                    shared_bytes,
                },
                &arguments,
            )
        }?)
    })
}
