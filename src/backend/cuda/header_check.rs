//! Checks our constants, layouts and signatures against NVIDIA's `cuda.h`, using a C compiler.

use std::fmt::Write as _;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use super::sys::*;
use super::{api, attributes};

/// Converts a Rust type of the function table to C syntax.
fn to_c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{}*", to_c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*const ") {
        return format!("{} const*", to_c_type(target));
    }
    match rust {
        "c_uchar" => "unsigned char",
        "c_uint" => "unsigned",
        "c_ulonglong" => "unsigned long long",
        "u32" => "cuuint32_t",
        "usize" => "size_t",
        other => other.trim_start_matches("c_"),
    }
    .into()
}

macro_rules! layouts {
    ($($type:ident { $($field:ident: $c_field:literal),+ })+) => {
        [$(
            format!("sizeof({}) == {}", stringify!($type), size_of::<$type>()),
            format!("_Alignof({}) == {}", stringify!($type), align_of::<$type>()),
            $(format!(
                "offsetof({}, {}) == {}", stringify!($type), $c_field, offset_of!($type, $field)
            ),)+
        )+]
    };
}

fn generate_assertions() -> String {
    let mut source = String::from("#include <stddef.h>\n#include <cuda.h>\n");
    let mut conditions = Vec::from(layouts! {
        CUmemLocation { r#type: "type", id: "id" }
        CUmemAccessDesc { location: "location", flags: "flags" }
        CUmemAllocationProp {
            r#type: "type",
            requestedHandleTypes: "requestedHandleTypes",
            location: "location",
            win32HandleMetaData: "win32HandleMetaData",
            compressionType: "allocFlags.compressionType",
            gpuDirectRDMACapable: "allocFlags.gpuDirectRDMACapable"
        }
        CUstreamBatchMemOpParams { operation: "operation", flags: "flushRemoteWrites.flags" }
    });
    conditions.extend(
        ALIASES
            .iter()
            .map(|(name, size)| format!("sizeof({name}) == {size}")),
    );
    conditions.extend(
        CONSTANTS
            .iter()
            .map(|(name, value)| format!("{name} == {value}")),
    );
    for attribute in attributes::ALL {
        let name = format!("CU_DEVICE_ATTRIBUTE_{}", attribute.label.to_uppercase());
        if attribute.number == attributes::DMA_BUF_MMAP_SUPPORTED.number {
            writeln!(
                source,
                "#if CUDA_VERSION < 13030\n#define {name} 152\n#endif"
            )
            .unwrap();
        }
        conditions.push(format!("{name} == {}", attribute.number));
    }
    for (name, arguments) in api::SIGNATURES {
        // A macro of this name would redirect the exported function to a newer version.
        writeln!(
            source,
            "#ifdef {name}\n#error {name} has a newer version\n#endif"
        )
        .unwrap();
        let types: Vec<String> = arguments.iter().map(|rust| to_c_type(rust)).collect();
        let types = if types.is_empty() {
            "void".into()
        } else {
            types.join(", ")
        };
        conditions.push(format!(
            "__builtin_types_compatible_p(__typeof__({name}), CUresult({types}))"
        ));
    }
    for condition in conditions {
        writeln!(source, "_Static_assert({condition}, \"{condition}\");").unwrap();
    }
    source
}

#[test]
fn function_table_matches_cuda_h() {
    let home = std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    let include = PathBuf::from(home).join("include");
    let header = std::fs::read_to_string(include.join("cuda.h")).unwrap_or_default();
    if !header.contains("CUDA_VERSION 13") {
        let message =
            b"skipped function_table_matches_cuda_h: set CUDA_HOME to a CUDA 13 toolkit\n";
        std::io::Write::write_all(&mut std::io::stderr(), message).unwrap();
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let compile = |source: String| {
        let file = directory.path().join("table.c");
        std::fs::write(&file, source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-fsyntax-only", "-I"])
            .arg(&include)
            .arg(file)
            .output()
            .unwrap()
    };
    let output = compile(generate_assertions());
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let narrowed =
        generate_assertions().replace("CUdeviceptr*, size_t)", "CUdeviceptr*, unsigned)");
    assert!(
        !compile(narrowed).status.success(),
        "the compiler accepted an incorrect signature"
    );
}
