//! The state buffer of a packet function, replaced by read-copy-update (RCU).

use std::mem;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::launcher::Launcher;
use crate::backend::Lease;
use crate::sys::{Backoff, Mutex};
use crate::{Buffer, Error, Result};

/// How long [`StateVersion::wait_for_readers`] waits for any one launch to exit.
const GRACE_PERIOD_TIMEOUT: Duration = Duration::from_secs(5);

/// The current state of a function, which its clones and their rings share.
#[derive(Default)]
pub(super) struct FunctionState {
    current: Mutex<Arc<StateVersion>>,
    /// The launchers of the rings that read this state.
    readers: Mutex<Vec<Weak<Launcher>>>,
}

/// One published state. Each launch holds a reference to the version that it reads.
#[derive(Default)]
pub(super) struct StateVersion {
    buffer: Option<Arc<Buffer>>,
    /// A version references its successor, so waiting for one also waits for all earlier ones.
    successor: OnceLock<Arc<StateVersion>>,
}

impl FunctionState {
    pub fn get_current(&self) -> Arc<StateVersion> {
        self.current.lock().clone()
    }

    pub fn add_reader(&self, launcher: &Arc<Launcher>) {
        let launcher = Arc::downgrade(launcher);
        let mut readers = self.readers.lock();
        readers.retain(|reader| reader.strong_count() > 0 && !reader.ptr_eq(&launcher));
        readers.push(launcher);
    }

    /// Makes `buffer` the state of all later launches, preempts the earlier launches, and returns
    /// the previous version.
    pub fn replace(&self, buffer: Option<Arc<Buffer>>) -> Arc<StateVersion> {
        let new = Arc::new(StateVersion {
            buffer,
            successor: OnceLock::new(),
        });
        let old = mem::replace(&mut *self.current.lock(), new.clone());
        // Only this call replaced `old`, so it has no successor yet.
        let _ = old.successor.set(new);
        let readers = self.readers.lock().clone();
        for launcher in readers.iter().filter_map(Weak::upgrade) {
            launcher.preempt();
        }
        old
    }
}

impl StateVersion {
    /// The device address of the state, or 0 if there is none.
    pub fn address(&self) -> u64 {
        let buffer = self.buffer.as_deref();
        buffer.map_or(0, |buffer| buffer.block().address())
    }

    /// Waits until no launch uses this version or an earlier one, and returns its buffer.
    pub fn wait_for_readers(self: Arc<Self>) -> Result<Option<Arc<Buffer>>> {
        let mut backoff = Backoff::new(GRACE_PERIOD_TIMEOUT);
        let mut last_count = Arc::strong_count(&self);
        while let count @ 2.. = Arc::strong_count(&self) {
            if count < mem::replace(&mut last_count, count) {
                backoff = Backoff::new(GRACE_PERIOD_TIMEOUT);
            }
            if !backoff.pause() {
                return Err(Error::TimedOut(
                    "the packet function to stop using the old state".into(),
                ));
            }
        }
        Ok(Arc::into_inner(self).and_then(|version| version.buffer))
    }
}
