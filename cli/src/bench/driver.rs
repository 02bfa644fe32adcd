//! Launches a kernel directly through the CUDA driver API, as a baseline for the library.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use gpudev::{Buffer, Stream};
use libloading::Library;

type Handle = *mut c_void;
type UnaryFn<Argument> = unsafe extern "C" fn(Argument) -> i32;
type LaunchKernelFn = unsafe extern "C" fn(
    Handle,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    Handle,
    *mut *mut u64,
    Handle,
) -> i32;

/// Launches a single-thread kernel whose arguments are a buffer and the launch number.
pub struct DriverLauncher<'a> {
    launch: LaunchKernelFn,
    synchronize: UnaryFn<Handle>,
    set_current: UnaryFn<Handle>,
    unload: UnaryFn<Handle>,
    module: Handle,
    function: Handle,
    stream: &'a Stream,
    buffer: &'a Buffer,
    _library: Library,
}

impl<'a> DriverLauncher<'a> {
    /// # Safety
    /// `stream` belongs to a CUDA device, and the kernel `name` accesses only `buffer`.
    pub unsafe fn new(
        ptx: &str,
        name: &str,
        stream: &'a Stream,
        buffer: &'a Buffer,
    ) -> Result<Self> {
        type ModuleLoadFn = unsafe extern "C" fn(*mut Handle, *const c_char) -> i32;
        type GetFunctionFn = unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> i32;
        let (ptx, name) = (CString::new(ptx)?, CString::new(name)?);
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the library is loaded already, and these are the signatures of cuda.h.
        unsafe {
            let library = Library::new("libcuda.so.1")?;
            let set_current = *library.get::<UnaryFn<Handle>>("cuCtxSetCurrent")?;
            check_status(set_current(stream.device().context()))?;
            check_status(library.get::<ModuleLoadFn>("cuModuleLoadData")?(
                &mut module,
                ptx.as_ptr(),
            ))?;
            check_status(library.get::<GetFunctionFn>("cuModuleGetFunction")?(
                &mut function,
                module,
                name.as_ptr(),
            ))?;
            check_status(set_current(null_mut()))?;
            Ok(Self {
                launch: *library.get("cuLaunchKernel")?,
                synchronize: *library.get("cuStreamSynchronize")?,
                unload: *library.get("cuModuleUnload")?,
                set_current,
                module,
                function,
                stream,
                buffer,
                _library: library,
            })
        }
    }

    /// Launches and waits, `count` times, with the context current throughout.
    pub fn run(&self, count: u64) -> Result<()> {
        let (stream, mut address) = (self.stream.handle(), self.buffer.address());
        // SAFETY: `self` keeps the module, stream and buffer alive, and the kernel accesses only
        // the buffer, as `new` requires.
        unsafe {
            check_status((self.set_current)(self.stream.device().context()))?;
            for mut launch_number in 1..=count {
                let mut arguments = [&raw mut address, &raw mut launch_number];
                check_status((self.launch)(
                    self.function,
                    1,
                    1,
                    1,
                    1,
                    1,
                    1,
                    0,
                    stream,
                    arguments.as_mut_ptr(),
                    null_mut(),
                ))?;
                check_status((self.synchronize)(stream))?;
            }
            check_status((self.set_current)(null_mut()))
        }
    }
}

impl Drop for DriverLauncher<'_> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the module, and `run` synchronized every launch.
        unsafe {
            (self.set_current)(self.stream.device().context());
            (self.unload)(self.module);
            (self.set_current)(null_mut());
        }
    }
}

fn check_status(status: i32) -> Result<()> {
    ensure!(status == 0, "the CUDA driver returned error {status}");
    Ok(())
}
