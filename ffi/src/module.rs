//! Modules, their global variables, and context limits.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};

use gpudev::compute::{Global, Limit, Module};

use crate::boundary::{In, Out, decode_constant, return_output, return_status};
use crate::device::{get_device, gpudev_device};
use crate::handle::Table;
use crate::lock::Mutex;

/// Code loaded on a device. Its kernels and queued work keep it loaded.
pub struct gpudev_module {
    pub(crate) module: Module,
    /// The globals whose addresses were returned to C.
    globals: Mutex<BTreeMap<u64, Global>>,
}

pub(crate) static MODULES: Table<gpudev_module> = Table::new("module");

pub(crate) fn find_global(address: u64) -> Option<Global> {
    MODULES.find(|module| {
        module.module.device().check_process().ok()?;
        let globals = module.globals.lock();
        let (start, global) = globals.range(..=address).next_back()?;
        (address - start < global.size() as u64).then(|| global.clone())
    })
}

/// Loads the image in a file that best matches a device. The driver does not validate the code.
///
/// @param device The device.
/// @param file PTX, a cubin, a fatbin, an AMD code object or an offload bundle.
/// @param size The size of `file` in bytes.
/// @param module Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
/// - -ENOEXEC if the file is malformed, does not compile, or has no compatible image. The message
///   then names the targets of the file and of the device.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_module_load(
    device: *mut gpudev_device,
    file: In<c_void>,
    size: usize,
    module: Out<*mut gpudev_module>,
) -> c_int {
    MODULES.create(module, || {
        // SAFETY: the header makes the caller responsible for the validity of the code.
        let module = unsafe { Module::load(&get_device(device)?.0, file.as_bytes(size)?) }?;
        Ok(gpudev_module {
            module,
            globals: Mutex::default(),
        })
    })
}

/// Destroys a module handle. The addresses of its globals become invalid for copies.
///
/// @param module The module, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `module` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_module_destroy(module: *mut gpudev_module) -> c_int {
    MODULES.destroy(module)
}

/// Finds a `__device__` or `__constant__` variable, for copies and launches.
///
/// @param module The module.
/// @param name The symbol name of the variable.
/// @param address Receives its device address.
/// @param size Receives its size in bytes.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `module` is stale.
/// - -ENOENT if the module has no such variable.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_module_global(
    module: *mut gpudev_module,
    name: In<c_char>,
    address: Out<*mut c_void>,
    size: Out<usize>,
) -> c_int {
    return_output(address, || {
        let module = MODULES.get(module)?;
        // A forked child may have inherited the mutex in the locked state.
        module.module.device().check_process()?;
        let global = module.module.global(name.as_str()?)?;
        let start = global.address();
        size.set(global.size())?;
        module.globals.lock().insert(start, global);
        Ok(start as _)
    })
}

/// A limit: bytes of stack for each thread.
pub const GPUDEV_LIMIT_STACK: u32 = 0;
/// A limit: bytes of heap for malloc in device code.
pub const GPUDEV_LIMIT_HEAP: u32 = 1;

const LIMITS: &[(u32, Limit)] = &[
    (GPUDEV_LIMIT_STACK, Limit::Stack),
    (GPUDEV_LIMIT_HEAP, Limit::Heap),
];

/// Reads a resource limit of the device's context.
///
/// @param device The device.
/// @param limit GPUDEV_LIMIT_STACK or GPUDEV_LIMIT_HEAP.
/// @param bytes Receives the limit.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if `limit` is invalid.
/// - -ENOTSUP if the backend has no such limit.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_limit_get(
    device: *mut gpudev_device,
    limit: u32,
    bytes: Out<usize>,
) -> c_int {
    return_output(bytes, || {
        Ok(get_device(device)?
            .0
            .limit(decode_constant("limit", limit, LIMITS)?)?)
    })
}

/// Sets a resource limit for all code in the device's context.
///
/// @param device The device.
/// @param limit GPUDEV_LIMIT_STACK or GPUDEV_LIMIT_HEAP.
/// @param bytes The new limit, which the driver may round up.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if `limit` is invalid.
/// - -ENOTSUP if the backend has no such limit.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_limit_set(device: *mut gpudev_device, limit: u32, bytes: usize) -> c_int {
    return_status(|| {
        Ok(get_device(device)?
            .0
            .set_limit(decode_constant("limit", limit, LIMITS)?, bytes)?)
    })
}
