//! Launches a serve kernel on its own stream, and preempts those launches.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::Thread;
use std::{ptr, slice};

use gpudev_kernel::ring::{MAX_RINGS, RingEntry, ServeArguments};

use super::plan::{LaunchPlan, WarpCounts};
use super::program::Program;
use crate::backend::{Grid, Lease, Priority, Stream};
use crate::{Buffer, CpuMap, Device, Result};

/// The maximum number of launches on the stream: the running one and its successor.
pub(super) const MAX_QUEUED_LAUNCHES: usize = 2;

/// The bytes reserved for the preemption word, and for each entry of a ring table.
const ENTRY_SIZE: usize = size_of::<RingEntry>().next_multiple_of(128);

pub(super) struct LaunchParams<'a> {
    pub launch_id: u64,
    /// The ring table to use, below [`MAX_QUEUED_LAUNCHES`].
    pub table_index: usize,
    pub rings: &'a [RingEntry],
    pub warp_counts: WarpCounts,
    /// The address of scratch memory for every warp, if any ring stages its packets.
    pub scratch: u64,
    pub lease_ns: u64,
    /// In `Mode::Launch`, the sequence number at which the kernel exits.
    pub end_sequence: Option<u64>,
}

pub(super) struct Launcher {
    pub stream: Box<dyn Stream>,
    pub program: Arc<Program>,
    /// Host memory that holds the preemption word, then one ring table for each queued launch. A
    /// kernel reads its table over PCIe once, which is faster than copying it to the device first.
    control_map: CpuMap,
    /// The device address of `control_map`.
    control_address: u64,
    /// Device memory for the tail poller's copy of the preemption word.
    preempt_before_copy: Buffer,
    next_launch_id: AtomicU64,
    scheduler_thread: Thread,
}

impl Launcher {
    pub fn new(device: &Device, program: Arc<Program>, scheduler_thread: Thread) -> Result<Self> {
        let control = device.alloc_host(ENTRY_SIZE * (1 + MAX_QUEUED_LAUNCHES * MAX_RINGS))?;
        let control_map = control.map()?;
        control_map.write_u64(0, 0)?;
        let stream = device.backend()?.create_stream(Priority::Highest)?;
        let preempt_before_copy = device.alloc(size_of::<u64>())?;
        // SAFETY: `address` makes a free quarantine the buffer until this fill has completed.
        unsafe { stream.fill(preempt_before_copy.address(), 0, preempt_before_copy.size()) }?;
        Ok(Self {
            stream,
            program,
            control_map,
            control_address: control.block().address(),
            preempt_before_copy,
            next_launch_id: AtomicU64::new(0),
            scheduler_thread,
        })
    }

    /// Must be called before reading any input of the launch. A thread that changes an input and
    /// then calls [`preempt`](Self::preempt) thereby ends every launch that has the old value.
    pub fn allocate_launch_id(&self) -> u64 {
        self.next_launch_id.fetch_add(1, SeqCst)
    }

    /// Launches with an ID below this word's value exit. `None` in a forked child.
    fn preemption_word(&self) -> Option<&AtomicU64> {
        let word = self.control_map.range(0, size_of::<u64>()).ok()?;
        // SAFETY: the map starts with this aligned word, which is only accessed atomically.
        Some(unsafe { AtomicU64::from_ptr(word.cast()) })
    }

    pub fn is_preempted(&self, launch_id: u64) -> bool {
        self.preemption_word()
            .is_some_and(|preempt_before| launch_id < preempt_before.load(SeqCst))
    }

    /// # Safety
    /// No queued launch uses `params.table_index`, and no other launcher serves `params.rings`.
    /// The rings' memory, `params.scratch` and this launcher stay valid until the kernel has exited.
    pub unsafe fn launch(&self, plan: &LaunchPlan, params: LaunchParams<'_>) -> Result<()> {
        let table_offset = ENTRY_SIZE * (1 + params.table_index * MAX_RINGS);
        let table = self
            .control_map
            .range(table_offset, size_of_val(params.rings))?;
        // SAFETY: `range` checked the table's bounds, and no kernel is reading it.
        unsafe {
            ptr::copy_nonoverlapping(params.rings.as_ptr(), table.cast(), params.rings.len())
        };
        let has_tail_poller = plan.has_tail_poller && params.end_sequence.is_none();
        let arguments = ServeArguments {
            rings: self.control_address + table_offset as u64,
            launch_id: params.launch_id,
            preempt_before: self.control_address,
            preempt_before_copy: if has_tail_poller {
                self.preempt_before_copy.block().address()
            } else {
                self.control_address
            },
            scratch: params.scratch,
            lease_ns: params.lease_ns,
            end_sequence: params.end_sequence.unwrap_or(u64::MAX),
            ring_count: params.rings.len() as u32,
            warps_per_ring: params.warp_counts.per_ring,
            tail_poller_count: has_tail_poller.into(),
            is_warp_per_packet: self.program.is_warp_per_packet.into(),
        };
        let grid = Grid::linear(
            arguments
                .warp_count()
                .div_ceil(params.warp_counts.per_block),
            params.warp_counts.per_block * plan.warp_size,
        );
        // SAFETY: `ServeArguments` consists of integers with no padding, so all its bytes are
        // initialized. The addresses in it outlive the kernel, as `# Safety` requires.
        unsafe {
            let bytes =
                slice::from_raw_parts(ptr::from_ref(&arguments).cast(), size_of_val(&arguments));
            self.stream.launch(
                self.program
                    .get_kernel(params.warp_counts.is_high_occupancy),
                grid,
                &[bytes],
            )
        }
    }
}

impl Lease for Launcher {
    /// Also wakes the scheduler thread, which launches the successors.
    fn preempt(&self) {
        if let Some(preempt_before) = self.preemption_word() {
            preempt_before.fetch_max(self.next_launch_id.load(SeqCst), SeqCst);
            self.scheduler_thread.unpark();
        }
    }
}
