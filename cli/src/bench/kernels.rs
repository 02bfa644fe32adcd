//! Loads the kernels of `kernels_entry.rs`.

use anyhow::Result;
use gpudev::compute::{Kernel, Module};
use gpudev::probe::{BackendKind, Capabilities};

use super::figure::Bench;

/// Loads `kernel` for the figure `name`. Returns `None` if the figure is deselected or skipped.
#[allow(unsafe_code)]
pub fn load_kernel(
    bench: &mut Bench,
    name: &str,
    kernel: &str,
    required: Capabilities,
) -> Result<Option<Kernel>> {
    if !bench.should_run(name, required)? {
        return Ok(None);
    }
    if bench.device.info().backend != BackendKind::Cuda {
        return bench
            .skip(name, "its kernel is for NVIDIA GPUs")
            .map(|()| None);
    }
    // SAFETY: `kernels.ptx` is valid compiler output, generated from `kernels_entry.rs`.
    Ok(Some(
        unsafe { Module::load(&bench.device, include_bytes!("kernels.ptx")) }?.kernel(kernel)?,
    ))
}
