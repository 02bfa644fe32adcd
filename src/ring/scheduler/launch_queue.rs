//! Keeps a launcher's stream supplied with launches, and retires those that have exited.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use gpudev_kernel::ring::{RingEntry, StagingConfig};

use super::Iteration;
use super::scaling::{LoadSample, WarpScaler};
use super::scratch::Scratch;
use super::service::ScheduledRing;
use crate::backend::{Event, Lease, Memory};
use crate::ring::Mode;
use crate::ring::launcher::{LaunchParams, Launcher, MAX_QUEUED_LAUNCHES};
use crate::ring::plan::WarpRequirements;
use crate::ring::state::StateVersion;
use crate::{Error, Result};

/// How long a persistent kernel runs. Another library's call that waits for all kernels takes up
/// to two leases.
const LEASE: Duration = Duration::from_millis(5);
/// The lease while one of this library's calls is waiting for all kernels.
const SHORT_LEASE: Duration = Duration::from_micros(100);

/// The number of warps in a launch, as the scaler sees it.
#[derive(Clone, Copy)]
struct LaunchScaling {
    level: u32,
    warp_count: u32,
    can_grow: bool,
}

struct QueuedLaunch {
    id: u64,
    is_full_lease: bool,
    /// `None` if the launch or the event record failed. Only the stream then shows when it exits.
    exit_event: Option<Box<dyn Event>>,
    /// Keeps the state buffers that the kernel reads.
    _states: Vec<Arc<StateVersion>>,
    _scratch: Option<Arc<dyn Memory>>,
    scaling: LaunchScaling,
}

pub(super) struct LaunchQueue {
    pub mode: Mode,
    queued: VecDeque<QueuedLaunch>,
    launch_count: usize,
    spare_events: Vec<Box<dyn Event>>,
    /// In `Mode::Launch`: the sequence number up to which kernels have been launched.
    launched_end: u64,
    /// In `Mode::Launch`: whether a preempted kernel may have left groups before `launched_end`.
    needs_relaunch: bool,
    pub scaler: WarpScaler,
    /// That of the last launch to be retired.
    retired_scaling: Option<LaunchScaling>,
    scratch: Scratch,
    /// Declared last, so that it is dropped after the events.
    pub launcher: Arc<Launcher>,
}

