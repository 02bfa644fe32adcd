//! An asymmetric memory fence, from `membarrier(2)`.
//!
//! A fast path orders a store before a load with only a compiler fence. The rare path that races
//! with it makes every running thread of the process execute a full memory fence.

use libc::{MEMBARRIER_CMD_PRIVATE_EXPEDITED, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, c_int};

/// Proof that the process has registered for `membarrier`.
#[derive(Clone, Copy)]
pub(crate) struct Membarrier(());

impl Membarrier {
    /// Returns `None` before Linux 4.14, or if a seccomp filter denies the system call.
    pub fn register() -> Option<Self> {
        call_membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED).then_some(Self(()))
    }

    /// Returns false if the system call failed, in which case nothing was ordered.
    #[must_use]
    pub fn fence_all_threads(self) -> bool {
        call_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)
    }
}

#[allow(unsafe_code)]
fn call_membarrier(command: c_int) -> bool {
    // SAFETY: `membarrier` takes no pointers, and its only effect is on memory ordering.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}
