//! Fork detection: checks, without a system call, whether this process created a handle.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::{Error, Result};

static FORK_COUNT: AtomicU32 = AtomicU32::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Identifies the process that created an object, by the number of forks that preceded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORK_COUNT.fetch_add(1, Relaxed);
        }
        // Not a `Once`, which a child could inherit in the running state. A handler that is
        // installed twice is harmless.
        static IS_HANDLER_INSTALLED: AtomicBool = AtomicBool::new(false);
        if !IS_HANDLER_INSTALLED.load(Acquire) {
            // SAFETY: the handler only increments an atomic, which is async-signal-safe.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            IS_HANDLER_INSTALLED.store(true, Release);
        }
        Self(FORK_COUNT.load(Relaxed))
    }

    /// Invalidates every handle at exit, as a fork does, for a driver whose exit handler unmaps
    /// its memory. Call it after the driver is initialized, because exit handlers run in reverse
    /// order of registration.
    pub fn invalidate_at_exit() {
        extern "C" fn invalidate_handles() {
            IS_EXITING.store(true, Relaxed);
            FORK_COUNT.fetch_add(1, Relaxed);
        }
        // SAFETY: the handler only writes static atomics, which remain valid during exit.
        unsafe { libc::atexit(invalidate_handles) };
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORK_COUNT.load(Relaxed)
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() {
            Ok(())
        } else {
            Err(get_invalid_handle_error())
        }
    }
}

#[cold]
fn get_invalid_handle_error() -> Error {
    if IS_EXITING.load(Relaxed) {
        Error::NoDevice("the process is exiting, and the GPU's driver has shut down".into())
    } else {
        Error::Forked
    }
}
