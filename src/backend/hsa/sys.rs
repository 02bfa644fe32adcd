//! The types and constants of `hsa.h` and `hsa_ext_amd.h`, with their C names.
#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::c_void;

use bytemuck::{Pod, Zeroable};

/// Declares the C types, and lists their sizes and offsets for `header_check`.
macro_rules! types {
    (
        enums { $($enum:ident)+ }
        handles { $($handle:ident)+ }
        $(struct $name:ident { $($field:ident: $type:ty,)+ })+
    ) => {
        $(pub type $enum = u32;)+
        $(#[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $handle {
            pub handle: u64,
        }
        // SAFETY: a handle is one `u64`, for which zero is valid.
        unsafe impl Zeroable for $handle {}
        // SAFETY: a handle is `repr(C)` with one `u64`, so it has no padding or invalid values.
        unsafe impl Pod for $handle {})+
        $(#[repr(C)]
        #[derive(Clone, Copy, Default)]
        pub struct $name {
            $(pub $field: $type,)+
        })+

        #[cfg(test)]
        pub const LAYOUTS: &[(&str, usize)] = &[
            $((stringify!(sizeof($enum)), size_of::<$enum>()),)+
            $((stringify!(sizeof($handle)), size_of::<$handle>()),)+
            $((stringify!(sizeof($name)), size_of::<$name>()), $(
                (stringify!(offsetof($name, $field)), std::mem::offset_of!($name, $field)),
                (stringify!(sizeof((($name*)0)->$field)), size_of::<$type>()),
            )+)+
        ];
    };
}

macro_rules! constants {
    ($($list:ident { $($name:ident = $value:literal,)+ })+) => {$(
        $(pub const $name: u32 = $value;)+

        #[cfg(test)]
        pub const $list: &[(&str, usize)] = &[$((stringify!($name), $value),)+];
    )+};
}

pub type hsa_signal_value_t = i64;

types! {
    enums {
        hsa_status_t hsa_system_info_t hsa_agent_info_t hsa_isa_info_t hsa_queue_type32_t
        hsa_signal_condition_t hsa_wait_state_t hsa_profile_t hsa_default_float_rounding_mode_t
        hsa_executable_symbol_info_t hsa_amd_memory_pool_info_t hsa_amd_agent_memory_pool_info_t
        hsa_amd_queue_priority_t
    }
    handles {
        hsa_agent_t hsa_isa_t hsa_signal_t hsa_amd_memory_pool_t hsa_code_object_reader_t
        hsa_executable_t hsa_loaded_code_object_t hsa_executable_symbol_t
    }
    struct hsa_queue_t {
        r#type: hsa_queue_type32_t,
        features: u32,
        base_address: usize,
        doorbell_signal: hsa_signal_t,
        size: u32,
        reserved1: u32,
        id: u64,
    }
    struct hsa_kernel_dispatch_packet_t {
        header: u16,
        setup: u16,
        workgroup_size_x: u16,
        workgroup_size_y: u16,
        workgroup_size_z: u16,
        reserved0: u16,
        grid_size_x: u32,
        grid_size_y: u32,
        grid_size_z: u32,
        private_segment_size: u32,
        group_segment_size: u32,
        kernel_object: u64,
        kernarg_address: u64,
        reserved2: u64,
        completion_signal: hsa_signal_t,
    }
    struct hsa_amd_hdp_flush_t {
        HDP_MEM_FLUSH_CNTL: usize,
        HDP_REG_FLUSH_CNTL: usize,
    }
    struct hsa_amd_gpu_memory_fault_info_t {
        agent: hsa_agent_t,
        virtual_address: u64,
        fault_reason_mask: u32,
    }
    struct hsa_amd_event_t {
        event_type: u32,
        memory_fault: hsa_amd_gpu_memory_fault_info_t,
    }
}

