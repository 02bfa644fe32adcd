//! `gpudev check`: runs the self-tests and prints one line for each.

mod self_tests;

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use gpudev::{Device, Selector};

pub use self::self_tests::{IMPORTER, run_importer};
use self::self_tests::{SELF_TESTS, SelfTest, TestContext};
use crate::timeout::wait_in_steps;

/// A driver call can block indefinitely, for example behind another program's persistent kernel.
const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub fn run(output: &mut impl Write, selector: Selector) -> Result<()> {
    let device = Device::open(selector)?;
    let info = device.info();
    let caveat = crate::info::get_caveat(info).map(|caveat| format!(" ({caveat})"));
    writeln!(output, "{}{}", info.name, caveat.unwrap_or_default())?;
    let mut failure_count = 0;
    for self_test in &SELF_TESTS {
        let mut print_result = |status, text: &str| {
            writeln!(
                output,
                "{status:<7}{:<17}{}",
                self_test.name,
                text.replace('\n', " ")
            )
        };
        if !info.capabilities.contains(self_test.required_capabilities) {
            let mut missing = info.missing.iter();
            let cause = missing.find(|missing| {
                self_test
                    .required_capabilities
                    .intersects(missing.capability)
            });
            print_result(
                "absent",
                cause.map_or("the device does not support it", |missing| &missing.remedy),
            )?;
            continue;
        }
        let context = TestContext {
            device: device.clone(),
            selector,
        };
        match run_with_timeout(self_test, context) {
            Ok(Ok(())) => print_result("ok", self_test.description)?,
            Ok(Err(error)) => {
                failure_count += 1;
                print_result("FAILED", &format!("{error:#}"))?;
            }
            Err(cause) => {
                print_result("FAILED", &cause.to_string())?;
                bail!("aborted: the {} self-test did not finish", self_test.name);
            }
        }
    }
    ensure!(
        failure_count == 0,
        "{failure_count} of {} self-tests failed",
        SELF_TESTS.len()
    );
    Ok(())
}

fn run_with_timeout(
    self_test: &'static SelfTest,
    context: TestContext,
) -> Result<Result<()>, RecvTimeoutError> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let result = (self_test.run)(&context);
        // The device must close on the main thread, and not while the process exits.
        drop(context);
        sender.send(result)
    });
    let mut outcome = Err(RecvTimeoutError::Timeout);
    wait_in_steps(SELF_TEST_TIMEOUT, |step| {
        outcome = receiver.recv_timeout(step);
        Ok::<_, RecvTimeoutError>(!matches!(outcome, Err(RecvTimeoutError::Timeout)))
    })?;
    outcome
}
