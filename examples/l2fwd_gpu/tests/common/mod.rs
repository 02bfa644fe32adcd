//! Helpers that run `l2fwd_gpu` as a child process.
#![allow(dead_code)]

pub mod captures;
pub mod network;
mod skip;

use std::env;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

#[allow(unused_imports)]
pub use {captures::swap_mac_addresses, skip::report_skip};

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// `L2FWD_GPU` overrides the path, for tests that run outside their build directory.
pub fn get_program_path() -> OsString {
    env::var_os("L2FWD_GPU").unwrap_or(env!("CARGO_BIN_EXE_l2fwd_gpu").into())
}

pub fn get_test_device() -> String {
    env::var("GPUDEV_TEST_DEVICE").unwrap_or("cpu".into())
}

/// Builds a command for the test device. `arguments` is split at whitespace.
pub fn build_command(arguments: &str) -> Command {
    let mut command = Command::new(get_program_path());
    command
        .args(["--device", &get_test_device()])
        .args(arguments.split_whitespace());
    command
}

/// Runs `command`, asserts that it succeeds, and returns its JSON report.
pub fn run_for_report(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Asserts exit status 1 and a one-line error message that contains `cause`.
#[track_caller]
pub fn assert_rejected(output: &Output, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(
        message.contains(cause),
        "{message:?} does not contain {cause:?}"
    );
    assert_eq!(message.lines().count(), 1, "{message}");
}

/// A background process, which is killed on drop.
pub struct ChildProcess {
    pub child: Child,
    messages: Receiver<String>,
}

impl ChildProcess {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self { child, messages }
    }

    /// Waits for a line on standard error that contains `text`.
    #[track_caller]
    pub fn wait_for_message(&self, text: &str) -> String {
        let (start, mut seen) = (Instant::now(), Vec::new());
        while let Ok(line) = self
            .messages
            .recv_timeout(TIMEOUT.saturating_sub(start.elapsed()))
        {
            if line.contains(text) {
                return line;
            }
            seen.push(line);
        }
        panic!("{text:?} is not among {seen:#?}");
    }

    /// The forwarder writes a capture's header before it installs its signal handlers.
    fn wait_for_handler(&self, signal: Signal) {
        let (start, path) = (Instant::now(), format!("/proc/{}/status", self.child.id()));
        loop {
            let status = std::fs::read_to_string(&path).unwrap();
            let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
            let mask = u64::from_str_radix(mask.unwrap().trim(), 16).unwrap();
            if mask >> (signal as u32 - 1) & 1 != 0 || status.contains("(zombie)") {
                return;
            }
            assert!(start.elapsed() < TIMEOUT, "no handler for {signal}");
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn send_signal(&self, signal: Signal) {
        if matches!(signal, Signal::SIGINT | Signal::SIGTERM) {
            self.wait_for_handler(signal);
        }
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Waits for exit, asserts received = forwarded + dropped, and returns the exit code and report.
    pub fn wait_for_report(&mut self) -> (i32, Value) {
        let start = Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < TIMEOUT, "the process has not exited");
            thread::sleep(Duration::from_millis(5));
        }
        let mut text = String::new();
        self.child
            .stdout
            .take()
            .unwrap()
            .read_to_string(&mut text)
            .unwrap();
        let status = self.child.wait().unwrap();
        let report: Value = serde_json::from_str(&text).unwrap_or_else(|_| {
            panic!("{status}: {:#?}", self.messages.iter().collect::<Vec<_>>())
        });
        let count = |name: &str| report[name].as_u64().unwrap();
        assert_eq!(
            count("received"),
            count("forwarded") + count("dropped"),
            "{report}"
        );
        (status.code().unwrap(), report)
    }

    /// Sends `signal`, asserts exit status 0, and returns the JSON report.
    pub fn stop_with_signal(&mut self, signal: Signal) -> Value {
        self.send_signal(signal);
        let (code, report) = self.wait_for_report();
        assert_eq!(code, 0, "{report}");
        report
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Builds a valid UDP frame of `size` bytes, whose payload repeats `fill`.
pub fn build_udp_frame(size: usize, fill: u8) -> Vec<u8> {
    let builder = etherparse::PacketBuilder::ethernet2([2, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11])
        .ipv4([198, 18, 0, 1], [198, 19, 0, 1], 64)
        .udp(1000 + u16::from(fill), 9);
    let (payload, mut frame) = (vec![fill; size - builder.size(0)], Vec::new());
    builder.write(&mut frame, &payload).unwrap();
    frame
}
