//! Reports a test that cannot run on this machine.

use std::io::Write;

/// Writes directly to standard error, because the test harness captures `eprintln!`.
/// The harness names each test's thread after the test.
pub fn report_skip(reason: &str) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("unnamed"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
