//! The handle to an open device.

mod events;
mod id;
mod selector;

use std::any::Any;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::{fmt, mem};

pub use events::{DeviceEvent, Subscription, subscribe};
pub use id::DeviceId;
pub use selector::Selector;

use self::events::notify_subscribers;
use self::selector::find_device;
use crate::Result;
use crate::backend::{self, Backend};
use crate::probe::DeviceInfo;
use crate::sys::{PerProcess, Process};

/// An open GPU, or the CPU device. Clones are handles to the same device, which closes when the
/// last handle is dropped. Buffers stay valid after that.
///
/// ```
/// use gpudev::{Device, Selector};
///
/// let device = Device::open(Selector::Cpu)?;
/// let buffer = device.alloc(4)?;
/// device.write(&buffer, b"ping")?;
/// let mut bytes = [0; 4];
/// device.read(&buffer, &mut bytes)?;
/// assert_eq!(&bytes, b"ping");
/// # Ok::<(), gpudev::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<DeviceState>);

/// The higher layers that keep per-device state, in the order in which that state is dropped.
#[derive(Clone, Copy)]
pub(crate) enum Layer {
    Rings,
    Compute,
    Memory,
}

struct DeviceState {
    id: DeviceId,
    process: Process,
    layers: [OnceLock<Box<dyn Any + Send + Sync>>; Layer::Memory as usize + 1],
    backend: Arc<dyn Backend>,
    parent: Option<Device>,
}

static OPEN_DEVICES: PerProcess<Vec<Weak<DeviceState>>> = PerProcess::new();

impl Device {
    /// Opens a device, or returns another handle if this process has already opened it.
    pub fn open(selector: Selector) -> Result<Self> {
        let info = find_device(selector)?;
        // Declared first to be dropped last: closing a device calls subscribers.
        let mut devices = Vec::new();
        let (device, is_new) = OPEN_DEVICES.with(|open| -> Result<_> {
            open.retain(|device| device.strong_count() > 0);
            devices.extend(open.iter().filter_map(Weak::upgrade).map(Self));
            let is_same = |device: &&Self| {
                device.0.process.is_current()
                    && (device.info().backend, device.info().ordinal)
                        == (info.backend, info.ordinal)
            };
            if let Some(device) = devices.iter().find(is_same) {
                return Ok((device.clone(), false));
            }
            let driver = backend::DRIVERS
                .iter()
                .find(|driver| driver.kind == info.backend);
            let device = Self::new(
                driver.map_or(backend::cpu::open as fn(_) -> _, |driver| driver.open)(info)?,
                None,
            );
            open.push(Arc::downgrade(&device.0));
            Ok((device, true))
        })?;
        Ok(if is_new {
            device.notify_opened()
        } else {
            device
        })
    }

    /// Creates a child device, which has its own memory, statistics and rings, in the same context.
    pub fn child(&self) -> Result<Self> {
        Ok(Self::new(self.backend()?.clone(), Some(self.clone())).notify_opened())
    }

    /// Creates a [child](Self::child) that uses the caller's context, such as a `CUcontext`.
    ///
    /// # Safety
    /// `context` is a context on this GPU that outlives the child and all objects created from it.
    #[allow(unsafe_code)]
    pub unsafe fn child_in_context(&self, context: *mut c_void) -> Result<Self> {
        // SAFETY: `context` belongs to this GPU and outlives the child, as `# Safety` requires.
        let backend = unsafe { self.backend()?.create_child(context) }?;
        Ok(Self::new(backend, Some(self.clone())).notify_opened())
    }

    fn new(backend: Arc<dyn Backend>, parent: Option<Self>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = DeviceId(NEXT_ID.fetch_add(1, Relaxed));
        Self(Arc::new(DeviceState {
            id,
            process: Process::current(),
            layers: Default::default(),
            backend,
            parent,
        }))
    }

    fn notify_opened(self) -> Self {
        notify_subscribers(DeviceEvent::New, self.id(), self.info());
        self
    }

    /// The identifier that device events and memory regions refer to.
    pub fn id(&self) -> DeviceId {
        self.0.id
    }

    /// The device's properties and capabilities.
    pub fn info(&self) -> &DeviceInfo {
        self.0.backend.info()
    }

    /// The parent, if this is a child device.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// The driver's context, such as the primary `CUcontext`, or null if the backend has none.
    pub fn context(&self) -> *mut c_void {
        self.0.backend.context()
    }

    /// Returns the number of bytes of device memory that no process has allocated.
    pub fn free_memory(&self) -> Result<u64> {
        self.backend()?.free_memory()
    }

    /// Waits for all work queued so far in the device's context, including other libraries' work.
    /// Rings keep running.
    pub fn synchronize(&self) -> Result<()> {
        self.backend()?.synchronize()
    }

    /// Returns [`Error::Forked`](crate::Error::Forked) in a forked child, where every use of the
    /// device fails.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.0.process.check()
    }

    /// Returns the backend, or an error in a forked child.
    #[inline]
    pub(crate) fn backend(&self) -> Result<&Arc<dyn Backend>> {
        self.check_process().map(|()| &self.0.backend)
    }

    #[inline]
    pub(crate) fn process(&self) -> Process {
        self.0.process
    }

    /// If this is the last handle, drops the state of the layers above memory and returns true.
    pub(crate) fn drop_upper_layers(&mut self) -> bool {
        let unregister_if_last = |open: &mut Vec<Weak<DeviceState>>| {
            let is_last = Arc::strong_count(&self.0) == 1;
            open.retain(|device| !is_last || device.as_ptr() != Arc::as_ptr(&self.0));
            is_last
        };
        if !self.0.process.is_current() || !OPEN_DEVICES.with(unregister_if_last) {
            return false;
        }
        let layers =
            Arc::get_mut(&mut self.0).map(|inner| &mut inner.layers[..Layer::Memory as usize]);
        layers
            .into_iter()
            .flatten()
            .for_each(|layer| drop(layer.take()));
        true
    }

    /// Returns a layer's state, which is created on first use. It must not hold a `Device`, because
    /// that is a reference cycle.
    #[inline]
    pub(crate) fn get_layer<T: Any + Send + Sync>(
        &self,
        layer: Layer,
        new: impl FnOnce(&Arc<dyn Backend>) -> T,
    ) -> Result<&T> {
        let backend = self.backend()?;
        let state: &dyn Any =
            &**self.0.layers[layer as usize].get_or_init(|| Box::new(new(backend)));
        backend::downcast_object(state)
    }
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        let layers = mem::take(&mut self.layers);
        if self.process.is_current() {
            drop(layers);
            notify_subscribers(DeviceEvent::Removed, self.id, self.backend.info());
        } else {
            mem::forget(layers);
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("id", &self.id().0)
            .field("name", &self.info().name)
            .finish()
    }
}
