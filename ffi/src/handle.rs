//! Handle tables. C sees opaque pointers, but each encodes a slot index and a serial number that is
//! never reused. A stale or mistyped handle is therefore detected, and never dereferenced.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::per_process::PerProcess;
use arc_swap::{ArcSwapOption, Guard};
use once_cell::race::OnceBox;

use crate::boundary::{Failure, Out, Result, return_output, return_status};

const CHUNK_SIZE: usize = 1024;
const MAX_HANDLES: usize = CHUNK_SIZE * CHUNK_SIZE;

static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(1);

struct Slot<T> {
    /// The handle of `object`, or 0. Set last and cleared first.
    handle: AtomicUsize,
    object: ArcSwapOption<T>,
    /// The address of `object`, for `get_unguarded`.
    address: AtomicPtr<T>,
}

/// The live objects of one type.
pub(crate) struct Table<T> {
    type_name: &'static str,
    /// Chunks are never freed, so a lookup needs no lock.
    chunks: [OnceBox<[Slot<T>; CHUNK_SIZE]>; CHUNK_SIZE],
    first_unused: AtomicUsize,
    free_indices: PerProcess<Vec<usize>>,
}

/// An object that stays alive even if another thread destroys its handle.
pub(crate) struct ObjectGuard<T>(Guard<Option<Arc<T>>>);

impl<T> std::ops::Deref for ObjectGuard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
            .as_ref()
            .expect("`get` returns no guard for an empty slot")
    }
}

impl<T> Table<T> {
    pub const fn new(type_name: &'static str) -> Self {
        Self {
            type_name,
            chunks: [const { OnceBox::new() }; CHUNK_SIZE],
            first_unused: AtomicUsize::new(0),
            free_indices: PerProcess::new(),
        }
    }

    /// Inserts the result of `create`, and stores its handle in `out`, or null on failure.
    pub fn create(&self, out: Out<*mut T>, create: impl FnOnce() -> Result<T>) -> c_int {
        return_output(out, || self.insert(create()?))
    }

    pub fn insert(&self, object: T) -> Result<*mut T> {
        let index = self.allocate_index()?;
        let slot = &self.chunks[index / CHUNK_SIZE].get_or_init(|| {
            Box::new(std::array::from_fn(|_| Slot {
                handle: AtomicUsize::new(0),
                object: ArcSwapOption::empty(),
                address: AtomicPtr::default(),
            }))
        })[index % CHUNK_SIZE];
        let handle = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed) * MAX_HANDLES + index;
        let object = Arc::new(object);
        slot.address
            .store(Arc::as_ptr(&object).cast_mut(), Ordering::Relaxed);
        slot.object.store(Some(object));
        slot.handle.store(handle, Ordering::Release);
        Ok(ptr::without_provenance_mut(handle))
    }

    pub fn get(&self, handle: *const T) -> Result<ObjectGuard<T>> {
        let object = self.get_slot(handle)?.object.load();
        // The slot may have been reused since the first check.
        self.get_slot(handle)?;
        match *object {
            Some(_) => Ok(ObjectGuard(object)),
            None => Err(self.describe_invalid_handle(handle)),
        }
    }

    /// Like `get`, but with plain loads only. An atomic read-modify-write would stall until the
    /// ring's stores had drained.
    ///
    /// # Safety
    /// No thread removes the handle while the result is in use.
    #[inline]
    pub unsafe fn get_unguarded(&self, handle: *const T) -> Result<&T> {
        let address = self.get_slot(handle)?.address.load(Ordering::Relaxed);
        // SAFETY: the slot's `Arc` lives until the handle is removed.
        Ok(unsafe { &*address })
    }

    /// Returns the first `Some` that `predicate` gives for a live object, in linear time.
    pub fn find<R>(&self, predicate: impl Fn(&T) -> Option<R>) -> Option<R> {
        let used = self.first_unused.load(Ordering::Relaxed);
        let slots = self
            .chunks
            .iter()
            .map_while(OnceBox::get)
            .flat_map(|chunk| chunk.iter());
        slots
            .take(used)
            .find_map(|slot| predicate(slot.object.load().as_ref()?))
    }

    pub fn remove(&self, handle: *const T) -> Result<Arc<T>> {
        let slot = self.get_slot(handle)?;
        slot.handle
            .compare_exchange(handle.addr(), 0, Ordering::SeqCst, Ordering::Relaxed)
            .map_err(|_| self.describe_invalid_handle(handle))?;
        let object = slot.object.swap(None);
        self.free_indices
            .with(|free_indices| free_indices.push(handle.addr() % MAX_HANDLES));
        object.ok_or_else(|| self.describe_invalid_handle(handle))
    }

    /// Drops the object. As with `free`, null is not an error.
    pub fn destroy(&self, handle: *const T) -> c_int {
        if handle.is_null() {
            0
        } else {
            return_status(|| self.remove(handle).map(drop))
        }
    }

    fn allocate_index(&self) -> Result<usize> {
        let unused = || self.first_unused.fetch_add(1, Ordering::Relaxed);
        match self.free_indices.with(Vec::pop).unwrap_or_else(unused) {
            index @ ..MAX_HANDLES => Ok(index),
            _ => Err(Failure::new(
                libc::ENOSPC,
                format!(
                    "{} handle limit reached: max_handles={MAX_HANDLES}",
                    self.type_name
                ),
            )),
        }
    }

    #[inline]
    fn get_slot(&self, handle: *const T) -> Result<&Slot<T>> {
        let index = handle.addr() % MAX_HANDLES;
        self.chunks[index / CHUNK_SIZE]
            .get()
            .map(|chunk| &chunk[index % CHUNK_SIZE])
            .filter(|slot| {
                !handle.is_null() && slot.handle.load(Ordering::Acquire) == handle.addr()
            })
            .ok_or_else(|| self.describe_invalid_handle(handle))
    }

    #[cold]
    fn describe_invalid_handle(&self, handle: *const T) -> Failure {
        let type_name = self.type_name;
        if handle.is_null() {
            Failure::invalid(format!("the {type_name} is null"))
        } else {
            let message =
                format!("invalid {type_name} handle {handle:p}: destroyed, or of another type");
            Failure::new(libc::EBADF, message)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handle_stays_stale_after_slot_reuse() {
        let table = Table::new("number");
        let old = table.insert(1).unwrap();
        assert_eq!(table.destroy(old), 0);
        let new = table.insert(2).unwrap();
        assert_eq!(new.addr() % MAX_HANDLES, old.addr() % MAX_HANDLES);
        assert!(table.get(old).is_err());
        assert_eq!(table.destroy(old), -libc::EBADF);
        assert_eq!(*table.get(new).unwrap(), 2);
    }

    #[test]
    fn handle_is_invalid_in_another_table() {
        let (first, second) = (Table::new("first"), Table::new("second"));
        let handle = first.insert(1).unwrap();
        second.insert(2).unwrap();
        assert!(second.get(handle).is_err());
    }

    #[test]
    fn guard_keeps_object_alive_after_destroy() {
        let table = Table::new("word");
        let handle = table.insert(String::from("kept")).unwrap();
        let guard = table.get(handle).unwrap();
        assert_eq!(table.destroy(handle), 0);
        assert_eq!(*guard, "kept");
    }
}
