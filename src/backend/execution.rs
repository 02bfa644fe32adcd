//! How a device runs kernels. Layers above the backends use this instead of the backend's kind.

/// The properties of a device that decide which code is loaded and how launches are sized.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExecutionModel {
    /// Whether kernels are host closures ([`Code::Host`](super::Code::Host)) and not GPU images.
    pub runs_host_code: bool,
    /// Whether the device's accesses to host memory cross PCIe.
    pub is_behind_pcie: bool,
    /// Whether streams share a few hardware queues, each of which a persistent kernel blocks.
    pub has_hardware_queues: bool,
    /// The number of threads that the library's kernels treat as one warp.
    pub warp_size: u32,
    /// The preferred maximum number of warps in a block of a persistent kernel.
    pub max_warps_per_block: u32,
    /// The number of blocks that the persistent kernels of all rings share. Each ring gets at
    /// least one warp regardless.
    pub max_persistent_blocks: u32,
    /// The number of blocks that are guaranteed to run concurrently.
    pub max_concurrent_blocks: u32,
}

impl ExecutionModel {
    pub fn for_gpu(sm_count: u32) -> Self {
        Self {
            runs_host_code: false,
            is_behind_pcie: true,
            has_hardware_queues: true,
            warp_size: 32,
            // Large blocks leave the most SMs entirely free for other kernels.
            max_warps_per_block: 16,
            // Half of the GPU always stays available to the application.
            max_persistent_blocks: sm_count / 2,
            max_concurrent_blocks: sm_count,
        }
    }

    /// Each block is one host thread, and up to `max_thread_count` run at once.
    pub fn for_cpu(max_thread_count: u32) -> Self {
        Self {
            runs_host_code: true,
            is_behind_pcie: false,
            has_hardware_queues: false,
            warp_size: 1,
            max_warps_per_block: 1,
            max_persistent_blocks: 1,
            max_concurrent_blocks: max_thread_count,
        }
    }
}
