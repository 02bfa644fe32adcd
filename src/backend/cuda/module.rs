//! Compiles, links and loads device code.

use std::ffi::{CString, c_int, c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::api::{Api, Status, decode_c_string};
use super::context::{Context, Handle};
use super::sys::*;
use crate::backend::{Kernel, Module};
use crate::error::require;
use crate::{Error, Result};

/// The JIT options that capture the compiler's error log. The driver keeps pointers to `log` and
/// `values` for the lifetime of a link.
struct JitOptions {
    log: Vec<u8>,
    options: [CUjit_option; 2],
    values: [*mut c_void; 2],
}

impl JitOptions {
    const COUNT: c_uint = 2;

    fn new() -> Self {
        let mut log = vec![0_u8; 16 << 10];
        Self {
            options: [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES],
            values: [log.as_mut_ptr().cast(), without_provenance_mut(log.len())],
            log,
        }
    }

    fn check(&self, status: Status, context: &Context) -> Result<()> {
        let Err(error) = status.check() else {
            return Ok(());
        };
        let (log, info) = (decode_c_string(&self.log), &context.gpu.info);
        let (major, minor) = info.driver_version;
        Err(match (status.code, error) {
            (_, error @ Error::Faulted(_)) => error,
            (CUDA_ERROR_UNSUPPORTED_PTX_VERSION, _) => Error::Image(format!(
                "the PTX is newer than the driver, which has CUDA {major}.{minor}: {}",
                log.replace('\n', "; ")
            )),
            _ if !log.is_empty() => Error::Link { log },
            (CUDA_ERROR_INVALID_PTX, _) => Error::Link {
                log: status.get_error_string(),
            },
            (
                CUDA_ERROR_INVALID_IMAGE | CUDA_ERROR_NO_BINARY_FOR_GPU | CUDA_ERROR_INVALID_SOURCE,
                _,
            ) => Error::Image(format!(
                "{} ({}, CUDA {major}.{minor}) cannot load the image: {}",
                info.name,
                info.target,
                status.get_error_string()
            )),
            (_, error) => error,
        })
    }
}

/// A link in progress, which owns the linked image.
struct Link<'a>(&'a Api, CUlinkState);

impl Drop for Link<'_> {
    fn drop(&mut self) {
        // SAFETY: the link state is destroyed only here, and its image is no longer in use.
        unsafe { self.0.cuLinkDestroy(self.1) }.log_failure();
    }
}

struct LoadedModule {
    context: Arc<Context>,
    handle: Handle,
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        // SAFETY: the module is unloaded only here. Each kernel holds an `Arc` to it, so none is
        // left.
        self.context
            .release_blocking(|api| unsafe { api.cuModuleUnload(self.handle.0) }.log_failure());
    }
}

pub(super) struct CudaModule(Arc<LoadedModule>);

impl CudaModule {
    /// # Safety
    /// `image` is well formed: the driver does not validate the sizes inside it.
    pub unsafe fn from_image(context: &Arc<Context>, image: &[u8]) -> Result<Self> {
        // The copy is aligned for ELF headers, and NUL-terminated for PTX.
        let mut copy = vec![0_u64; image.len() / 8 + 1];
        // SAFETY: `copy` is longer than `image`, which is well formed as `# Safety` requires.
        unsafe {
            image
                .as_ptr()
                .copy_to_nonoverlapping(copy.as_mut_ptr().cast(), image.len());
            Self::load(context, copy.as_ptr().cast())
        }
    }

    pub fn link(context: &Arc<Context>, texts: &[&str]) -> Result<Self> {
        let api = context.enter()?;
        let (mut jit_options, mut state) = (JitOptions::new(), null_mut());
        let (options, values) = (
            jit_options.options.as_mut_ptr(),
            jit_options.values.as_mut_ptr(),
        );
        // SAFETY: `jit_options` is not moved, and outlives the link.
        unsafe { api.cuLinkCreate_v2(JitOptions::COUNT, options, values, &mut state) }.check()?;
        let link = Link(&api, state);
        for (index, text) in texts.iter().enumerate() {
            let name = format!("input {index}\0");
            let mut text = [text.as_bytes(), b"\0"].concat();
            // SAFETY: both strings are NUL-terminated, and the driver retains neither.
            let status = unsafe {
                api.cuLinkAddData_v2(
                    link.1,
                    CU_JIT_INPUT_PTX,
                    text.as_mut_ptr().cast(),
                    text.len(),
                    name.as_ptr().cast(),
                    0,
                    null_mut(),
                    null_mut(),
                )
            };
            jit_options.check(status, context)?;
        }
        let mut image = null_mut();
        // SAFETY: the driver produced `image`, which is valid until `link` is dropped.
        unsafe {
            jit_options.check(api.cuLinkComplete(link.1, &mut image, &mut 0), context)?;
            Self::load(context, image)
        }
    }

