//! Rings. Bursts need no conversion, because `gpudev_packet` has the layout of `Packet`.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpudev::ring::{Frame, Item, Monitor, Room};
use gpudev::{Consumer, Error, Mode, Packet, Producer, Ring};

use crate::boundary::{
    Failure, In, Out, Result, VersionedStruct, decode_constant, decode_timeout, or_default,
    return_count, return_status,
};
use crate::function::{FUNCTIONS, gpudev_function};
use crate::handle::Table;
use crate::packet::{GPUDEV_FORWARD, get_buffer_address, gpudev_frame, gpudev_packet};
use crate::pool::{POOLS, abandon_slots, gpudev_pool};

/// A ring mode: a persistent kernel runs while packets arrive.
pub const GPUDEV_RING_RESIDENT: u32 = 0;
/// A ring mode: a kernel is launched for the pending packets. For a GPU that is shared or has a
/// watchdog.
pub const GPUDEV_RING_LAUNCH: u32 = 1;

const MODES: &[(u32, Mode)] = &[
    (GPUDEV_RING_RESIDENT, Mode::Resident),
    (GPUDEV_RING_LAUNCH, Mode::Launch),
];

/// For `staging`: packets are staged on a GPU, except for the built-in functions.
pub const GPUDEV_STAGING_DEFAULT: u32 = 0;
/// For `staging`: the function runs on copies of the packets in GPU memory, and the bytes that it
/// changed are written back.
pub const GPUDEV_STAGING_ON: u32 = 1;
/// For `staging`: the function runs in place. Use it for one or two wide loads for each packet.
pub const GPUDEV_STAGING_OFF: u32 = 2;

const STAGING_MODES: &[(u32, Option<bool>)] = &[
    (GPUDEV_STAGING_DEFAULT, None),
    (GPUDEV_STAGING_ON, Some(true)),
    (GPUDEV_STAGING_OFF, Some(false)),
];

/// For `header_bytes`: the function sees all of each packet, and the CPU never touches it.
pub const GPUDEV_WHOLE_PACKETS: usize = 0xffff_ffff;

/// The settings of a ring.
#[repr(C)]
pub struct gpudev_ring_config {
    pub struct_size: usize,
    /// How many bursts of up to 32 packets may be in flight. On a GPU the default is 2,048, or as
    /// many as `pool` can fill. It is 256 on the CPU device, and for GPUDEV_SWAP,
    /// GPUDEV_COUNTED_SWAP and GPUDEV_PASS. A gather's ring holds no more by default than its
    /// arrays do.
    pub bursts: u32,
    /// GPUDEV_RING_RESIDENT, the default, or GPUDEV_RING_LAUNCH.
    pub mode: u32,
    /// If set, creation fails unless this pool can fill the ring and still supply one burst.
    pub pool: *mut gpudev_pool,
    /// The size of those bursts. 32 by default.
    pub burst: usize,
    /// If not 0, the ring carries gpudev_frame instead of gpudev_packet, and this is the capacity
    /// of every frame, from the address with which it is submitted.
    pub frame_capacity: u32,
    /// The headroom of every frame. `frame_capacity + frame_headroom` must be less than 16,383.
    pub frame_headroom: u32,
    /// 16, 32, 48 or 64 limits the function to that many leading bytes of each packet, with no
    /// headroom or tailroom. The CPU then packs the headers of host packets contiguously when that
    /// is faster, which exceeds the PCIe rate for scattered packets. The default is
    /// GPUDEV_WHOLE_PACKETS, or 16 for the two built-in swaps.
    pub header_bytes: usize,
    /// If not 0, the function accesses only this many leading bytes of each packet, and no others
    /// cross PCIe. It still sees the true length and the headroom. A later byte may read as 0, and
    /// a write to it may be discarded.
    pub read_bytes: usize,
    /// GPUDEV_STAGING_DEFAULT, GPUDEV_STAGING_ON or GPUDEV_STAGING_OFF.
    pub staging: u32,
    /// The most SMs that the function's kernel occupies under a backlog. Half of the GPU by default.
    pub max_multiprocessors: u32,
}

