//! `strip` and `prepend` reject offsets of 2 GiB or more, in Rust and in the CUDA C++ header.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use gpudev_kernel::Packet;

const GIB: usize = 1 << 30;

#[test]
fn rust_packet_rejects_offsets_past_2_gib() {
    // The pages are never accessed, so this uses no physical memory.
    let mut buffer = vec![0_u8; 3 * GIB];
    let base = buffer.as_ptr().addr();
    let get_bounds = |packet: &Packet| (packet.data().as_ptr().addr() - base, packet.len());
    Packet::with(&mut buffer, 0..3 * GIB, |packet| {
        assert!(!packet.strip(2 * GIB) && !packet.strip(3 * GIB));
        assert_eq!(get_bounds(packet), (0, 3 * GIB));
        assert!(packet.strip(GIB) && packet.strip(GIB - 1));
        assert_eq!(get_bounds(packet), (2 * GIB - 1, GIB + 1));
        assert!(packet.strip(GIB) && packet.headroom() == 3 * GIB - 1);
        assert_eq!(get_bounds(packet), (3 * GIB - 1, 1));
        assert!(packet.prepend(GIB) && packet.prepend(2 * GIB - 1));
        assert_eq!(get_bounds(packet), (0, 3 * GIB));
    });
    Packet::with(&mut buffer, 3 * GIB..3 * GIB, |packet| {
        assert!(!packet.prepend(2 * GIB) && !packet.prepend(3 * GIB));
        assert!(packet.strip(0) && packet.prepend(1));
        assert_eq!(get_bounds(packet), (3 * GIB - 1, 1));
    });
}

/// Runs the header on the host. `Packet` has no constructor, so the program copies its fields in.
const CPP_PROGRAM: &str = r#"
#include <cassert>
#include <cstdint>
#include <cstring>
#define __device__
struct { unsigned x; } threadIdx;
#include <gpudev_function.cuh>

constexpr unsigned GIB = 1u << 30;
constexpr uintptr_t BASE = 1ull << 40;

static gpudev::Packet make_packet(unsigned len, unsigned capacity, unsigned headroom) {
    struct { uintptr_t data, state, next; unsigned len, capacity, headroom, word; } fields =
        {BASE, 0, 0, len, capacity, headroom, 0};
    gpudev::Packet packet;
    memcpy(static_cast<void *>(&packet), &fields, sizeof packet);
    return packet;
}

int main() {
    gpudev::Packet packet = make_packet(3 * GIB, 3 * GIB, 0);
    assert(!packet.strip(2 * GIB) && !packet.strip(3 * GIB));
    assert(packet.strip(GIB) && packet.strip(GIB - 1));
    assert(uintptr_t(packet.data()) == BASE + 2 * GIB - 1 && packet.len() == GIB + 1);
    assert(packet.prepend(2 * GIB - 1) && uintptr_t(packet.data()) == BASE);

    packet = make_packet(0, 0, 3 * GIB);
    assert(!packet.prepend(2 * GIB) && packet.strip(0) && packet.prepend(1));
}
"#;

#[test]
fn cuda_header_rejects_offsets_past_2_gib() {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packet_bounds");
    let source = program.with_extension("cpp");
    std::fs::write(&source, CPP_PROGRAM).unwrap();
    let Ok(status) = Command::new("c++")
        .args(["-std=c++17", "-Wall", "-Werror", "-I"])
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("include"))
        .args([&source, Path::new("-o"), &program])
        .status()
    else {
        let message = "skipped cuda_header_rejects_offsets_past_2_gib: no C++ compiler";
        return writeln!(std::io::stderr(), "{message}").unwrap();
    };
    assert!(status.success());
    assert!(Command::new(program).status().unwrap().success());
}
