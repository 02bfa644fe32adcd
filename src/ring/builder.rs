//! Configures and creates a ring.

use std::sync::Arc;

use gpudev_kernel::ring::{GROUP_SIZE, MAX_WARPS, StagingConfig};

use super::monitor::RingStatus;
use super::packing::COPY_UNIT;
use super::shared::{RingConfig, SharedRing};
use super::{Consumer, Frame, Function, Item, Producer, Room};
use crate::error::require;
use crate::wmb::needs_flush;
use crate::{Pool, Result};

/// Two for each of the warps that saturate PCIe, so that none waits for the CPU.
const MIN_DEFAULT_BURSTS: usize = 256;

/// How a ring's kernel is launched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// A persistent kernel polls the ring for as long as packets keep arriving.
    #[default]
    Resident,
    /// A kernel is launched for the pending packets, and exits when it has processed them. This
    /// suits a GPU that is shared or has a watchdog, and adds tens of microseconds of latency.
    Launch,
}

/// The builder of a ring. [`build`](Self::build) returns its [`Producer`] and [`Consumer`].
///
/// ```
/// use gpudev::{Builtin, Device, Function, Pool, PoolConfig, Ring, Selector};
///
/// let device = Device::open(Selector::Cpu)?;
/// let pool = Pool::new(&device, PoolConfig::default())?;
/// let function = Function::builtin(&device, Builtin::Swap)?;
/// let (producer, consumer) = Ring::builder(&function).bursts(100).fed_by(&pool, 32).build()?;
/// assert_eq!(producer.room(), 128);
/// assert!(consumer.is_empty());
/// # Ok::<(), gpudev::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Ring<'a> {
    function: &'a Function,
    bursts: Option<usize>,
    staging: Option<bool>,
    read_bytes: Option<usize>,
    max_multiprocessors: Option<u32>,
    mode: Mode,
    header_bytes: Option<usize>,
    /// The slot count and burst size from [`fed_by`](Self::fed_by).
    pool_sizing: Option<(usize, usize)>,
}

impl<'a> Ring<'a> {
    /// The maximum value of [`bursts`](Self::bursts).
    pub const MAX_BURSTS: usize = 1 << 16;
    /// The maximum value of [`header_bytes`](Self::header_bytes).
    pub const MAX_HEADER_BYTES: usize = 64;

    /// Starts building a ring that runs `function`, with the default settings.
    pub fn builder(function: &'a Function) -> Self {
        Self {
            function,
            bursts: None,
            mode: Mode::default(),
            header_bytes: function.code.profile.header_bytes,
            staging: None,
            read_bytes: None,
            max_multiprocessors: None,
            pool_sizing: None,
        }
    }

    /// Sets how many bursts can be in flight, rounded up to a power of two. A burst of more than 32
    /// packets counts once for every 32.
    ///
    /// Each warp needs a burst, so this bounds the parallelism. On a GPU the default is 2,048, or
    /// as many as the pool of [`fed_by`](Self::fed_by) can fill. It is 256 on the CPU device, and
    /// for the built-in functions `Swap`, `CountedSwap` and `Pass`.
    pub fn bursts(self, bursts: usize) -> Self {
        Self {
            bursts: Some(bursts),
            ..self
        }
    }

    /// Sets whether packets are staged: copied into GPU memory for the function, after which the
    /// bytes that it changed are written back. The results are the same either way.
    ///
    /// On a GPU that is the default, except for the built-in functions. Turn it off for a function
    /// that accesses each packet with one or two wide loads.
    pub fn staging(self, is_enabled: bool) -> Self {
        Self {
            staging: Some(is_enabled),
            ..self
        }
    }

    /// Declares that the function accesses only the first `read_bytes` bytes of each packet, so
    /// that no others cross PCIe. Unlike [`header_bytes`](Self::header_bytes), this keeps the true
    /// length and the headroom visible, and the function may move the packet's bounds.
    ///
    /// A later byte may read as 0, and a write to it may be discarded. The default is `None`.
    pub fn read_bytes(self, read_bytes: Option<usize>) -> Self {
        Self { read_bytes, ..self }
    }

    /// Limits the SMs that the function's kernel occupies. The number of warps follows the backlog
    /// up to this limit, which is half of the GPU by default. The rings of one function share a
    /// kernel, and the largest limit that any of them sets applies. Each ring has at least two
    /// warps, even if that exceeds a very small limit.
    pub fn max_multiprocessors(self, count: u32) -> Self {
        Self {
            max_multiprocessors: Some(count),
            ..self
        }
    }

    /// Sets how the kernel is launched. The default is [`Mode::Resident`].
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Limits the function to the first 16, 32, 48 or 64 bytes of each packet. It sees a packet of
    /// at most that length, with no headroom or tailroom. A packet whose bounds it changes fails.
    ///
    /// Such a ring can exceed the PCIe transaction rate for scattered packets. When the device has
    /// a backlog, and for a single burst on an empty ring, the CPU packs the headers of host
    /// packets into a contiguous buffer, and copies them back when they are collected.
    ///
    /// With `None` the function sees whole packets, and the CPU never accesses them. That is the
    /// default, except for the two built-in swap functions, whose default is 16.
    pub fn header_bytes(self, header_bytes: Option<usize>) -> Self {
        Self {
            header_bytes,
            ..self
        }
    }

