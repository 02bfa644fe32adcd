//! The target of an AMD code object, from its metadata or from its ELF header.

use super::{malformed_error, quote_text};
use crate::{Error, Result};

/// The `EF_AMDGPU_MACH` value of the first entry of `PROCESSORS`.
const FIRST_MACHINE: u32 = 0x20;

/// Processor names without `gfx`, by their value in LLVM's `ELF.h`. `-` marks a reserved value.
const PROCESSORS: &str = "\
    600 601 700 701 702 703 704 - 801 802 803 810 900 902 904 906 \
    908 909 90c 1010 1011 1012 1030 1031 1032 1033 602 705 805 1035 1034 90a \
    940 1100 1013 1150 1103 1036 1101 1102 1200 1250 1151 941 942 - 1201 950 \
    1310 9-generic 10-1-generic 10-3-generic 11-generic 1152 - - \
    1153 12-generic 1251 12-5-generic 1172 1170 1171 9-4-generic";

/// `amdgcn-amd-amdhsa--gfx90a:xnack-` gives `gfx90a:xnack-`.
pub(super) fn parse_target_id(id: &str) -> Result<String> {
    let is_target_char = |c: char| c.is_ascii_alphanumeric() || ":+-".contains(c);
    id.splitn(5, '-')
        .nth(4)
        .filter(|target| {
            target.starts_with("gfx") && target.len() < 80 && target.chars().all(is_target_char)
        })
        .map(String::from)
        .ok_or_else(|| {
            malformed_error(
                "AMD code object",
                format!("amdhsa.target={} is not a target ID", quote_text(id)),
            )
        })
}

/// Decodes the target from the `e_flags` of a code object of this `version`.
pub(super) fn decode_elf_flags(flags: u32, version: u8) -> Result<String> {
    let machine = flags & 0xff;
    let processor = machine
        .checked_sub(FIRST_MACHINE)
        .and_then(|index| PROCESSORS.split(' ').nth(index as usize))
        .filter(|processor| *processor != "-")
        .ok_or_else(|| {
            Error::Image(format!(
                "the AMD code object has no amdhsa.target, and its processor EF_AMDGPU_MACH={machine:#x} is unknown"
            ))
        })?;
    let has_prefix =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| processor.starts_with(prefix));
    // `None` means that the code runs with either setting.
    let [sramecc, xnack] = if version == 3 {
        // One bit per feature, which counts only if the processor has the feature.
        [
            has_prefix(&["906", "908", "90a", "94", "95"]).then_some(flags & 0x200 != 0),
            has_prefix(&["801", "810", "9", "101"]).then_some(flags & 0x100 != 0),
        ]
    } else {
        // Two bits per feature: 0 is unsupported, 1 any, 2 off and 3 on.
        [flags >> 10 & 3, flags >> 8 & 3].map(|bits| (bits >= 2).then_some(bits == 3))
    };
    let mut target = format!("gfx{processor}");
    for (feature, setting) in [("sramecc", sramecc), ("xnack", xnack)] {
        if let Some(is_on) = setting {
            target += &format!(":{feature}{}", if is_on { '+' } else { '-' });
        }
    }
    Ok(target)
}
