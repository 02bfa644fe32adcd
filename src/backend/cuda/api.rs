//! The CUDA driver's function table, loaded once with `dlopen`.
//!
//! Each function is resolved by its versioned symbol, such as `cuMemAlloc_v2`. The signature of
//! such a symbol never changes, whichever version a newer header maps the unversioned name to.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::ptr::null;

use libloading::Library;

use super::sys::*;
use crate::sys::{ForkAwareOnce, Process};
use crate::{Error, Result};

/// Runtime containers have no `libcuda.so`, and the toolkit's file of that name is a stub.
const LIBRARY: &str = "libcuda.so.1";
const MIN_DRIVER_VERSION: c_int = 12_000;
/// The status that a call returns if the driver does not export the function.
const MISSING_SYMBOL: CUresult = -1;

macro_rules! functions {
    ($($requirement:ident { $($name:ident($($argument:ident: $type:ty),*);)+ })+) => {
        pub(super) struct Api {
            $($(pub $name: Option<unsafe extern "C" fn($($type),*) -> CUresult>,)+)+
            pub process: Process,
            _library: Library,
        }

        impl Api {
            fn resolve(library: Library) -> Self {
                Self {
                    // SAFETY: `header_check` verifies this type against `cuda.h`, and `_library`
                    // keeps the symbol loaded.
                    $($($name: unsafe { library.get(stringify!($name)) }.ok().map(|f| *f),)+)+
                    process: Process::current(),
                    _library: library,
                }
            }

            fn find_missing_symbol(&self) -> Option<&'static str> {
                $($(if stringify!($requirement) == "required" && self.$name.is_none() {
                    return Some(stringify!($name));
                })+)+
                None
            }

            $($(#[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> Status {
                // SAFETY: the caller meets the preconditions that `cuda.h` documents for the
                // function.
                let code = self.$name.map_or(MISSING_SYMBOL, |f| unsafe { f($($argument),*) });
                Status { call: stringify!($name), code }
            })+)+
        }

        #[cfg(test)]
        pub(super) const SIGNATURES: &[(&str, &[&str])] =
            &[$($((stringify!($name), &[$(stringify!($type)),*]),)+)+];
    };
}

