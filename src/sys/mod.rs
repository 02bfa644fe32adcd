//! Operating system and CPU primitives: fork handling, threads, backoff, prefetching and fences.

mod backoff;
mod fence;
#[allow(unsafe_code)]
mod fork;
mod lock;
mod membarrier;
mod once;
mod per_process;
pub(crate) mod prefetch;
mod thread_index;
mod threads;

pub(crate) use backoff::Backoff;
pub(crate) use fence::store_fence;
pub(crate) use fork::Process;
pub(crate) use lock::{Mutex, RwLock};
pub(crate) use membarrier::Membarrier;
pub(crate) use once::ForkAwareOnce;
pub(crate) use per_process::PerProcess;
pub(crate) use thread_index::{MAX_THREAD_INDICES, acquire_thread_index, get_thread_index};
pub(crate) use threads::{SHARD_COUNT, get_shard_index, spawn_unpinned};
