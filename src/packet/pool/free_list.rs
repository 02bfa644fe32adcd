//! A pool's free slot indices: a global list under a lock, and a cache for each thread.
//!
//! A thread has no cache if [`MAX_THREAD_INDICES`] other threads have one, or if `membarrier` is
//! unavailable. It then takes the lock on every call.

use crossbeam_utils::CachePadded;
use once_cell::race::OnceBox;

use super::thread_cache::ThreadCache;
use crate::sys::{
    MAX_THREAD_INDICES, Membarrier, Mutex, Process, acquire_thread_index, get_thread_index,
};
use crate::{Error, Result};

/// A refill moves at most this many slots to a cache.
const MAX_REFILL_COUNT: usize = 256;
/// A refill moves at most this fraction of the global list, so that other threads rarely steal.
const REFILL_DIVISOR: usize = 4;

pub(super) struct FreeList {
    /// Indexed by thread index. Unlike a `OnceLock`, each element is read with a single load.
    caches: [OnceBox<ThreadCache>; MAX_THREAD_INDICES],
    membarrier: Option<Membarrier>,
    /// A forked child must not take the lock, which another thread may have held.
    process: Process,
    state: CachePadded<Mutex<State>>,
}

struct State {
    /// Its capacity is the slot count, so it never reallocates.
    global_list: Vec<u32>,
    /// No element of `caches` at or after this index is initialized.
    cache_index_end: usize,
    is_closed: bool,
}

impl FreeList {
    pub fn new(slot_count: u32) -> Result<Self> {
        let mut global_list = Vec::new();
        global_list
            .try_reserve_exact(slot_count as usize)
            .map_err(|_| Error::OutOfMemory {
                requested: slot_count as usize * size_of::<u32>(),
                cause: format!("cannot allocate the free list of a pool with slots={slot_count}"),
            })?;
        global_list.extend((0..slot_count).rev());
        Ok(Self {
            caches: [const { OnceBox::new() }; MAX_THREAD_INDICES],
            membarrier: Membarrier::register(),
            process: Process::current(),
            state: CachePadded::new(Mutex::new(State {
                global_list,
                cache_index_end: 0,
                is_closed: false,
            })),
        })
    }

    #[inline(always)]
    fn get_thread_cache(&self) -> Option<&ThreadCache> {
        self.caches[get_thread_index()?].get()
    }

    /// Moves the calling thread's cached slots to the global list. Creates its cache if necessary.
    fn flush_thread_cache(&self, state: &mut State) -> Option<&ThreadCache> {
        let (membarrier, index) = (self.membarrier?, acquire_thread_index()?);
        state.cache_index_end = state.cache_index_end.max(index + 1);
        let cache = self.caches[index].get_or_init(|| Box::new(ThreadCache::new(membarrier)));
        cache.flush(&mut state.global_list);
        Some(cache)
    }

    fn iter_caches(&self, state: &State) -> impl Iterator<Item = &ThreadCache> + use<'_> {
        let caches = self.caches[..state.cache_index_end].iter();
        caches.filter_map(OnceBox::get)
    }

    /// Calls `set_index` with a free slot for each of the first items, and returns their number.
    #[inline(always)]
    pub fn take<T>(&self, items: &mut [T], set_index: impl Fn(&mut T, u32)) -> usize {
        if !self.process.is_current() {
            return 0;
        }
        match self.get_thread_cache() {
            Some(cache) if cache.try_pop(items, &set_index) => items.len(),
            _ => self.take_slow_path(items, set_index),
        }
    }

    #[cold]
    #[inline(never)]
    fn take_slow_path<T>(&self, items: &mut [T], set_index: impl Fn(&mut T, u32)) -> usize {
        let state = &mut *self.state.lock();
        let thread_cache = self.flush_thread_cache(state);
        // No slot stays unavailable in the cache of a thread that is idle or has exited.
        for cache in self.iter_caches(state) {
            if state.global_list.len() >= items.len() {
                break;
            }
            cache.steal(&mut state.global_list);
        }
        let count = items.len().min(state.global_list.len());
        let remaining_count = state.global_list.len() - count;
        for (item, index) in items
            .iter_mut()
            .zip(state.global_list.drain(remaining_count..).rev())
        {
            set_index(item, index);
        }
        if let Some(cache) = thread_cache {
            let refill_count = MAX_REFILL_COUNT.min(remaining_count / REFILL_DIVISOR);
            cache.refill(&mut state.global_list, refill_count);
        }
        count
    }

    /// Frees the slot of each item into the calling thread's cache. If it returns false, it has
    /// freed none, and the caller must use [`put_slow_path`](Self::put_slow_path).
    #[inline(always)]
    pub fn try_put<T>(&self, items: &[T], get_index: impl Fn(&T) -> u32) -> bool {
        self.get_thread_cache()
            .is_some_and(|cache| cache.try_push(items, get_index))
    }

    /// Frees the slots into the global list. Returns false, and frees none, if the list is closed.
    pub fn put_slow_path(&self, indices: impl Iterator<Item = u32>) -> bool {
        if !self.process.is_current() {
            return true;
        }
        let state = &mut *self.state.lock();
        if !state.is_closed {
            self.flush_thread_cache(state);
            state.global_list.extend(indices);
        }
        !state.is_closed
    }

    /// The number of free slots. It is 0 in a forked child.
    pub fn len(&self) -> usize {
        if !self.process.is_current() {
            return 0;
        }
        self.count_free_slots(&self.state.lock())
    }

    fn count_free_slots(&self, state: &State) -> usize {
        state.global_list.len() + self.iter_caches(state).map(ThreadCache::len).sum::<usize>()
    }

    /// Makes every later put fail, and returns the final number of free slots. No take may run
    /// concurrently. Returns `None` if the number is unknown, so that the pool must be leaked.
    pub fn close(&self) -> Option<usize> {
        if !self.process.is_current() {
            return None;
        }
        let state = &mut *self.state.lock();
        state.is_closed = true;
        self.iter_caches(state).for_each(ThreadCache::revoke_push);
        let other_cache_count =
            self.iter_caches(state).count() - usize::from(self.get_thread_cache().is_some());
        if other_cache_count > 0 && !self.membarrier?.fence_all_threads() {
            return None;
        }
        self.iter_caches(state)
            .for_each(ThreadCache::wait_until_inactive);
        Some(self.count_free_slots(state))
    }
}
