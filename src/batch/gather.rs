//! Assembles payloads into arrays.
#![allow(unsafe_code)]

use std::mem::{self, offset_of};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{array, fmt};

use crate::sys::Mutex;
use gpudev_kernel::batch::{
    self as device, ArrayState, FinalizeParams, GatherCounters, GatherState, Window,
};
use gpudev_kernel::ring::GROUP_SIZE;

use super::config::Layout;
use super::kernels::WarpKernel;
use super::{Batch, Field, GatherConfig, Refusal};
use crate::compute::Place;
use crate::error::require;
use crate::ring::PtxFunction;
use crate::{Buffer, Device, Error, Event, Function, Result, Ring, Stream, Verdict, kernel};

const GATHER_PTX: &str = include_str!("ptx/gather.ptx");
const GATHER_BY_PTX: &str = include_str!("ptx/gather_by.ptx");
const SEQUENCE_FUNCTION_SYMBOL: &str = "gpudev_linked_function_sequence";

/// Two bursts for each of the warps that saturate PCIe, so that no warp waits for the CPU to refill its slot.
const MAX_DEFAULT_BURSTS: usize = 1024;

/// Copies packet payloads into arrays on the device, ordered by sequence number.
///
/// Submit packets through any number of [rings](Self::ring). They complete unmodified: with
/// [`Verdict::Forward`] if the payload was copied, and otherwise with [`Verdict::Drop`] and a
/// [`Refusal`] as the result word. Streams take the arrays in order, with [`next`](Self::next). After
/// the gather and its batches are dropped, its rings complete packets with [`Verdict::Failed`].
///
/// # Examples
/// Three packets arrive out of order. Each has a one-byte sequence number and a two-byte payload.
///
/// ```
/// use gpudev::{Device, Field, Gather, GatherConfig, Pool, PoolConfig};
///
/// let device = Device::open("cpu".parse()?)?;
/// let config = GatherConfig {
///     payload_offset: 1,
///     payload_size: 2,
///     packets: 3,
///     timeout: GatherConfig::MAX_TIMEOUT,
///     ..GatherConfig::default()
/// };
/// let gather = Gather::new(&device, Field::big_endian(0, 1), config)?;
/// let (mut producer, _consumer) = gather.ring().build()?;
///
/// let pool = Pool::new(&device, PoolConfig::default())?;
/// let mut burst = Vec::new();
/// pool.take_burst(&mut burst, 3);
/// for (packet, bytes) in burst.iter_mut().zip([b"\x02ef", b"\x00ab", b"\x01cd"]) {
///     packet.set_len(bytes.len())?;
///     packet.write(0, bytes)?;
/// }
/// producer.submit(&mut burst)?;
///
/// let stream = device.stream()?;
/// let batch = gather.next(&stream)?;
/// let mut payloads = [0; 6];
/// stream.read(batch.data(), &mut payloads)?;
/// assert_eq!(&payloads, b"abcdef");
/// assert_eq!(batch.summary()?.present, 3);
/// # Ok::<(), gpudev::Error>(())
/// ```
pub struct Gather {
    shared: Arc<Shared>,
    function: Function,
}

/// The cumulative counters of a gather.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GatherStats {
    /// Completed batches, including empty ones.
    pub batches: u64,
    /// Payloads in the completed batches.
    pub placed: u64,
    /// Missing payloads in the completed batches that had sequence numbers.
    pub missing: u64,
    /// Batches that were not contiguous with the previous batch.
    pub restarts: u64,
    /// Packets rejected as [`Refusal::Late`].
    pub late: u64,
    /// Packets rejected as [`Refusal::Duplicate`].
    pub duplicate: u64,
    /// Packets rejected as [`Refusal::Early`].
    pub early: u64,
    /// Packets rejected as [`Refusal::Stray`].
    pub stray: u64,
    /// Packets rejected as [`Refusal::Short`].
    pub short: u64,
}

/// The state that a gather shares with its batches.
pub(super) struct Shared {
    pub layout: Layout,
    pub memory: Arc<Buffer>,
    pub arrays: Box<[ArrayEvents]>,
    progress: Mutex<Progress>,
    wait_kernel: WarpKernel,
    finalize_kernel: WarpKernel,
    user_state: Option<Arc<Buffer>>,
    function: Function,
}

/// The events of an array's latest generation, which order the streams that take batches.
pub(super) struct ArrayEvents {
    pub finalized: Event,
    released: Event,
}

struct Progress {
    next: u64,
    is_held: Box<[bool]>,
    restarts_asked: u64,
    /// Set if an operation was only partly queued, after which the device disagrees with `next`.
    failure: Option<Error>,
}

