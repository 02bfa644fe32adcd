//! Checks whether an image is compatible with a device, and selects the best of several.

use std::fmt;

use super::{Format, Image};
use crate::backend::info::{BackendKind, DeviceInfo};
use crate::{Error, Result};

/// The sort key of a compatible image: whether it is machine code for the device's exact
/// architecture, its target version, and how specific its feature set is.
type Rank = (bool, u32, usize);

/// The maximum number of images that an error message lists.
const MAX_LISTED_IMAGES: usize = 16;

impl Image<'_> {
    /// Checks that the image can run on `device`.
    ///
    /// # Errors
    /// [`Error::Image`] names the image's target, the device's target and the incompatibility.
    pub fn check_fit(&self, device: &DeviceInfo) -> Result<()> {
        best(std::slice::from_ref(self), device).map(drop)
    }
}

/// Selects the best image for `device`. It prefers machine code to PTX, a newer target to an older
/// one, and architecture-specific code to family-specific code.
///
/// # Errors
/// [`Error::Image`] names the device's target and why each image is incompatible.
pub fn best<'s, 'a>(images: &'s [Image<'a>], device: &DeviceInfo) -> Result<&'s Image<'a>> {
    let mut reasons = Vec::new();
    let mut best_match: Option<(Rank, &Image<'_>)> = None;
    for image in images {
        match rank_image(image, device) {
            Ok(rank) if best_match.is_none_or(|(best, _)| rank > best) => {
                best_match = Some((rank, image))
            }
            Err(reason) if reasons.len() < MAX_LISTED_IMAGES => {
                reasons.push(format!("the {image} {reason}"))
            }
            _ => {}
        }
    }
    best_match.map(|(_, image)| image).ok_or_else(|| {
        let device = match device.backend {
            BackendKind::Cpu => "the CPU device".into(),
            _ => format!("{} ({})", device.name, device.target),
        };
        Error::Image(format!(
            "no image is compatible with {device}: {}",
            reasons.join("; ")
        ))
    })
}

/// Selects the [`best`] image of each container, in file order. Loading all of them gives every
/// kernel that the file has for `device`. A container with no compatible image is omitted.
///
/// # Errors
/// As for [`best`], if no container has a compatible image.
pub fn select_per_container<'s, 'a>(
    images: &'s [Image<'a>],
    device: &DeviceInfo,
) -> Result<Vec<&'s Image<'a>>> {
    best(images, device)?;
    let containers = images.chunk_by(|a, b| a.container == b.container);
    Ok(containers
        .filter_map(|images| best(images, device).ok())
        .collect())
}

fn rank_image(image: &Image<'_>, device: &DeviceInfo) -> Result<Rank, String> {
    match (image.format, device.backend) {
        (Format::Ptx { .. } | Format::Cubin, BackendKind::Cuda) => rank_nvidia_image(image, device),
        (Format::Ptx { .. } | Format::Cubin, _) => Err("needs an NVIDIA GPU".into()),
        (Format::AmdCodeObject { .. }, BackendKind::Hsa) => rank_amd_image(image, device),
        (Format::AmdCodeObject { .. }, _) => Err("needs an AMD GPU".into()),
        (Format::UnknownFatbinEntry { .. } | Format::UnknownBundleEntry, _) => {
            Err("cannot be loaded".into())
        }
    }
}

/// NVIDIA's feature sets, from the most portable to the least.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FeatureSet {
    Baseline,
    FamilySpecific,
    ArchSpecific,
}

/// A name such as `sm_90a`. All digits but the last are the major version.
pub(super) struct NvidiaTarget {
    number: u32,
    feature_set: FeatureSet,
}

impl NvidiaTarget {
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.strip_prefix("sm_").or(name.strip_prefix("compute_"))?;
        let (digits, feature_set) = match (name.strip_suffix('a'), name.strip_suffix('f')) {
            (Some(digits), _) => (digits, FeatureSet::ArchSpecific),
            (_, Some(digits)) => (digits, FeatureSet::FamilySpecific),
            _ => (name, FeatureSet::Baseline),
        };
        let number = digits.parse().ok()?;
        Some(Self {
            number,
            feature_set,
        })
    }
}

