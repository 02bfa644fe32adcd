//! Registration (pinning) of the caller's host memory, so that a device can access it.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, mem};

use super::arena::{Arena, ArenaBlock, ArenaLayout};
use super::heap::Heap;
use super::registry::{self, RegistryEntry};
use super::{Buffer, Kind};
use crate::backend::Memory;
use crate::error::require;
use crate::sys::Mutex;
use crate::{Device, Error, Result};

/// Registered memory, together with the value that owns it. It dereferences to a [`Buffer`].
///
/// Unregistering waits for running kernels, because the driver does.
pub struct Registration<T> {
    buffer: Buffer,
    owner: Arc<Mutex<T>>,
}

/// The error of [`Device::register`]. It returns the memory to the caller.
pub struct RegistrationError<T> {
    /// The cause.
    pub error: Error,
    /// The memory, unchanged.
    pub owner: T,
}

/// A range that the driver has pinned.
pub(super) struct PinnedRange {
    _registry_entry: RegistryEntry,
    _memory: Box<dyn Memory>,
}

impl PinnedRange {
    pub fn unpin(self: Box<Self>, heap: &Heap, may_have_queued_work: bool) {
        if !heap.process.is_current() {
            mem::forget(self);
        } else if may_have_queued_work {
            // An error means that the work will never run.
            let _ = heap.backend.synchronize();
        }
    }
}

/// The registered range as CPU maps access it. They may outlive the [`PinnedRange`].
struct BorrowedMemory {
    start: usize,
    device_address: u64,
    _owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl Memory for BorrowedMemory {
    fn address(&self) -> u64 {
        self.device_address
    }

    fn map(&self) -> Result<*mut u8> {
        Ok(self.start as *mut u8)
    }
}

impl Device {
    /// Pins exactly the bytes of `owner`, such as a `Vec<u8>` or a memory map, and keeps `owner`
    /// until it is unregistered.
    pub fn register<T: AsMut<[u8]> + Send + 'static>(
        &self,
        owner: T,
    ) -> Result<Registration<T>, RegistrationError<T>> {
        let owner = Arc::new(Mutex::new(owner));
        let bytes = std::ptr::from_mut(owner.lock().as_mut());
        // SAFETY: the arena keeps `owner` alive, and nothing moves or accesses it until the arena
        // is dropped.
        match unsafe { self.pin_range(bytes.cast(), bytes.len(), Some(owner.clone())) } {
            Ok(buffer) => Ok(Registration { buffer, owner }),
            Err(error) => Err(RegistrationError {
                error,
                owner: unwrap_owner(owner),
            }),
        }
    }

    /// Pins exactly this range until the buffer is dropped. Ranges may share a page, but not a byte.
    ///
    /// # Safety
    /// The range is writable, and stays mapped until the buffer and its CPU maps are dropped.
    /// No Rust reference covers bytes that the device or a map is using.
    pub unsafe fn register_raw(&self, start: *mut u8, size: usize) -> Result<Buffer> {
        // SAFETY: the range stays mapped and unaliased, as `# Safety` requires.
        unsafe { self.pin_range(start, size, None) }
    }

    /// # Safety
    /// The requirements of [`register_raw`](Self::register_raw) apply.
    unsafe fn pin_range(
        &self,
        start: *mut u8,
        size: usize,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Buffer> {
        require!(size > 0, "cannot register 0 bytes");
        require!(!start.is_null(), "cannot register a null pointer");
        require!(
            start.addr().checked_add(size).is_some(),
            "{size} bytes at {start:p} overflow the address space"
        );
        let allocator = self.allocator()?;
        registry::check_no_overlap(start as u64, size)?;
        // SAFETY: the range stays mapped until the returned buffer is dropped, as `# Safety` requires.
        let memory = unsafe { allocator.heap.backend.register(start, size) }?;
        let device_address = memory.address();
        let span = ArenaLayout::single_block(Kind::Registered, size, 1).create_span(
            start as u64,
            device_address,
            allocator.heap.owner,
        );
        let pinned_range = PinnedRange {
            _registry_entry: RegistryEntry::insert(span.clone())?,
            _memory: memory,
        };
        let arena = Arena::without_registry_entry(
            Box::new(BorrowedMemory {
                start: start as usize,
                device_address,
                _owner: owner,
            }),
            span,
        );
        let mut buffer = Buffer::new(
            ArenaBlock::from_whole_arena(arena),
            allocator.get_thread_cache().clone(),
            size,
        );
        buffer.pinned_range = Some(Box::new(pinned_range));
        Ok(buffer)
    }
}

/// Unwraps `owner`, after waiting for an arena that another thread may still be dropping.
fn unwrap_owner<T>(mut owner: Arc<Mutex<T>>) -> T {
    loop {
        match Arc::try_unwrap(owner) {
            Ok(owner) => return owner.into_inner(),
            Err(shared) => owner = shared,
        }
        std::thread::yield_now();
    }
}

impl<T> Registration<T> {
    /// Unregisters the memory and returns its owner. While a CPU map or an unsynchronized stream
    /// still references the memory, it fails and returns the registration unchanged.
    pub fn unregister(self) -> Result<T, Self> {
        let block = self.buffer.block();
        if block.is_shared() || block.check_process().is_err() {
            return Err(self);
        }
        drop(self.buffer);
        Ok(unwrap_owner(self.owner))
    }
}

impl<T> Deref for Registration<T> {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl<T> fmt::Debug for Registration<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.buffer.fmt(f)
    }
}

impl<T> fmt::Debug for RegistrationError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> fmt::Display for RegistrationError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for RegistrationError<T> {}

/// For `registration.unregister()?`. The registration is dropped.
impl<T> From<Registration<T>> for Error {
    fn from(registration: Registration<T>) -> Self {
        registration.block().check_process().err().unwrap_or_else(|| {
            Self::InUse(format!(
                "cannot unregister {registration:?}: a CPU map or an unsynchronized stream still references it"
            ))
        })
    }
}

impl<T> From<Registration<T>> for Box<dyn std::error::Error + Send + Sync> {
    fn from(registration: Registration<T>) -> Self {
        Error::from(registration).into()
    }
}

impl<T> From<Registration<T>> for Box<dyn std::error::Error> {
    fn from(registration: Registration<T>) -> Self {
        Error::from(registration).into()
    }
}

impl<T> From<RegistrationError<T>> for Error {
    fn from(failure: RegistrationError<T>) -> Self {
        failure.error
    }
}
