//! Opens the device, loads the packet function and configures rings from the options.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use gpudev::kernel::functions::WORK_ONLY;
use gpudev::probe::{self, Capabilities, Probe};
use gpudev::ring::{Builtin, Function, Mode, Ring};
use gpudev::{Device, Selector, image};

use crate::options::{self, Options, Traffic};
use crate::report::print_message;

/// The expected effect of the packet function on a valid frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Nothing,
    Swap,
    CountedSwap,
    Unknown,
}

pub struct Engine {
    pub device: Device,
    /// The device name to report.
    pub name: String,
    pub effect: Effect,
    /// Whether the function may read bytes after the MAC addresses.
    pub reads_payload: bool,
    /// The argument that the function expects in each packet's word.
    pub word: u32,
    /// Whether the function reads each packet's link type and truncation flag from its word.
    pub needs_capture_info: bool,
    function: Function,
}

impl Engine {
    pub fn open(options: &Options) -> Result<Self> {
        let (name, work) = (options.function.to_str(), options.work);
        let is_replay = options.traffic == Some(Traffic::Replay);
        let (builtin, effect, word) = match name {
            Some("swap") if work > 0 => (Some(Builtin::Work), Effect::Swap, work),
            Some("pass") if work > 0 => (Some(Builtin::Work), Effect::Nothing, work | WORK_ONLY),
            _ if work > 0 => bail!("--work {work} requires --function swap or pass"),
            Some("swap") if is_replay => (Some(Builtin::CountedSwap), Effect::CountedSwap, 0),
            Some("swap") => (Some(Builtin::Swap), Effect::Swap, 0),
            Some("pass") => (Some(Builtin::Pass), Effect::Nothing, 0),
            Some("checksum") if options.input.is_some() => {
                (Some(Builtin::CaptureChecksum), Effect::Nothing, 0)
            }
            Some("checksum") => (Some(Builtin::Checksum), Effect::Nothing, 0),
            _ => (None, Effect::Unknown, 0),
        };
        let ptx = builtin
            .is_none()
            .then(|| read_ptx(&options.function))
            .transpose()?;
        let open_device = |selector| -> Result<_> {
            let device = Device::open(selector)?;
            let function = match builtin {
                Some(builtin) => Function::builtin(&device, builtin)?,
                None => load_function(&device, ptx.as_deref().unwrap_or_default())
                    .with_context(|| format!("cannot load {:?}", options.function))?,
            };
            Ok((selector, device, function))
        };
        let (selector, device, function) = match options.device.as_str() {
            "auto" => open_first_usable(&probe::probe(), builtin.is_some(), open_device)?,
            name => open_device(name.parse()?)?,
        };
        Ok(Self {
            name: match selector {
                Selector::Cpu => selector.to_string(),
                _ => device.info().name.clone(),
            },
            device,
            effect,
            reads_payload: !matches!(name, Some("swap" | "pass")),
            word,
            needs_capture_info: builtin == Some(Builtin::CaptureChecksum),
            function,
        })
    }

    pub fn may_resize(&self) -> bool {
        self.effect == Effect::Unknown
    }

    pub fn configure_ring(&self, options: &Options) -> Ring<'_> {
        let mode = match options.mode {
            options::Mode::Resident => Mode::Resident,
            options::Mode::Launch => Mode::Launch,
        };
        // The ring's capacity is in groups of 32 segments.
        let segment_count = options.burst * if options.split.is_some() { 2 } else { 1 };
        let bursts = options.in_flight() * segment_count.div_ceil(32);
        Ring::builder(&self.function)
            .bursts(bursts.min(Ring::MAX_BURSTS))
            .mode(mode)
    }
}

/// Implements `--device auto`: returns the result of `open` for the first GPU that supports rings
/// and for which `open` succeeds. Otherwise it opens the CPU device, if `runs_on_cpu`.
pub fn open_first_usable<T>(
    probe: &Probe,
    runs_on_cpu: bool,
    open: impl Fn(Selector) -> Result<T>,
) -> Result<T> {
    let mut reasons = Vec::new();
    for (index, info) in probe.indexed() {
        let result = if info.capabilities.contains(Capabilities::RINGS) {
            open(Selector::Index(index))
        } else {
            let mut missing = info.missing.iter();
            let missing = missing.find(|missing| missing.capability == Capabilities::RINGS);
            let remedy = missing.map_or("use another GPU", |missing| &missing.remedy);
            Err(anyhow!("packet rings are unsupported: {remedy}"))
        };
        match result {
            Ok(opened) => {
                reasons
                    .iter()
                    .for_each(|reason| print_message(format_args!("skipping {reason}")));
                return Ok(opened);
            }
            Err(error) => reasons.push(format!("GPU {index}, {}: {error:#}", info.name)),
        }
    }
    let problem = if reasons.is_empty() {
        "no GPU"
    } else {
        "no usable GPU"
    };
    reasons.extend(probe.unavailable.iter().map(ToString::to_string));
    let reasons = reasons.join("; ");
    if !runs_on_cpu {
        bail!("a --function file needs a GPU, and there is {problem} ({reasons})");
    }
    print_message(format_args!(
        "using the CPU device, since there is {problem} ({reasons})"
    ));
    open(Selector::Cpu)
}

/// Reads PTX as `gpudev inspect` does, in any text encoding that `gpudev::image` accepts.
fn read_ptx(path: &Path) -> Result<String> {
    let bytes = image::read_file(path).with_context(|| {
        format!("--function {path:?} is not swap, pass, checksum or a readable PTX file")
    })?;
    let images = image::read(&bytes).with_context(|| format!("cannot load {path:?}"))?;
    match &images[..] {
        [image] if image.ptx().is_some() => Ok(image.ptx().unwrap_or_default().into()),
        _ => {
            let formats: Vec<_> = images.iter().map(ToString::to_string).collect();
            bail!(
                "cannot load {path:?}: expected one PTX module, found {}",
                formats.join(", ")
            )
        }
    }
}

#[allow(unsafe_code)]
fn load_function(device: &Device, ptx: &str) -> Result<Function> {
    // SAFETY: `--function FILE` is trusted code, like any program that the user runs. It must
    // access only its packet's buffer.
    Ok(unsafe { Function::from_ptx(device, ptx) }?)
}