/// The counters of a ring. A chain counts once for each segment.
#[repr(C)]
pub struct gpudev_ring_stats {
    pub struct_size: usize,
    pub submitted: u64,
    /// Packets that a full ring did not accept, counted at each attempt.
    pub pushed_back: u64,
    pub forwarded: u64,
    pub dropped: u64,
    pub failed: u64,
    /// Pauses because the persistent kernel was relaunched late. No packet is lost in one.
    pub late_renewals: u64,
    /// How often the ring went idle and released its SMs.
    pub parks: u64,
    /// 1 if the ring is parked now.
    pub is_parked: u64,
    /// Packets whose headers the CPU packed for the device.
    pub packed: u64,
    /// Invalid packets: the number of submits that failed with -EMSGSIZE or -EFAULT.
    pub rejected: u64,
    /// The SMs of the kernel that last served the ring, which its function's other rings share.
    pub multiprocessors: u64,
}

// SAFETY: `repr(C)`, with `struct_size` first and only integers and a raw pointer after it.
unsafe impl VersionedStruct for gpudev_ring_config {}
// SAFETY: `repr(C)`, with `struct_size` first and only integers after it.
unsafe impl VersionedStruct for gpudev_ring_stats {}

/// Passes packets to a function on the device, and returns them in order. At any time one thread
/// may act as its producer and one as its consumer. They may be the same thread.
pub struct gpudev_ring {
    endpoints: Endpoints,
    monitor: Monitor,
    is_stopped: AtomicBool,
}

enum Endpoints {
    Packets(EndpointPair<Packet>),
    Frames(EndpointPair<Frame>),
}

struct EndpointPair<T: Item> {
    producer: Endpoint<Producer<T>>,
    consumer: Endpoint<Consumer<T>>,
}

impl<T: Item> From<(Producer<T>, Consumer<T>)> for EndpointPair<T> {
    fn from((producer, consumer): (Producer<T>, Consumer<T>)) -> Self {
        Self {
            producer: Endpoint(producer.into()),
            consumer: Endpoint(consumer.into()),
        }
    }
}

/// A producer or a consumer, aligned to avoid false sharing.
#[repr(align(128))]
struct Endpoint<T>(UnsafeCell<T>);

// SAFETY: the header allows only one thread at a time to use each endpoint.
unsafe impl<T: Send> Sync for Endpoint<T> {}

impl gpudev_ring {
    pub(crate) fn new(builder: Ring<'_>, config: gpudev_ring_config) -> Result<Self> {
        let mut builder = builder.mode(decode_constant("mode", config.mode, MODES)?);
        if config.bursts != 0 {
            builder = builder.bursts(config.bursts as usize);
        }
        builder = match config.header_bytes {
            0 => builder,
            GPUDEV_WHOLE_PACKETS => builder.header_bytes(None),
            bytes => builder.header_bytes(Some(bytes)),
        };
        builder = builder.read_bytes(Some(config.read_bytes).filter(|&bytes| bytes != 0));
        if let Some(is_enabled) = decode_constant("staging", config.staging, STAGING_MODES)? {
            builder = builder.staging(is_enabled);
        }
        if config.max_multiprocessors != 0 {
            builder = builder.max_multiprocessors(config.max_multiprocessors);
        }
        if !config.pool.is_null() {
            builder = builder.fed_by(&POOLS.get(config.pool)?.pool, or_default(config.burst, 32));
        }
        let (monitor, endpoints) = if config.frame_capacity == 0 {
            let pair = builder.build()?;
            (pair.0.monitor(), Endpoints::Packets(pair.into()))
        } else {
            let saturate = |bytes: u32| bytes.try_into().unwrap_or(u16::MAX);
            let frame_layout = Room {
                headroom: saturate(config.frame_headroom),
                capacity: saturate(config.frame_capacity),
            };
            // SAFETY: the header requires every submitted frame to have this headroom and capacity.
            let pair = unsafe { builder.build_for_frames(frame_layout) }?;
            (pair.0.monitor(), Endpoints::Frames(pair.into()))
        };
        Ok(Self {
            endpoints,
            monitor,
            is_stopped: AtomicBool::new(false),
        })
    }
}

pub(crate) static RINGS: Table<gpudev_ring> = Table::new("ring");

