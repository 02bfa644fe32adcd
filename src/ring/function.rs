//! Loads packet functions, and publishes their state.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use gpudev_kernel::ring::RoomAccess;
use gpudev_kernel::{Verdict, functions};

use super::Mode;
use super::launcher::Launcher;
use super::program::{Program, PtxFunction};
use super::state::FunctionState;
use crate::backend::Lease;
use crate::probe::Capabilities;
use crate::{Buffer, Device, Error, Result, kernel};

/// The built-in packet functions. [`kernel::functions`] defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Builtin {
    /// Swaps a frame's source and destination MAC addresses.
    Swap,
    /// Forwards every packet unchanged.
    Pass,
    /// Swaps the MAC addresses, and increments a counter in them on each pass through a ring.
    CountedSwap,
    /// Swaps the MAC addresses, then busy-waits for the number of nanoseconds in the packet's word.
    Work,
    /// Drops a frame whose IPv4, TCP or UDP checksum is wrong.
    Checksum,
    /// Like `Checksum`, for packets from a capture file. Each packet's word is its
    /// [`CaptureInfo`](functions::CaptureInfo): its link type, and whether it is truncated.
    CaptureChecksum,
}

impl Builtin {
    /// Returns the host function and its PTX.
    fn get_code(self) -> (fn(&mut kernel::Packet) -> Verdict, &'static str) {
        match self {
            Self::Swap => (functions::swap, include_str!("ptx/swap.ptx")),
            Self::Pass => (functions::pass, include_str!("ptx/pass.ptx")),
            Self::CountedSwap => (
                functions::counted_swap,
                include_str!("ptx/counted_swap.ptx"),
            ),
            Self::Work => (functions::work, include_str!("ptx/work.ptx")),
            Self::Checksum => (functions::checksum, include_str!("ptx/checksum.ptx")),
            Self::CaptureChecksum => (
                functions::capture_checksum,
                include_str!("ptx/capture_checksum.ptx"),
            ),
        }
    }
}

/// The part of a [`Function`] that holds no state and no device handle, and so can be cached.
#[derive(Clone)]
pub(super) struct LoadedCode {
    pub program: Arc<Program>,
    pub profile: FunctionProfile,
    /// The launcher of all the function's `Mode::Resident` rings, on a device where they share one.
    shared_launcher: Option<Arc<Launcher>>,
}

/// What is known about a function's code. It determines the defaults of its rings.
#[derive(Clone, Copy)]
pub(super) struct FunctionProfile {
    pub room_access: RoomAccess,
    /// Whether it is written for host memory, with wide loads, so that staging gains nothing.
    pub runs_in_place: bool,
    /// Whether PCIe is known to bound it, so that more warps gain nothing.
    pub is_pcie_bound: bool,
    pub header_bytes: Option<usize>,
}

/// A packet function that is loaded on a device. On a GPU, one persistent kernel serves all of its
/// rings. Clones share the code and the state.
///
/// ```
/// use gpudev::{Device, Function, Pool, PoolConfig, Ring, Selector, Verdict};
/// use std::time::Duration;
///
/// let device = Device::open(Selector::Cpu)?;
/// let drop_runts = Function::from_fn(&device, |packet| match packet.len() {
///     ..60 => Verdict::Drop,
///     _ => Verdict::Forward,
/// })?;
/// let (mut producer, mut consumer) = Ring::builder(&drop_runts).build()?;
///
/// let pool = Pool::new(&device, PoolConfig::default())?;
/// let mut burst = Vec::from_iter(pool.take());
/// burst[0].set_len(14)?;
/// producer.submit(&mut burst)?;
/// consumer.wait(Duration::from_secs(60))?;
/// consumer.collect(&mut burst, 32)?;
/// assert_eq!(burst[0].verdict(), Verdict::Drop);
/// # Ok::<(), gpudev::Error>(())
/// ```
#[derive(Clone)]
pub struct Function {
    pub(super) code: LoadedCode,
    pub(super) state: Arc<FunctionState>,
    device: Device,
}

