//! A small index that is unique among live threads, for per-thread data that needs no lock.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The number of threads that can have an index at the same time.
pub(crate) const MAX_THREAD_INDICES: usize = 256;

const WORD_BITS: usize = u64::BITS as usize;

static USED_BITMAP: [AtomicU64; MAX_THREAD_INDICES / WORD_BITS] =
    [const { AtomicU64::new(0) }; MAX_THREAD_INDICES / WORD_BITS];

thread_local! {
    /// It has no destructor, so reading it is a single load.
    static INDEX: Cell<usize> = const { Cell::new(MAX_THREAD_INDICES) };
    static RELEASE_ON_EXIT: ReleaseOnExit = const { ReleaseOnExit };
}

struct ReleaseOnExit;

impl Drop for ReleaseOnExit {
    fn drop(&mut self) {
        let index = INDEX.replace(MAX_THREAD_INDICES);
        if let Some(word) = USED_BITMAP.get(index / WORD_BITS) {
            // The next thread with this index inherits the data that it selects.
            word.fetch_and(!(1 << (index % WORD_BITS)), Release);
        }
    }
}

/// The calling thread's index, or `None` if it has not acquired one.
#[inline(always)]
pub(crate) fn get_thread_index() -> Option<usize> {
    Some(INDEX.get()).filter(|&index| index < MAX_THREAD_INDICES)
}

/// Assigns the calling thread an index if it has none. Returns `None` if all indices are in use,
/// or if the thread is exiting.
pub(crate) fn acquire_thread_index() -> Option<usize> {
    get_thread_index().or_else(|| {
        RELEASE_ON_EXIT.try_with(|_| ()).ok()?;
        let set_lowest_clear_bit = |bits: u64| Some(bits | bits.checked_add(1)?);
        let index = USED_BITMAP
            .iter()
            .enumerate()
            .find_map(|(word_index, word)| {
                let old_bits = word
                    .fetch_update(Acquire, Relaxed, set_lowest_clear_bit)
                    .ok()?;
                Some(word_index * WORD_BITS + old_bits.trailing_ones() as usize)
            })?;
        INDEX.set(index);
        Some(index)
    })
}
