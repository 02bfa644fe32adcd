//! CUDA contexts, and a guard that makes one current and then restores the thread's state.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;

use super::api::Api;
use super::attributes::{Attributes, Features};
use super::cpu_map::MappingMethods;
use super::sys::*;
use super::virtual_memory::PeerAccess;
use crate::Result;
use crate::backend::Leases;
use crate::backend::info::DeviceInfo;
use crate::error::require;
use crate::sys::Mutex;

/// The state that all contexts of one GPU share. It lives until exit, because initializing Vulkan
/// again for each open would take a third of a second.
pub(super) struct Gpu {
    pub device: CUdevice,
    pub info: DeviceInfo,
    pub features: Features,
    pub leases: Arc<Leases>,
    pub access: Mutex<PeerAccess>,
    pub mapping_methods: MappingMethods,
}

impl Gpu {
    fn get(api: &Api, info: &DeviceInfo) -> Result<Arc<Self>> {
        // A forked child never locks this: `Api::get` has already failed there.
        static GPUS: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
        let device = super::discover::get_device(api, info.ordinal)?;
        let features = Features::new(api, &Attributes(info.attributes.clone()));
        let mut gpus = GPUS.lock();
        let gpu = gpus.entry(info.ordinal).or_insert_with(|| {
            Arc::new(Self {
                device,
                info: info.clone(),
                features,
                leases: Arc::default(),
                access: Mutex::default(),
                mapping_methods: MappingMethods::default(),
            })
        });
        Ok(Arc::clone(gpu))
    }
}

/// A driver handle, which any thread may use.
#[derive(Clone, Copy)]
pub(super) struct Handle(pub *mut std::ffi::c_void);

// SAFETY: driver handles are not bound to a thread, and `Handle` never dereferences the pointer.
unsafe impl Send for Handle {}
// SAFETY: the driver synchronizes access to its objects, and `Handle` has no interior mutability.
unsafe impl Sync for Handle {}

pub(super) struct Context {
    pub api: &'static Api,
    pub gpu: Arc<Gpu>,
    pub handle: Handle,
    is_retained: bool,
}

impl Context {
    pub fn retain_primary(info: &DeviceInfo) -> Result<Arc<Self>> {
        let api = Api::get()?;
        let gpu = Gpu::get(api, info)?;
        let mut handle = null_mut();
        // SAFETY: `handle` is a valid output pointer.
        unsafe { api.cuDevicePrimaryCtxRetain(&mut handle, gpu.device) }.check()?;
        Ok(Arc::new(Self {
            api,
            gpu,
            handle: Handle(handle),
            is_retained: true,
        }))
    }

    /// # Safety
    /// `handle` is a context that outlives the result.
    pub unsafe fn create_child(&self, handle: CUcontext) -> Result<Arc<Self>> {
        require!(!handle.is_null(), "the context is null");
        let child = Self {
            api: self.api,
            gpu: Arc::clone(&self.gpu),
            handle: Handle(handle),
            is_retained: false,
        };
        let mut device = 0;
        // SAFETY: `device` is a valid output pointer.
        unsafe { child.bind()?.cuCtxGetDevice(&mut device) }.check()?;
        require!(
            device == self.gpu.device,
            "the context belongs to CUDA device {device}, not to device {}",
            self.gpu.device
        );
        Ok(Arc::new(child))
    }

    /// Makes the context current. This is sufficient for calls that only enqueue work.
    #[inline]
    pub fn bind(&self) -> Result<ContextGuard> {
        let api = self.api;
        api.process.check()?;
        let mut current = null_mut();
        // SAFETY: `current` is a valid output pointer.
        unsafe { api.cuCtxGetCurrent(&mut current) }.check()?;
        let is_pushed = current != self.handle.0;
        if is_pushed {
            // SAFETY: `self` keeps the context alive, and the guard pops it.
            unsafe { api.cuCtxPushCurrent_v2(self.handle.0) }.check()?;
        }
        Ok(ContextGuard {
            api,
            is_pushed,
            capture_mode: None,
            _not_send: PhantomData,
        })
    }

    /// Makes the context current, and sets this thread's stream capture mode to relaxed. In the
    /// default mode, allocating, querying or waiting while any thread captures a graph fails and
    /// invalidates the capture.
    #[inline]
    pub fn enter(&self) -> Result<ContextGuard> {
        let mut current = self.bind()?;
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is a valid input and output pointer, and the guard restores the mode.
        unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut mode) }.check()?;
        current.capture_mode = Some(mode);
        Ok(current)
    }

    /// Runs driver calls that wait for every kernel, with the persistent kernels preempted.
    pub fn call_blocking<T>(&self, calls: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let api = self.enter()?;
        let _preemption = self.gpu.leases.request_preemption();
        calls(&api)
    }

    /// Runs driver calls that release a resource. Does nothing in a forked child.
    pub fn release(&self, calls: impl FnOnce(&Api)) {
        if self.api.process.is_current() {
            // Most release calls need no current context, so continue if `enter` fails.
            let _current = self.enter();
            calls(self.api);
        }
    }

    /// Like [`Self::release`], for calls that wait for every kernel.
    pub fn release_blocking(&self, calls: impl FnOnce(&Api)) {
        self.release(|api| {
            let _preemption = self.gpu.leases.request_preemption();
            calls(api);
        });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_retained && self.api.process.is_current() {
            // SAFETY: this balances the retain in `retain_primary`. Every object of the context
            // holds an `Arc` to it, so none is left.
            unsafe { self.api.cuDevicePrimaryCtxRelease_v2(self.gpu.device) }.log_failure();
        }
    }
}

/// Gives access to the driver's functions while a context is current. Dropping it restores the
/// thread's context and capture mode.
pub(super) struct ContextGuard {
    api: &'static Api,
    is_pushed: bool,
    capture_mode: Option<CUstreamCaptureMode>,
    _not_send: PhantomData<*const ()>,
}

impl Deref for ContextGuard {
    type Target = Api;

    fn deref(&self) -> &Api {
        self.api
    }
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the guard is `!Send`, so this reverts `enter` and `bind` on the thread that
        // called them.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                self.api
                    .cuThreadExchangeStreamCaptureMode(mode)
                    .log_failure();
            }
            if self.is_pushed {
                self.api.cuCtxPopCurrent_v2(&mut null_mut()).log_failure();
            }
        }
    }
}
