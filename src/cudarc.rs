//! Interoperability with [`cudarc`]: shared contexts and streams, gpudev memory in cudarc calls,
//! and packet functions compiled by NVRTC.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use ::cudarc::driver::sys::CUdeviceptr;
use ::cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError,
    LaunchArgs, PushKernelArg, SyncOnDrop,
};
use ::cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use ::cudarc::nvrtc::sys as nvrtc_sys;
use gpudev_kernel::functions::CUDA_HEADER;

use crate::compute::Place;
use crate::error::require;
use crate::probe::{BackendKind, Uuid};
use crate::{Device, Error, Result, Selector, Stream};

/// `CU_STREAM_PER_THREAD`, the handle that refers to a different stream on each thread.
const PER_THREAD_STREAM: usize = 2;

impl Device {
    /// Opens the GPU of one of cudarc's primary contexts. Both libraries then share that context.
    pub fn from_cudarc(context: &CudaContext) -> Result<Self> {
        require!(
            context.is_primary(),
            "the context is not a primary context: use child_in_context"
        );
        let uuid = context
            .uuid()
            .map_err(map_driver_error("cuDeviceGetUuid"))?;
        Self::open(Selector::Uuid(Uuid(uuid.bytes.map(|byte| byte as u8))))
    }

    /// Returns cudarc's handle to this device's context. cudarc makes it the calling thread's
    /// current context.
    pub fn to_cudarc(&self) -> Result<Arc<CudaContext>> {
        self.check_process()?;
        let info = self.info();
        if info.backend != BackendKind::Cuda {
            return Err(Error::Unsupported(format!(
                "cudarc needs an NVIDIA GPU, not {}",
                info.name
            )));
        }
        let context =
            CudaContext::new(info.ordinal).map_err(map_driver_error("CudaContext::new"))?;
        self.check_context(&context)?;
        Ok(context)
    }

    /// Wraps a cudarc stream and keeps it alive. Work queued through either handle runs in the
    /// order of submission.
    pub fn share_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        self.check_context(stream.context())?;
        require!(
            stream.cu_stream().addr() != PER_THREAD_STREAM,
            "the per-thread stream cannot be shared: create a stream with new_stream"
        );
        // SAFETY: `check_context` verified the stream's context, and the result keeps the stream alive.
        unsafe { self.borrow_stream_with_owner(stream.cu_stream().cast(), stream.clone()) }
    }

    fn check_context(&self, context: &CudaContext) -> Result<()> {
        require!(
            context.cu_ctx().cast() == self.context(),
            "cudarc's context differs from this device's context"
        );
        Ok(())
    }
}

fn map_driver_error(call: &'static str) -> impl FnOnce(DriverError) -> Error {
    move |error| Error::Driver {
        call,
        code: error.0 as i32,
        name: format!("{:?}", error.0),
    }
}

/// A typed view of gpudev memory for cudarc's kernels, copies and libraries, similar to a
/// `CudaViewMut`.
///
/// It does no synchronization. Use it on one stream, or synchronize the streams yourself.
#[derive(Debug)]
pub struct View<'a, T> {
    address: CUdeviceptr,
    len: usize,
    stream: Arc<CudaStream>,
    memory: PhantomData<&'a [T]>,
}

impl<'a, T: DeviceRepr> View<'a, T> {
    /// Creates a view of all complete elements in `memory`. The memory is not reused before
    /// cudarc's work on it has completed.
    ///
    /// # Safety
    /// The stream's GPU can access the memory, and every element that is read from it is a valid `T`.
    pub unsafe fn new(memory: impl Into<Place<'a>>, stream: &Arc<CudaStream>) -> Result<Self> {
        let memory = memory.into();
        let (address, size) = (memory.address(), size_of::<T>());
        require!(
            size > 0 && address.is_multiple_of(align_of::<T>() as u64),
            "cannot view address={address:#x} as {}: the address is misaligned, or the type is zero-sized",
            std::any::type_name::<T>()
        );
        Ok(Self {
            address,
            len: memory.size() / size,
            stream: stream.clone(),
            memory: PhantomData,
        })
    }
}

impl<T> DeviceSlice<T> for View<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for View<'_, T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for View<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.device_ptr(stream)
    }
}

// SAFETY: the argument is a reference to `view.address`, and `'b: 'a` makes it outlive the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b View<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b View<'_, T>) -> &mut Self {
        self.arg(&view.address)
    }
}

/// Compiles a packet function in CUDA C++ to the PTX that
/// [`Function::from_ptx`](crate::Function::from_ptx) takes. It needs NVRTC, and no GPU.
///
/// The source may include `<gpudev_function.cuh>`. `options`, such as `-arch=sm_90`, are passed
/// to NVRTC.
pub fn compile_function(source: &str, options: &[&str]) -> Result<String> {
    require!(
        !options.iter().any(|option| option.contains('\0')),
        "a compiler option contains a NUL byte"
    );
    let program = Program::new(source)?;
    let options = [&["--relocatable-device-code=true"], options].concat();
    let decode_text = |bytes: Vec<c_char>| {
        let bytes: Vec<u8> = bytes.into_iter().map(|byte| byte as u8).collect();
        String::from_utf8_lossy(&bytes)
            .trim_end_matches('\0')
            .to_owned()
    };
    // SAFETY: `program` owns a valid NVRTC handle until the end of this function.
    unsafe {
        if let Err(error) = nvrtc::compile_program(program.0, &options) {
            let log = nvrtc::get_program_log(program.0).map_or(error.to_string(), decode_text);
            return Err(Error::Link { log });
        }
        nvrtc::get_ptx(program.0).map(decode_text)
    }
    .map_err(map_nvrtc_error("nvrtcGetPTX"))
}

/// An NVRTC program. cudarc's wrapper does not accept in-memory headers.
struct Program(nvrtc_sys::nvrtcProgram);

impl Program {
    fn new(source: &str) -> Result<Self> {
        const HEADER_NAME: &CStr = c"gpudev_function.cuh";
        let to_c_string = |text: &str| {
            CString::new(text)
                .map_err(|_| Error::InvalidArgument("the source contains a NUL byte".into()))
        };
        let (source, header) = (to_c_string(source)?, to_c_string(CUDA_HEADER)?);
        // SAFETY: this only loads libnvrtc, whose initializers have no preconditions. cudarc
        // panics in later calls if the library is missing.
        if !unsafe { nvrtc_sys::is_culib_present() } {
            return Err(Error::Unsupported(
                "NVRTC is not installed: put the CUDA toolkit's libnvrtc on the library path"
                    .into(),
            ));
        }
        let mut program = null_mut();
        // SAFETY: `program` is writable, and the NUL-terminated strings outlive the call, which
        // copies them.
        unsafe {
            nvrtc_sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                c"function.cu".as_ptr(),
                1,
                &header.as_ptr(),
                &HEADER_NAME.as_ptr(),
            )
        }
        .result()
        .map_err(map_nvrtc_error("nvrtcCreateProgram"))?;
        Ok(Self(program))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, which is valid and is destroyed only here.
        let _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}

fn map_nvrtc_error(call: &'static str) -> impl FnOnce(NvrtcError) -> Error {
    move |error| Error::Driver {
        call,
        code: error.0 as i32,
        name: format!("{:?}", error.0),
    }
}
