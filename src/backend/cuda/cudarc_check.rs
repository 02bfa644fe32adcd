//! Compares our constants and layouts with cudarc's bindings, which were generated from `cuda.h`.

use std::mem::offset_of;

use super::sys;

/// The bindings, with each enumeration's members in scope, as they are in C.
pub(super) mod cudarc_bindings {
    pub use cudarc::driver::sys::{
        CUGPUDirectRDMAWritesOrdering::*, CUevent_flags::*, CUflushGPUDirectRDMAWritesOptions::*,
        CUflushGPUDirectRDMAWritesScope::*, CUflushGPUDirectRDMAWritesTarget::*,
        CUfunction_attribute::*, CUjit_option::*, CUjitInputType::*, CUlimit::*,
        CUmemAccess_flags::*, CUmemAllocationGranularity_flags::*, CUmemAllocationType::*,
        CUmemLocationType::*, CUmemRangeHandleType::*, CUpointer_attribute::*, CUresult::*,
        CUstream_flags::*, CUstreamBatchMemOpType::*, CUstreamCaptureMode::*,
        CUstreamWriteValue_flags::*, *,
    };

    // cudarc defines these as flags, not as an enumeration.
    pub const CU_MEM_HANDLE_TYPE_NONE: u32 = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE.0;
    pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: u32 =
        CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0;
}

#[test]
fn constants_match_cudarc() {
    for (&(name, actual), &expected) in sys::CONSTANTS.iter().zip(sys::CUDARC_VALUES) {
        assert_eq!(actual, expected, "{name}");
    }
}

macro_rules! assert_same_layout {
    ($type:ident $(, $field:ident = $($cudarc_field:ident).+)*) => {
        assert_eq!(size_of::<sys::$type>(), size_of::<cudarc_bindings::$type>());
        assert_eq!(align_of::<sys::$type>(), align_of::<cudarc_bindings::$type>());
        $(assert_eq!(offset_of!(sys::$type, $field), offset_of!(cudarc_bindings::$type, $($cudarc_field).+));)*
    };
}

#[test]
fn layouts_match_cudarc() {
    assert_same_layout!(CUmemLocation, r#type = type_);
    assert_same_layout!(CUmemAccessDesc, location = location, flags = flags);
    assert_same_layout!(CUstreamBatchMemOpParams, flags = flushRemoteWrites.flags);
    assert_same_layout!(
        CUmemAllocationProp,
        requestedHandleTypes = requestedHandleTypes,
        location = location,
        gpuDirectRDMACapable = allocFlags.gpuDirectRDMACapable
    );
}
