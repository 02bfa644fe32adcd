//! End-to-end tests of the `gpudev` command.

#[allow(dead_code)]
#[path = "../../tests/cuda/mock/mod.rs"]
mod mock;

use std::io::Write;
use std::process::{Command, Output};

use mock::MockDriver;
use serde_json::{Value, json};

fn build_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpudev"));
    command.args(arguments);
    command
}

fn run_with_mock(mock: &MockDriver, arguments: &[&str]) -> Output {
    let mut command = build_command(arguments);
    let _libraries = mock.install(&mut command);
    command.output().unwrap()
}

fn mock_without_driver() -> MockDriver {
    MockDriver {
        libraries: vec![],
        ..MockDriver::new()
    }
}

/// Writes directly to stderr, which the test harness does not capture.
fn report_skip(reason: &str) {
    let thread = std::thread::current();
    let test_name = thread.name().unwrap_or_default();
    let line = format!("skipped {test_name}: {reason}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn as_text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[track_caller]
fn expect_success(output: &Output) -> &str {
    assert!(
        output.status.success(),
        "{}{}",
        as_text(&output.stdout),
        as_text(&output.stderr)
    );
    as_text(&output.stdout)
}

fn parse_json(output: &Output) -> Value {
    serde_json::from_str(expect_success(output)).unwrap()
}

#[track_caller]
fn assert_fails(output: &Output, expected_text: &str) {
    let message = as_text(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(
        message.contains(expected_text) && message.lines().count() == 1,
        "{message}"
    );
}

#[test]
fn info_reports_why_no_gpu_is_available() {
    let report = parse_json(&run_with_mock(&mock_without_driver(), &["info", "--json"]));
    assert!(report["devices"].is_array());
    assert_eq!(report["unavailable"][0]["backend"], "cuda");
    let reason = report["unavailable"][0]["reason"].as_str().unwrap();
    assert!(reason.contains("not installed"));
    assert!(
        expect_success(&run_with_mock(&mock_without_driver(), &["info"])).contains("not installed")
    );
}

#[test]
fn info_names_an_inaccessible_device_file() {
    // Runs in new user and mount namespaces, with a private /dev and no capabilities.
    let script = "mount -t tmpfs none /dev && touch /dev/nvidiactl && chmod 0 /dev/nvidiactl && \
                  exec setpriv --bounding-set=-all --inh-caps=-all \"$@\"";
    let build_sandboxed_command = |program: &[&str]| {
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--mount", "sh", "-c", script, "sh"])
            .args(program);
        command
    };
    if !build_sandboxed_command(&["true"])
        .output()
        .is_ok_and(|output| output.status.success())
    {
        return report_skip("user namespaces are not available");
    }
    let mut command = build_sandboxed_command(&[env!("CARGO_BIN_EXE_gpudev"), "info"]);
    let _libraries = MockDriver::new()
        .with_setting("INIT", 100)
        .install(&mut command);
    assert!(
        expect_success(&command.output().unwrap()).contains("no permission to use /dev/nvidiactl")
    );
}

#[test]
fn info_describes_a_gpu_with_a_remedy_for_what_it_lacks() {
    let mock = MockDriver {
        libraries: vec![mock::CUDA],
        ..MockDriver::new()
    };
    let gpu = &parse_json(&run_with_mock(&mock, &["info", "--json"]))["devices"][0];
    assert_eq!(gpu["name"], "Mock \"0\"");
    assert_eq!(gpu["pci"], "abcd:a0:00.0");
    assert_eq!(gpu["compute_capability"], "9.0");
    assert_eq!(gpu["attributes"]["warp_size"], 32);
    assert!(
        gpu["capabilities"]
            .as_array()
            .unwrap()
            .contains(&json!("dma_buf"))
    );
    assert_eq!(gpu["missing"][0]["capability"], "cpu_map");
    let remedy = gpu["missing"][0]["remedy"].as_str().unwrap();
    assert!(
        remedy.contains("Vulkan")
            && expect_success(&run_with_mock(&mock, &["info"])).contains(remedy)
    );
}

#[test]
fn an_amd_gpu_is_labelled_as_not_run_on_hardware() {
    if !std::path::Path::new("/usr/include/hsa/hsa.h").exists() {
        return report_skip("the mock AMD runtime needs libhsa-runtime-dev");
    }
    let mut info = build_command(&["info", "--json"]);
    let libraries = mock_without_driver().install(&mut info);
    let built = Command::new("sh")
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/hsa/mock"))
        .args(["-c", "cc -shared -fPIC -pthread *.c -o \"$0\""])
        .arg(libraries.path().join("libhsa-runtime64.so.1"))
        .status();
    assert!(built.unwrap().success());
    assert_eq!(
        parse_json(&info.output().unwrap())["devices"][0]["caveat"],
        "not run on hardware"
    );
    for subcommand in ["info", "check"] {
        let output = build_command(&[subcommand])
            .env("LD_LIBRARY_PATH", libraries.path())
            .output()
            .unwrap();
        assert!(
            expect_success(&output)
                .lines()
                .next()
                .unwrap()
                .ends_with("(not run on hardware)")
        );
    }
}

#[test]
fn check_passes_on_the_test_device() {
    let device = std::env::var("GPUDEV_TEST_DEVICE").unwrap_or("cpu".into());
    let output = build_command(&["check", "--device", &device])
        .output()
        .unwrap();
    for self_test in ["register", "CPU map", "share", "ring, host"] {
        assert!(
            expect_success(&output).contains(&format!("ok     {self_test}")),
            "{self_test}"
        );
    }
}

#[test]
fn check_fails_on_an_absent_device() {
    assert_fails(
        &run_with_mock(&mock_without_driver(), &["check", "--device", "99"]),
        "no GPU 99",
    );
}

#[test]
fn check_distinguishes_failures_from_absent_capabilities() {
    // Compute capability 6 has no rings, and the BAR is too small for a CPU mapping.
    let output = run_with_mock(
        &MockDriver::new()
            .with_setting(75, 6)
            .with_setting("BAR", 1 << 20),
        &["check"],
    );
    assert_fails(&output, "1 of");
    for line in [
        "FAILED CPU map",
        "absent ring, host",
        "ok     dma-buf",
        "ok     share",
    ] {
        assert!(
            as_text(&output.stdout).contains(line),
            "{}",
            as_text(&output.stdout)
        );
    }
}

fn run_inspect(contents: &[u8], options: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    build_command(&["inspect"])
        .arg(file.path())
        .args(options)
        .output()
        .unwrap()
}

#[test]
fn inspect_lists_the_kernels_of_ptx() {
    let ptx = b".version 8.0\n.target sm_90a\n.entry scale(.param .u64 p, .param .f32 by) { ret; }";
    let image = &parse_json(&run_inspect(ptx, &["--json"]))["images"][0];
    assert_eq!(
        (&image["target"], &image["kernels"][0]["name"]),
        (&json!("sm_90a"), &json!("scale"))
    );
    let argument = json!({"offset": 8, "size": 4, "hidden": false, "attributes": {}});
    assert_eq!(image["kernels"][0]["args"][1], argument);
    assert!(
        expect_success(&run_inspect(ptx, &[])).contains("kernel scale: arguments of [8, 4] bytes")
    );
}

#[test]
fn inspect_lists_the_registers_and_hidden_arguments_of_an_amd_kernel() {
    let file = include_bytes!("../../tests/images/v5.co");
    let report = parse_json(&run_inspect(file, &["--json"]));
    let (image, kernel) = (&report["images"][0], &report["images"][0]["kernels"][0]);
    assert_eq!(
        (&image["target"], &kernel["name"]),
        (&json!("gfx942"), &json!("scale"))
    );
    let counts = ["kernarg_size", "sgpr_count", "vgpr_count"].map(|field| kernel[field].as_u64());
    assert_eq!(counts, [304, 21, 4].map(Some));
    let hidden = [4, 5].map(|index| kernel["args"][index]["hidden"].as_bool());
    assert_eq!(hidden, [false, true].map(Some));
}

#[test]
fn inspect_reports_the_cause_of_a_rejected_file() {
    assert_fails(&run_inspect(b"\x7fELF", &["--json"]), "truncated");
    assert_fails(&run_inspect(b"", &[]), "empty");
    assert_fails(
        &build_command(&["inspect", "no\nsuch"]).output().unwrap(),
        "No such file",
    );
    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(1 << 36).unwrap();
    assert_fails(
        &build_command(&["inspect"])
            .arg(huge.path())
            .output()
            .unwrap(),
        "larger than",
    );
}

#[test]
fn inspect_escapes_control_characters_in_both_output_formats() {
    // The same length in UTF-8 as the name that it replaces: CSI, DEL and a bidirectional override.
    let (old_name, name) = (b"nothing", "\u{9b}\u{7f}\u{202e}x");
    let mut file = include_bytes!("../../tests/images/v5.co").to_vec();
    while let Some(offset) = file
        .windows(old_name.len())
        .position(|bytes| bytes == old_name)
    {
        file[offset..][..old_name.len()].copy_from_slice(name.as_bytes());
    }
    for options in [&[][..], &["--json"]] {
        let output = run_inspect(&file, options);
        assert!(
            expect_success(&output)
                .bytes()
                .all(|byte| matches!(byte, b'\n' | b' '..=b'~'))
        );
    }
    let report = parse_json(&run_inspect(&file, &["--json"]));
    assert_eq!(report["images"][0]["kernels"][2]["name"], name);
}

#[test]
fn inspect_needs_no_more_memory_for_json_than_for_text() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let kernels = (0..50_000).map(|index| {
        format!(".entry k{index}(.param .u64 a, .param .u64 b, .param .u32 c) {{ ret; }}\n")
    });
    write!(
        file,
        ".version 7.0 .target sm_70\n{}",
        String::from_iter(kernels)
    )
    .unwrap();
    // Text takes about 20 MiB. A tree of JSON values would take over 200.
    for format_option in ["", "--json"] {
        let script =
            format!("ulimit -c 0 && ulimit -d 65536 && exec \"$0\" inspect {format_option} \"$1\"");
        let mut command = Command::new("sh");
        command
            .args(["-c", &script, env!("CARGO_BIN_EXE_gpudev")])
            .arg(file.path());
        assert!(expect_success(&command.output().unwrap()).contains("k49999"));
    }
}

#[test]
fn inspect_numbers_concatenated_containers() {
    let file = include_bytes!("../../tests/images/lz4.fatbin").repeat(2);
    assert_eq!(
        parse_json(&run_inspect(&file, &["--json"]))["images"][2]["container"],
        1
    );
    assert!(expect_success(&run_inspect(&file, &[])).contains("container 1: cubin for sm_80"));
}
