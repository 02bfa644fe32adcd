//! Device attributes, named as in `cuda.h` without `CU_DEVICE_ATTRIBUTE_`.

use super::api::Api;
use super::sys::*;
use crate::Result;

macro_rules! attributes {
    ($($name:ident = $number:literal, $label:literal;)+) => {
        $(pub const $name: Attribute = Attribute { number: $number, label: $label };)+
        pub const ALL: &[Attribute] = &[$($name),+];
    };
}

pub struct Attribute {
    pub number: CUdevice_attribute,
    pub label: &'static str,
}

attributes! {
    MAX_THREADS_PER_BLOCK = 1, "max_threads_per_block";
    MAX_BLOCK_DIM_X = 2, "max_block_dim_x";
    MAX_BLOCK_DIM_Y = 3, "max_block_dim_y";
    MAX_BLOCK_DIM_Z = 4, "max_block_dim_z";
    MAX_GRID_DIM_X = 5, "max_grid_dim_x";
    MAX_GRID_DIM_Y = 6, "max_grid_dim_y";
    MAX_GRID_DIM_Z = 7, "max_grid_dim_z";
    MAX_SHARED_MEMORY_PER_BLOCK = 8, "max_shared_memory_per_block";
    TOTAL_CONSTANT_MEMORY = 9, "total_constant_memory";
    WARP_SIZE = 10, "warp_size";
    MAX_PITCH = 11, "max_pitch";
    MAX_REGISTERS_PER_BLOCK = 12, "max_registers_per_block";
    CLOCK_RATE = 13, "clock_rate";
    TEXTURE_ALIGNMENT = 14, "texture_alignment";
    GPU_OVERLAP = 15, "gpu_overlap";
    MULTIPROCESSOR_COUNT = 16, "multiprocessor_count";
    KERNEL_EXEC_TIMEOUT = 17, "kernel_exec_timeout";
    INTEGRATED = 18, "integrated";
    CAN_MAP_HOST_MEMORY = 19, "can_map_host_memory";
    COMPUTE_MODE = 20, "compute_mode";
    CONCURRENT_KERNELS = 31, "concurrent_kernels";
    ECC_ENABLED = 32, "ecc_enabled";
    MEMORY_CLOCK_RATE = 36, "memory_clock_rate";
    GLOBAL_MEMORY_BUS_WIDTH = 37, "global_memory_bus_width";
    L2_CACHE_SIZE = 38, "l2_cache_size";
    MAX_THREADS_PER_MULTIPROCESSOR = 39, "max_threads_per_multiprocessor";
    ASYNC_ENGINE_COUNT = 40, "async_engine_count";
    UNIFIED_ADDRESSING = 41, "unified_addressing";
    COMPUTE_CAPABILITY_MAJOR = 75, "compute_capability_major";
    COMPUTE_CAPABILITY_MINOR = 76, "compute_capability_minor";
    STREAM_PRIORITIES_SUPPORTED = 78, "stream_priorities_supported";
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81, "max_shared_memory_per_multiprocessor";
    MAX_REGISTERS_PER_MULTIPROCESSOR = 82, "max_registers_per_multiprocessor";
    MANAGED_MEMORY = 83, "managed_memory";
    MULTI_GPU_BOARD = 84, "multi_gpu_board";
    HOST_NATIVE_ATOMIC_SUPPORTED = 86, "host_native_atomic_supported";
    PAGEABLE_MEMORY_ACCESS = 88, "pageable_memory_access";
    CONCURRENT_MANAGED_ACCESS = 89, "concurrent_managed_access";
    COMPUTE_PREEMPTION_SUPPORTED = 90, "compute_preemption_supported";
    CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91, "can_use_host_pointer_for_registered_mem";
    COOPERATIVE_LAUNCH = 95, "cooperative_launch";
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97, "max_shared_memory_per_block_optin";
    HOST_REGISTER_SUPPORTED = 99, "host_register_supported";
    VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102, "virtual_memory_management_supported";
    HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103, "handle_type_posix_file_descriptor_supported";
    MAX_BLOCKS_PER_MULTIPROCESSOR = 106, "max_blocks_per_multiprocessor";
    GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110, "gpu_direct_rdma_with_cuda_vmm_supported";
    GPU_DIRECT_RDMA_SUPPORTED = 116, "gpu_direct_rdma_supported";
    GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117, "gpu_direct_rdma_flush_writes_options";
    GPU_DIRECT_RDMA_WRITES_ORDERING = 118, "gpu_direct_rdma_writes_ordering";
    DMA_BUF_SUPPORTED = 124, "dma_buf_supported";
    MPS_ENABLED = 133, "mps_enabled";
    HOST_NUMA_ID = 134, "host_numa_id";
    DMA_BUF_MMAP_SUPPORTED = 152, "dma_buf_mmap_supported";
}