#[allow(unsafe_code)]
impl Function {
    /// Returns a built-in function, with no state. Its code is loaded once for each device.
    pub fn builtin(device: &Device, builtin: Builtin) -> Result<Self> {
        let (on_host, ptx) = builtin.get_code();
        let is_swap = matches!(builtin, Builtin::Swap | Builtin::CountedSwap);
        // SAFETY: `ptx` is compiled from `on_host`, which is safe Rust.
        let mut function = unsafe { Self::load_cached(device, on_host, ptx) }?;
        function.code.profile.header_bytes = is_swap.then_some(16);
        function.code.profile.is_pcie_bound = is_swap || builtin == Builtin::Pass;
        Ok(function)
    }

    /// Loads one of the library's own functions, once for each device.
    ///
    /// # Safety
    /// The function in `ptx` accesses only its packet's buffer and its state.
    pub(crate) unsafe fn load_cached(
        device: &Device,
        on_host: fn(&mut kernel::Packet) -> Verdict,
        ptx: &'static str,
    ) -> Result<Self> {
        let mut cache = device.get_scheduler()?.function_cache.lock();
        if let Some(code) = cache.get(ptx) {
            return Ok(Self::from_code(device, code.clone()));
        }
        // SAFETY: `ptx` accesses only its packet's buffer and its state, as `# Safety` requires.
        let mut function = unsafe { Self::new(device, on_host, ptx) }?;
        function.code.profile.runs_in_place = true;
        cache.insert(ptx, function.code.clone());
        Ok(function)
    }

    /// Loads a Rust function on any device. The CPU device runs `on_host`. A GPU runs `ptx`, which
    /// `gpudev compile` produces from the same source. See also [`load_function!`](crate::load_function).
    ///
    /// # Safety
    /// The function in `ptx` accesses only its packet, including headroom and tailroom, and its
    /// state.
    pub unsafe fn new(
        device: &Device,
        on_host: fn(&mut kernel::Packet) -> Verdict,
        ptx: &str,
    ) -> Result<Self> {
        if device.backend()?.execution_model().runs_host_code {
            Ok(Self::from_fn(device, on_host)?.with_room_access_of(ptx))
        } else {
            // SAFETY: `ptx` accesses only its packet's buffer and its state, as `# Safety` requires.
            unsafe { Self::from_ptx(device, ptx) }
        }
    }

    /// Loads a closure on the CPU device. If it panics, that packet gets [`Verdict::Failed`].
    pub fn from_fn(
        device: &Device,
        function: impl Fn(&mut kernel::Packet) -> Verdict + Send + Sync + 'static,
    ) -> Result<Self> {
        if !device.backend()?.execution_model().runs_host_code {
            return Err(Error::Unsupported(format!(
                "only the CPU device runs host functions: compile this one to PTX for {}",
                device.info().name
            )));
        }
        let program = Program::from_host_function(device, move |packet| {
            let verdict = catch_unwind(AssertUnwindSafe(|| function(packet)));
            verdict.unwrap_or(Verdict::Failed) as u32
        })?;
        Self::from_program(device, program)
    }

    /// Links PTX that defines one packet function, written in Rust, CUDA C++ or PTX.
    ///
    /// # Safety
    /// The function accesses only its packet and its state. It may access the headroom or tailroom
    /// only after checking its size, unless its rings turn [staging](super::Ring::staging) off.
    pub unsafe fn from_ptx(device: &Device, ptx: &str) -> Result<Self> {
        // SAFETY: `ptx` accesses only its packet's buffer and its state, as `# Safety` requires.
        Ok(unsafe { Self::from_linked_ptx(device, ptx, &[]) }?.with_room_access_of(ptx))
    }

    /// Limits staging to the parts of a packet's buffer that the function in `ptx` may access.
    pub(crate) fn with_room_access_of(mut self, ptx: &str) -> Self {
        if let Ok(function) = PtxFunction::read(ptx) {
            self.code.profile.room_access = function.analyze_room_access();
        }
        self
    }

