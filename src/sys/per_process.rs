//! Process-global state that is safe across `fork`. A thread that held a lock during the fork does
//! not exist in the child, so the child gets a new lock and a new value.
//!
//! The C ABI crate includes this file by path, so it must not refer to `crate::` items.

use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, process};

use arc_swap::ArcSwapOption;

/// A mutex for a `static`, whose value starts as the default in each process.
pub(crate) struct PerProcess<T>(ArcSwapOption<(u32, Mutex<T>)>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(ArcSwapOption::const_empty())
    }

    /// Calls `operation` with the lock held.
    pub fn with<R>(&self, operation: impl FnOnce(&mut T) -> R) -> R {
        let pid = process::id();
        loop {
            let current = self.0.load_full();
            if let Some((_, mutex)) = current.as_deref().filter(|current| current.0 == pid) {
                return operation(&mut mutex.lock().unwrap_or_else(PoisonError::into_inner));
            }
            let replacement = Arc::new((pid, Mutex::default()));
            self.0.compare_and_swap(&current, Some(replacement));
            // The parent's value may be partially updated, so it must not be dropped.
            mem::forget(current);
        }
    }
}
