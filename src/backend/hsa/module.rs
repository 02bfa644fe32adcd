//! Code objects, loaded from memory as executables.

use std::ffi::CString;
use std::ptr;
use std::sync::Arc;

use super::api::{get_status, read_output};
use super::dispatch::HsaKernel;
use super::runtime::{Gpu, Runtime};
use super::sys::*;
use crate::backend::{Kernel, Module};
use crate::image::{self, Image};
use crate::{Error, Result};

pub(super) struct Executable {
    runtime: &'static Runtime,
    pub gpu: &'static Gpu,
    handle: Option<hsa_executable_t>,
    reader: hsa_code_object_reader_t,
    /// The runtime reads the code in place for as long as the executable lives.
    image: Image<'static>,
}

impl Executable {
    /// # Safety
    /// `file` is well formed: the runtime does not validate it.
    pub unsafe fn load(runtime: &'static Runtime, gpu: &'static Gpu, file: &[u8]) -> Result<Self> {
        let image = image::best(&image::read(file)?, &gpu.info)?
            .clone()
            .into_owned();
        let (api, code) = (&runtime.api, &image.code);
        // SAFETY: the executable owns `code`, whose heap buffer does not move and outlives the
        // reader.
        let reader = read_output(|reader| unsafe {
            api.hsa_code_object_reader_create_from_memory(code.as_ptr().cast(), code.len(), reader)
        })?;
        let mut executable = Self {
            runtime,
            gpu,
            handle: None,
            reader,
            image,
        };

        let (rounding, no_options) = (HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT, ptr::null());
        // SAFETY: `handle` is a valid output pointer, and the options may be null.
        let handle = read_output(|handle| unsafe {
            api.hsa_executable_create_alt(HSA_PROFILE_FULL, rounding, no_options, handle)
        })?;
        executable.handle = Some(handle);
        // SAFETY: the handles are valid, and the code is well formed as `# Safety` requires.
        let loaded = unsafe {
            api.hsa_executable_load_agent_code_object(
                handle,
                gpu.agent,
                reader,
                no_options,
                ptr::null_mut(),
            )
            .and_then(|()| api.hsa_executable_freeze(handle, no_options))
        };
        loaded.map_err(|error| executable.explain_load_error(error))?;
        Ok(executable)
    }

    /// Returns the names of the kernels that run the constructors of global variables.
    pub fn list_init_kernels(&self) -> impl Iterator<Item = &str> {
        self.image.kernels.iter().filter_map(|kernel| {
            let kind = kernel.amd.as_ref()?.attributes.get("kind")?;
            (kind == "init").then_some(kernel.name.as_str())
        })
    }

    fn explain_load_error(&self, error: Error) -> Error {
        let reason = match get_status(&error) {
            Some(HSA_STATUS_ERROR_VARIABLE_UNDEFINED) => "it references an undefined symbol",
            Some(
                HSA_STATUS_ERROR_INVALID_CODE_OBJECT
                | HSA_STATUS_ERROR_INCOMPATIBLE_ARGUMENTS
                | HSA_STATUS_ERROR_INVALID_ISA
                | HSA_STATUS_ERROR_INVALID_ISA_NAME,
            ) => "it may be newer than the runtime",
            _ => return error,
        };
        Error::Image(format!(
            "the {} did not load on {}: {reason} ({error})",
            self.image, self.gpu.info.target
        ))
    }

    /// Returns the attribute `attribute_id`, which must be an address, of the symbol `name`.
    fn get_symbol_address(
        &self,
        name: &str,
        attribute_id: hsa_executable_symbol_info_t,
    ) -> Result<u64> {
        let api = &Runtime::get()?.api;
        let not_exported = || {
            Error::NotFound(format!(
                "the code object does not export {name:?}: give it protected visibility"
            ))
        };
        let (text, handle) = CString::new(name)
            .ok()
            .zip(self.handle)
            .ok_or_else(not_exported)?;
        // SAFETY: the executable is frozen, and `text` is NUL-terminated.
        let symbol = read_output(|symbol| unsafe {
            api.hsa_executable_get_symbol_by_name(handle, text.as_ptr(), &self.gpu.agent, symbol)
        })
        .map_err(|error| match get_status(&error) {
            Some(HSA_STATUS_ERROR_INVALID_SYMBOL_NAME) => not_exported(),
            _ => error,
        })?;
        // SAFETY: the attribute is a 64-bit address, and `value` is a valid output pointer.
        read_output(|value: *mut u64| unsafe {
            api.hsa_executable_symbol_get_info(symbol, attribute_id, value.cast())
        })
    }
}

impl Module for Arc<Executable> {
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>> {
        let kernel = self.image.kernel(name);
        let (kernel, amd) = kernel
            .and_then(|kernel| Some((kernel, kernel.amd.as_ref()?)))
            .ok_or_else(|| Error::NotFound(format!("the code object has no kernel {name:?}")))?;
        let descriptor =
            self.get_symbol_address(&amd.symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)?;
        Ok(Box::new(HsaKernel::new(
            self.clone(),
            descriptor,
            kernel,
            amd,
        )?))
    }

    fn global(&self, name: &str) -> Result<(u64, usize)> {
        let global = self.image.globals.iter().find(|global| global.name == name);
        let global = global
            .ok_or_else(|| Error::NotFound(format!("the code object has no global {name:?}")))?;
        Ok((
            self.get_symbol_address(name, HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS)?,
            global.size as usize,
        ))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: kernels and pending launches hold an `Arc` to the executable, so none is left.
        self.runtime.release(|api| unsafe {
            let destroyed = self
                .handle
                .map_or(Ok(()), |handle| api.hsa_executable_destroy(handle));
            destroyed.and(api.hsa_code_object_reader_destroy(self.reader))
        });
    }
}