impl Gather {
    /// Creates a gather that reads each packet's sequence number from the field `sequence`.
    pub fn new(device: &Device, sequence: Field, config: GatherConfig) -> Result<Self> {
        let layout = Layout::new(config, sequence)?;
        // SAFETY: the function is private to the gather, which publishes only its own memory as the
        // state. The PTX is compiled from the same code.
        let function =
            unsafe { Function::load_cached(device, |packet| device::gather(packet), GATHER_PTX) }?;
        Self::with_function(function, layout, None, false)
    }

    /// Creates a gather whose sequence numbers come from a packet function of either shape:
    /// `on_host` on the CPU device, and the function in `ptx` on a GPU.
    ///
    /// The function sets a 32-bit sequence number with
    /// [`set_result`](kernel::Packet::set_result), or drops the packet. It may
    /// [`strip`](kernel::Packet::strip) headers: `payload_offset` counts from the new start of the
    /// packet. Its state is `state`.
    ///
    /// # Safety
    /// The function in `ptx` accesses only its packet, the packet's headroom and tailroom, and `state`.
    pub unsafe fn placed_by(
        device: &Device,
        on_host: impl Fn(&mut kernel::Packet) -> Verdict + Send + Sync + 'static,
        ptx: &str,
        state: Option<Arc<Buffer>>,
        config: GatherConfig,
    ) -> Result<Self> {
        let layout = Layout::new(config, Field::little_endian(0, size_of::<u32>()))?;
        if device.backend()?.execution_model().runs_host_code {
            // SAFETY: the function is private to the gather, which publishes only its own memory.
            let function = Function::from_fn(device, move |packet| unsafe {
                device::gather_by(packet, |packet| on_host(packet) as u32)
            })?;
            return Self::with_function(function, layout, state, false);
        }
        let user_function = PtxFunction::read(ptx)?;
        let renamed = user_function
            .text()
            .replace(&user_function.symbol, SEQUENCE_FUNCTION_SYMBOL);
        // SAFETY: the user's function accesses only its packet and `state`, as `# Safety` requires,
        // and the gather's own function sees only the gather's memory as its state.
        let function = unsafe { Function::from_linked_ptx(device, GATHER_BY_PTX, &[&renamed]) }?;
        Self::with_function(
            function.with_room_access_of(ptx),
            layout,
            state,
            user_function.is_warp,
        )
    }

    fn with_function(
        function: Function,
        layout: Layout,
        user_state: Option<Arc<Buffer>>,
        is_warp_function: bool,
    ) -> Result<Self> {
        let device = function.device();
        let [wait_kernel, finalize_kernel] = WarpKernel::for_gather(device)?;
        let memory = Arc::new(device.alloc(layout.size())?);
        let mut params = layout.build_params(memory.block().address());
        params.is_warp_function = is_warp_function.into();
        if let Some(state) = &user_state {
            params.user_state = Place::from(&**state).resolve(device, 0)?;
        }
        let stream = device.stream()?;
        stream.fill(&*memory, 0, layout.data_offset(0))?;
        stream.write(&*memory, bytemuck::bytes_of(&params))?;
        stream.synchronize()?;
        let create_events = |_| {
            Ok(ArrayEvents {
                finalized: device.event()?,
                released: device.event()?,
            })
        };
        let depth = layout.config.depth;
        let shared = Arc::new(Shared {
            layout,
            memory: memory.clone(),
            arrays: (0..depth).map(create_events).collect::<Result<_>>()?,
            progress: Mutex::new(Progress {
                next: 0,
                is_held: vec![false; depth].into(),
                restarts_asked: 0,
                failure: None,
            }),
            wait_kernel,
            finalize_kernel,
            user_state,
            function: function.clone(),
        });
        function.publish(Some(memory))?;
        Ok(Self { shared, function })
    }

    /// The gather's settings.
    pub fn config(&self) -> GatherConfig {
        self.shared.layout.config
    }

