//! The kernels that gathers and scatters queue on the user's stream.
#![allow(unsafe_code)]

use bytemuck::Pod;
use gpudev_kernel::batch::{
    FinalizeParams, ScatterParams, finalize_batch, scatter, wait_for_batch,
};

use crate::memory::Block;
use crate::probe::Capabilities;
use crate::{Device, Error, Grid, Kernel, Module, Result, Stream};

const PTX: &str = include_str!("ptx/batch.ptx");

/// A kernel with one argument, whose work is distributed over its warps.
pub(super) struct WarpKernel {
    kernel: Kernel,
    warp_size: u32,
    warps_per_block: u32,
    max_blocks: u32,
}

impl WarpKernel {
    /// Loads the kernels that wait for a batch and finalize it.
    pub fn for_gather(device: &Device) -> Result<[Self; 2]> {
        let module = load_module(device)?;
        // SAFETY: `launch` requires valid addresses in `params`, and launches in batch order.
        let wait = |params: &FinalizeParams, _| unsafe { wait_for_batch(params) };
        // SAFETY: `launch` requires valid addresses in `params`, and one launch after the wait.
        let finalize = |params: &FinalizeParams, warp| unsafe { finalize_batch(params, warp) };
        Ok([
            Self::new(device, module.as_ref(), "gpudev_wait_for_batch", wait)?,
            Self::new(device, module.as_ref(), "gpudev_finalize_batch", finalize)?,
        ])
    }

    pub fn for_scatter(device: &Device) -> Result<Self> {
        // SAFETY: `launch` requires valid addresses in `params`, and exclusive access to the packets.
        let on_host = |params: &ScatterParams, warp| unsafe { scatter(params, warp) };
        Self::new(
            device,
            load_module(device)?.as_ref(),
            "gpudev_scatter",
            on_host,
        )
    }

    fn new<T: Pod>(
        device: &Device,
        module: Option<&Module>,
        name: &str,
        on_host: fn(&T, u64),
    ) -> Result<Self> {
        let warp_size = device.backend()?.execution_model().warp_size;
        if let Some(module) = module {
            return Ok(Self {
                kernel: module.kernel(name)?,
                warp_size,
                warps_per_block: 4,
                max_blocks: 4 * device.info().processors.max(1),
            });
        }
        let run = move |block: u32, arguments: &[Vec<u8>]| {
            let argument = bytemuck::pod_read_unaligned(&arguments[0]);
            on_host(&argument, block.into());
        };
        Ok(Self {
            kernel: Kernel::from_fn(device, run)?,
            warp_size,
            warps_per_block: 1,
            max_blocks: 1,
        })
    }

    /// Returns the number of warps to launch for `item_count` work items.
    pub fn choose_warp_count(&self, item_count: usize) -> u64 {
        let blocks = (item_count as u64).div_ceil(self.warps_per_block.into());
        blocks.clamp(1, self.max_blocks.into()) * u64::from(self.warps_per_block)
    }

    /// # Safety
    /// `argument` has this kernel's argument type, and meets the safety requirements of its function
    /// in `gpudev_kernel` while `blocks` are retained. `warp_count` is a result of
    /// [`choose_warp_count`](Self::choose_warp_count).
    pub unsafe fn launch<'a>(
        &self,
        stream: &Stream,
        warp_count: u64,
        argument: &impl Pod,
        blocks: impl IntoIterator<Item = &'a Block>,
    ) -> Result<()> {
        let warps_per_block = self.warps_per_block;
        let grid = Grid::linear(
            warp_count as u32 / warps_per_block,
            warps_per_block * self.warp_size,
        );
        // SAFETY: `argument` is valid while `blocks` are retained, which `enqueue` does below.
        let launched =
            unsafe { stream.launch(&self.kernel, grid, &[&bytemuck::bytes_of(argument)]) };
        stream.enqueue(blocks, |_| launched)
    }
}

/// Loads the PTX. Returns `None` on a device that runs host code.
fn load_module(device: &Device) -> Result<Option<Module>> {
    let info = device.info();
    if device.backend()?.execution_model().runs_host_code {
        Ok(None)
    } else if info.capabilities.contains(Capabilities::RINGS) {
        // SAFETY: `PTX` is compiled from `kernel/entries/batch.rs`, and is a well-formed image.
        unsafe { Module::load_cached(device, PTX) }.map(Some)
    } else {
        Err(Error::Unsupported(format!(
            "gather and scatter need packet rings, which are unsupported on {}",
            info.name
        )))
    }
}