constants! {
    CONSTANTS {
        HSA_STATUS_SUCCESS = 0,
        HSA_STATUS_ERROR = 0x1000,
        HSA_STATUS_ERROR_INVALID_ARGUMENT = 0x1001,
        HSA_STATUS_ERROR_INVALID_ALLOCATION = 0x1003,
        HSA_STATUS_ERROR_OUT_OF_RESOURCES = 0x1008,
        HSA_STATUS_ERROR_INCOMPATIBLE_ARGUMENTS = 0x100d,
        HSA_STATUS_ERROR_INVALID_ISA = 0x100f,
        HSA_STATUS_ERROR_INVALID_CODE_OBJECT = 0x1010,
        HSA_STATUS_ERROR_INVALID_SYMBOL_NAME = 0x1013,
        HSA_STATUS_ERROR_VARIABLE_UNDEFINED = 0x1015,
        HSA_STATUS_ERROR_INVALID_ISA_NAME = 0x1017,

        HSA_SYSTEM_INFO_VERSION_MAJOR = 0,
        HSA_SYSTEM_INFO_VERSION_MINOR = 1,
        HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY = 3,

        HSA_AGENT_INFO_NAME = 0,
        HSA_AGENT_INFO_WAVEFRONT_SIZE = 6,
        HSA_AGENT_INFO_WORKGROUP_MAX_DIM = 7,
        HSA_AGENT_INFO_WORKGROUP_MAX_SIZE = 8,
        HSA_AGENT_INFO_QUEUES_MAX = 12,
        HSA_AGENT_INFO_QUEUE_MIN_SIZE = 13,
        HSA_AGENT_INFO_DEVICE = 17,
        HSA_AGENT_INFO_ISA = 19,
        HSA_AMD_AGENT_INFO_CHIP_ID = 0xa000,
        HSA_AMD_AGENT_INFO_CACHELINE_SIZE = 0xa001,
        HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT = 0xa002,
        HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY = 0xa003,
        HSA_AMD_AGENT_INFO_BDFID = 0xa006,
        HSA_AMD_AGENT_INFO_MEMORY_WIDTH = 0xa007,
        HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY = 0xa008,
        HSA_AMD_AGENT_INFO_PRODUCT_NAME = 0xa009,
        HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU = 0xa00a,
        HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU = 0xa00b,
        HSA_AMD_AGENT_INFO_HDP_FLUSH = 0xa00e,
        HSA_AMD_AGENT_INFO_DOMAIN = 0xa00f,
        HSA_AMD_AGENT_INFO_UUID = 0xa011,
        HSA_DEVICE_TYPE_CPU = 0,
        HSA_DEVICE_TYPE_GPU = 1,
        HSA_ISA_INFO_NAME_LENGTH = 0,
        HSA_ISA_INFO_NAME = 1,

        HSA_AMD_MEMORY_POOL_INFO_SEGMENT = 0,
        HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS = 1,
        HSA_AMD_MEMORY_POOL_INFO_SIZE = 2,
        HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED = 5,
        HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT = 7,
        HSA_AMD_MEMORY_POOL_INFO_ACCESSIBLE_BY_ALL = 15,
        HSA_AMD_SEGMENT_GLOBAL = 0,
        HSA_AMD_SEGMENT_GROUP = 3,
        HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT = 1,
        HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED = 2,
        HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED = 4,
        HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS = 0,
        HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED = 0,

        HSA_SIGNAL_CONDITION_LT = 2,
        HSA_WAIT_STATE_BLOCKED = 0,
        HSA_QUEUE_TYPE_MULTI = 0,
        HSA_AMD_QUEUE_PRIORITY_HIGH = 2,
        HSA_PACKET_TYPE_KERNEL_DISPATCH = 2,
        HSA_PACKET_HEADER_BARRIER = 8,
        HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE = 9,
        HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE = 11,
        HSA_FENCE_SCOPE_SYSTEM = 2,
        HSA_AMD_GPU_MEMORY_FAULT_EVENT = 0,

        HSA_PROFILE_FULL = 1,
        HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT = 0,
        HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS = 21,
        HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT = 22,
    }
    CONSTANTS_AFTER_ROCM_5_2 {
        HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED = 0x204,
        HSA_AMD_AGENT_INFO_MEMORY_AVAIL = 0xa015,
        HSA_AMD_AGENT_INFO_NEAREST_CPU = 0xa113,
    }
}

pub type Visitor<T> = unsafe extern "C" fn(T, *mut c_void) -> hsa_status_t;
pub type QueueCallback = unsafe extern "C" fn(hsa_status_t, *mut hsa_queue_t, *mut c_void);

// SAFETY: the struct is two `usize` fields, for which zero is valid.
unsafe impl Zeroable for hsa_amd_hdp_flush_t {}
// SAFETY: the struct is `repr(C)` with two `usize` fields, so it has no padding or invalid values.
unsafe impl Pod for hsa_amd_hdp_flush_t {}
