//! Maps GPU memory with GDRCopy 2, which requires the kernel module `gdrdrv`. Not run on hardware.

use std::ffi::{c_int, c_ulong, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use libloading::Library;

use super::{DeviceMemory, Gpu, Mapping, MappingMethod, make_bar_exhausted_error};
use crate::backend::Memory;
use crate::backend::cuda::api::open_library;
use crate::backend::cuda::context::Handle;
use crate::sys::Mutex;
use crate::{Error, Result};

const LIBRARY: &str = "libgdrapi.so.2";

type Gdr = *mut c_void;

/// `gdr_mh_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Pin(c_ulong);

struct GdrCopy {
    /// Locked because the library keeps its pins in an unsynchronized list.
    gdr: Mutex<Handle>,
    close: unsafe extern "C" fn(Gdr) -> c_int,
    pin: unsafe extern "C" fn(Gdr, c_ulong, usize, u64, u32, *mut Pin) -> c_int,
    unpin: unsafe extern "C" fn(Gdr, Pin) -> c_int,
    map: unsafe extern "C" fn(Gdr, Pin, *mut *mut c_void, usize) -> c_int,
    unmap: unsafe extern "C" fn(Gdr, Pin, *mut c_void, usize) -> c_int,
    _library: Library,
}

impl GdrCopy {
    fn open() -> Result<Self, String> {
        /// # Safety
        /// `T` is the function's type in `gdrapi.h`.
        unsafe fn resolve_symbol<T: Copy>(library: &Library, name: &str) -> Result<T, String> {
            // SAFETY: `T` is the symbol's type, as `# Safety` requires.
            let found = unsafe { library.get::<T>(name) };
            found
                .map(|f| *f)
                .map_err(|_| format!("{LIBRARY} does not export {name}"))
        }
        let library = open_library(LIBRARY)?;
        // SAFETY: the types are those of `gdrapi.h`, and `_library` keeps the symbols loaded.
        unsafe {
            let open: unsafe extern "C" fn() -> Gdr = resolve_symbol(&library, "gdr_open")?;
            let mut opened = Self {
                gdr: Mutex::new(Handle(null_mut())),
                close: resolve_symbol(&library, "gdr_close")?,
                pin: resolve_symbol(&library, "gdr_pin_buffer")?,
                unpin: resolve_symbol(&library, "gdr_unpin_buffer")?,
                map: resolve_symbol(&library, "gdr_map")?,
                unmap: resolve_symbol(&library, "gdr_unmap")?,
                _library: library,
            };
            opened.gdr.get_mut().0 = open();
            if opened.gdr.get_mut().0.is_null() {
                return Err("cannot open /dev/gdrdrv".into());
            }
            Ok(opened)
        }
    }
}

impl Drop for GdrCopy {
    fn drop(&mut self) {
        let gdr = self.gdr.get_mut().0;
        if !gdr.is_null() {
            // SAFETY: `gdr` is open. Each mapping holds an `Arc` to `self`, so none is left.
            unsafe { (self.close)(gdr) };
        }
    }
}

pub(super) fn is_installed() -> bool {
    GdrCopy::open().is_ok()
}

pub(super) fn load(_: &Gpu) -> Result<Arc<dyn MappingMethod>, String> {
    Ok(Arc::new(GdrCopy::open()?))
}

impl MappingMethod for GdrCopy {
    fn map(self: Arc<Self>, memory: &DeviceMemory) -> Result<Box<dyn Mapping>> {
        // The library returns an `errno`.
        let describe_failure = |call, errno| {
            let cause = format!("{call} failed: {}", io::Error::from_raw_os_error(errno));
            match errno {
                libc::ENOMEM => make_bar_exhausted_error(memory, cause),
                _ => Error::Unsupported(cause),
            }
        };
        let (mut pin, mut start, size) = (Pin(0), null_mut(), memory.size);
        let gdr = self.gdr.lock();
        // SAFETY: the range is whole GPU pages of a live allocation, which outlives the mapping.
        unsafe {
            match (self.pin)(gdr.0, memory.address() as c_ulong, size, 0, 0, &mut pin) {
                0 => {}
                errno => return Err(describe_failure("gdr_pin_buffer", errno)),
            }
            match (self.map)(gdr.0, pin, &mut start, size) {
                0 => {}
                errno => {
                    (self.unpin)(gdr.0, pin);
                    return Err(describe_failure("gdr_map", errno));
                }
            }
        }
        drop(gdr);
        Ok(Box::new(GdrMapping {
            library: self,
            pin,
            start: Handle(start),
            size,
        }))
    }
}

struct GdrMapping {
    library: Arc<GdrCopy>,
    pin: Pin,
    start: Handle,
    size: usize,
}

impl Mapping for GdrMapping {
    fn start(&self) -> *mut u8 {
        self.start.0.cast()
    }
}

impl Drop for GdrMapping {
    fn drop(&mut self) {
        let gdr = self.library.gdr.lock();
        // SAFETY: `pin` and `start` came from `map`, and are released only here, in reverse order.
        unsafe {
            (self.library.unmap)(gdr.0, self.pin, self.start.0, self.size);
            (self.library.unpin)(gdr.0, self.pin);
        }
    }
}
