//! The allocations and registrations that C code holds by address.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpudev::memory::lookup;
use gpudev::{Buffer, Device, DeviceEvent, DeviceId, Error, Kind, Result, Subscription};

use crate::per_process::PerProcess;

/// The buffers of one device, by start address. They are freed when the device closes.
#[derive(Default)]
pub(crate) struct AllocationTable(Mutex<BTreeMap<u64, Arc<Buffer>>>);

struct TableRegistry {
    tables: HashMap<DeviceId, Arc<AllocationTable>>,
    _subscription: Subscription,
}

static REGISTRY: PerProcess<TableRegistry> = PerProcess::new();

impl Default for TableRegistry {
    fn default() -> Self {
        let drop_table = |event, id, _: &_| {
            if event == DeviceEvent::Removed {
                drop(REGISTRY.with(|registry| registry.tables.remove(&id)));
            }
        };
        Self {
            tables: HashMap::new(),
            _subscription: gpudev::subscribe(drop_table),
        }
    }
}

impl Drop for AllocationTable {
    fn drop(&mut self) {
        let buffers = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        for region in buffers.keys().filter_map(|&start| lookup(start)) {
            tracing::warn!(
                ?region,
                "freeing memory that was still allocated when its device closed"
            );
        }
    }
}

/// A device with its allocation table.
#[derive(Clone)]
pub(crate) struct Allocations {
    // Dropped first, so that closing the device releases the last reference.
    table: Arc<AllocationTable>,
    device: Device,
}

impl Allocations {
    /// Every handle to one device shares one table.
    pub fn new(device: &Device) -> Self {
        let table =
            REGISTRY.with(|registry| registry.tables.entry(device.id()).or_default().clone());
        Self {
            table,
            device: device.clone(),
        }
    }

    /// Fails in a forked child, which may have inherited the mutex in the locked state.
    fn lock(&self) -> Result<MutexGuard<'_, BTreeMap<u64, Arc<Buffer>>>> {
        self.device.check_process()?;
        Ok(self.table.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Stores an allocation, an import or a registration, and returns its address.
    pub fn insert(&self, buffer: Buffer) -> Result<u64> {
        let start = buffer.address();
        self.lock()?.insert(start, Arc::new(buffer));
        Ok(start)
    }

    /// Returns the buffer that contains `address`, and the offset of `address` in it.
    pub fn find(&self, address: u64) -> Result<(Arc<Buffer>, usize)> {
        match self.lock()?.range(..=address).next_back() {
            Some((start, buffer)) if address - start < buffer.size() as u64 => {
                Ok((buffer.clone(), (address - start) as usize))
            }
            _ => Err(self.describe_unknown_address(address)),
        }
    }

    /// Like `find`, for the start of a range. An empty range may start at the end of its buffer.
    pub fn find_range(&self, address: u64, size: usize) -> Result<(Arc<Buffer>, usize)> {
        self.find(address)
            .or_else(|error| match self.find(address.wrapping_sub(1)) {
                Ok((buffer, offset)) if size == 0 => Ok((buffer, offset + 1)),
                _ => Err(error),
            })
    }

    /// Removes the allocation, or the registration if `is_registration`, that starts at `address`.
    pub fn remove(&self, address: u64, is_registration: bool) -> Result<Arc<Buffer>> {
        let mut buffers = self.lock()?;
        let Entry::Occupied(entry) = buffers.entry(address) else {
            return Err(self.describe_unknown_address(address));
        };
        match (entry.get().kind() == Kind::Registered, is_registration) {
            (true, false) => Err(Error::InvalidArgument(format!(
                "{address:#x} is registered memory: unregister it"
            ))),
            (false, true) => Err(Error::InvalidArgument(format!(
                "{address:#x} was allocated, not registered: free it"
            ))),
            // The caller may unmap the range next, so no other reference may outlive this call.
            (true, true) if Arc::strong_count(entry.get()) > 1 => Err(Error::InUse(format!(
                "{address:#x} is still the state of a function or a gather, or in use by another call"
            ))),
            _ => Ok(entry.remove()),
        }
    }

    fn describe_unknown_address(&self, address: u64) -> Error {
        match lookup(address) {
            None => Error::NotFound(format!("{address:#x} is neither allocated nor registered")),
            Some(region) if region.owner != self.device.id() => {
                Error::InvalidArgument(format!("{address:#x} belongs to another device"))
            }
            Some(region) if region.start != address => Error::InvalidArgument(format!(
                "{address:#x} is inside the region at {:#x}, not its start",
                region.start
            )),
            Some(_) => Error::InvalidArgument(format!(
                "{address:#x} belongs to a pool, a ring or a Rust buffer"
            )),
        }
    }
}
