//! The settings of a gather, and the layout of its memory.

use std::time::Duration;

use gpudev_kernel::batch::{ArrayState, GatherParams, GatherState};

use super::Field;
use crate::error::require;
use crate::{Packet, Result};

/// The alignment of each array, which equals that of device allocations.
const ARRAY_ALIGNMENT: usize = 256;

/// The settings of a [`Gather`](super::Gather).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatherConfig {
    /// The offset of the payload in each packet, in bytes. The default is 0.
    pub payload_offset: usize,
    /// The payload size in bytes, which must be set. A shorter packet is rejected, and any bytes
    /// after the payload are ignored.
    pub payload_size: usize,
    /// The number of payloads in a batch. The default is 4,096.
    pub packets: usize,
    /// The number of arrays. Together they must hold every packet that arrives while one batch is
    /// filled and processed, and more packets than the rings have in flight. The default is 8.
    pub depth: usize,
    /// How long a batch stays open after its first packet, and how long a stream waits for that
    /// packet. The default is 100 ms.
    pub timeout: Duration,
    /// The sequence number at which the sender starts and restarts. Batch boundaries are counted
    /// from it. The default is 0.
    pub first: u64,
    /// The number of packets that must confirm a jump, to a sequence number far from both the last
    /// one and `first`, before the gather resynchronises. The default is 16.
    ///
    /// Use 0 if you resubmit rejected packets. The gather then never resynchronises automatically,
    /// and never completes a batch early to free its array.
    pub restart_after: u32,
}

impl Default for GatherConfig {
    fn default() -> Self {
        Self {
            payload_offset: 0,
            payload_size: 0,
            packets: 4096,
            depth: 8,
            timeout: Duration::from_millis(100),
            first: 0,
            restart_after: 16,
        }
    }
}

impl GatherConfig {
    /// The maximum value of `packets`.
    pub const MAX_PACKETS: usize = 1 << 24;
    /// The maximum value of `depth`.
    pub const MAX_DEPTH: usize = gpudev_kernel::batch::MAX_DEPTH;
    /// The maximum `timeout`. It is bounded because device-wide synchronisation waits for batches.
    pub const MAX_TIMEOUT: Duration = Duration::from_secs(60);

    /// The size of a batch's payloads in bytes.
    pub fn batch_size(&self) -> usize {
        self.packets.saturating_mul(self.payload_size)
    }

    fn validate(&self) -> Result<()> {
        let Self {
            payload_offset,
            payload_size,
            packets,
            depth,
            timeout,
            ..
        } = *self;
        require!(
            payload_size > 0,
            "payload_size=0: a gather needs a payload of at least 1 byte"
        );
        require!(
            payload_offset.saturating_add(payload_size) <= Packet::MAX_LEN,
            "payload_offset={payload_offset} plus payload_size={payload_size} exceeds the maximum packet length, {}",
            Packet::MAX_LEN
        );
        require!(
            (1..=Self::MAX_PACKETS).contains(&packets),
            "packets={packets} is out of range: expected 1 to {}",
            Self::MAX_PACKETS
        );
        require!(
            (1..=Self::MAX_DEPTH).contains(&depth),
            "depth={depth} is out of range: expected 1 to {}",
            Self::MAX_DEPTH
        );
        require!(
            !timeout.is_zero() && timeout <= Self::MAX_TIMEOUT,
            "timeout={timeout:?} is out of range: expected more than 0 and at most {:?}",
            Self::MAX_TIMEOUT
        );
        Ok(())
    }
}

/// Offsets in a gather's buffer. The payloads come last, because only they need no initialisation:
/// finalizing a batch zero-fills every payload that no packet wrote.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub config: GatherConfig,
    sequence: gpudev_kernel::batch::Field,
}

impl Layout {
    pub fn new(config: GatherConfig, sequence: Field) -> Result<Self> {
        config.validate()?;
        let sequence = sequence.to_device_field(config.first)?;
        let (packets, depth, half_range) = (config.packets, config.depth, sequence.mask() / 2 + 1);
        require!(
            (packets * depth) as u64 <= half_range,
            "depth={depth} times packets={packets} exceeds {half_range}, half the range of a sequence field of width={}",
            sequence.width
        );
        Ok(Self { config, sequence })
    }

    pub fn array_state_offset(&self, array: usize) -> usize {
        size_of::<GatherState>() + array * size_of::<ArrayState>()
    }

    fn slots_offset(&self) -> usize {
        self.array_state_offset(self.config.depth)
            .next_multiple_of(ARRAY_ALIGNMENT)
    }

    pub fn bitmap_size(&self) -> usize {
        self.config.packets.div_ceil(32) * size_of::<u32>()
    }

    pub fn bitmap_offset(&self, array: usize) -> usize {
        let slots_size = self.config.depth * self.config.packets * size_of::<u32>();
        (self.slots_offset() + slots_size).next_multiple_of(ARRAY_ALIGNMENT)
            + array * self.bitmap_size().next_multiple_of(ARRAY_ALIGNMENT)
    }

    fn data_stride(&self) -> usize {
        self.config.batch_size().next_multiple_of(ARRAY_ALIGNMENT)
    }

    pub fn data_offset(&self, array: usize) -> usize {
        self.bitmap_offset(self.config.depth) + array * self.data_stride()
    }

    pub fn size(&self) -> usize {
        self.data_offset(self.config.depth)
    }

    /// Returns the device's parameters for a buffer at `address`, with no user sequence function.
    pub fn build_params(&self, address: u64) -> GatherParams {
        let config = &self.config;
        GatherParams {
            slots: address + self.slots_offset() as u64,
            data: address + self.data_offset(0) as u64,
            data_stride: self.data_stride() as u64,
            user_state: 0,
            first: config.first,
            timeout_ns: config.timeout.as_nanos() as u64,
            sequence: self.sequence,
            payload_offset: config.payload_offset as u32,
            payload_size: config.payload_size as u32,
            packets: config.packets as u32,
            depth: config.depth as u32,
            restart_after: config.restart_after,
            is_warp_function: 0,
        }
    }
}