    /// # Safety
    /// `image` points to a well-formed image or to NUL-terminated PTX.
    unsafe fn load(context: &Arc<Context>, image: *const c_void) -> Result<Self> {
        let (mut jit_options, mut handle) = (JitOptions::new(), null_mut());
        context.call_blocking(|api| {
            let (options, values) = (
                jit_options.options.as_mut_ptr(),
                jit_options.values.as_mut_ptr(),
            );
            // SAFETY: `image` is well formed, as `# Safety` requires, and `jit_options` outlives
            // the call.
            let status = unsafe {
                api.cuModuleLoadDataEx(&mut handle, image, JitOptions::COUNT, options, values)
            };
            jit_options.check(status, context)
        })?;
        Ok(Self(Arc::new(LoadedModule {
            context: Arc::clone(context),
            handle: Handle(handle),
        })))
    }

    /// Runs a symbol lookup. With lazy loading it loads the symbol, which waits for every kernel.
    fn find_symbol(
        &self,
        kind: &str,
        name: &str,
        look_up: impl FnOnce(&Api, &CString) -> Status,
    ) -> Result<()> {
        let not_found = || Error::NotFound(format!("the module has no {kind} named {name:?}"));
        let symbol = CString::new(name).map_err(|_| not_found())?;
        self.0
            .context
            .call_blocking(|api| match look_up(api, &symbol) {
                status if status.code == CUDA_ERROR_NOT_FOUND => Err(not_found()),
                status => status.check(),
            })
    }
}

impl Module for CudaModule {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        let mut function = null_mut();
        // SAFETY: `function` is a valid output pointer, the module is loaded, and `name` is
        // NUL-terminated.
        self.find_symbol("kernel", name, |api, name| unsafe {
            let status = api.cuModuleGetFunction(&mut function, self.0.handle.0, name.as_ptr());
            match (status.code, api.cuFuncLoad) {
                (CUDA_SUCCESS, Some(_)) => api.cuFuncLoad(function),
                _ => status,
            }
        })?;
        let api = self.0.context.enter()?;
        let get_attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `value` is a valid output pointer, and `function` belongs to the loaded
            // module.
            unsafe { api.cuFuncGetAttribute(&mut value, attribute, function) }.check()?;
            Ok::<_, Error>(value.unsigned_abs())
        };
        let static_shared_bytes = get_attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let (default_bytes, max_bytes) = self.0.context.gpu.features.shared_bytes;
        Ok(Box::new(CudaKernel {
            module: Arc::clone(&self.0),
            function: Handle(function),
            max_threads: get_attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            shared_bytes_limit: AtomicU32::new(default_bytes.saturating_sub(static_shared_bytes)),
            max_shared_bytes: max_bytes.saturating_sub(static_shared_bytes),
        }))
    }

    fn global(&self, name: &str) -> Result<(u64, usize)> {
        let (mut address, mut size) = (0, 0);
        // SAFETY: both output pointers are valid, the module is loaded, and `name` is
        // NUL-terminated.
        self.find_symbol("global", name, |api, name| unsafe {
            api.cuModuleGetGlobal_v2(&mut address, &mut size, self.0.handle.0, name.as_ptr())
        })?;
        Ok((address, size))
    }
}

pub(super) struct CudaKernel {
    module: Arc<LoadedModule>,
    pub function: Handle,
    max_threads: u32,
    /// The current limit on dynamic shared memory for a launch.
    shared_bytes_limit: AtomicU32,
    /// The limit after opting in with `cuFuncSetAttribute`.
    max_shared_bytes: u32,
}

impl CudaKernel {
    #[inline]
    pub fn raise_shared_memory_limit(&self, bytes: u32) -> Result<()> {
        if bytes <= self.shared_bytes_limit.load(Ordering::Acquire) {
            return Ok(());
        }
        let max_bytes = self.max_shared_bytes;
        require!(
            bytes <= max_bytes,
            "shared_bytes={bytes} exceeds the kernel's limit of {max_bytes} bytes of dynamic shared memory"
        );
        // Always set the maximum, so that concurrent callers cannot lower each other's limit.
        let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let api = self.module.context.enter()?;
        // SAFETY: `self.module` keeps the function loaded.
        unsafe { api.cuFuncSetAttribute(self.function.0, attribute, max_bytes as c_int) }
            .check()?;
        self.shared_bytes_limit.store(max_bytes, Ordering::Release);
        Ok(())
    }
}

impl Kernel for CudaKernel {
    fn max_threads(&self) -> u32 {
        self.max_threads
    }
}
