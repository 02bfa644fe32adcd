//! Preemption of the rings' persistent kernels, for driver calls that wait for all kernels.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use crate::sys::Mutex;

/// An owner of persistent kernels.
pub(crate) trait Lease: Send + Sync {
    /// Requests that every kernel launched so far exits. Makes no driver call, and does not block.
    fn preempt(&self);
}

/// The lease holders of one GPU, shared by a device and its children.
#[derive(Default)]
pub(crate) struct Leases {
    holders: Mutex<Vec<Weak<dyn Lease>>>,
    request_count: AtomicUsize,
}

impl Leases {
    pub fn add(&self, holder: Weak<dyn Lease>) {
        let mut holders = self.holders.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        holders.push(holder);
    }

    /// Preempts the running kernels, and shortens new leases until the guard is dropped. Rings keep
    /// processing packets, so the guard may be held for as long as another library's kernel runs.
    pub fn request_preemption(&self) -> PreemptionGuard<'_> {
        self.request_count.fetch_add(1, SeqCst);
        let holders: Vec<Arc<dyn Lease>> = self
            .holders
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        holders.iter().for_each(|holder| holder.preempt());
        PreemptionGuard(self)
    }

    pub fn is_preemption_requested(&self) -> bool {
        self.request_count.load(SeqCst) > 0
    }
}

#[must_use]
pub(crate) struct PreemptionGuard<'a>(&'a Leases);

impl Drop for PreemptionGuard<'_> {
    fn drop(&mut self) {
        self.0.request_count.fetch_sub(1, SeqCst);
    }
}
