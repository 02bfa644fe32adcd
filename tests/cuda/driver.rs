//! Direct driver calls, as an application makes them, and the mock's control functions.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;

pub type Handle = *mut c_void;

// SAFETY: the driver library's initializers have no preconditions.
pub static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Calls a function by name, with the types that the call site gives.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        type Function = extern "C" fn($($type),*) -> $result;
        // SAFETY: each call site gives the function's C signature, and valid arguments.
        let function = unsafe { $crate::driver::LIBRARY.get::<Function>(stringify!($name)) };
        function.unwrap()($($argument),*)
    }};
}

/// Calls a driver function by name, and asserts that it succeeds.
macro_rules! cuda {
    ($name:ident($($arguments:tt)*)) => {
        assert_eq!($crate::driver::call!($name($($arguments)*) -> i32), 0, stringify!($name))
    };
}

pub(crate) use {call, cuda};

pub fn get_current_context() -> Handle {
    let mut context = null_mut();
    cuda!(cuCtxGetCurrent(&mut context => *mut Handle));
    context
}

/// A context that the application created, current on this thread until it is dropped.
pub struct ApplicationContext(pub Handle);

impl ApplicationContext {
    pub fn new(ordinal: usize) -> Self {
        let mut context = null_mut();
        cuda!(cuInit(0 => u32));
        cuda!(cuCtxCreate_v2(&mut context => *mut Handle, 0 => u32, ordinal as c_int => c_int));
        Self(context)
    }
}

impl Drop for ApplicationContext {
    fn drop(&mut self) {
        cuda!(cuCtxDestroy_v2(self.0 => Handle));
    }
}

/// Makes the `nth` call from now fail with `status`.
pub fn inject_failure(nth: c_long, status: c_int) {
    call!(mock_inject_failure(nth => c_long, status => c_int) -> c_long);
}

/// Cancels [`inject_failure`], and returns whether the failure was triggered.
pub fn take_injected_failure() -> bool {
    call!(mock_inject_failure(0 => c_long, 0 => c_int) -> c_long) == 0
}

/// Makes every later call that needs a context fail, as after a fault in device code.
pub fn inject_sticky_error(status: c_int) {
    call!(mock_inject_sticky_error(status => c_int) -> c_long);
}

pub fn get_call_count(name: &CStr) -> c_long {
    call!(mock_get_call_count(name.as_ptr() => *const i8) -> c_long)
}

/// Returns the number of live contexts, allocations, mappings and other handles.
pub fn get_object_count() -> c_long {
    call!(mock_get_object_count() -> c_long)
}

pub fn can_access(ordinal: c_int, address: u64) -> bool {
    call!(mock_can_access(ordinal => c_int, address => u64) -> c_long) == 1
}

/// Returns the byte that the GPU reads at `address`.
pub fn read_gpu_byte(address: u64) -> u8 {
    call!(mock_read_byte(address => u64) -> c_long) as u8
}
