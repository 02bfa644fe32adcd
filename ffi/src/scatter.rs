//! Scatter: splitting arrays into packets.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use gpudev::batch::{Scatter, ScatterConfig};
use gpudev::{Device, Error, Packet};

use crate::boundary::{
    In, Out, Result, VersionedStruct, decode_timeout, return_count, return_status,
};
use crate::copy::ResolvedAddress;
use crate::device::{get_device, gpudev_device};
use crate::gather::gpudev_field;
use crate::handle::Table;
use crate::lock::Mutex;
use crate::packet::{get_buffer_address, gpudev_packet};
use crate::pool::abandon_slots;
use crate::stream::{STREAMS, gpudev_stream};

/// The settings of a scatter.
#[repr(C)]
pub struct gpudev_scatter_config {
    pub struct_size: usize,
    /// The header template, from the Ethernet header on. It is copied. Its IPv4, IPv6 and UDP
    /// lengths and checksums are filled in for each packet.
    pub header: In<c_void>,
    pub header_size: usize,
    /// The payload size in bytes. The last payload of an array may be shorter. It has no default.
    pub payload_size: usize,
    /// The header field for the sequence number. A width of 0 means that there is none.
    pub sequence: gpudev_field,
    /// The sequence number of the first packet.
    pub first: u64,
}

// SAFETY: `repr(C)`, with `struct_size` first and only integers and a raw pointer after it.
unsafe impl VersionedStruct for gpudev_scatter_config {}

/// Splits arrays in device memory into packets. Calls on one scatter are serialized, except that
/// gpudev_scatter_wait() blocks no other call.
pub struct gpudev_scatter {
    scatter: Mutex<Scatter>,
    device: Device,
}

impl gpudev_scatter {
    fn lock(&self) -> Result<MutexGuard<'_, Scatter>> {
        // A forked child may have inherited the mutex in the locked state.
        self.device.check_process()?;
        Ok(self.scatter.lock())
    }
}

static SCATTERS: Table<gpudev_scatter> = Table::new("scatter");

impl Drop for gpudev_scatter {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(5);
        let Ok(mut scatter) = self.lock() else { return };
        let mut packets = Vec::new();
        while scatter.wait(deadline.saturating_duration_since(Instant::now())) == Ok(true)
            && scatter.collect(&mut packets, usize::MAX).is_ok()
        {}
        abandon_slots(&packets.iter().map(get_buffer_address).collect::<Vec<_>>());
    }
}

/// Calls `work` with an empty vector that this thread reuses, so that a burst allocates nothing.
fn with_burst<R>(work: impl FnOnce(&mut Vec<Packet>) -> R) -> R {
    thread_local!(static SPARE: Cell<Vec<Packet>> = const { Cell::new(Vec::new()) });
    let mut burst = SPARE.try_with(Cell::take).unwrap_or_default();
    let result = work(&mut burst);
    burst.clear();
    let _ = SPARE.try_with(|spare| spare.set(burst));
    result
}

/// Creates a scatter.
///
/// @param device The device.
/// @param config The settings.
/// @param scatter Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if a setting is out of range, or the header is
///   malformed.
/// - -ENOTSUP if the device cannot run the scatter kernel.
/// - -E2BIG if a setting is newer than the library.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_scatter_create(
    device: *mut gpudev_device,
    config: In<gpudev_scatter_config>,
    scatter: Out<*mut gpudev_scatter>,
) -> c_int {
    SCATTERS.create(scatter, || {
        let config = config.read_config()?;
        let config = ScatterConfig {
            header: config.header.as_bytes(config.header_size)?,
            payload_size: config.payload_size,
            sequence: (config.sequence.width > 0).then(|| config.sequence.into()),
            first: config.first,
        };
        let device = get_device(device)?.0.clone();
        let scatter = Mutex::new(Scatter::new(&device, config)?);
        Ok(gpudev_scatter { scatter, device })
    })
}

/// Waits up to 10 s for the packets in flight, and frees a scatter. Uncollected packets from a
/// gpudev_pool return to that pool. The caller owns any others again.
///
/// @param scatter The scatter, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `scatter` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_scatter_destroy(scatter: *mut gpudev_scatter) -> c_int {
    SCATTERS.destroy(scatter)
}

