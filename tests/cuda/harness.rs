//! Runs the body of a test in a separate process.

use std::process::{Command, Stdio};
use std::{env, fs, thread};

use gpudev::probe::{BackendKind, probe};
use gpudev::{Device, Selector};

use crate::common;
use crate::mock::MockDriver;

const CASE: &str = "GPUDEV_TEST_CASE";

/// Returns a command that runs the calling test again.
pub fn make_rerun_command() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.stdin(Stdio::null());
    command
}

pub fn assert_passes(command: &mut Command, description: &str) {
    let output = command.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && out.contains("1 passed"),
        "{description}\n{out}\n{err}"
    );
}

impl MockDriver {
    /// Runs `body` in a child process that loads this mock. A test may call it with several mocks.
    pub fn run(&self, body: impl FnOnce()) {
        let case = format!("{self:?}");
        match env::var(CASE) {
            Ok(selected_case) if selected_case == case => body(),
            Ok(_) => {}
            Err(_) => {
                let mut command = make_rerun_command();
                let _libraries = self.install(command.env(CASE, &case));
                assert_passes(&mut command, &case);
            }
        }
    }
}

/// Runs `body` in a separate process, on the GPU that `GPUDEV_TEST_DEVICE` names or else on the
/// mock.
pub fn run_on_any_driver(body: impl FnOnce(Selector)) {
    if common::is_cpu() {
        common::skip_test("only on the mock, since GPUDEV_TEST_DEVICE names no GPU");
        MockDriver::new().run(|| body(Selector::Index(0)));
    } else if common::enter_subprocess() {
        if probe()
            .devices
            .iter()
            .any(|gpu| gpu.backend == BackendKind::Cuda)
        {
            body(common::get_test_selector());
        } else {
            common::skip_test("there is no NVIDIA GPU");
        }
    }
}

pub fn open_gpu() -> Device {
    Device::open(Selector::Index(0)).unwrap()
}

pub fn count_open_fds() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn make_pattern(size: usize) -> Vec<u8> {
    (0..size).map(|index| (index % 251) as u8).collect()
}

#[track_caller]
pub fn assert_contains(message: impl ToString, expected: &str) {
    let message = message.to_string();
    assert!(
        message.contains(expected),
        "{message:?} does not contain {expected:?}"
    );
}