/// Runs the body of a C function on the ring's `producer` or `consumer`. With `Packets` or `Frames`,
/// the ring must carry those.
macro_rules! with_endpoint {
    ($ring:ident, |$endpoint:ident| $body:expr) => {
        with_endpoint!($ring, Packets | Frames, |$endpoint| $body)
    };
    ($ring:ident, $($items:ident)|+, |$endpoint:ident| $body:expr) => {
        // SAFETY: the header allows no destruction during the call.
        return_count(|| match &unsafe { RINGS.get_unguarded($ring) }?.endpoints {
            $(Endpoints::$items(pair) => {
                // SAFETY: the header allows one thread at a time on each endpoint.
                let $endpoint = unsafe { &mut *pair.$endpoint.0.get() };
                $body
            })+
            #[allow(unreachable_patterns)]
            _ => Err(Failure::invalid("wrong descriptor type: a ring carries frames if frame_capacity is set, and packets otherwise")),
        })
    };
}

/// Creates a ring. No kernel runs for it until the first submit.
///
/// @param function The packet function that the ring runs.
/// @param config The settings, or null for the defaults.
/// @param ring Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `function` is stale.
/// - -EINVAL if a required pointer is null; or if a setting is out of range, or `config->pool` is
///   too small.
/// - -ENOSPC if the device's limit on rings is reached.
/// - -ENOMEM if there is not enough memory.
/// - -E2BIG if a setting is newer than the library.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_create(
    function: *mut gpudev_function,
    config: In<gpudev_ring_config>,
    ring: Out<*mut gpudev_ring>,
) -> c_int {
    RINGS.create(ring, || {
        gpudev_ring::new(
            Ring::builder(&FUNCTIONS.get(function)?.0),
            config.read_config()?,
        )
    })
}

/// Stops a ring as gpudev_ring_stop() does, and frees it. Uncollected packets or frames from a
/// gpudev_pool return to that pool. The caller owns any others again.
///
/// @param ring The ring, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `ring` is stale.
/// - -ETIMEDOUT if the packet function has not returned after 5 s. The ring and its packets remain.
///
/// Threads: one, once the producer and the consumer are done.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_destroy(ring: *mut gpudev_ring) -> c_int {
    if ring.is_null() {
        return 0;
    }
    return_status(|| {
        // SAFETY: the header allows no other call on the ring during this one.
        unsafe {
            match &RINGS.get_unguarded(ring)?.endpoints {
                Endpoints::Packets(pair) => {
                    stop_and_drain(&mut *pair.consumer.0.get(), get_buffer_address)
                }
                Endpoints::Frames(pair) => {
                    stop_and_drain(&mut *pair.consumer.0.get(), |frame| frame.address())
                }
            }
        }?;
        RINGS.remove(ring).map(drop)
    })
}

/// Stops a ring, and returns the uncollected packets that are from pools to those pools.
fn stop_and_drain<T: Item>(
    consumer: &mut Consumer<T>,
    get_address: impl Fn(&T) -> u64,
) -> Result<()> {
    if let Err(error @ Error::TimedOut(_)) = consumer.stop(Duration::from_secs(5)) {
        return Err(error.into());
    }
    // They are never dropped as Rust packets, which would trust flags that C wrote.
    let mut items = [const { MaybeUninit::<T>::uninit() }; Packet::MAX_SEGMENTS];
    let mut addresses = Vec::new();
    while let Ok(count @ 1..) =
        // SAFETY: `items` has capacity for `items.len()` items.
        unsafe { consumer.collect_array(items.as_mut_ptr().cast(), items.len()) }
    {
        // SAFETY: the collect initialized the first `count` items.
        addresses.extend(
            items[..count]
                .iter()
                .map(|item| get_address(unsafe { item.assume_init_ref() })),
        );
    }
    abandon_slots(&addresses);
    Ok(())
}

/// Submits packets from the front of an array, without blocking. The caller keeps those that are
/// not accepted. A chain is accepted whole or not at all. The call stops before an invalid packet,
/// and fails only if that packet is the first. After -EMSGSIZE or -EFAULT the ring is still usable:
/// drop that packet, and submit the rest.
///
/// @param ring A ring of packets.
/// @param packets The packets.
/// @param count The length of `packets`.
/// @return The number of packets accepted, which is 0 if the ring is full, or a negative errno:
/// - -EBADF if `ring` is stale.
/// - -EINVAL if a required pointer is null; or if the ring has stopped.
/// - -EMSGSIZE if the first packet is longer than GPUDEV_MAX_LEN or its capacity, or is a chain that
///   is unterminated or has over GPUDEV_MAX_SEGMENTS segments.
/// - -EFAULT if the device cannot access the first packet.
/// - -ENOTRECOVERABLE if the packet function has crashed.
///
/// Threads: the producer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_submit(
    ring: *mut gpudev_ring,
    packets: In<gpudev_packet>,
    count: usize,
) -> c_int {
    with_endpoint!(ring, Packets, |producer| {
        let packets = packets.as_slice(count)?;
        // SAFETY: `gpudev_packet` has the layout of `Packet`, and without `POOLED` it owns nothing.
        Ok(unsafe { producer.submit_array(packets.as_ptr().cast(), count) }?)
    })
}