/// Queues a kernel that splits an array into payloads, and writes each into a packet after the
/// header. On failure it takes no packet.
///
/// @param scatter The scatter.
/// @param stream A stream of the scatter's device.
/// @param array An address in known memory (see gpudev_write()).
/// @param size The size of `array` in bytes.
/// @param empty Empty packets, which are taken from the front.
/// @param count The length of `empty`.
/// @return The number of packets taken: `size` divided by `payload_size`, rounded up, or a negative
///   errno:
/// - -EBADF if a handle is stale.
/// - -EINVAL if a required pointer is null; or if there are too few packets, one is too small, or
///   `size` exceeds the allocation.
/// - -EFAULT if `array` is not known memory, or the device cannot access a packet.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_scatter_send(
    scatter: *mut gpudev_scatter,
    stream: *mut gpudev_stream,
    array: *const c_void,
    size: usize,
    empty: In<gpudev_packet>,
    count: usize,
) -> c_int {
    return_count(|| {
        let (scatter, stream) = (SCATTERS.get(scatter)?, &STREAMS.get(stream)?.0);
        if size == 0 {
            return Ok(0);
        }
        let (array, empty) = (
            ResolvedAddress::new(stream.device(), array)?,
            empty.as_slice(count)?,
        );
        let mut scatter = scatter.lock()?;
        let needed = scatter.packets_for(size);
        // SAFETY: `gpudev_packet` has the layout of `Packet`, and without `POOLED` it owns nothing.
        let borrow = |packet: &gpudev_packet| unsafe {
            transmute::<gpudev_packet, Packet>(gpudev_packet {
                len: 0,
                flags: 0,
                ..*packet
            })
        };
        with_burst(|burst| {
            burst.extend(empty.iter().take(needed).map(borrow));
            scatter.send(stream, array.to_place(), size, burst)
        })?;
        Ok(needed)
    })
}

/// Collects written packets in order, without blocking. After device code has crashed, they are
/// returned as GPUDEV_FAILED.
///
/// @param scatter The scatter.
/// @param packets Receives up to `max_count` packets.
/// @param max_count The length of `packets`.
/// @return The number of packets stored, which may be 0, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `scatter` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_scatter_collect(
    scatter: *mut gpudev_scatter,
    mut packets: Out<gpudev_packet>,
    max_count: usize,
) -> c_int {
    return_count(|| {
        let (scatter, packets) = (SCATTERS.get(scatter)?, packets.as_slice(max_count)?);
        with_burst(|burst| {
            let collected = scatter.lock()?.collect(burst, max_count)?;
            for (slot, packet) in packets.iter_mut().zip(burst.drain(..)) {
                // SAFETY: `gpudev_packet` has the layout of `Packet`.
                slot.write(unsafe { transmute::<Packet, gpudev_packet>(packet) });
            }
            Ok(collected)
        })
    })
}

/// Waits until there are packets to collect.
///
/// @param scatter The scatter.
/// @param timeout_us The timeout in microseconds, or a negative value for none.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `scatter` is null.
/// - -EBADF if `scatter` is stale.
/// - -ETIMEDOUT if the timeout expired, or no packet is in flight.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_scatter_wait(scatter: *mut gpudev_scatter, timeout_us: i64) -> c_int {
    return_status(|| {
        let oldest = SCATTERS.get(scatter)?.lock()?.oldest();
        let is_ready = oldest.map_or(Ok(false), |pending| {
            pending.wait(decode_timeout(timeout_us))
        })?;
        is_ready
            .then_some(())
            .ok_or_else(|| Error::TimedOut("packets".into()).into())
    })
}

/// Counts the packets that have been sent and not yet collected.
///
/// @param scatter The scatter.
/// @return The number of packets, or a negative errno:
/// - -EINVAL if `scatter` is null.
/// - -EBADF if `scatter` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_scatter_in_flight(scatter: *mut gpudev_scatter) -> c_int {
    return_count(|| Ok(SCATTERS.get(scatter)?.lock()?.in_flight()))
}
