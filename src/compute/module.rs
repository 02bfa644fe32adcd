//! Loaded modules, and the lookup of their kernels and global variables.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, mem};

use super::composite_module::CompositeModule;
use super::{Kernel, Place};
use crate::backend::{self, Code};
use crate::memory::Block;
use crate::sys::Mutex;
use crate::{Device, Result, image};

/// Code loaded on a device, like a `CUmodule`. Clones, kernels, globals and queued work keep it
/// loaded.
///
/// ```
/// use gpudev::{Device, Error, Grid, Module, Selector};
///
/// const PTX: &str = "
///     .version 7.0
///     .target sm_70
///     .address_size 64
///     .visible .entry empty() { ret; }";
///
/// fn launch_empty_kernel(device: &Device) -> gpudev::Result<()> {
///     // SAFETY: the image is valid PTX.
///     let module = unsafe { Module::load(device, PTX.as_bytes()) }?;
///     let stream = device.stream()?;
///     // SAFETY: the kernel accesses no memory.
///     unsafe { stream.launch(&module.kernel("empty")?, Grid::linear(1, 1), &[]) }?;
///     stream.synchronize()
/// }
///
/// // PTX needs an NVIDIA GPU. On the CPU device, use `Kernel::from_fn`.
/// let result = launch_empty_kernel(&Device::open(Selector::Cpu)?);
/// assert!(matches!(result, Err(Error::Image(_))));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Module {
    code: Arc<LoadedModule>,
    device: Device,
}

/// It holds no `Device`, so the device can cache it without a reference cycle.
pub(super) struct LoadedModule {
    /// Taken on drop.
    module: Option<Box<dyn backend::Module>>,
    /// Retained here, so that dropping a `Kernel` never unloads the module directly.
    kernels: Mutex<BTreeMap<String, Arc<dyn backend::Kernel>>>,
    kernel_metadata: Vec<image::Kernel>,
    /// A small allocation that provides access to the device's quarantine. It is `None` for a
    /// closure, which is dropped immediately: one that owns a buffer would keep the quarantine alive.
    quarantine_handle: Option<Block>,
}

impl Module {
    /// Loads the image in `file` that best matches the device. `file` is PTX, a cubin, a fatbin,
    /// an AMD code object or an offload bundle. Of concatenated fatbins or bundles, the best image
    /// of each is loaded. If no image is compatible, the error names the targets of the file and
    /// of the device.
    ///
    /// # Safety
    /// `file` comes from a trusted source, because drivers do not fully validate images.
    pub unsafe fn load(device: &Device, file: &[u8]) -> Result<Self> {
        let images = image::read(file)?;
        let selected = image::select_per_container(&images, device.info())?;
        let codes = selected.iter().map(|image| Code::Image(&image.code));
        let kernel_metadata = selected.iter().flat_map(|image| image.kernels.clone());
        // SAFETY: the images are part of `file`, which `# Safety` requires to be trusted.
        unsafe { Self::new(device, codes.collect(), kernel_metadata.collect()) }
    }

    /// # Safety
    /// As for [`load`](Self::load).
    pub(super) unsafe fn new(
        device: &Device,
        codes: Vec<Code<'_>>,
        kernel_metadata: Vec<image::Kernel>,
    ) -> Result<Self> {
        let quarantine_handle = match codes[..] {
            [Code::Host(_)] => None,
            _ => Some(device.alloc_host(1)?.block().clone()),
        };
        // SAFETY: `codes` are trusted, as `# Safety` requires.
        let load_module = |code| unsafe { device.backend()?.load_module(code) };
        let modules = codes.into_iter().map(load_module).collect::<Result<_>>()?;
        let code = Arc::new(LoadedModule {
            quarantine_handle,
            module: Some(Box::new(CompositeModule(modules))),
            kernels: Mutex::default(),
            kernel_metadata,
        });
        let device = device.clone();
        Ok(Self { code, device })
    }

    /// Loads built-in code once per device, because loading and unloading wait for all kernels.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    pub(crate) unsafe fn load_cached(device: &Device, ptx: &'static str) -> Result<Self> {
        let mut modules = device.compute_resources()?.module_cache.lock();
        if let Some(code) = modules.get(ptx).cloned() {
            let device = device.clone();
            return Ok(Self { code, device });
        }
        // SAFETY: `ptx` is trusted, as `# Safety` requires.
        let module = unsafe { Self::load(device, ptx.as_bytes()) }?;
        modules.insert(ptx, module.code.clone());
        Ok(module)
    }

    /// The device that it is loaded on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    fn get_backend_module(&self) -> Result<&dyn backend::Module> {
        self.device().check_process()?;
        let module = self.code.module.as_deref();
        module.ok_or_else(|| backend::unsupported("an unloaded module"))
    }

    /// Looks up a kernel. `name` is mangled unless the kernel is declared `extern "C"`.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let module = self.get_backend_module()?;
        let mut kernels = self.code.kernels.lock();
        let kernel = match kernels.get(name) {
            Some(kernel) => kernel.clone(),
            None => module.kernel(name)?.into(),
        };
        kernels.insert(name.into(), kernel.clone());
        let kernel_metadata = self
            .code
            .kernel_metadata
            .iter()
            .find(|kernel| kernel.name == name);
        let sizes = kernel_metadata.map(image::Kernel::argument_sizes);
        Kernel::new(kernel, name, sizes, self.clone())
    }

    /// Looks up a `__device__` or `__constant__` variable.
    pub fn global(&self, name: &str) -> Result<Global> {
        let (address, size) = self.get_backend_module()?.global(name)?;
        Ok(Global {
            address,
            size,
            context: self.device().owner()?.context,
            _module: self.clone(),
        })
    }
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        let code = (mem::take(self.kernels.get_mut()), self.module.take());
        if let Some(handle) = &self.quarantine_handle {
            handle.drop_when_idle(code);
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(self.device()).finish()
    }
}

/// A global variable of a [`Module`]. A reference to it converts to a [`Place`] for copies, and is
/// a valid kernel argument.
#[derive(Clone, Debug)]
pub struct Global {
    address: u64,
    size: usize,
    context: usize,
    _module: Module,
}

impl Global {
    /// The device address of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl<'a> From<&'a Global> for Place<'a> {
    fn from(global: &'a Global) -> Self {
        Self::in_context(global.context, global.address, global.size)
    }
}