functions! {
    required {
        cuInit(flags: c_uint);
        cuDriverGetVersion(version: *mut c_int);
        cuGetErrorString(code: CUresult, text: *mut *const c_char);
        cuDeviceGetCount(count: *mut c_int);
        cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
        cuDeviceGetName(name: *mut c_char, size: c_int, device: CUdevice);
        cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
        cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
        cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
        cuDeviceGetPCIBusId(text: *mut c_char, size: c_int, device: CUdevice);
        cuDeviceCanAccessPeer(can_access: *mut c_int, device: CUdevice, peer: CUdevice);
        cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
        cuDevicePrimaryCtxRelease_v2(device: CUdevice);
        cuCtxGetCurrent(context: *mut CUcontext);
        cuCtxPushCurrent_v2(context: CUcontext);
        cuCtxPopCurrent_v2(context: *mut CUcontext);
        cuCtxGetDevice(device: *mut CUdevice);
        cuCtxSynchronize();
        cuCtxGetLimit(value: *mut usize, limit: CUlimit);
        cuCtxSetLimit(limit: CUlimit, value: usize);
        cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
        cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
        cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
        cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        cuMemAlloc_v2(address: *mut CUdeviceptr, size: usize);
        cuMemFree_v2(address: CUdeviceptr);
        cuPointerSetAttribute(value: *const c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
        cuMemHostRegister_v2(start: *mut c_void, size: usize, flags: c_uint);
        cuMemHostUnregister(start: *mut c_void);
        cuMemHostAlloc(start: *mut *mut c_void, size: usize, flags: c_uint);
        cuMemFreeHost(start: *mut c_void);
        cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
        cuStreamDestroy_v2(stream: CUstream);
        cuStreamQuery(stream: CUstream);
        cuStreamSynchronize(stream: CUstream);
        cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
        cuMemcpyAsync(destination: CUdeviceptr, source: CUdeviceptr, size: usize, stream: CUstream);
        cuMemsetD8Async(destination: CUdeviceptr, byte: c_uchar, size: usize, stream: CUstream);
        cuLaunchKernel(
            function: CUfunction, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
            threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
            stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
        );
        cuEventCreate(event: *mut CUevent, flags: c_uint);
        cuEventDestroy_v2(event: CUevent);
        cuEventRecord(event: CUevent, stream: CUstream);
        cuEventQuery(event: CUevent);
        cuEventSynchronize(event: CUevent);
        cuModuleLoadDataEx(
            module: *mut CUmodule, image: *const c_void,
            count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void
        );
        cuModuleUnload(module: CUmodule);
        cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
        cuModuleGetGlobal_v2(
            address: *mut CUdeviceptr, size: *mut usize, module: CUmodule, name: *const c_char
        );
        cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: CUfunction);
        cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
        cuLinkCreate_v2(
            count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void,
            link: *mut CUlinkState
        );
        cuLinkAddData_v2(
            link: CUlinkState, kind: CUjitInputType, data: *mut c_void, size: usize,
            name: *const c_char, count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void
        );
        cuLinkComplete(link: CUlinkState, image: *mut *mut c_void, size: *mut usize);
        cuLinkDestroy(link: CUlinkState);
    }
    optional {
        cuMemGetAllocationGranularity(
            granularity: *mut usize, properties: *const CUmemAllocationProp,
            attribute: CUmemAllocationGranularity_flags
        );
        cuMemAddressReserve(
            address: *mut CUdeviceptr, size: usize, alignment: usize, hint: CUdeviceptr,
            flags: c_ulonglong
        );
        cuMemAddressFree(address: CUdeviceptr, size: usize);
        cuMemCreate(
            handle: *mut CUmemGenericAllocationHandle, size: usize,
            properties: *const CUmemAllocationProp, flags: c_ulonglong
        );
        cuMemRelease(handle: CUmemGenericAllocationHandle);
        cuMemMap(
            address: CUdeviceptr, size: usize, offset: usize,
            handle: CUmemGenericAllocationHandle, flags: c_ulonglong
        );
        cuMemUnmap(address: CUdeviceptr, size: usize);
        cuMemSetAccess(address: CUdeviceptr, size: usize, access: *const CUmemAccessDesc, count: usize);
        cuMemExportToShareableHandle(
            fd: *mut c_void, handle: CUmemGenericAllocationHandle,
            kind: CUmemAllocationHandleType, flags: c_ulonglong
        );
        cuMemImportFromShareableHandle(
            handle: *mut CUmemGenericAllocationHandle, fd: *mut c_void,
            kind: CUmemAllocationHandleType
        );
        cuMemGetHandleForAddressRange(
            fd: *mut c_void, address: CUdeviceptr, size: usize, kind: CUmemRangeHandleType,
            flags: c_ulonglong
        );
        cuFlushGPUDirectRDMAWrites(
            target: CUflushGPUDirectRDMAWritesTarget, scope: CUflushGPUDirectRDMAWritesScope
        );
        cuStreamWriteValue32_v2(stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);
        cuStreamBatchMemOp_v2(
            stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams,
            flags: c_uint
        );
        cuCtxRecordEvent(context: CUcontext, event: CUevent);
        cuFuncLoad(function: CUfunction);
    }
}

impl Api {
    /// Returns the table. The library is never unloaded, because the driver's threads run until
    /// exit.
    pub fn get() -> Result<&'static Self> {
        static API: ForkAwareOnce<Api> = ForkAwareOnce::new();
        let api = API.get_or_try_init(Self::load)?;
        api.process.check()?;
        Ok(api)
    }

    fn load() -> Result<Self> {
        let api = Self::resolve(open_library(LIBRARY).map_err(|cause| {
            Error::NoDevice(format!("NVIDIA's driver is not installed ({cause})"))
        })?);
        let mut version = 0;
        // SAFETY: `version` is a valid output pointer. The call does not require `cuInit`.
        let status = unsafe { api.cuDriverGetVersion(&mut version) };
        if status.code == CUDA_SUCCESS && version < MIN_DRIVER_VERSION {
            let (major, minor) = split_version(version);
            return Err(Error::NoDevice(format!(
                "NVIDIA's driver is too old: it supports CUDA {major}.{minor}, \
                 and 12.0 (driver 525) or newer is required"
            )));
        }
        match api.find_missing_symbol() {
            Some(name) => Err(Error::NoDevice(format!(
                "{LIBRARY} does not export {name}: reinstall NVIDIA's driver"
            ))),
            None => Ok(api),
        }
    }

    pub fn has_virtual_memory(&self) -> bool {
        self.cuMemGetAllocationGranularity.is_some()
            && self.cuMemAddressReserve.is_some()
            && self.cuMemAddressFree.is_some()
            && self.cuMemCreate.is_some()
            && self.cuMemRelease.is_some()
            && self.cuMemMap.is_some()
            && self.cuMemUnmap.is_some()
            && self.cuMemSetAccess.is_some()
    }
}

