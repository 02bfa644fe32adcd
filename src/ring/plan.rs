//! Decides how many warps and blocks a device's rings use.

use gpudev_kernel::ring::{MAX_RINGS, MAX_WARPS};

use crate::backend::ExecutionModel;

/// With one thread per packet, this many warps reach about 80% of the PCIe 5 limit. More warps add
/// little throughput, occupy more SMs, and delay the application's own launches and copies.
const WARPS_TO_SATURATE_PCIE: u32 = 128;

/// A warp that processes its packets one at a time has fewer reads in flight.
const WARP_SHAPE_WARPS_TO_SATURATE_PCIE: u32 = 512;

/// The inputs that limit a launch's throughput, and therefore its useful number of warps.
#[derive(Clone, Copy, Debug)]
pub(super) struct WarpRequirements {
    /// The number of rings on the device that are not parked, across all functions.
    pub active_ring_count: usize,
    /// The number of rings in this launch.
    pub ring_count: usize,
    /// The depth of the deepest of them.
    pub slot_count: usize,
    pub is_warp_per_packet: bool,
    pub has_device_packets: bool,
    /// Whether the CPU may pack the headers of some ring.
    pub has_packed_headers: bool,
    /// How many times the backlog has doubled the number of warps.
    pub scaling_level: u32,
    /// The user's limit. The default is a share of half of the device.
    pub max_multiprocessors: Option<u32>,
    /// The maximum block size of the default kernel, which its register count determines.
    pub max_threads_per_block: u32,
    pub has_high_occupancy_kernel: bool,
}

/// The dimensions of one launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct WarpCounts {
    /// A power of two.
    pub per_ring: u32,
    pub per_block: u32,
    /// Whether the blocks need the kernel with fewer registers.
    pub is_high_occupancy: bool,
}

/// A device's resource limits for serve kernels.
#[derive(Clone, Copy, Debug)]
pub(super) struct LaunchPlan {
    /// Whether persistent kernels have a tail poller and low-latency warps. These only help when
    /// host memory is behind PCIe.
    pub has_tail_poller: bool,
    /// Whether one persistent kernel serves all rings of a function. Otherwise each ring has its
    /// own, and a slow burst delays only its ring.
    pub is_kernel_shared: bool,
    pub warp_size: u32,
    pub max_warps_per_block: u32,
    /// The maximum number of blocks for the worker warps of all rings, by default.
    pub max_blocks: u32,
    /// The same, for a function whose rings set `max_multiprocessors`.
    pub max_requested_blocks: u32,
    pub max_rings: usize,
}

impl LaunchPlan {
    pub fn new(model: ExecutionModel) -> Self {
        Self {
            has_tail_poller: model.is_behind_pcie,
            is_kernel_shared: model.has_hardware_queues,
            warp_size: model.warp_size,
            max_warps_per_block: model.max_warps_per_block,
            max_blocks: model.max_persistent_blocks,
            // A few SMs stay free, so that the application's own kernels can still run.
            max_requested_blocks: (model.max_persistent_blocks * 15 / 8).max(1),
            max_rings: MAX_RINGS.min(model.max_concurrent_blocks as usize),
        }
    }

    pub fn choose_warp_counts(&self, requirements: WarpRequirements) -> WarpCounts {
        // Several cores that pack headers submit faster than the default number of warps can serve.
        let is_packing = requirements.ring_count > 1
            && requirements.has_packed_headers
            && !requirements.has_device_packets
            && !requirements.is_warp_per_packet;
        let can_double = requirements.has_high_occupancy_kernel;
        let factor = if is_packing && can_double { 2 } else { 1 };
        let saturating_count = match requirements.is_warp_per_packet {
            true => WARP_SHAPE_WARPS_TO_SATURATE_PCIE,
            false => factor * WARPS_TO_SATURATE_PCIE,
        };
        // Rings of host packets share one PCIe link, but each keeps enough warps for the traffic
        // of one CPU core.
        let base_count = match requirements.has_device_packets {
            true => saturating_count,
            false => (saturating_count / requirements.active_ring_count.max(1) as u32)
                .max(saturating_count / 16),
        };
        let scaled_count = (base_count << requirements.scaling_level)
            .min(requirements.slot_count as u32)
            .min(MAX_WARPS);
        let useful_count = base_count.max(scaled_count);

        let fit = |is_high_occupancy: bool| {
            let per_block = match is_high_occupancy {
                true => 2 * self.max_warps_per_block,
                false => (requirements.max_threads_per_block / self.warp_size)
                    .clamp(1, self.max_warps_per_block),
            };
            let available_count = self.count_available_warps(&requirements, per_block);
            WarpCounts {
                per_ring: 1 << useful_count.min(available_count).max(1).ilog2(),
                per_block,
                is_high_occupancy,
            }
        };
        // More SMs come first, since they add execution units and cache as well as warps.
        let (default, doubled) = (fit(false), fit(true));
        match can_double && (is_packing || doubled.per_ring > default.per_ring) {
            true => doubled,
            false => default,
        }
    }

