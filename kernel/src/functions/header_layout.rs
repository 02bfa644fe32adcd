//! Checks `include/gpudev_function.cuh` against the Rust structs, with the host's C++ compiler.

use core::mem::offset_of;
use std::format;
use std::io::Write;
use std::process::{Command, Stdio};
use std::string::String;

use super::CUDA_HEADER as HEADER;
use crate::ring::ExtendedDescriptor;
use crate::{ABI_VERSION, Packet, Verdict};

#[test]
fn cuda_header_matches_the_rust_layout_and_abi_version() {
    for shape in ["thread", "warp"] {
        assert!(HEADER.contains(&format!("gpudev_{shape}_function_v{ABI_VERSION}(")));
    }
    let expected_values = [
        ("sizeof(Packet)", size_of::<Packet>()),
        ("offsetof(Packet, data_)", offset_of!(Packet, data)),
        ("offsetof(Packet, state_)", offset_of!(Packet, state)),
        ("offsetof(Packet, next_)", offset_of!(Packet, next)),
        ("offsetof(Packet, len_)", offset_of!(Packet, len)),
        ("offsetof(Packet, capacity_)", offset_of!(Packet, capacity)),
        ("offsetof(Packet, headroom_)", offset_of!(Packet, headroom)),
        ("offsetof(Packet, word_)", offset_of!(Packet, word)),
        ("sizeof(Segment)", size_of::<ExtendedDescriptor>()),
        (
            "offsetof(Segment, data_)",
            offset_of!(ExtendedDescriptor, address),
        ),
        (
            "offsetof(Segment, len_)",
            offset_of!(ExtendedDescriptor, len),
        ),
        (
            "offsetof(Segment, flags_)",
            offset_of!(ExtendedDescriptor, flags),
        ),
        ("int(Verdict::Forward)", Verdict::Forward as usize),
        ("int(Verdict::Drop)", Verdict::Drop as usize),
        ("int(Verdict::Failed)", Verdict::Failed as usize),
    ];
    let assertions = expected_values
        .map(|(expression, value)| format!("static_assert({expression} == {value});\n"));
    let source = format!(
        "#include <cstddef>\n#define __device__\n#define private public\n\
         extern struct Index {{ unsigned x; }} threadIdx;\n{HEADER}\nusing namespace gpudev;\n{}",
        String::from_iter(assertions)
    );
    let Ok(mut compiler) = Command::new("c++")
        .args(["-std=c++17", "-fsyntax-only", "-x", "c++", "-"])
        .stdin(Stdio::piped())
        .spawn()
    else {
        let test = std::thread::current();
        let line = format!("skipped {}: no C++ compiler\n", test.name().unwrap());
        return std::io::stderr().write_all(line.as_bytes()).unwrap();
    };
    let mut input = compiler.stdin.take().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    drop(input);
    assert!(compiler.wait().unwrap().success());
}
