//! Links the serve loop with one packet function.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use gpudev_kernel::ring::{RoomAccess, ServeArguments, serve};

use super::room_analysis::analyze_room_access;
use crate::backend::{Code, HostKernel, Kernel, Module};
use crate::image::{self, Image};
use crate::memory::Block;
use crate::{Device, Error, Result, kernel};

const SERVE_PTX: &str = include_str!("ptx/serve.ptx");
/// The placeholder in our PTX that is replaced with the packet function's symbol.
const FUNCTION_PLACEHOLDER: &str = "gpudev_linked_function";
const DEFAULT_KERNEL: &str = "gpudev_serve";
/// The same loop, limited to the registers that a block of 1,024 threads allows. Some spill.
const HIGH_OCCUPANCY_KERNEL: &str = "gpudev_dense";
const MEASURE_PTX: &str = include_str!("ptx/measure.ptx");
const MEASURE_KERNEL: &str = "gpudev_measure";
const REGISTERS_PER_BLOCK: u32 = 1 << 16;

struct Kernels {
    default: Box<dyn Kernel>,
    high_occupancy: Option<Box<dyn Kernel>>,
}

/// The loaded serve kernels of one packet function.
pub(super) struct Program {
    kernels: ManuallyDrop<Kernels>,
    pub is_warp_per_packet: bool,
    /// An allocation on the device, held only to reach its quarantine when the program is dropped.
    /// `None` for a closure, which may own memory of the device. In the quarantine it would form a
    /// reference cycle, and dropping it waits for nothing.
    quarantine_handle: Option<Block>,
}

impl Program {
    pub fn from_host_function(
        device: &Device,
        function: impl Fn(&mut kernel::Packet) -> u32 + Send + Sync + 'static,
    ) -> Result<Self> {
        let kernel: HostKernel = Arc::new(move |warp_index, arguments| {
            // SAFETY: only `Launcher::launch` launches this kernel. It passes `ServeArguments`
            // whose memory the scheduler keeps until the kernel has exited.
            unsafe {
                let arguments = arguments[0].as_ptr().cast::<ServeArguments>();
                serve(&arguments.read_unaligned(), warp_index, &function)
            }
        });
        // SAFETY: the code is a Rust closure, so no driver parses an image.
        let module = unsafe { device.backend()?.load_module(Code::Host(kernel)) }?;
        Self::from_module(device, &*module, false, false)
    }

    /// # Safety
    /// The function accesses only its packet's buffer and its state.
    pub unsafe fn from_ptx(device: &Device, ptx: &str, libraries: &[&str]) -> Result<Self> {
        let function = PtxFunction::read(ptx)?;
        let link = |callers: &[String]| {
            let callers: Vec<String> = callers
                .iter()
                .map(|text| text.replace(FUNCTION_PLACEHOLDER, &function.symbol))
                .collect();
            let mut texts: Vec<&str> = callers.iter().map(String::as_str).collect();
            texts.push(function.text());
            texts.extend(libraries);
            // SAFETY: `# Safety` covers the function, and `callers` is the library's own PTX.
            unsafe { device.backend()?.load_module(Code::Linked(&texts)) }
        };
        // Measure first: the linker rejects a register limit below the function's own count, and a
        // failed link leaks memory in the driver.
        let max_threads = link(&[MEASURE_PTX.into()])?
            .kernel(MEASURE_KERNEL)?
            .max_threads();
        let limit_registers = |kernel_name, thread_count: u32| {
            let directive = format!(")\n.maxnreg {}\n{{", REGISTERS_PER_BLOCK / thread_count);
            (max_threads >= thread_count).then(|| {
                SERVE_PTX
                    .replace(DEFAULT_KERNEL, kernel_name)
                    .replacen(")\n{", &directive, 1)
            })
        };
        let mut variants = vec![limit_registers(DEFAULT_KERNEL, 512).unwrap_or(SERVE_PTX.into())];
        variants.extend(limit_registers(HIGH_OCCUPANCY_KERNEL, 1024));
        let module = link(&variants)?;
        Self::from_module(device, &*module, function.is_warp, variants.len() > 1)
    }

    fn from_module(
        device: &Device,
        module: &dyn Module,
        is_warp_per_packet: bool,
        has_high_occupancy_kernel: bool,
    ) -> Result<Self> {
        let quarantine_handle = match device.backend()?.execution_model().runs_host_code {
            true => None,
            false => Some(device.alloc_host(1)?.block().clone()),
        };
        Ok(Self {
            kernels: ManuallyDrop::new(Kernels {
                default: module.kernel(DEFAULT_KERNEL)?,
                high_occupancy: has_high_occupancy_kernel
                    .then(|| module.kernel(HIGH_OCCUPANCY_KERNEL))
                    .transpose()?,
            }),
            is_warp_per_packet,
            quarantine_handle,
        })
    }

    pub fn has_high_occupancy_kernel(&self) -> bool {
        self.kernels.high_occupancy.is_some()
    }

    pub fn get_kernel(&self, is_high_occupancy: bool) -> &dyn Kernel {
        match &self.kernels.high_occupancy {
            Some(kernel) if is_high_occupancy => &**kernel,
            _ => &*self.kernels.default,
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: `self.kernels` is not accessed again.
        let kernels = unsafe { ManuallyDrop::take(&mut self.kernels) };
        // Unloading a module waits for every running kernel.
        if let Some(handle) = &self.quarantine_handle {
            handle.drop_when_idle(kernels);
        }
    }
}

/// PTX that defines exactly one packet function.
pub(crate) struct PtxFunction<'a> {
    pub symbol: String,
    /// Whether its shape is `warp`.
    pub is_warp: bool,
    image: Image<'a>,
}

impl<'a> PtxFunction<'a> {
    pub fn read(ptx: &'a str) -> Result<Self> {
        const PREFIXES: [&str; 2] = ["gpudev_thread_function_v", "gpudev_warp_function_v"];
        let (abi_version, [thread_prefix, warp_prefix]) = (kernel::ABI_VERSION, PREFIXES);
        let not_found = |reason: String| Error::Image(format!("no packet function: {reason}"));
        let image = (image::read(ptx.as_bytes()).map_err(|error| not_found(error.to_string()))?)
            .pop()
            .ok_or_else(|| not_found("the PTX is empty".into()))?;
        let mut candidates = image.functions.iter().filter_map(|symbol| {
            let version = PREFIXES
                .iter()
                .find_map(|prefix| symbol.strip_prefix(prefix))?;
            Some((symbol.clone(), version.parse::<u32>().ok()?))
        });
        match (candidates.next(), candidates.next()) {
            (Some((symbol, version)), None) if version == abi_version => Ok(Self {
                is_warp: symbol.starts_with(warp_prefix),
                symbol,
                image,
            }),
            (Some((_, version)), None) => Err(Error::Image(format!(
                "the packet function was built for version {version} of the ABI, and this library has version {abi_version}: rebuild it"
            ))),
            (Some((first, _)), Some((second, _))) => Err(Error::InvalidArgument(format!(
                "the PTX defines more than one packet function: {first} and {second}"
            ))),
            (None, _) => Err(not_found(format!(
                "the PTX defines neither {thread_prefix}{abi_version} nor {warp_prefix}{abi_version}"
            ))),
        }
    }

    /// Returns the parts of a packet's buffer, besides its data, that the function may access.
    pub fn analyze_room_access(&self) -> RoomAccess {
        analyze_room_access(self.text(), &self.symbol)
    }

    /// The PTX without additions that the compiler rejects, such as a byte order mark.
    pub fn text(&self) -> &str {
        self.image.ptx().unwrap_or_default()
    }
}
