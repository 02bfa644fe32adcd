//! Maps GPU memory into the CPU's address space, using the first method that works.

mod dma_buf;
mod gdrcopy;
mod vulkan;

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::attributes::Features;
use super::context::{Context, Gpu};
use super::device_memory::DeviceMemory;
use super::stream::CudaStream;
use crate::backend::{Memory, Priority, Source, Stream};
use crate::sys::Mutex;
use crate::{Error, Result};

pub(super) const REMEDY: &str = "install the Vulkan loader (libvulkan1 and libegl1) with NVIDIA's \
    Vulkan driver, or GDRCopy, or a driver with CUDA 13.3 or newer";

/// A CPU mapping of one whole allocation, which is unmapped when dropped.
pub(super) trait Mapping: Send {
    fn start(&self) -> *mut u8;
}

trait MappingMethod: Send + Sync {
    fn map(self: Arc<Self>, memory: &DeviceMemory) -> Result<Box<dyn Mapping>>;
}

/// Initializes a mapping method, or returns the reason why it is unavailable.
type LoadMethod = fn(&Gpu) -> Result<Arc<dyn MappingMethod>, String>;

const METHODS: [(&str, LoadMethod); 3] = [
    ("dma-buf", dma_buf::load),
    ("GDRCopy", gdrcopy::load),
    ("Vulkan", vulkan::load),
];

/// Whether any method is installed. None is initialized, because that is too slow for a probe.
pub(super) fn is_installed(features: Features) -> bool {
    features.dma_buf_mmap || gdrcopy::is_installed() || (features.share && vulkan::is_installed())
}

#[derive(Default)]
enum MethodState {
    #[default]
    NotLoaded,
    Loaded(Arc<dyn MappingMethod>),
    Verified(Arc<dyn MappingMethod>),
    Unusable(String),
}

impl MethodState {
    fn get_or_load(
        &mut self,
        load: LoadMethod,
        context: &Arc<Context>,
    ) -> Result<Arc<dyn MappingMethod>> {
        loop {
            *self = match self {
                Self::NotLoaded => load(&context.gpu).map_or_else(Self::Unusable, Self::Loaded),
                // If the verification cannot run, for example with no free memory, the next call
                // retries it.
                Self::Loaded(method) if verify_mapping(method, context)? => {
                    Self::Verified(method.clone())
                }
                Self::Loaded(_) => {
                    Self::Unusable("writes through the mapping are not visible to the GPU".into())
                }
                Self::Verified(method) => return Ok(method.clone()),
                Self::Unusable(reason) => return Err(Error::Unsupported(reason.clone())),
            };
        }
    }
}

/// The state of each mapping method on one GPU.
#[derive(Default)]
pub(super) struct MappingMethods([Mutex<MethodState>; METHODS.len()]);

impl MappingMethods {
    pub fn map(&self, memory: &DeviceMemory) -> Result<Box<dyn Mapping>> {
        let (mut reasons, mut failure) = (Vec::new(), None);
        for (state, (name, load)) in self.0.iter().zip(METHODS) {
            let method = state.lock().get_or_load(load, &memory.context);
            match method.and_then(|method| method.map(memory)) {
                Ok(mapping) => {
                    tracing::debug!(method = name, size = memory.size, "mapped GPU memory");
                    return Ok(mapping);
                }
                Err(Error::Unsupported(reason)) => reasons.push(format!("{name}: {reason}")),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| {
            let reasons = reasons.join("; ");
            let remedy = match memory.as_virtual_memory() {
                Some(_) => REMEDY,
                None => "install GDRCopy, or use a pooled or dedicated buffer",
            };
            Error::Unsupported(format!(
                "the CPU cannot map this GPU memory ({reasons}): {remedy}"
            ))
        }))
    }
}

/// Writes scratch memory through a mapping, and checks that the driver reads back the same value.
fn verify_mapping(method: &Arc<dyn MappingMethod>, context: &Arc<Context>) -> Result<bool> {
    const PATTERN: u64 = u64::from_le_bytes(*b"cpu->gpu");
    let scratch = DeviceMemory::allocate(
        context,
        Source::Arena,
        super::get_arena_granularity(context)?,
    )?;
    let stream = CudaStream::new(context, Priority::Normal)?;
    let mapping = method.clone().map(&scratch)?;
    let offset = scratch.size - size_of::<u64>();
    let address = scratch.address() + offset as u64;
    let mut actual = 0_u64;
    // SAFETY: the word lies in `scratch`, which we own exclusively and `mapping` covers. A copy to
    // pageable memory such as `actual` is complete when the call returns.
    unsafe {
        // An earlier verification may have left the pattern here.
        stream.fill(address, 0, size_of::<u64>())?;
        stream.synchronize()?;
        let word = mapping.start().add(offset).cast::<u64>();
        word.write_volatile(PATTERN);
        // The fence drains the CPU's write-combining buffers, and the read flushes posted PCIe
        // writes.
        fence(Ordering::SeqCst);
        word.read_volatile();
        stream.copy((&raw mut actual) as u64, address, size_of::<u64>())?;
    }
    stream.synchronize()?;
    Ok(actual == PATTERN)
}

/// Returns the error for a mapping that does not fit in the free part of the GPU's BAR.
fn make_bar_exhausted_error(memory: &DeviceMemory, cause: impl std::fmt::Display) -> Error {
    Error::OutOfMemory {
        requested: memory.size,
        cause: format!(
            "the GPU's BAR has no space for the mapping ({cause}): map less, or enable Resizable BAR"
        ),
    }
}
