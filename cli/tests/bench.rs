//! Tests that the benchmarks run and verify their results. No test asserts on speed.

use std::process::Command;

use serde_json::Value;

fn run_bench(options: &[&str]) -> std::process::Output {
    let quick_options = [
        "bench",
        "--device",
        "cpu",
        "--json",
        "--runs",
        "1",
        "--milliseconds",
        "1",
    ];
    Command::new(env!("CARGO_BIN_EXE_gpudev"))
        .args(quick_options)
        .args(options)
        .output()
        .unwrap()
}

#[test]
fn reports_figures_and_skips_on_the_cpu_device() {
    let only = [
        "host packets, replay",
        "333 bytes",
        "32-byte items: GPU, 1",
        "allocate + free, up",
        "flag",
    ];
    let output = run_bench(&only.map(|name| ["--only", name]).concat());
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let figures = report["figures"].as_array().unwrap();
    assert_eq!(figures.len(), 6);
    assert!(
        figures
            .iter()
            .all(|figure| figure["median"].as_f64().unwrap() > 0.0)
    );
    assert_eq!(
        report["skipped"][0]["reason"],
        "its kernel is for NVIDIA GPUs"
    );
}

#[test]
fn a_name_that_matches_nothing_is_an_error() {
    let output = run_bench(&["--only", "no such figure"]);
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("no such figure")
    );
}

/// Returns the names of the figures of a run that must succeed.
fn get_figure_names(options: &[&str]) -> Vec<String> {
    let output = run_bench(options);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let figures = report["figures"].as_array().unwrap().iter();
    figures
        .map(|figure| figure["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn every_function_matches_its_reference_and_rates_can_be_selected_alone() {
    let names = get_figure_names(&["--only", "functions: rate"]);
    assert!(
        names
            .iter()
            .all(|name| name.starts_with("functions: rate, Rust, "))
    );
    assert_eq!(
        names.iter().filter(|name| !name.ends_with("SMs")).count(),
        13
    );
}

#[test]
fn function_latencies_can_be_selected_alone() {
    let prefix = "functions: latency, Rust, push a VLAN tag";
    let suffixes = [
        "10% load, median",
        "10% load, p99",
        "50% load, median",
        "50% load, p99",
    ];
    assert_eq!(
        get_figure_names(&["--only", prefix]),
        suffixes.map(|suffix| format!("{prefix}, {suffix}"))
    );
}

#[test]
fn reads_literals_and_a_capture_and_names_an_invalid_file() {
    let directory = tempfile::tempdir().unwrap();
    let write_file = |name: &str, contents: &[u8]| {
        let path = directory.path().join(name);
        std::fs::write(&path, contents).unwrap();
        path.into_os_string().into_string().unwrap()
    };
    let frame = b"uSHErs and hers";
    let size = frame.len() as u32;
    let headers =
        [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 1, 0, 0, size, size].map(u32::to_le_bytes);
    let capture = write_file("one.pcap", &[headers.as_flattened(), frame].concat());
    // "he", "she" and "hers", which overlap.
    let literals = write_file("literals.hex", b"6865\r\n736865\n\n68657273");
    let name = "functions: rate, Rust, DFA scan, capture";
    assert_eq!(
        get_figure_names(&[
            "--only",
            name,
            "--literals",
            &literals,
            "--capture",
            &capture
        ])[0],
        name
    );

    let empty_capture = write_file("empty.pcap", headers[..6].as_flattened());
    for (option, path, expected_text) in [
        (
            "--literals",
            write_file("invalid.hex", b"6865\nxyz"),
            "line 2 is not hex",
        ),
        ("--literals", write_file("empty.hex", b"\n"), "no literal"),
        ("--capture", literals, "not a pcap file"),
        ("--capture", empty_capture, "no frame"),
    ] {
        let output = run_bench(&["--only", name, option, &path]);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains(option) && message.contains(expected_text),
            "{message}"
        );
    }
}
