//! The types and constants of `cuda.h` that we use, with their C names. Enumerations are plain
//! integers, because a newer driver may return a value that we do not know.
#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_int, c_uint, c_void};

macro_rules! aliases {
    ($($($name:ident),+ = $type:ty;)+) => {
        $($(pub type $name = $type;)+)+
        #[cfg(test)]
        pub const ALIASES: &[(&str, usize)] = &[$($((stringify!($name), size_of::<$name>()),)+)+];
    };
}

aliases! {
    CUresult, CUdevice = c_int;
    CUdeviceptr, CUmemGenericAllocationHandle = u64;
    CUcontext, CUstream, CUevent, CUmodule, CUfunction, CUlinkState = *mut c_void;
    CUuuid = [u8; 16];
    CUdevice_attribute, CUfunction_attribute, CUpointer_attribute, CUlimit, CUjit_option,
    CUjitInputType, CUstreamCaptureMode, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemRangeHandleType, CUflushGPUDirectRDMAWritesTarget,
    CUflushGPUDirectRDMAWritesScope = c_uint;
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub const $name: $type = $value;)+)+
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)+)+];
        #[cfg(all(test, feature = "cudarc"))]
        pub const CUDARC_VALUES: &[i64] = &[$($(super::cudarc_check::cudarc_bindings::$name as i64,)+)+];
    };
}

constants! {
    CUresult {
        CUDA_SUCCESS = 0,
        CUDA_ERROR_INVALID_VALUE = 1,
        CUDA_ERROR_OUT_OF_MEMORY = 2,
        CUDA_ERROR_STUB_LIBRARY = 34,
        CUDA_ERROR_NO_DEVICE = 100,
        CUDA_ERROR_INVALID_DEVICE = 101,
        CUDA_ERROR_INVALID_IMAGE = 200,
        CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
        CUDA_ERROR_ECC_UNCORRECTABLE = 214,
        CUDA_ERROR_INVALID_PTX = 218,
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
        CUDA_ERROR_CONTAINED = 226,
        CUDA_ERROR_INVALID_SOURCE = 300,
        CUDA_ERROR_NOT_FOUND = 500,
        CUDA_ERROR_NOT_READY = 600,
        CUDA_ERROR_ILLEGAL_ADDRESS = 700,
        CUDA_ERROR_LAUNCH_TIMEOUT = 702,
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
        CUDA_ERROR_ASSERT = 710,
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
        CUDA_ERROR_HARDWARE_STACK_ERROR = 714,
        CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
        CUDA_ERROR_MISALIGNED_ADDRESS = 716,
        CUDA_ERROR_INVALID_ADDRESS_SPACE = 717,
        CUDA_ERROR_INVALID_PC = 718,
        CUDA_ERROR_LAUNCH_FAILED = 719,
        CUDA_ERROR_TENSOR_MEMORY_LEAK = 721,
        CUDA_ERROR_NOT_SUPPORTED = 801,
        CUDA_ERROR_SYSTEM_NOT_READY = 802,
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
        CUDA_ERROR_EXTERNAL_DEVICE = 911,
    }
    c_uint {
        CU_EVENT_DISABLE_TIMING = 2,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_MEMOPS = 2,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100,
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0,
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
        CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100,
        CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES = 200,
        CU_JIT_ERROR_LOG_BUFFER = 5,
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
        CU_JIT_INPUT_PTX = 1,
        CU_LIMIT_STACK_SIZE = 0,
        CU_LIMIT_MALLOC_HEAP_SIZE = 2,
        CU_MEMHOSTALLOC_PORTABLE = 1,
        CU_MEMHOSTALLOC_DEVICEMAP = 2,
        CU_MEMHOSTREGISTER_PORTABLE = 1,
        CU_MEMHOSTREGISTER_DEVICEMAP = 2,
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
        CU_MEM_ALLOCATION_TYPE_PINNED = 1,
        CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
        CU_MEM_HANDLE_TYPE_NONE = 0,
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
        CU_MEM_LOCATION_TYPE_DEVICE = 1,
        CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
        CU_STREAM_CAPTURE_MODE_RELAXED = 2,
        CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES = 3,
        CU_STREAM_NON_BLOCKING = 1,
        CU_STREAM_WRITE_VALUE_DEFAULT = 0,
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CUmemLocation {
    pub r#type: c_uint,
    pub id: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CUmemAllocationProp {
    pub r#type: c_uint,
    pub requestedHandleTypes: CUmemAllocationHandleType,
    pub location: CUmemLocation,
    pub win32HandleMetaData: usize,
    pub compressionType: u8,
    pub gpuDirectRDMACapable: u8,
    pub reserved: [u8; 6],
}

#[repr(C)]
pub struct CUmemAccessDesc {
    pub location: CUmemLocation,
    pub flags: c_uint,
}

/// The union's `flushRemoteWrites` member.
#[repr(C)]
#[derive(Default)]
pub struct CUstreamBatchMemOpParams {
    pub operation: c_uint,
    pub flags: c_uint,
    pub pad: [u64; 5],
}
