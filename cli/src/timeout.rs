//! Timeouts that do not expire while the process is suspended.

use std::time::Duration;

const WAIT_STEP: Duration = Duration::from_millis(100);

/// Calls `wait` with a short timeout until it returns true, or the calls add up to `timeout`.
/// Returns whether it returned true. The monotonic clock keeps running during SIGSTOP, so this
/// counts calls instead of reading it.
pub fn wait_in_steps<E>(
    timeout: Duration,
    mut wait: impl FnMut(Duration) -> Result<bool, E>,
) -> Result<bool, E> {
    for _ in 0..timeout.as_millis().div_ceil(WAIT_STEP.as_millis()) {
        if wait(WAIT_STEP)? {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_overruns_the_timeout_counts_as_one_step() {
        let (timeout, mut call_count) = (2 * WAIT_STEP, 0);
        let result = wait_in_steps(timeout, |_| {
            call_count += 1;
            std::thread::sleep(timeout);
            Ok::<_, ()>(call_count == 2)
        });
        assert_eq!(result, Ok(true));
        assert_eq!(wait_in_steps(timeout, |_| Ok::<_, ()>(false)), Ok(false));
    }
}