/// Loads a vendor's library, or returns the dynamic loader's error message.
pub(super) fn open_library(name: &str) -> Result<Library, String> {
    // SAFETY: the initializers of the CUDA, GDRCopy and Vulkan libraries have no preconditions.
    unsafe { Library::new(name) }.map_err(|error| {
        error
            .source()
            .map_or_else(|| error.to_string(), ToString::to_string)
    })
}

pub(super) fn split_version(version: c_int) -> (u32, u32) {
    let version = version.unsigned_abs();
    (version / 1000, version % 1000 / 10)
}

/// Decodes the NUL-terminated string in a buffer that the driver filled.
pub(super) fn decode_c_string(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().to_owned()
}

/// The status code of a driver call, with the function's name.
#[must_use]
#[derive(Clone, Copy)]
pub(super) struct Status {
    call: &'static str,
    pub code: CUresult,
}

impl Status {
    #[inline]
    pub fn check(self) -> Result<()> {
        match self.code {
            CUDA_SUCCESS => Ok(()),
            _ => Err(self.to_error()),
        }
    }

    /// Checks a call that allocates `requested` bytes of `resource`.
    pub fn check_memory(self, requested: usize, resource: &str) -> Result<()> {
        match self.code {
            CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory {
                requested,
                cause: format!("the driver ran out of {resource}"),
            }),
            _ => self.check(),
        }
    }

    /// Checks a stream or event query, and returns whether the work has completed.
    #[inline]
    pub fn is_ready(self) -> Result<bool> {
        match self.code {
            CUDA_ERROR_NOT_READY => Ok(false),
            _ => self.check().map(|()| true),
        }
    }

    /// Logs the failure of a release call, which the caller cannot handle.
    pub fn log_failure(self) {
        if let Err(error) = self.check() {
            tracing::debug!(%error, "a driver resource was not released");
        }
    }

    #[cold]
    pub fn to_error(self) -> Error {
        let Self { call, code, .. } = self;
        match code {
            MISSING_SYMBOL => Error::Unsupported(format!(
                "NVIDIA's driver does not export {call}: upgrade it"
            )),
            CUDA_ERROR_NOT_SUPPORTED => Error::Unsupported(format!(
                "this GPU or its driver does not support {call} with these arguments"
            )),
            // These errors are sticky: every later call in the process fails.
            CUDA_ERROR_ECC_UNCORRECTABLE
            | CUDA_ERROR_CONTAINED
            | CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_LAUNCH_TIMEOUT
            | CUDA_ERROR_ASSERT
            | CUDA_ERROR_HARDWARE_STACK_ERROR
            | CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_ADDRESS_SPACE
            | CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_LAUNCH_FAILED
            | CUDA_ERROR_TENSOR_MEMORY_LEAK
            | CUDA_ERROR_EXTERNAL_DEVICE => Error::Faulted(self.get_error_string()),
            _ => Error::Driver {
                call,
                code,
                name: self.get_error_string(),
            },
        }
    }

    pub fn get_error_string(self) -> String {
        let mut text = null();
        // SAFETY: `text` is a valid output pointer. The driver sets it to null, or to a
        // NUL-terminated string that lives as long as the library.
        unsafe {
            let _ = Api::get().map(|api| api.cuGetErrorString(self.code, &mut text));
            if text.is_null() {
                return "unknown status".into();
            }
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    }
}