    /// Returns a builder for a ring that submits packets to this gather. Build one per receive queue.
    ///
    /// A ring processes packets out of order, so by default its capacity is at most that of the arrays.
    pub fn ring(&self) -> Ring<'_> {
        let GatherConfig { packets, depth, .. } = self.config();
        let bursts = (packets * depth / GROUP_SIZE).clamp(1, MAX_DEFAULT_BURSTS);
        Ring::builder(&self.function).bursts(1 << bursts.ilog2())
    }

    /// Makes `stream` wait for the next batch, and returns immediately. Work queued on the stream
    /// from now until the batch is dropped may use its array.
    ///
    /// The stream waits at most two timeouts: a batch for which no packet arrives is empty, and
    /// consumes no sequence numbers. The call fails if the previous batch in the same array has not
    /// been dropped.
    pub fn next(&self, stream: &Stream) -> Result<Batch> {
        let shared = &self.shared;
        require!(
            stream.device().owner()?.context == self.function.device().owner()?.context,
            "stream belongs to another device than the gather"
        );
        let mut progress = shared.progress.lock();
        progress.failure.clone().map_or(Ok(()), Err)?;
        let (number, array) = (progress.next, shared.array_index(progress.next));
        if progress.is_held[array] {
            return Err(Error::Exhausted(format!(
                "no free array with depth={1}: drop batch {0} first",
                number - shared.arrays.len() as u64,
                shared.arrays.len()
            )));
        }
        shared
            .enqueue_wait(stream, number)
            .inspect_err(|error| progress.failure = Some(error.clone()))?;
        (progress.next, progress.is_held[array]) = (number + 1, true);
        Ok(Batch::new(shared.clone(), stream.clone(), number))
    }

    /// Announces a restart of the sequence numbers. The next packet that belongs to no open batch
    /// starts a new sequence, even if it would otherwise be rejected as late.
    pub fn restart(&self) -> Result<()> {
        let (shared, device) = (&self.shared, self.function.device());
        device.check_process()?;
        let mut progress = shared.progress.lock();
        progress.restarts_asked += 1;
        let offset = offset_of!(GatherState, window) + offset_of!(Window, restarts_asked);
        let request_count = progress.restarts_asked.to_ne_bytes();
        device.write(shared.memory.at(offset), &request_count)
    }

    /// Reads the counters from the device.
    pub fn stats(&self) -> Result<GatherStats> {
        const COUNTER_COUNT: usize = 4 + Refusal::ALL.len();
        const { assert!(offset_of!(GatherCounters, rejected) == 4 * size_of::<AtomicU64>()) };
        let mut bytes = [[0; 8]; COUNTER_COUNT];
        let counters = self.shared.memory.at(offset_of!(GatherState, counters));
        let device = self.function.device();
        device.read(counters, bytes.as_flattened_mut())?;
        let counts: [u64; COUNTER_COUNT] = array::from_fn(|index| u64::from_ne_bytes(bytes[index]));
        let rejected = |reason: Refusal| counts[3 + reason as usize];
        Ok(GatherStats {
            batches: counts[0],
            placed: counts[1],
            missing: counts[2],
            restarts: counts[3],
            late: rejected(Refusal::Late),
            duplicate: rejected(Refusal::Duplicate),
            early: rejected(Refusal::Early),
            stray: rejected(Refusal::Stray),
            short: rejected(Refusal::Short),
        })
    }
}

impl Shared {
    pub fn array_index(&self, batch: u64) -> usize {
        (batch % self.arrays.len() as u64) as usize
    }

    fn enqueue_wait(&self, stream: &Stream, batch: u64) -> Result<()> {
        let (array, block) = (self.array_index(batch), self.memory.block());
        let previous = self.array_index(batch + self.arrays.len() as u64 - 1);
        stream.wait(&self.arrays[previous].finalized)?;
        stream.wait(&self.arrays[array].released)?;
        let params = FinalizeParams {
            gather_state: block.address(),
            batch,
            bitmap: block.address() + self.layout.bitmap_offset(array) as u64,
            warp_count: (self.finalize_kernel)
                .choose_warp_count(self.layout.config.packets.div_ceil(32)),
        };
        // SAFETY: `params` points into `block`, which the launches retain. The event waits above
        // order these kernels after the previous batch and the array's release, on any stream.
        unsafe {
            let warp_count = self.wait_kernel.choose_warp_count(1);
            self.wait_kernel
                .launch(stream, warp_count, &params, [block])?;
            (self.finalize_kernel).launch(stream, params.warp_count, &params, [block])?;
        }
        stream.record(&self.arrays[array].finalized)
    }

    /// Releases the array of `batch` for new packets, after the work already queued on `stream`.
    pub fn release_array(&self, stream: &Stream, batch: u64) -> Result<()> {
        stream.device().check_process()?;
        let (array, block) = (self.array_index(batch), self.memory.block());
        let offset = self.layout.array_state_offset(array) + offset_of!(ArrayState, release_count);
        let release_count = batch / self.arrays.len() as u64 + 1;
        let mut progress = self.progress.lock();
        progress.is_held[array] = false;
        // SAFETY: `offset` is that of an aligned word in `block`, which `enqueue` retains.
        let queued = stream.enqueue([block], |stream| unsafe {
            stream.write_word(block.address() + offset as u64, release_count as u32)
        });
        queued
            .and_then(|()| stream.record(&self.arrays[array].released))
            .inspect_err(|error| progress.failure = Some(error.clone()))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Rings may outlive the gather, and a launch retains only the published state, so the user's
        // state is leaked if a kernel may still read it.
        if self.function.publish(None).is_err() {
            mem::forget(self.user_state.take());
        }
    }
}

impl fmt::Debug for Gather {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gather").field(&self.config()).finish()
    }
}