impl LaunchQueue {
    pub fn new(launcher: Arc<Launcher>, mode: Mode, now: Instant) -> Self {
        Self {
            mode,
            queued: VecDeque::new(),
            launch_count: 0,
            spare_events: Vec::new(),
            launched_end: 0,
            needs_relaunch: false,
            scaler: WarpScaler::new(now),
            retired_scaling: None,
            scratch: Scratch::default(),
            launcher,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }

    /// Whether the launch with `launch_id`, if any, has been retired.
    pub fn has_retired(&self, launch_id: Option<u64>) -> bool {
        let oldest = self.queued.front();
        oldest.is_none_or(|oldest| launch_id < Some(oldest.id))
    }

    /// Whether the running kernel is expected to exit before a full lease has passed.
    pub fn is_exit_imminent(&self) -> bool {
        let oldest = self.queued.front();
        oldest.is_some_and(|launch| self.exits_early(launch))
    }

    fn exits_early(&self, launch: &QueuedLaunch) -> bool {
        !launch.is_full_lease || self.launcher.is_preempted(launch.id)
    }

    /// Removes the launches that have exited, and returns whether there were any.
    pub fn retire_launches(&mut self, rings: &[ScheduledRing]) -> Result<bool> {
        let previous_count = self.queued.len();
        while let Some(event) = (self.queued.front()).and_then(|launch| launch.exit_event.as_ref())
            && event.is_complete()?
            && let Some(launch) = self.queued.pop_front()
        {
            if self.queued.is_empty() && !self.exits_early(&launch) {
                let stalled = rings.iter().filter(|ring| ring.parking.is_active());
                stalled.for_each(|ring| ring.shared.status.late_renewals.add(1));
            }
            self.needs_relaunch |= self.launcher.is_preempted(launch.id);
            self.retired_scaling = Some(launch.scaling);
            self.spare_events.extend(launch.exit_event);
        }
        Ok(self.queued.len() < previous_count)
    }

    /// Samples the backlog of `rings`, and changes the number of warps if the scaler says so.
    pub fn scale_warps(&mut self, rings: &[ScheduledRing], now: Instant) {
        let running = self
            .queued
            .front()
            .map(|launch| launch.scaling)
            .or(self.retired_scaling);
        let Some(running) = running.filter(|running| {
            running.level == self.scaler.level() && (running.can_grow || running.level > 0)
        }) else {
            return;
        };
        let active_rings = rings.iter().filter(|ring| ring.parking.is_active());
        let Some(backlog) = active_rings
            .map(|ring| ring.shared.estimate_backlog())
            .max()
        else {
            return;
        };
        let sample = LoadSample {
            group_count: rings
                .iter()
                .map(|ring| ring.shared.groups_in_flight().start)
                .sum(),
            warp_count: running.warp_count,
            backlog,
            can_grow: running.can_grow,
        };
        let has_grown = self.scaler.update(sample, now) && self.scaler.level() > running.level;
        if has_grown && self.mode == Mode::Resident {
            self.launcher.preempt();
        }
    }

    /// After a failure: removes all launches if no kernel can still be running.
    pub fn abandon_launches(&mut self) {
        if matches!(
            self.launcher.stream.is_idle(),
            Ok(true) | Err(Error::Faulted(_))
        ) {
            self.queued.clear();
        }
    }

    /// Launches kernels for the active `rings` until the queue is full or there is no more work.
    pub fn refill(&mut self, rings: &mut [ScheduledRing], iteration: &Iteration) -> Result<()> {
        while self.queued.len() < MAX_QUEUED_LAUNCHES && self.launch_next(rings, iteration)? {}
        Ok(())
    }

    /// Returns false if no launch is needed.
    fn launch_next(&mut self, rings: &mut [ScheduledRing], iteration: &Iteration) -> Result<bool> {
        let launch_id = self.launcher.allocate_launch_id();
        let mut rings: Vec<_> = rings
            .iter_mut()
            .filter(|ring| ring.parking.is_active() && !ring.is_closed())
            .collect();
        let Some(first_ring) = rings.first() else {
            return Ok(false);
        };
        let shared_rings = || rings.iter().map(|ring| &ring.shared);
        let program = &self.launcher.program;
        let get_configs = || shared_rings().map(|ring| &ring.config);
        let requirements = WarpRequirements {
            active_ring_count: iteration.active_ring_count,
            ring_count: rings.len(),
            slot_count: get_configs()
                .map(|config| config.slot_count)
                .max()
                .unwrap_or(1),
            is_warp_per_packet: program.is_warp_per_packet,
            has_device_packets: shared_rings()
                .any(|ring| ring.has_device_packets.load(Ordering::Relaxed)),
            has_packed_headers: get_configs().any(|config| config.header_bytes != 0),
            scaling_level: self.scaler.level(),
            max_multiprocessors: get_configs()
                .filter_map(|config| config.max_multiprocessors)
                .max(),
            max_threads_per_block: program.get_kernel(false).max_threads(),
            has_high_occupancy_kernel: program.has_high_occupancy_kernel(),
        };
        let mut warp_counts = iteration.plan.choose_warp_counts(requirements);
        let doubled = iteration.plan.choose_warp_counts(WarpRequirements {
            scaling_level: requirements.scaling_level + 1,
            ..requirements
        });
        let scaling = LaunchScaling {
            level: requirements.scaling_level,
            warp_count: warp_counts.per_ring,
            can_grow: doubled.per_ring > warp_counts.per_ring
                && get_configs().any(|config| config.is_scaled),
        };
        // Workers, and on a GPU a low-latency warp for each ring and the tail poller.
        let count_warps = |per_ring: u32| {
            let ring_count = rings.len() as u32;
            ring_count * per_ring + u32::from(iteration.plan.has_tail_poller) * (ring_count + 1)
        };
        let max_warp_count = count_warps(warp_counts.per_ring);
        let (lease, end_sequence) = match self.mode {
            Mode::Resident if iteration.backend.leases().is_preemption_requested() => {
                (SHORT_LEASE, None)
            }
            Mode::Resident => (LEASE, None),
            Mode::Launch => {
                let tail = first_ring.shared.tail().load(Ordering::Acquire);
                let mut group_count = tail - mem::replace(&mut self.launched_end, tail);
                if mem::take(&mut self.needs_relaunch) {
                    group_count = first_ring.shared.slot_count() as u64;
                }
                if group_count == 0 {
                    return Ok(false);
                }
                let useful_count = group_count.next_power_of_two() as u32;
                warp_counts.per_ring = warp_counts.per_ring.min(useful_count);
                (Duration::MAX, Some(tail))
            }
        };
        let scratch = match get_configs().any(|config| config.staging.is_enabled()) {
            true => self.scratch.reserve(iteration.backend, max_warp_count)?,
            false => None,
        };
        let block_count = count_warps(warp_counts.per_ring).div_ceil(warp_counts.per_block);
        for ring in shared_rings() {
            ring.status
                .multiprocessors
                .store(block_count, Ordering::Relaxed);
        }
        let states: Vec<_> = shared_rings()
            .map(|ring| ring.state.get_current())
            .collect();
        let entries: Vec<_> = (rings.iter().zip(&states))
            .map(|(ring, state)| RingEntry {
                state: state.address(),
                staging: scratch
                    .as_ref()
                    .map_or_else(StagingConfig::default, |_| ring.shared.config.staging),
                is_first_launch: ring.last_launch_id.is_none().into(),
                ..ring.shared.entry
            })
            .collect();
        let exit_event = match self.spare_events.pop() {
            Some(event) => event,
            None => iteration.backend.create_event()?,
        };
        let params = LaunchParams {
            launch_id,
            table_index: self.launch_count % MAX_QUEUED_LAUNCHES,
            scratch: scratch.as_ref().map_or(0, |memory| memory.address()),
            rings: &entries,
            warp_counts,
            lease_ns: u64::try_from(lease.as_nanos()).unwrap_or(u64::MAX),
            end_sequence,
        };

        // Record the launch first, because a call that returns an error may still have launched it.
        for ring in &mut rings {
            ring.last_launch_id = Some(launch_id);
        }
        self.queued.push_back(QueuedLaunch {
            id: launch_id,
            is_full_lease: lease == LEASE,
            exit_event: None,
            scaling,
            _states: states,
            _scratch: scratch,
        });
        self.launch_count += 1;
        // SAFETY: the launch that last used this table has been retired. A ring belongs to one
        // service, which keeps it and the launcher until the ring's last launch is retired.
        #[allow(unsafe_code)]
        unsafe { self.launcher.launch(iteration.plan, params) }?;
        self.launcher.stream.record(&*exit_event)?;
        if let Some(launch) = self.queued.back_mut() {
            launch.exit_event = Some(exit_event);
        }
        Ok(true)
    }
}