impl fmt::Display for NvidiaTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.feature_set {
            FeatureSet::Baseline => "",
            FeatureSet::FamilySpecific => "f",
            FeatureSet::ArchSpecific => "a",
        };
        write!(f, "sm_{}{suffix}", self.number)
    }
}

fn rank_nvidia_image(image: &Image<'_>, device: &DeviceInfo) -> Result<Rank, String> {
    let targets = NvidiaTarget::parse(&image.target).zip(NvidiaTarget::parse(&device.target));
    let (
        NvidiaTarget {
            number,
            feature_set,
        },
        device_arch,
    ) = targets.ok_or("has an unrecognized target architecture")?;
    let is_cubin = image.format == Format::Cubin;
    if feature_set == FeatureSet::ArchSpecific && device_arch.number != number {
        return Err(format!("runs only on sm_{number}"));
    }
    let in_family = device_arch.number / 10 == number / 10 && device_arch.number >= number;
    if (is_cubin || feature_set == FeatureSet::FamilySpecific) && !in_family {
        return Err(format!("runs only on sm_{number} to sm_{}9", number / 10));
    }
    if device_arch.number < number {
        return Err(format!("needs sm_{number} or newer"));
    }
    let max_version = get_max_ptx_version(device.driver_version);
    if matches!(image.format, Format::Ptx { version } if version > max_version) {
        let (major, minor) = device.driver_version;
        return Err(format!(
            "is newer than the driver, whose CUDA {major}.{minor} reads PTX up to {}.{}",
            max_version.0, max_version.1
        ));
    }
    Ok((is_cubin, number, feature_set as usize))
}

/// From the release history in the PTX manual. CUDA 12.6 brought no new ISA.
fn get_max_ptx_version(cuda: (u32, u32)) -> (u32, u32) {
    match cuda {
        (12, minor @ 6..) => (8, minor - 1),
        (major, minor) => (major.saturating_sub(4), minor),
    }
}

fn rank_amd_image(image: &Image<'_>, device: &DeviceInfo) -> Result<Rank, String> {
    if image.relocatable {
        return Err("is an object file: link it with `ld.lld -shared`".into());
    }
    let (mut image_features, mut device_features) =
        (image.target.split(':'), device.target.split(':'));
    let (processor, device_arch) = (
        image_features.next().unwrap_or(""),
        device_features.next().unwrap_or(""),
    );
    if processor != device_arch && !generic_processor_includes(processor, device_arch) {
        return Err("is for another processor".into());
    }
    // A feature that the image omits matches either setting. One that the device omits is off.
    for feature in image_features.clone() {
        let name = feature.trim_end_matches(['+', '-']);
        let is_on = device_features
            .clone()
            .any(|device_feature| device_feature.strip_suffix('+') == Some(name));
        if feature.ends_with('+') != is_on {
            return Err(format!("needs {name} {}", if is_on { "off" } else { "on" }));
        }
    }
    Ok((processor == device_arch, 0, image_features.count()))
}

/// Whether the generic `processor` of code object v6 includes `device_arch`.
fn generic_processor_includes(processor: &str, device_arch: &str) -> bool {
    let has_prefix = |prefixes: &[&str]| {
        prefixes
            .iter()
            .any(|prefix| device_arch.starts_with(prefix))
    };
    match processor.strip_suffix("-generic") {
        None => false,
        Some("gfx9") => has_prefix(&["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"]),
        Some("gfx9-4") => has_prefix(&["gfx94", "gfx950"]),
        Some("gfx11") => has_prefix(&["gfx110", "gfx115"]),
        Some("gfx12") => has_prefix(&["gfx120"]),
        // `gfx10-3` is every `gfx103x`.
        Some(series) => series.contains('-') && has_prefix(&[&series.replace('-', "")]),
    }
}
