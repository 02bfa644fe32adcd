//! Checks `sys` and `api` against the HSA runtime's headers, using a C compiler.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::{api, sys};

/// Defines the Rust type names of the function table in C.
const PRELUDE: &str = "
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
typedef void c_void;
typedef char c_char;
typedef int c_int;
typedef uint32_t u32;
typedef uint64_t u64;
typedef size_t usize;
typedef void (*QueueCallback)(hsa_status_t, hsa_queue_t *, void *);
";

fn to_c_type(rust: &str) -> String {
    let visited = rust
        .strip_prefix("Visitor<")
        .and_then(|rest| rest.strip_suffix('>'));
    match (visited, rust.split_once(' ')) {
        (Some(item), _) => format!("hsa_status_t (*)({}, void *)", to_c_type(item)),
        (_, Some(("*mut", target))) => to_c_type(target) + " *",
        (_, Some(("*const", target))) => to_c_type(target) + " const *",
        _ => rust.replace("()", "void"),
    }
}

/// Returns C expressions that must be true. Debian 12's headers are those of ROCm 5.2.
fn generate_conditions(after_rocm_5_2: bool) -> Vec<String> {
    let newer = if after_rocm_5_2 {
        sys::CONSTANTS_AFTER_ROCM_5_2
    } else {
        &[]
    };
    let numbers = [sys::LAYOUTS, sys::CONSTANTS, newer].concat();
    let numbers = numbers.iter().map(|(expression, value)| {
        // Newer headers add event types to the union, and only the runtime allocates an event.
        let relation = if *expression == "sizeof(hsa_amd_event_t)" {
            ">="
        } else {
            "=="
        };
        format!("{} {relation} {value}", expression.replace("r#", ""))
    });
    let functions = api::SIGNATURES.iter();
    let functions = functions.filter(|function| after_rocm_5_2 || !function.0.ends_with("_dmabuf"));
    let functions = functions.map(|(name, result, arguments)| {
        let arguments: Vec<_> = arguments
            .iter()
            .map(|argument| to_c_type(argument))
            .collect();
        let arguments = if arguments.is_empty() {
            "void".into()
        } else {
            arguments.join(", ")
        };
        format!(
            "_Generic(&{name}, {} (*)({arguments}): 1, default: 0)",
            to_c_type(result)
        )
    });
    numbers.chain(functions).collect()
}

#[test]
fn function_table_matches_hsa_headers() {
    let include = PathBuf::from(std::env::var_os("HSA_INCLUDE").unwrap_or("/usr/include".into()));
    let Ok(header) = std::fs::read_to_string(include.join("hsa/hsa_ext_amd.h")) else {
        let message = b"skipped function_table_matches_hsa_headers: install libhsa-runtime-dev, or set HSA_INCLUDE\n";
        return std::io::stderr().write_all(message).unwrap();
    };
    let compile_assertions = |conditions: &[String]| {
        let mut cc = Command::new("cc");
        cc.args(["-fsyntax-only", "-xc", "-", "-I"]).arg(&include);
        let mut cc = cc
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let lines: Vec<_> = conditions
            .iter()
            .map(|condition| format!("_Static_assert({condition}, {condition:?});"))
            .collect();
        writeln!(cc.stdin.take().unwrap(), "{PRELUDE}{}", lines.join("\n")).unwrap();
        let output = cc.wait_with_output().unwrap();
        output
            .status
            .success()
            .then_some(())
            .ok_or(String::from_utf8(output.stderr).unwrap())
    };
    let conditions = generate_conditions(header.contains("HSA_AMD_AGENT_INFO_NEAREST_CPU"));
    compile_assertions(&conditions).unwrap_or_else(|errors| panic!("{errors}"));
    println!("verified {} conditions", conditions.len());

    let copy = conditions
        .iter()
        .find(|condition| condition.contains("hsa_memory_copy"))
        .unwrap();
    let diagnostics = compile_assertions(&[copy.replace("usize", "u32")]).unwrap_err();
    assert!(
        diagnostics.contains("assertion failed") || diagnostics.contains("static_assert failed")
    );
}
