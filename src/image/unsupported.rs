//! Identifies unsupported file formats that are commonly mistaken for GPU code.

use crate::Error;

const SIGNATURES: &[(&[u8], &str)] = &[
    (b"BC\xc0\xde", "LLVM bitcode"),
    (b"\xde\xc0\x17\x0b", "LLVM bitcode"),
    (b"; ModuleID", "LLVM IR"),
    (b"\xed\x43\x4e\x7f", "NVIDIA's link-time IR"),
    (b"\x03\x02\x23\x07", "SPIR-V"),
    (b"\x10\xff\x10\xad", "an LLVM offload package"),
    (b"\xb1\x43\x62\x46", "a host program's pointer to a fatbin"),
    (b"!<arch>\n", "a static library"),
    (b"MZ", "a Windows program"),
    (b"\x1f\x8b", "a gzip archive"),
    (b"\x28\xb5\x2f\xfd", "a Zstandard archive"),
    (b"PK\x03\x04", "a zip archive"),
    (b"version https://git-lfs", "a Git LFS pointer"),
];

/// Builds the error for a `file` in no supported format, naming the format if it is recognized.
pub(super) fn unsupported_format_error(file: &[u8]) -> Error {
    let prefix = &file[..file.len().min(1 << 16)];
    let contains = |needle: &[u8]| prefix.windows(needle.len()).any(|window| window == needle);
    let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    let signature = SIGNATURES.iter().find(|(magic, _)| file.starts_with(magic));
    let description = match signature {
        Some((_, name)) => (*name).into(),
        None if file.is_empty() => "empty".into(),
        None if contains(b"__global__") || contains(b"__device__") => "CUDA or HIP source".into(),
        None if contains(b".amdgcn_target") => "AMD assembly".into(),
        None if prefix.iter().all(is_text) => "text that does not start with `.version`".into(),
        None => format!("binary, starting {:02x?}", &file[..file.len().min(4)]),
    };
    Error::Image(format!(
        "the data is {description}, not PTX, a cubin, a fatbin, an AMD code object or an offload bundle"
    ))
}
