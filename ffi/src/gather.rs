//! Assembling payloads into arrays on the device.

use std::ffi::{c_char, c_int, c_void};

use gpudev::batch::{Field, Gather, GatherConfig, Refusal};
use gpudev::probe::BackendKind;

use crate::batch::{BATCHES, gpudev_batch};
use crate::boundary::{
    Failure, In, Out, VersionedStruct, decode_timeout, or_default, return_status,
};
use crate::device::{get_device, gpudev_device};
use crate::function::{find_state, gpudev_packet_fn, wrap_host_function};
use crate::handle::Table;
use crate::ring::{RINGS, gpudev_ring, gpudev_ring_config};
use crate::stream::{STREAMS, gpudev_stream};

/// A drop reason, in the word of a packet that a gather dropped: its batch was already complete.
pub const GPUDEV_LATE: u32 = 1;
/// A drop reason: a payload with the same sequence number was already stored.
pub const GPUDEV_DUPLICATE: u32 = 2;
/// A drop reason: no array was free for its batch. It may be submitted again.
pub const GPUDEV_EARLY: u32 = 3;
/// A drop reason: its sequence number was far outside the window.
pub const GPUDEV_STRAY: u32 = 4;
/// A drop reason: it was too short for its sequence field or its payload.
pub const GPUDEV_SHORT: u32 = 5;

const _: () = assert!(
    GPUDEV_LATE == Refusal::Late as u32
        && GPUDEV_DUPLICATE == Refusal::Duplicate as u32
        && GPUDEV_EARLY == Refusal::Early as u32
        && GPUDEV_STRAY == Refusal::Stray as u32
        && GPUDEV_SHORT == Refusal::Short as u32
);

/// A value of `restart_after` that disables automatic resynchronization.
pub const GPUDEV_NEVER: u32 = 0xffff_ffff;

/// An unsigned integer field of a packet header.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gpudev_field {
    pub offset: u32,
    /// 1 to 8 bytes.
    pub width: u16,
    /// 0 for network byte order.
    pub is_little_endian: u16,
}

impl From<gpudev_field> for Field {
    fn from(field: gpudev_field) -> Self {
        let new = if field.is_little_endian == 0 {
            Self::big_endian
        } else {
            Self::little_endian
        };
        new(field.offset as usize, field.width.into())
    }
}

/// The settings of a gather.
#[repr(C)]
pub struct gpudev_gather_config {
    pub struct_size: usize,
    /// The field with the sequence number. gpudev_gather_create_by() ignores it.
    pub sequence: gpudev_field,
    /// The offset of the payload in each packet.
    pub payload_offset: usize,
    /// The size of a payload in bytes. It has no default.
    pub payload_size: usize,
    /// Payloads in a batch. 4,096 by default.
    pub packets: usize,
    /// How long a batch stays open after its first packet, and how long a stream waits for that
    /// packet. 100 ms by default, and at most a minute.
    pub timeout_us: i64,
    /// The sequence number at which the sender starts and restarts.
    pub first: u64,
    /// How many arrays there are. 8 by default.
    pub depth: u32,
    /// How many packets must agree before the gather resynchronizes to a distant sequence number,
    /// or GPUDEV_NEVER. 16 by default.
    pub restart_after: u32,
}

impl From<gpudev_gather_config> for GatherConfig {
    fn from(config: gpudev_gather_config) -> Self {
        let default = Self::default();
        Self {
            payload_offset: config.payload_offset,
            payload_size: config.payload_size,
            packets: or_default(config.packets, default.packets),
            depth: or_default(config.depth as usize, default.depth),
            timeout: or_default(decode_timeout(config.timeout_us), default.timeout),
            first: config.first,
            restart_after: match config.restart_after {
                GPUDEV_NEVER => 0,
                packets => or_default(packets, default.restart_after),
            },
        }
    }
}

/// The counters of a gather. `late` to `too_short` count dropped packets by reason.
#[repr(C)]
pub struct gpudev_gather_stats {
    pub struct_size: usize,
    /// Completed batches, including empty ones.
    pub batches: u64,
    /// Payloads stored in those batches.
    pub placed: u64,
    /// Payloads missing from the batches that had sequence numbers.
    pub missing: u64,
    /// Batches whose sequence numbers did not continue those of the previous batch.
    pub restarts: u64,
    pub late: u64,
    pub duplicate: u64,
    pub early: u64,
    pub stray: u64,
    pub too_short: u64,
}

// SAFETY: `repr(C)`, with `struct_size` first and only integers after it.
unsafe impl VersionedStruct for gpudev_gather_config {}
// SAFETY: `repr(C)`, with `struct_size` first and only integers after it.
unsafe impl VersionedStruct for gpudev_gather_stats {}

/// Puts payloads, in the order of their sequence numbers, into arrays on the device.
pub struct gpudev_gather(Gather);

static GATHERS: Table<gpudev_gather> = Table::new("gather");

