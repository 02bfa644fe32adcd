//! `--device auto`, against the mock CUDA driver.

mod common;
#[allow(dead_code)]
#[path = "../../../tests/cuda/mock/mod.rs"]
mod mock;

use std::fs;
use std::process::Command;

use common::captures::Capture;
use common::get_program_path;
use mock::MockDriver;

// Values of `CUdevice_attribute`.
const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: u32 = 91;

/// Returns the reported device name and the messages of a run with the default device.
fn select_device(driver: &MockDriver) -> (String, String) {
    let mut command = Command::new(get_program_path());
    let directory = driver.install(&mut command);
    // The mock executes no kernels, so the capture has no packets.
    let path = directory.path().join("in");
    fs::write(&path, Capture::from_frames(&[]).input).unwrap();
    command
        .env("ROCR_VISIBLE_DEVICES", "")
        .args(["--json", "--input"])
        .arg(path);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    (report["device"].as_str().unwrap().into(), messages)
}

#[test]
fn cpu_device_is_selected_on_pascal_and_wsl2() {
    for (attribute, value) in [
        (COMPUTE_CAPABILITY_MAJOR, 6),
        (CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 0),
    ] {
        let (device, messages) = select_device(&MockDriver::new().with_setting(attribute, value));
        assert_eq!(device, "cpu");
        assert!(
            messages.contains("packet rings are unsupported"),
            "{messages}"
        );
    }
}

#[test]
fn second_gpu_is_selected_if_the_first_has_no_rings() {
    let driver = MockDriver::new()
        .with_setting("GPUS", 2)
        .with_setting("NO_HOST_POINTER_GPU", 0);
    let (device, messages) = select_device(&driver);
    assert_ne!(device, "cpu", "{messages}");
    assert!(
        messages.contains("skipping GPU 0") && !messages.contains("GPU 1"),
        "{messages}"
    );
}