/// Gets the free capacity of a ring.
///
/// @param ring The ring.
/// @return The number of bursts of up to 32 packets that can be submitted now, or a negative errno:
/// - -EINVAL if `ring` is null.
/// - -EBADF if `ring` is stale.
///
/// Threads: the producer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_room(ring: *mut gpudev_ring) -> c_int {
    with_endpoint!(ring, |producer| Ok(producer.room()))
}

/// Collects finished packets in submission order, without blocking. After the ring has stopped or
/// its function has crashed, unfinished packets are returned as GPUDEV_FAILED.
///
/// A chain is split between calls only if it has more than `max_count` segments, or if the ring
/// has stopped and the call has stored no packet to forward before it.
///
/// @param ring A ring of packets.
/// @param packets Receives up to `max_count` packets.
/// @param max_count The length of `packets`.
/// @return The number of packets stored, which may be 0, or a negative errno:
/// - -EBADF if `ring` is stale.
/// - -EINVAL if a required pointer is null; or if the ring has stopped and is empty.
/// - -ENOTRECOVERABLE if the packet function has crashed, and the ring is empty.
///
/// Threads: the consumer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_collect(
    ring: *mut gpudev_ring,
    mut packets: Out<gpudev_packet>,
    max_count: usize,
) -> c_int {
    with_endpoint!(ring, Packets, |consumer| {
        let packets = packets.as_slice(max_count)?;
        let count = collect_packets(consumer, packets)?;
        Ok(match count {
            1.. if count < max_count && is_stopped(ring) => {
                fill_after_stop(consumer, packets, count)
            }
            _ => count,
        })
    })
}

fn is_stopped(ring: *const gpudev_ring) -> bool {
    // SAFETY: the header allows no destruction during a collect.
    unsafe { RINGS.get_unguarded(ring) }.is_ok_and(|ring| ring.is_stopped.load(Relaxed))
}

#[inline(always)]
fn collect_packets(
    consumer: &mut Consumer<Packet>,
    packets: &mut [MaybeUninit<gpudev_packet>],
) -> Result<usize> {
    // SAFETY: `gpudev_packet` has the layout of `Packet`, and the length is that of the slice.
    Ok(unsafe { consumer.collect_array(packets.as_mut_ptr().cast(), packets.len()) }?)
}

/// Fills the rest of `packets` if none of the first `count` is forwarded. Programs compiled with an
/// earlier gpudev_mbuf.h take such a short result as the end of a drain, and would leak the rest.
#[cold]
fn fill_after_stop(
    consumer: &mut Consumer<Packet>,
    packets: &mut [MaybeUninit<gpudev_packet>],
    mut count: usize,
) -> usize {
    // SAFETY: the collect initialized the first `count` packets.
    let mut verdicts = packets[..count]
        .iter()
        .map(|packet| unsafe { packet.assume_init_ref() }.verdict);
    if verdicts.all(|verdict| verdict != GPUDEV_FORWARD) {
        while let Ok(added @ 1..) = collect_packets(consumer, &mut packets[count..]) {
            count += added;
        }
    }
    count
}

/// Submits frames, as gpudev_ring_submit() does packets.
///
/// @param ring A ring that was created with a `frame_capacity`.
/// @param frames The frames.
/// @param count The length of `frames`.
/// @return The number of frames accepted, which is 0 if the ring is full, or a negative errno:
/// - -EBADF if `ring` is stale.
/// - -EINVAL if a required pointer is null; or if the ring has stopped.
/// - -EMSGSIZE if the first packet is longer than GPUDEV_MAX_LEN or its capacity, or is a chain that
///   is unterminated or has over GPUDEV_MAX_SEGMENTS segments.
/// - -EFAULT if the device cannot access the first packet.
/// - -ENOTRECOVERABLE if the packet function has crashed.
///
/// Threads: the producer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_submit_frames(
    ring: *mut gpudev_ring,
    frames: In<gpudev_frame>,
    count: usize,
) -> c_int {
    with_endpoint!(ring, Frames, |producer| {
        let frames = frames.as_slice(count)?;
        // SAFETY: any 64 bits are a frame.
        Ok(unsafe { producer.submit_array(frames.as_ptr().cast(), count) }?)
    })
}