/// Creates a gather that reads each packet's sequence number from a header field.
///
/// @param device The device.
/// @param config The settings.
/// @param gather Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if a setting is out of range.
/// - -ENOMEM if there is not enough memory.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_RINGS.
/// - -E2BIG if a setting is newer than the library.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_gather_create(
    device: *mut gpudev_device,
    config: In<gpudev_gather_config>,
    gather: Out<*mut gpudev_gather>,
) -> c_int {
    GATHERS.create(gather, || {
        let config = config.read_config()?;
        Ok(gpudev_gather(Gather::new(
            &get_device(device)?.0,
            config.sequence.into(),
            config.into(),
        )?))
    })
}

/// Creates a gather that gets each packet's 32-bit sequence number from a packet function, which
/// stores it in the packet's word.
///
/// @param device The device.
/// @param config The settings. `sequence` is ignored.
/// @param host_code The function for the CPU device. It may be null on a GPU.
/// @param ptx The function for a GPU. It may be null on the CPU device.
/// @param state The start of an allocation that is passed to the function, or null.
/// @param gather Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if a setting is out of range.
/// - -ENOMEM if there is not enough memory.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_RINGS.
/// - -ENOEXEC if `ptx` defines no packet function, or does not link.
/// - -E2BIG if a setting is newer than the library.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_gather_create_by(
    device: *mut gpudev_device,
    config: In<gpudev_gather_config>,
    host_code: gpudev_packet_fn,
    ptx: In<c_char>,
    state: *mut c_void,
    gather: Out<*mut gpudev_gather>,
) -> c_int {
    GATHERS.create(gather, || {
        let (device, config) = (&get_device(device)?.0, config.read_config()?.into());
        let ptx = match (device.info().backend, host_code) {
            (BackendKind::Cpu, None) => {
                return Err(Failure::invalid("the CPU device needs host_code"));
            }
            (BackendKind::Cpu, _) => "",
            _ => ptx.as_str()?,
        };
        let state = find_state(device, state)?;
        // SAFETY: the header requires a packet function to access only its packet's buffer and its
        // state.
        Ok(gpudev_gather(unsafe {
            Gather::placed_by(device, wrap_host_function(host_code), ptx, state, config)
        }?))
    })
}

/// Destroys a gather handle. Once its batches are released too, its rings return every packet as
/// GPUDEV_FAILED.
///
/// @param gather The gather, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `gather` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_gather_destroy(gather: *mut gpudev_gather) -> c_int {
    GATHERS.destroy(gather)
}

/// Creates a ring that feeds a gather. Use one for each receive queue. Packets return unchanged: as
/// GPUDEV_FORWARD if the payload was stored, and otherwise as GPUDEV_DROP with the reason, such as
/// GPUDEV_LATE, in their word.
///
/// @param gather The gather.
/// @param config The settings, or null for the defaults.
/// @param ring Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `gather` is stale.
/// - -EINVAL if a required pointer is null; or if a setting is out of range, or `config->pool` is
///   too small.
/// - -ENOSPC if the device's limit on rings is reached.
/// - -ENOMEM if there is not enough memory.
/// - -E2BIG if a setting is newer than the library.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_gather_ring(
    gather: *mut gpudev_gather,
    config: In<gpudev_ring_config>,
    ring: Out<*mut gpudev_ring>,
) -> c_int {
    RINGS.create(ring, || {
        gpudev_ring::new(GATHERS.get(gather)?.0.ring(), config.read_config()?)
    })
}

/// Makes a stream wait for the next batch, without blocking the caller. Work that is queued on the
/// stream between this call and gpudev_batch_give_back() may use the batch's array.
///
/// @param gather The gather.
/// @param stream A stream of the gather's device.
/// @param batch Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if a handle is stale.
/// - -ENOSPC if the previous batch in the same array has not been released.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_gather_next(
    gather: *mut gpudev_gather,
    stream: *mut gpudev_stream,
    batch: Out<*mut gpudev_batch>,
) -> c_int {
    BATCHES.create(batch, || {
        Ok(gpudev_batch(
            GATHERS.get(gather)?.0.next(&STREAMS.get(stream)?.0)?,
        ))
    })
}

/// Announces that the sender is about to restart its sequence numbers.
///
/// @param gather The gather.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `gather` is null.
/// - -EBADF if `gather` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_gather_restart(gather: *mut gpudev_gather) -> c_int {
    return_status(|| Ok(GATHERS.get(gather)?.0.restart()?))
}

/// Reads the counters of a gather from the device.
///
/// @param gather The gather.
/// @param stats Receives the counters.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `gather` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_gather_stats_get(
    gather: *mut gpudev_gather,
    stats: Out<gpudev_gather_stats>,
) -> c_int {
    return_status(|| {
        let now = GATHERS.get(gather)?.0.stats()?;
        stats.fill(gpudev_gather_stats {
            struct_size: 0,
            batches: now.batches,
            placed: now.placed,
            missing: now.missing,
            restarts: now.restarts,
            late: now.late,
            duplicate: now.duplicate,
            early: now.early,
            stray: now.stray,
            too_short: now.short,
        })
    })
}