    /// Returns the most worker warps that each ring may have.
    fn count_available_warps(&self, requirements: &WarpRequirements, per_block: u32) -> u32 {
        let active_ring_count = requirements.active_ring_count.max(1) as u32;
        let Some(limit) = requirements.max_multiprocessors else {
            return self.max_blocks * per_block / active_ring_count;
        };
        let ring_count = requirements.ring_count.max(1) as u32;
        let block_count = limit.min(self.max_requested_blocks * ring_count / active_ring_count);
        let auxiliary_count = u32::from(self.has_tail_poller) * (1 + ring_count);
        (block_count * per_block).saturating_sub(auxiliary_count) / ring_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: LaunchPlan = LaunchPlan {
        has_tail_poller: true,
        is_kernel_shared: true,
        warp_size: 32,
        max_warps_per_block: 16,
        max_blocks: 66,
        max_requested_blocks: 123,
        max_rings: 64,
    };

    const ONE_RING: WarpRequirements = WarpRequirements {
        active_ring_count: 1,
        ring_count: 1,
        slot_count: 2048,
        is_warp_per_packet: false,
        has_device_packets: false,
        has_packed_headers: false,
        scaling_level: 0,
        max_multiprocessors: None,
        max_threads_per_block: 512,
        has_high_occupancy_kernel: true,
    };

    /// Returns the warps for each ring, and the blocks of the launch.
    fn plan_launch(requirements: WarpRequirements) -> (u32, u32) {
        let counts = H100.choose_warp_counts(requirements);
        let warp_count = requirements.ring_count as u32 * (counts.per_ring + 1) + 1;
        (counts.per_ring, warp_count.div_ceil(counts.per_block))
    }

    #[test]
    fn scaling_adds_multiprocessors_and_then_occupancy() {
        let launches = [0, 1, 2, 3, 4, 5].map(|scaling_level| {
            plan_launch(WarpRequirements {
                scaling_level,
                ..ONE_RING
            })
        });
        assert_eq!(
            launches,
            [
                (128, 9),
                (256, 17),
                (512, 33),
                (1024, 65),
                (2048, 65),
                (2048, 65)
            ]
        );
        let shallow = WarpRequirements {
            scaling_level: 4,
            slot_count: 256,
            ..ONE_RING
        };
        assert_eq!(plan_launch(shallow), (256, 17));
    }

    #[test]
    fn functions_that_each_request_the_whole_device_share_it() {
        for function_count in 1..=H100.max_rings {
            let (_, block_count) = plan_launch(WarpRequirements {
                active_ring_count: function_count,
                scaling_level: 9,
                max_multiprocessors: Some(132),
                ..ONE_RING
            });
            assert!(
                block_count * function_count as u32 <= 132,
                "{function_count} functions"
            );
        }
    }

    #[test]
    fn a_launch_keeps_to_max_multiprocessors_and_fits_the_device() {
        for (limit, ring_count) in (1..200).flat_map(|limit| [1, 3, 7].map(|count| (limit, count)))
        {
            let (_, block_count) = plan_launch(WarpRequirements {
                active_ring_count: ring_count,
                ring_count,
                scaling_level: 9,
                max_multiprocessors: Some(limit),
                ..ONE_RING
            });
            assert!(
                block_count <= limit.min(132),
                "{block_count} blocks for limit {limit}"
            );
        }
    }
}