/// Collects frames, as gpudev_ring_collect() does packets.
///
/// @param ring A ring that was created with a `frame_capacity`.
/// @param frames Receives up to `max_count` frames.
/// @param max_count The length of `frames`.
/// @return The number of frames stored, which may be 0, or a negative errno:
/// - -EBADF if `ring` is stale.
/// - -EINVAL if a required pointer is null; or if the ring has stopped and is empty.
/// - -ENOTRECOVERABLE if the packet function has crashed, and the ring is empty.
///
/// Threads: the consumer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_collect_frames(
    ring: *mut gpudev_ring,
    mut frames: Out<gpudev_frame>,
    max_count: usize,
) -> c_int {
    with_endpoint!(ring, Frames, |consumer| {
        let frames = frames.as_slice(max_count)?;
        // SAFETY: a frame is 64 bits.
        Ok(unsafe { consumer.collect_array(frames.as_mut_ptr().cast(), max_count) }?)
    })
}

/// Waits until a collect would return packets or an error. It spins for 50 us, then sleeps.
///
/// @param ring The ring.
/// @param timeout_us The timeout in microseconds, or a negative value for none.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `ring` is null.
/// - -EBADF if `ring` is stale.
/// - -ETIMEDOUT if the timeout expired.
///
/// Threads: the consumer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_wait(ring: *mut gpudev_ring, timeout_us: i64) -> c_int {
    with_endpoint!(ring, |consumer| {
        match consumer.wait(decode_timeout(timeout_us))? {
            true => Ok(0),
            false => Err(Error::TimedOut("packets".into()).into()),
        }
    })
}

/// Gets a file descriptor for epoll, which is readable when there are packets to collect. After
/// each wakeup, collect until the call returns 0.
///
/// @param ring The ring.
/// @return A file descriptor that the ring owns, or a negative errno:
/// - -EINVAL if `ring` is null.
/// - -EBADF if `ring` is stale.
///
/// Threads: the consumer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_fd(ring: *mut gpudev_ring) -> c_int {
    with_endpoint!(ring, |consumer| Ok(consumer.as_fd().as_raw_fd() as usize))
}

/// Tests whether every packet submitted so far has been collected.
///
/// @param ring The ring.
/// @return 1 if so, 0 if not, or a negative errno:
/// - -EINVAL if `ring` is null.
/// - -EBADF if `ring` is stale.
///
/// Threads: the consumer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_is_empty(ring: *mut gpudev_ring) -> c_int {
    with_endpoint!(ring, |consumer| Ok(consumer.is_empty().into()))
}

/// Rejects further submits, and waits until the device has released the packets in the ring, which
/// can then be collected. It copies packed headers back, so the packets' memory must stay valid
/// until this call and any concurrent submit have returned.
///
/// @param ring The ring.
/// @param timeout_us The timeout in microseconds, or a negative value for none.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `ring` is null.
/// - -EBADF if `ring` is stale.
/// - -ETIMEDOUT if the packet function has not returned.
///
/// Threads: the consumer.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_stop(ring: *mut gpudev_ring, timeout_us: i64) -> c_int {
    with_endpoint!(ring, |consumer| {
        RINGS.get(ring)?.is_stopped.store(true, Relaxed);
        Ok(consumer.stop(decode_timeout(timeout_us)).map(|()| 0)?)
    })
}

/// Reads the counters of a ring.
///
/// @param ring The ring.
/// @param stats Receives the counters.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `ring` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_ring_stats_get(
    ring: *mut gpudev_ring,
    stats: Out<gpudev_ring_stats>,
) -> c_int {
    return_status(|| {
        let now = RINGS.get(ring)?.monitor.stats();
        stats.fill(gpudev_ring_stats {
            struct_size: 0,
            submitted: now.submitted,
            pushed_back: now.pushed_back,
            packed: now.packed,
            rejected: now.rejected,
            multiprocessors: now.multiprocessors.into(),
            forwarded: now.forwarded,
            dropped: now.dropped,
            failed: now.failed,
            late_renewals: now.late_renewals,
            parks: now.parks,
            is_parked: now.is_parked.into(),
        })
    })
}
