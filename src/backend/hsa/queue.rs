//! An AQL queue: the ring buffer from which a GPU reads kernel dispatch packets.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::api::read_output;
use super::dispatch::{Dispatch, MAX_KERNARG_SIZE};
use super::memory::Allocation;
use super::module::Executable;
use super::runtime::{Gpu, Runtime};
use super::sys::*;
use crate::backend::{Memory, Priority};
use crate::sys::Backoff;
use crate::{Error, Result};

/// The maximum number of kernels in flight in a queue.
const MAX_IN_FLIGHT: usize = 16;

pub(super) struct Queue {
    runtime: &'static Runtime,
    gpu: &'static Gpu,
    /// The address of the runtime's `hsa_queue_t`.
    address: u64,
    /// The total number of packets written.
    write_index: u64,
    slots: Vec<Slot>,
    /// The executables of the kernels in flight, oldest first.
    in_flight: VecDeque<Arc<Executable>>,
}

/// The resources that one kernel uses until it completes.
struct Slot {
    runtime: &'static Runtime,
    kernargs: Allocation,
    /// Decremented from 1 to 0 when the kernel completes.
    completion_signal: hsa_signal_t,
}

impl Queue {
    pub fn new(runtime: &'static Runtime, gpu: &'static Gpu, priority: Priority) -> Result<Self> {
        let api = &runtime.api;
        let slots = (0..MAX_IN_FLIGHT)
            .map(|_| Slot::new(runtime, gpu))
            .collect::<Result<_>>()?;
        let (packet_count, unknown) = (gpu.min_queue_size.max(4 * MAX_IN_FLIGHT as u32), u32::MAX);
        let data = ptr::from_ref(gpu).cast_mut().cast();
        // SAFETY: `data` points to a `Gpu` with static lifetime, and `queue` is a valid output
        // pointer.
        let address = read_output(|queue: *mut u64| unsafe {
            api.hsa_queue_create(
                gpu.agent,
                packet_count,
                HSA_QUEUE_TYPE_MULTI,
                on_error,
                data,
                unknown,
                unknown,
                queue.cast(),
            )
        })?;
        let queue = Self {
            runtime,
            gpu,
            address,
            write_index: 0,
            slots,
            in_flight: VecDeque::new(),
        };
        if priority == Priority::Highest && api.hsa_amd_queue_set_priority.is_some() {
            // SAFETY: `address` is the queue that was just created.
            unsafe { api.hsa_amd_queue_set_priority(address as _, HSA_AMD_QUEUE_PRIORITY_HIGH) }?;
        }
        Ok(queue)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn free_slot_count(&self) -> usize {
        MAX_IN_FLIGHT - self.in_flight.len()
    }

    /// Enqueues a kernel after those in flight. The queue must have a free slot.
    pub fn submit(&mut self, dispatch: Dispatch) -> Result<()> {
        let (api, handle) = (&self.runtime.api, self.address as *const hsa_queue_t);
        // SAFETY: the queue is valid for the lifetime of `self`, and these fields are immutable.
        let queue = unsafe { handle.read() };
        let index = self.write_index;
        let mut backoff = Backoff::without_timeout();
        // The GPU may advance the read index long after the kernel has completed.
        // SAFETY: the queue is valid for the lifetime of `self`.
        while index.wrapping_sub(unsafe { api.hsa_queue_load_read_index_scacquire(handle) })
            >= queue.size.into()
        {
            self.gpu.check()?;
            backoff.pause();
        }

        let slot = &self.slots[index as usize % MAX_IN_FLIGHT];
        let packet = hsa_kernel_dispatch_packet_t {
            kernarg_address: slot.kernargs.address(),
            completion_signal: slot.completion_signal,
            ..dispatch.packet
        };
        self.gpu.in_flight_count.fetch_add(1, Ordering::SeqCst);
        self.in_flight.push_back(dispatch.executable);
        self.write_index += 1;
        self.gpu.flush_host_data_path();

        let ring_entry = (queue.base_address as *mut hsa_kernel_dispatch_packet_t)
            .wrapping_add((index % u64::from(queue.size)) as usize);
        const HEADER_SIZE: usize = size_of::<u32>();
        // SAFETY: the slot's previous kernel has completed, and its buffer holds `MAX_KERNARG_SIZE`
        // bytes. The GPU has consumed the old packet, and reads the new one only once its header is
        // valid.
        unsafe {
            ptr::copy_nonoverlapping(
                dispatch.kernargs.as_ptr(),
                packet.kernarg_address as *mut u8,
                dispatch.kernargs.len(),
            );
            api.hsa_signal_store_screlease(slot.completion_signal, 1);
            let body = ptr::from_ref(&packet).cast::<u8>().add(HEADER_SIZE);
            body.copy_to_nonoverlapping(
                ring_entry.cast::<u8>().add(HEADER_SIZE),
                size_of_val(&packet) - HEADER_SIZE,
            );
            let header = u32::from(packet.header) | u32::from(packet.setup) << 16;
            AtomicU32::from_ptr(ring_entry.cast()).store(header, Ordering::Release);
            api.hsa_queue_store_write_index_screlease(handle, self.write_index);
            api.hsa_signal_store_screlease(queue.doorbell_signal, index as hsa_signal_value_t);
        }
        Ok(())
    }

    /// Waits up to `wait_ticks` for the oldest kernel, and returns whether it completed.
    pub fn wait_for_oldest(&mut self) -> Result<bool> {
        let oldest = (self.write_index as usize - self.in_flight.len()) % MAX_IN_FLIGHT;
        let (api, completion_signal, ticks) = (
            &self.runtime.api,
            self.slots[oldest].completion_signal,
            self.runtime.wait_ticks,
        );
        // SAFETY: the slot keeps the signal valid.
        let value = unsafe {
            api.hsa_signal_wait_scacquire(
                completion_signal,
                HSA_SIGNAL_CONDITION_LT,
                1,
                ticks,
                HSA_WAIT_STATE_BLOCKED,
            )
        };
        self.gpu.check()?;
        if value < 1 {
            self.in_flight.pop_front();
            self.gpu.in_flight_count.fetch_sub(1, Ordering::SeqCst);
        }
        Ok(value < 1)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue is destroyed only here. Kernels are in flight only after a failure, and
        // this stops them before their slots and executables are dropped.
        self.runtime
            .release(|api| unsafe { api.hsa_queue_destroy(self.address as _) });
        self.gpu
            .in_flight_count
            .fetch_sub(self.in_flight.len(), Ordering::SeqCst);
    }
}

impl Slot {
    fn new(runtime: &'static Runtime, gpu: &'static Gpu) -> Result<Self> {
        Ok(Self {
            runtime,
            kernargs: Allocation::new(runtime, gpu, &gpu.pools.kernarg, MAX_KERNARG_SIZE)?,
            // SAFETY: `signal` is a valid output pointer, and the consumer list is empty.
            completion_signal: read_output(|signal| unsafe {
                runtime.api.hsa_signal_create(0, 0, ptr::null(), signal)
            })?,
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // SAFETY: the signal is destroyed only here, after the queue that used it.
        self.runtime
            .release(|api| unsafe { api.hsa_signal_destroy(self.completion_signal) });
    }
}

/// Called when the runtime has stopped the queue, after a trap or an invalid packet.
unsafe extern "C" fn on_error(status: hsa_status_t, _: *mut hsa_queue_t, gpu: *mut c_void) {
    let message = Runtime::get().map(|runtime| runtime.api.get_error_string(status));
    // SAFETY: `gpu` is the `&'static Gpu` that was passed to `hsa_queue_create`.
    let gpu = unsafe { &*gpu.cast::<Gpu>() };
    let _ = gpu.fault.set(Error::Faulted(message.unwrap_or_default()));
}
