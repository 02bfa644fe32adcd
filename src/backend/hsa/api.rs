//! The HSA runtime's function table, and the conversion of its status codes to errors.
#![allow(clippy::too_many_arguments)]

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;

use libloading::Library;

use super::sys::*;
use crate::{Error, Result};

/// The soname, which runtime packages install.
const LIBRARY: &str = "libhsa-runtime64.so.1";

macro_rules! functions {
    (
        required { $($name:ident($($argument:ident: $type:ty),*);)+ }
        optional { $($extra:ident($($extra_argument:ident: $extra_type:ty),*);)+ }
        infallible { $($plain:ident($($plain_argument:ident: $plain_type:ty),*) -> $output:ty;)+ }
    ) => {
        pub(super) struct Api {
            $($name: unsafe extern "C" fn($($type),*) -> hsa_status_t,)+
            $(pub $extra: Option<unsafe extern "C" fn($($extra_type),*) -> hsa_status_t>,)+
            $($plain: unsafe extern "C" fn($($plain_type),*) -> $output,)+
        }

        // Each method has the safety requirements of the C function of the same name.
        impl Api {
            fn resolve(library: &Library) -> Result<Self> {
                // SAFETY: `header_check` verifies each symbol's type, and `load` never unloads the
                // library.
                unsafe {
                    Ok(Self {
                        $($name: resolve_symbol(library, stringify!($name))?,)+
                        $($extra: resolve_symbol(library, stringify!($extra)).ok(),)+
                        $($plain: resolve_symbol(library, stringify!($plain))?,)+
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                // SAFETY: the caller meets the preconditions that the HSA headers document.
                self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })+

            $(pub unsafe fn $extra(&self, $($extra_argument: $extra_type),*) -> Result<()> {
                let call = stringify!($extra);
                let function = self.$extra.ok_or_else(|| Error::Unsupported(describe_missing_feature(call)))?;
                // SAFETY: the caller meets the preconditions that the HSA headers document.
                self.check(call, unsafe { function($($extra_argument),*) })
            })+

            $(pub unsafe fn $plain(&self, $($plain_argument: $plain_type),*) -> $output {
                // SAFETY: the caller meets the preconditions that the HSA headers document.
                unsafe { (self.$plain)($($plain_argument),*) }
            })+
        }

        /// Each function's name, result and arguments.
        #[cfg(test)]
        pub(super) const SIGNATURES: &[(&str, &str, &[&str])] = &[
            $((stringify!($name), "hsa_status_t", &[$(stringify!($type)),*]),)+
            $((stringify!($extra), "hsa_status_t", &[$(stringify!($extra_type)),*]),)+
            $((stringify!($plain), stringify!($output), &[$(stringify!($plain_type)),*]),)+
        ];
    };
}

functions! {
    required {
        hsa_init();
        hsa_system_get_info(attribute_id: hsa_system_info_t, value: *mut c_void);
        hsa_iterate_agents(visit: Visitor<hsa_agent_t>, data: *mut c_void);
        hsa_agent_get_info(agent: hsa_agent_t, attribute_id: hsa_agent_info_t, value: *mut c_void);
        hsa_amd_agent_iterate_memory_pools(
            agent: hsa_agent_t, visit: Visitor<hsa_amd_memory_pool_t>, data: *mut c_void
        );
        hsa_amd_memory_pool_get_info(
            pool: hsa_amd_memory_pool_t, attribute_id: hsa_amd_memory_pool_info_t, value: *mut c_void
        );
        hsa_amd_agent_memory_pool_get_info(
            agent: hsa_agent_t, pool: hsa_amd_memory_pool_t,
            attribute_id: hsa_amd_agent_memory_pool_info_t, value: *mut c_void
        );
        hsa_amd_memory_pool_allocate(
            pool: hsa_amd_memory_pool_t, size: usize, flags: u32, start: *mut *mut c_void
        );
        hsa_amd_memory_pool_free(start: *mut c_void);
        hsa_amd_agents_allow_access(
            count: u32, agents: *const hsa_agent_t, flags: *const u32, start: *const c_void
        );
        hsa_memory_copy(destination: *mut c_void, source: *const c_void, size: usize);
        hsa_signal_create(
            value: hsa_signal_value_t, count: u32, consumers: *const hsa_agent_t,
            signal: *mut hsa_signal_t
        );
        hsa_signal_destroy(signal: hsa_signal_t);
        hsa_queue_create(
            agent: hsa_agent_t, packets: u32, kind: hsa_queue_type32_t, on_error: QueueCallback,
            data: *mut c_void, private_size: u32, group_size: u32, queue: *mut *mut hsa_queue_t
        );
        hsa_queue_destroy(queue: *mut hsa_queue_t);
        hsa_code_object_reader_create_from_memory(
            code: *const c_void, size: usize, reader: *mut hsa_code_object_reader_t
        );
        hsa_code_object_reader_destroy(reader: hsa_code_object_reader_t);
        hsa_executable_create_alt(
            profile: hsa_profile_t, rounding: hsa_default_float_rounding_mode_t,
            options: *const c_char, executable: *mut hsa_executable_t
        );
        hsa_executable_load_agent_code_object(
            executable: hsa_executable_t, agent: hsa_agent_t, reader: hsa_code_object_reader_t,
            options: *const c_char, loaded: *mut hsa_loaded_code_object_t
        );
        hsa_executable_freeze(executable: hsa_executable_t, options: *const c_char);
        hsa_executable_destroy(executable: hsa_executable_t);
        hsa_executable_get_symbol_by_name(
            executable: hsa_executable_t, name: *const c_char, agent: *const hsa_agent_t,
            symbol: *mut hsa_executable_symbol_t
        );
        hsa_executable_symbol_get_info(
            symbol: hsa_executable_symbol_t, attribute_id: hsa_executable_symbol_info_t,
            value: *mut c_void
        );
    }
    optional {
        hsa_isa_get_info_alt(isa: hsa_isa_t, attribute_id: hsa_isa_info_t, value: *mut c_void);
        hsa_amd_memory_lock_to_pool(
            start: *mut c_void, size: usize, agents: *mut hsa_agent_t, count: c_int,
            pool: hsa_amd_memory_pool_t, flags: u32, address: *mut *mut c_void
        );
        hsa_amd_memory_unlock(start: *mut c_void);
        hsa_amd_portable_export_dmabuf(
            start: *const c_void, size: usize, fd: *mut c_int, offset: *mut u64
        );
        hsa_amd_queue_set_priority(queue: *mut hsa_queue_t, priority: hsa_amd_queue_priority_t);
        hsa_amd_register_system_event_handler(
            handler: Visitor<*const hsa_amd_event_t>, data: *mut c_void
        );
    }
    infallible {
        hsa_status_string(status: hsa_status_t, text: *mut *const c_char) -> hsa_status_t;
        hsa_signal_store_screlease(signal: hsa_signal_t, value: hsa_signal_value_t) -> ();
        hsa_signal_wait_scacquire(
            signal: hsa_signal_t, condition: hsa_signal_condition_t, value: hsa_signal_value_t,
            ticks: u64, state: hsa_wait_state_t
        ) -> hsa_signal_value_t;
        hsa_queue_load_read_index_scacquire(queue: *const hsa_queue_t) -> u64;
        hsa_queue_store_write_index_screlease(queue: *const hsa_queue_t, index: u64) -> ();
    }
}

impl Api {
    /// Loads the library. It is never unloaded, because the runtime's threads run until exit.
    pub fn load() -> Result<Self> {
        // SAFETY: the runtime's initializers have no preconditions.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|error| {
            let cause = error.source().unwrap_or(&error);
            Error::NoDevice(format!("AMD's runtime is not installed ({cause})"))
        })?;
        Self::resolve(&ManuallyDrop::new(library))
    }

    fn check(&self, call: &'static str, status: hsa_status_t) -> Result<()> {
        match status {
            HSA_STATUS_SUCCESS => Ok(()),
            _ => Err(Error::Driver {
                call,
                code: status as i32,
                name: self.get_error_string(status),
            }),
        }
    }

    pub fn get_error_string(&self, status: hsa_status_t) -> String {
        let mut text = ptr::null();
        // SAFETY: `text` is a valid output pointer. On success it points to a NUL-terminated string
        // that lives as long as the library.
        unsafe {
            if self.hsa_status_string(status, &mut text) != HSA_STATUS_SUCCESS || text.is_null() {
                return "unknown status".into();
            }
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    }
}

/// # Safety
/// `T` is the symbol's type, and the library is never unloaded.
unsafe fn resolve_symbol<T: Copy>(library: &Library, name: &str) -> Result<T> {
    // SAFETY: `T` is the symbol's type and the library stays loaded, as `# Safety` requires.
    let found = unsafe { library.get::<T>(name) };
    found
        .map(|symbol| *symbol)
        .map_err(|_| Error::NoDevice(describe_missing_feature(name)))
}

pub(super) fn describe_missing_feature(name: &str) -> String {
    format!("{LIBRARY} does not support {name}: upgrade ROCm")
}

/// Returns the runtime's status code, if `error` came from a runtime call.
pub(super) fn get_status(error: &Error) -> Option<hsa_status_t> {
    match error {
        Error::Driver { code, .. } => Some(*code as hsa_status_t),
        _ => None,
    }
}

/// Calls `call` with an output pointer, and returns the value that it wrote.
pub(super) fn read_output<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}

/// Converts the error for an attribute that this runtime does not support to `None`.
pub(super) fn ignore_unknown_attribute<T>(attribute: Result<T>) -> Result<Option<T>> {
    match attribute {
        Err(error) if get_status(&error) == Some(HSA_STATUS_ERROR_INVALID_ARGUMENT) => Ok(None),
        other => other.map(Some),
    }
}

/// Collects the items that one of the runtime's `iterate` functions visits.
pub(super) fn collect_items<T>(
    iterate: impl FnOnce(Visitor<T>, *mut c_void) -> Result<()>,
) -> Result<Vec<T>> {
    unsafe extern "C" fn push<T>(item: T, items: *mut c_void) -> hsa_status_t {
        // SAFETY: `items` is the vector that `read_output` creates below, and is not aliased during
        // the iteration.
        unsafe { &mut *items.cast::<Vec<T>>() }.push(item);
        HSA_STATUS_SUCCESS
    }
    read_output(|items: *mut Vec<T>| iterate(push::<T>, items.cast()))
}