    /// Like [`from_ptx`](Self::from_ptx), with `libraries` that define what the function calls.
    ///
    /// # Safety
    /// The function and `libraries` access only the packet's buffer and the state.
    pub(crate) unsafe fn from_linked_ptx(
        device: &Device,
        ptx: &str,
        libraries: &[&str],
    ) -> Result<Self> {
        let info = device.info();
        if !info.capabilities.contains(Capabilities::RINGS) {
            let missing = info
                .missing
                .iter()
                .find(|missing| missing.capability == Capabilities::RINGS);
            let hint = missing.map_or("", |missing| &missing.remedy);
            return Err(Error::Unsupported(format!(
                "packet rings are unsupported on {}: {hint}",
                info.name
            )));
        }
        // SAFETY: the code accesses only the packet's buffer and the state, as `# Safety` requires.
        let program = unsafe { Program::from_ptx(device, ptx, libraries) }?;
        Self::from_program(device, program)
    }

    fn from_program(device: &Device, program: Program) -> Result<Self> {
        let program = Arc::new(program);
        let shared_launcher = (device.get_scheduler()?.plan.is_kernel_shared)
            .then(|| create_launcher(device, &program, Mode::Resident))
            .transpose()?;
        let code = LoadedCode {
            program,
            shared_launcher,
            profile: FunctionProfile {
                room_access: RoomAccess::ALL,
                runs_in_place: false,
                is_pcie_bound: false,
                header_bytes: None,
            },
        };
        Ok(Self::from_code(device, code))
    }

    /// Returns the launcher for a new ring.
    pub(super) fn get_or_create_launcher(&self, mode: Mode) -> Result<Arc<Launcher>> {
        let launcher = match &self.code.shared_launcher {
            Some(launcher) if mode == Mode::Resident => launcher.clone(),
            _ => create_launcher(&self.device, &self.code.program, mode)?,
        };
        self.state.add_reader(&launcher);
        Ok(launcher)
    }

    fn from_code(device: &Device, code: LoadedCode) -> Self {
        Self {
            code,
            state: Arc::default(),
            device: device.clone(),
        }
    }

    /// Returns a function with the same code and kernel, and a separate, initially empty state.
    pub fn with_own_state(&self) -> Self {
        Self {
            state: Arc::default(),
            ..self.clone()
        }
    }

    /// The device on which the function is loaded.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Replaces the function's state, even while packets are in flight. Each packet sees either
    /// the old state or the new one, and packets submitted after the call see the new one. Finish
    /// writing `state` before this call.
    ///
    /// Returns the old state once no packet can read it any more. This waits for the bursts that
    /// are being processed, not for the backlog. [`Error::TimedOut`] means that one burst has taken
    /// over 5 s. The new state is then in effect, and the old one is released when its kernel exits.
    pub fn publish(&self, state: Option<Arc<Buffer>>) -> Result<Option<Arc<Buffer>>> {
        let accessor = self.device.owner()?;
        if let Some(buffer) = state
            .as_ref()
            .filter(|buffer| !buffer.block().span().is_reachable_by(accessor))
        {
            return Err(Error::Unreachable {
                address: buffer.block().address(),
                size: buffer.size(),
            });
        }
        self.state.replace(state).wait_for_readers()
    }
}

fn create_launcher(device: &Device, program: &Arc<Program>, mode: Mode) -> Result<Arc<Launcher>> {
    let scheduler_thread = device.get_scheduler()?.get_or_spawn_thread()?;
    let launcher = Arc::new(Launcher::new(device, program.clone(), scheduler_thread)?);
    if mode == Mode::Resident {
        let lease: Weak<dyn Lease> = Arc::<Launcher>::downgrade(&launcher);
        device.backend()?.leases().add(lease);
    }
    Ok(launcher)
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Function").field(&self.device).finish()
    }
}
