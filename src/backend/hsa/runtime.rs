//! The process-wide HSA runtime, and its GPUs.

use std::ffi::c_void;
use std::fs::File;
use std::io::ErrorKind;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{OnceLock, atomic};

use super::api::{Api, get_status, read_output};
use super::discover;
use super::memory::{HostRanges, PeerAccess};
use super::pools::Pools;
use super::sys::*;
use crate::backend::info::DeviceInfo;
use crate::sys::Mutex;
use crate::sys::{ForkAwareOnce, Process};
use crate::{Error, Result};

const KERNEL_DRIVER: &str = "/dev/kfd";
/// How often a wait for a kernel checks for a fault.
const FAULT_CHECKS_PER_SECOND: u64 = 20;

static RUNTIME: ForkAwareOnce<Runtime> = ForkAwareOnce::new();
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Initialized once and never shut down, because buffers may outlive every device.
pub(super) struct Runtime {
    pub api: Api,
    /// By ordinal.
    pub gpus: Vec<Result<Gpu>>,
    pub host_ranges: HostRanges,
    /// The timeout of one signal wait, in the runtime's timestamp ticks.
    pub wait_ticks: u64,
    process: Process,
}

pub(super) struct Gpu {
    pub agent: hsa_agent_t,
    pub info: DeviceInfo,
    pub pools: Pools,
    pub min_queue_size: u32,
    /// The address of the HDP (host data path) flush register, or 0.
    pub flush_register: usize,
    pub access: Mutex<PeerAccess>,
    /// The number of our kernels that are in flight on this GPU.
    pub in_flight_count: AtomicUsize,
    pub fault: OnceLock<Error>,
}

impl Runtime {
    pub fn get() -> Result<&'static Self> {
        let runtime = RUNTIME.get_or_try_init(Self::initialize)?;
        runtime.process.check().map(|()| runtime)
    }

    fn initialize() -> Result<Self> {
        let api = Api::load()?;
        // SAFETY: `hsa_init` is reference-counted, so other users in the process are not affected.
        unsafe { api.hsa_init() }.map_err(explain_init_failure)?;
        let gpus = discover::enumerate_gpus(&api)?;
        // SAFETY: the attribute is a `u64`.
        let frequency: u64 = read_output(|value: *mut u64| unsafe {
            api.hsa_system_get_info(HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY, value.cast())
        })?;
        if api.hsa_amd_register_system_event_handler.is_some() {
            // SAFETY: the handler uses only statics, and ignores its null data pointer.
            unsafe { api.hsa_amd_register_system_event_handler(on_event, ptr::null_mut()) }?;
        }
        extern "C" fn set_exiting_flag() {
            IS_EXITING.store(true, SeqCst);
        }
        // SAFETY: the handler only stores to an atomic. It runs before the runtime's own
        // destructors.
        unsafe { libc::atexit(set_exiting_flag) };
        Ok(Self {
            api,
            gpus,
            host_ranges: HostRanges::default(),
            wait_ticks: frequency / FAULT_CHECKS_PER_SECOND,
            process: Process::current(),
        })
    }

    /// Releases a resource, except in a forked child or during exit, when the runtime may already
    /// be destroyed. A failure is only logged, because the caller cannot handle it.
    pub fn release(&self, release: impl FnOnce(&Api) -> Result<()>) {
        if self.process.is_current()
            && !IS_EXITING.load(SeqCst)
            && let Err(error) = release(&self.api)
        {
            tracing::debug!(%error, "an HSA runtime resource was not released");
        }
    }
}

impl Gpu {
    pub fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }

    /// Flushes the HDP, which buffers the PCIe writes of the CPU and of NICs.
    pub fn flush_host_data_path(&self) {
        let register = self.flush_register as *mut u32;
        if !register.is_null() {
            atomic::fence(SeqCst);
            // SAFETY: the runtime keeps the register mapped. The read flushes the posted write.
            unsafe {
                register.write_volatile(1);
                register.read_volatile();
            }
        }
    }
}

/// Explains a failure of `hsa_init`, which reports every error in opening `/dev/kfd` as
/// `HSA_STATUS_ERROR_OUT_OF_RESOURCES`.
fn explain_init_failure(error: Error) -> Error {
    if get_status(&error) != Some(HSA_STATUS_ERROR_OUT_OF_RESOURCES) {
        return error;
    }
    let reason = match File::options().read(true).write(true).open(KERNEL_DRIVER) {
        Ok(_) => return error,
        Err(open_error) => match open_error.kind() {
            ErrorKind::NotFound => "is missing: there is no AMD GPU, the amdgpu module is not \
                                    loaded, or the container has no access to the device"
                .into(),
            ErrorKind::PermissionDenied => "is not accessible: join the group `render`".into(),
            _ => format!("cannot be opened: {open_error}"),
        },
    };
    Error::NoDevice(format!(
        "AMD's runtime is installed, but {KERNEL_DRIVER} {reason}"
    ))
}

/// The runtime aborts the process on a memory fault that no handler handles. This handles one only
/// while our kernels run on that GPU, so other libraries' faults behave as before.
unsafe extern "C" fn on_event(event: *const hsa_amd_event_t, _: *mut c_void) -> hsa_status_t {
    // SAFETY: the runtime passes a valid event, which is at least as large as `hsa_amd_event_t`.
    let event = unsafe { event.read() };
    let fault = event.memory_fault;
    if event.event_type == HSA_AMD_GPU_MEMORY_FAULT_EVENT
        && let Some(runtime) = RUNTIME.get()
        && let Some(gpu) = runtime
            .gpus
            .iter()
            .flatten()
            .find(|gpu| gpu.agent == fault.agent)
        && gpu.in_flight_count.load(SeqCst) > 0
    {
        let _ = gpu.fault.set(Error::Faulted(format!(
            "memory fault at {:#x}",
            fault.virtual_address
        )));
        return HSA_STATUS_SUCCESS;
    }
    HSA_STATUS_ERROR
}
