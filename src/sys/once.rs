//! One-time initialization that a forked child never blocks on.

use std::process;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::{Error, Result};

/// A value that is initialized at most once, such as a driver.
pub(crate) struct ForkAwareOnce<T> {
    /// The ID of the process that began the initialization, or 0.
    initializer_pid: AtomicU32,
    result: OnceLock<Result<T>>,
}

impl<T> ForkAwareOnce<T> {
    pub const fn new() -> Self {
        Self {
            initializer_pid: AtomicU32::new(0),
            result: OnceLock::new(),
        }
    }

    pub fn get(&self) -> Option<&T> {
        self.result.get()?.as_ref().ok()
    }

    /// Fails in a child that was forked during the initialization, because the initializing
    /// thread does not exist there.
    pub fn get_or_try_init(&self, initialize: impl FnOnce() -> Result<T>) -> Result<&T> {
        if self.result.get().is_none()
            && let Err(initializer_pid) =
                (self.initializer_pid).compare_exchange(0, process::id(), SeqCst, SeqCst)
            && initializer_pid != process::id()
        {
            return Err(Error::Forked);
        }
        self.result
            .get_or_init(initialize)
            .as_ref()
            .map_err(Clone::clone)
    }
}
