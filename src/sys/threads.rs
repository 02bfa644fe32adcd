//! Spawns background threads, and assigns each thread a cache shard.

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::Pid;

use crate::{Error, Result};

/// The number of thread caches in an allocator. Additional threads share them.
pub(crate) const SHARD_COUNT: usize = 64;

/// The index of the cache that this thread uses.
#[inline]
pub(crate) fn get_shard_index() -> usize {
    static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SHARD_INDEX: usize = THREAD_COUNT.fetch_add(1, Relaxed) % SHARD_COUNT);
    SHARD_INDEX.with(|shard| *shard)
}

/// Spawns a thread that blocks all asynchronous signals and does not inherit the caller's CPU
/// affinity, because the caller may be pinned to one core and busy-polling there.
#[allow(unsafe_code)]
pub(crate) fn spawn_unpinned(
    name: &str,
    thread_main: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let mut blocked_signals = SigSet::all();
    [
        Signal::SIGSEGV,
        Signal::SIGBUS,
        Signal::SIGILL,
        Signal::SIGFPE,
    ]
    .into_iter()
    .for_each(|signal| blocked_signals.remove(signal));
    let previous_mask = blocked_signals
        .thread_swap_mask(SigmaskHow::SIG_BLOCK)
        .map_err(Error::system("pthread_sigmask"))?;
    // The thread must not exit before its affinity is set: for a thread that has exited,
    // `pthread_setaffinity_np` in glibc changes the caller's affinity.
    let (start_sender, start_receiver) = mpsc::channel::<()>();
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        let _ = start_receiver.recv();
        thread_main();
    });
    previous_mask
        .thread_set_mask()
        .map_err(Error::system("pthread_sigmask"))?;
    let thread = thread.map_err(Error::system("spawning a thread"))?;

    // First exclude the caller's cores, because the scheduler never migrates a thread off an
    // isolated core. Then allow all cores.
    let inherited = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let mut cores = CpuSet::new();
    for is_inherited in [false, true] {
        for core in (0..CpuSet::count()).filter(|&core| inherited.is_set(core) == Ok(is_inherited))
        {
            let _ = cores.set(core);
        }
        // SAFETY: the thread has not exited, and `CpuSet` has the layout of `cpu_set_t`. If the
        // process may use none of the cores, the call fails without effect.
        unsafe {
            libc::pthread_setaffinity_np(
                thread.as_pthread_t(),
                size_of::<CpuSet>(),
                (&raw const cores).cast(),
            )
        };
    }
    drop(start_sender);
    Ok(thread)
}
