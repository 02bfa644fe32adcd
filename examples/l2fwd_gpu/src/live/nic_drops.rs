//! Counts the frames that a NIC drops for lack of receive buffers. No socket counts those, and in
//! zero-copy mode they are all of the drops: an empty fill ring leaves the NIC with no buffers.

use std::sync::atomic::{AtomicU64, Ordering};

use super::netlink::LinkStatistics;

/// Shared by the threads that use one port.
#[derive(Default)]
pub struct NicDropCounter {
    /// The NIC's total at the last update.
    total: AtomicU64,
    /// Drops that no thread has added to its counts.
    uncounted: AtomicU64,
}

impl NicDropCounter {
    /// `driver_drops` is the total of drops that the driver leaves out of `statistics`.
    /// The caller serializes updates, so that `statistics` is never older than the last one.
    pub fn update(&self, statistics: &LinkStatistics, driver_drops: u64, is_zero_copy: bool) {
        // Several drivers report one drop in more than one of these counters.
        let overruns = (statistics.rx_missed_errors)
            .max(statistics.rx_fifo_errors)
            .max(statistics.rx_over_errors);
        // In other modes `rx_dropped` includes frames that a socket received, or counted itself.
        let total = overruns
            + driver_drops
            + if is_zero_copy {
                statistics.rx_dropped
            } else {
                0
            };
        // A driver reset can clear its counters.
        let increase = total.saturating_sub(self.total.swap(total, Ordering::Relaxed));
        self.uncounted.fetch_add(increase, Ordering::Relaxed);
    }

    pub fn take_count(&self) -> u64 {
        self.uncounted.swap(0, Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `igb_update_stats` reports for the RQDPC (no descriptor) and MPC (FIFO full) registers.
    fn mock_igb(rqdpc: u64, mpc: u64) -> LinkStatistics {
        LinkStatistics {
            rx_fifo_errors: rqdpc + mpc,
            rx_missed_errors: mpc,
            ..LinkStatistics::default()
        }
    }

    #[test]
    fn each_igb_drop_is_counted_once() {
        let counter = NicDropCounter::default();
        for (rqdpc, mpc, expected_count) in [(7, 0, 7), (7, 0, 0), (9, 5, 7), (0, 0, 0), (1, 0, 1)]
        {
            counter.update(&mock_igb(rqdpc, mpc), 0, true);
            assert_eq!(counter.take_count(), expected_count, "{rqdpc} {mpc}");
        }
    }

    /// `ixgbe_update_stats` puts MPC in `rx_missed_errors`, and QPRDC in `rx_no_dma_resources` only.
    #[test]
    fn ixgbe_queue_drops_add_to_missed_frames() {
        let statistics = LinkStatistics {
            rx_missed_errors: 3,
            ..LinkStatistics::default()
        };
        let counter = NicDropCounter::default();
        counter.update(&statistics, 20, true);
        assert_eq!(counter.take_count(), 23);
    }

    /// virtio-net and veth count there the frames that a socket in copy mode had no buffer for.
    #[test]
    fn rx_dropped_is_counted_only_in_zero_copy_mode() {
        let statistics = LinkStatistics {
            rx_dropped: 10,
            rx_missed_errors: 3,
            ..LinkStatistics::default()
        };
        for (is_zero_copy, expected_count) in [(true, 13), (false, 3)] {
            let counter = NicDropCounter::default();
            counter.update(&statistics, 0, is_zero_copy);
            assert_eq!(counter.take_count(), expected_count);
        }
    }
}