    /// Makes `build` check that `pool` can fill the ring with bursts of `burst` packets and still
    /// supply one more burst. A smaller pool would run out before the ring applied backpressure.
    pub fn fed_by(self, pool: &Pool, burst: usize) -> Self {
        Self {
            pool_sizing: Some((pool.config().slots, burst)),
            ..self
        }
    }

    /// Creates the ring. No kernel runs for it until the first submit.
    pub fn build(self) -> Result<(Producer, Consumer)> {
        self.build_endpoints(None)
    }

    /// Creates a ring of [`Frame`]s, each with the headroom and capacity in `room`.
    ///
    /// # Safety
    /// Every submitted frame has that headroom and capacity around its address, even if a function
    /// moved its start on an earlier pass. The buffer stays allocated or registered, and nothing
    /// else accesses it, until the frame is collected, or until the ring has stopped and every
    /// submit has returned.
    #[allow(unsafe_code)]
    pub unsafe fn build_for_frames(self, room: Room) -> Result<(Producer<Frame>, Consumer<Frame>)> {
        let size = usize::from(room.headroom) + usize::from(room.capacity);
        require!(
            size <= Room::MAX,
            "a frame's headroom + capacity is {size} bytes, over the limit of {}: use packets",
            Room::MAX
        );
        self.build_endpoints(Some(room))
    }

    fn choose_default_bursts(&self, is_behind_pcie: bool) -> usize {
        if !is_behind_pcie || self.function.code.profile.is_pcie_bound {
            return MIN_DEFAULT_BURSTS;
        }
        let fillable = self.pool_sizing.map_or(usize::MAX, |(pool_size, burst)| {
            pool_size.saturating_sub(burst) / burst.clamp(1, GROUP_SIZE)
        });
        1 << fillable
            .clamp(MIN_DEFAULT_BURSTS, MAX_WARPS as usize)
            .ilog2()
    }

    fn validate_staging(&self, is_behind_pcie: bool) -> Result<StagingConfig> {
        require!(
            self.read_bytes != Some(0),
            "read_bytes must be at least 1, not 0"
        );
        require!(
            self.read_bytes.is_none() || self.staging != Some(false),
            "read_bytes has no effect with staging turned off"
        );
        let profile = self.function.code.profile;
        let is_default = self.read_bytes.is_some() || (is_behind_pcie && !profile.runs_in_place);
        if !self.staging.unwrap_or(is_default) {
            return Ok(StagingConfig::default());
        }
        let read_bytes = self.read_bytes.and_then(|bytes| bytes.try_into().ok());
        Ok(StagingConfig::new(
            read_bytes.unwrap_or(u32::MAX),
            profile.room_access,
        ))
    }

    fn validate_config(&self, frame_room: Option<Room>) -> Result<RingConfig> {
        let is_behind_pcie = self
            .function
            .device()
            .backend()?
            .execution_model()
            .is_behind_pcie;
        let bursts = self
            .bursts
            .unwrap_or_else(|| self.choose_default_bursts(is_behind_pcie));
        require!(
            self.max_multiprocessors != Some(0),
            "max_multiprocessors must be at least 1, not 0"
        );
        require!(
            (1..=Self::MAX_BURSTS).contains(&bursts),
            "bursts must be 1 to {}, not {}",
            Self::MAX_BURSTS,
            bursts
        );
        if let Some(bytes) = self.header_bytes {
            require!(
                (1..=Self::MAX_HEADER_BYTES).contains(&bytes) && bytes.is_multiple_of(COPY_UNIT),
                "header_bytes must be 16, 32, 48 or 64, not {bytes}"
            );
        }
        let slot_count = bursts.next_power_of_two();
        if let Some((pool_size, burst)) = self.pool_sizing {
            let required = (slot_count * burst.min(GROUP_SIZE)).saturating_add(burst);
            require!(
                pool_size >= required,
                "a pool of {pool_size} packets is too small: a ring for {slot_count} bursts of {burst} needs {required}"
            );
        }
        Ok(RingConfig {
            slot_count,
            frame_room,
            header_bytes: self.header_bytes.unwrap_or(0),
            staging: self.validate_staging(is_behind_pcie)?,
            is_scaled: !self.function.code.profile.is_pcie_bound
                || self.max_multiprocessors.is_some(),
            max_multiprocessors: self.max_multiprocessors,
        })
    }

    fn build_endpoints<T: Item>(
        self,
        frame_room: Option<Room>,
    ) -> Result<(Producer<T>, Consumer<T>)> {
        let config = self.validate_config(frame_room)?;
        let Self { function, mode, .. } = self;
        let device = function.device();
        let scheduler = device.get_scheduler()?;
        let launcher = function.get_or_create_launcher(mode)?;
        // `Mode::Launch` has no low-latency warp, and needs no flush: a kernel launch is ordered
        // after a NIC's earlier writes.
        let is_persistent = mode == Mode::Resident;
        let shared = Arc::new(SharedRing::new(
            device,
            config,
            is_persistent && scheduler.plan.has_tail_poller,
            Arc::new(RingStatus::new(scheduler.get_or_spawn_thread()?)?),
            function.state.clone(),
        )?);
        let producer = Producer::new(
            shared.clone(),
            function.clone(),
            is_persistent && needs_flush(device.info()),
        )?;
        scheduler.add_ring(shared.clone(), launcher.clone(), mode)?;
        Ok((producer, Consumer::new(shared, launcher, function.clone())))
    }
}