/// The values of the attributes that this driver supports.
pub struct Attributes(pub Vec<(&'static str, i64)>);

impl Attributes {
    pub fn read(api: &Api, device: CUdevice, driver_version: (u32, u32)) -> Result<Self> {
        let mut values = Vec::new();
        for attribute in ALL {
            // The query would only fail, but compute-sanitizer reports that as the user's error.
            if attribute.number == DMA_BUF_MMAP_SUPPORTED.number && driver_version < (13, 3) {
                continue;
            }
            let mut value = 0;
            // SAFETY: `value` is a valid output pointer.
            let status = unsafe { api.cuDeviceGetAttribute(&mut value, attribute.number, device) };
            // The driver returns `CUDA_ERROR_INVALID_VALUE` for an attribute that it predates.
            if !matches!(
                status.code,
                CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_NOT_SUPPORTED
            ) {
                status.check()?;
                values.push((attribute.label, value.into()));
            }
        }
        Ok(Self(values))
    }

    /// Returns 0 if the driver does not support the attribute.
    pub fn get(&self, attribute: Attribute) -> u32 {
        let found = self.0.iter().find(|(label, _)| *label == attribute.label);
        found
            .and_then(|&(_, value)| value.try_into().ok())
            .unwrap_or(0)
    }

    pub fn has(&self, attribute: Attribute) -> bool {
        self.get(attribute) != 0
    }
}

/// The optional features that both the GPU and the driver library support.
#[derive(Clone, Copy)]
pub struct Features {
    pub virtual_memory: bool,
    /// Virtual-memory allocations can be exported as file descriptors.
    pub share: bool,
    /// Virtual-memory allocations accept the `gpuDirectRDMACapable` flag.
    pub rdma: bool,
    pub dma_buf: bool,
    pub dma_buf_mmap: bool,
    pub unified_addressing: bool,
    /// The maximum static plus dynamic shared memory of a block: the default, and with opt-in.
    pub shared_bytes: (u32, u32),
}

impl Features {
    pub fn new(api: &Api, attributes: &Attributes) -> Self {
        let virtual_memory =
            attributes.has(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) && api.has_virtual_memory();
        let dma_buf =
            attributes.has(DMA_BUF_SUPPORTED) && api.cuMemGetHandleForAddressRange.is_some();
        let shared = attributes.get(MAX_SHARED_MEMORY_PER_BLOCK);
        Self {
            virtual_memory,
            share: virtual_memory
                && attributes.has(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
                && api.cuMemExportToShareableHandle.is_some()
                && api.cuMemImportFromShareableHandle.is_some(),
            rdma: attributes.has(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            dma_buf,
            dma_buf_mmap: dma_buf && attributes.has(DMA_BUF_MMAP_SUPPORTED),
            unified_addressing: attributes.has(UNIFIED_ADDRESSING),
            shared_bytes: (
                shared,
                shared.max(attributes.get(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)),
            ),
        }
    }
}
