//! The serve loop: each warp of the persistent kernel polls a queue and runs its groups.

use core::mem::offset_of;
use core::sync::atomic::AtomicU64;
use core::{ptr, slice};

use super::cursor::Cursor;
use super::group::{RingView, serve_group};
use super::*;
use crate::{Packet, arch, warp};

/// The inverse of 17 modulo 4,096. It puts the warps of consecutive groups 17 apart, and so in
/// different blocks: a fence waits for the loads of every warp on its SM, and the next group's
/// warp is polling host memory.
const WARP_PERMUTATION_FACTOR: u32 = 241;

/// How long a warp sleeps for each group that precedes its own. It is below the minimum
/// inter-arrival time of groups.
const SLEEP_PER_GROUP_NS: u32 = 16;

/// Runs warp `warp_index` of a launch until its lease ends. On the CPU, one thread is one warp.
///
/// # Safety
/// Every address in `arguments` and its ring table stays valid until all warps have returned. Each
/// warp index runs once, and no other launch serves these rings concurrently.
#[inline(always)]
pub unsafe fn serve(
    arguments: &ServeArguments,
    warp_index: u32,
    function: impl Fn(&mut Packet) -> u32,
) {
    // SAFETY: the ring table and the preemption word outlive the launch, as `# Safety` requires.
    let (rings, preempt_before) = unsafe {
        (
            slice::from_raw_parts(
                arguments.rings as *const RingEntry,
                arguments.ring_count as usize,
            ),
            get_word(arguments.preempt_before_copy, 0),
        )
    };
    let lease = Lease {
        arguments,
        preempt_before,
        start_ns: arch::nanoseconds(),
    };
    let Some(worker_index) = warp_index.checked_sub(arguments.tail_poller_count) else {
        // SAFETY: the addresses in `arguments` and `rings` outlive the launch.
        return unsafe { run_tail_poller(&lease, rings) };
    };
    let low_latency_index = worker_index.checked_sub(arguments.worker_count());
    let ring_index =
        low_latency_index.unwrap_or(worker_index >> arguments.warps_per_ring.trailing_zeros());
    let Some(ring) = rings.get(ring_index as usize) else {
        return;
    };
    let ring = RingView::load(ring);
    let main = ring.get_queue(offset_of!(RingEntry, main));
    let (queue, first, stride) = match low_latency_index {
        Some(_) => (ring.get_queue(offset_of!(RingEntry, low_latency)), 0, 1),
        None => (
            main,
            worker_index.wrapping_mul(WARP_PERMUTATION_FACTOR) & (arguments.warps_per_ring - 1),
            u64::from(arguments.warps_per_ring).min(main.slot_count),
        ),
    };
    if queue.slots == 0 || u64::from(first) >= stride {
        return;
    }
    // The last known tail: slots up to this sequence number are worth polling.
    let mut cached_tail = if low_latency_index.is_none() && arguments.tail_poller_count != 0 {
        0
    } else {
        u64::MAX
    };

    // SAFETY: `queue.control` is a control block that outlives the launch.
    let (tail_hint, mut cursor) = unsafe {
        (
            get_word(queue.control, 0),
            Cursor::resume(
                queue,
                first.into(),
                stride,
                ring.get(offset_of!(RingEntry, is_first_launch)) != 0,
            ),
        )
    };
    // Polling the low-latency slot is cheap, because it is in device memory.
    let polls_per_iteration = if low_latency_index.is_some() { 8 } else { 1 };
    let mut idle_poll_count = 0_u32;
    while cursor.sequence < arguments.end_sequence {
        // Loaded first and used last, so that this load overlaps the others.
        let should_exit = lease.should_exit();
        // Only the warp whose group is next polls an empty slot, since every poll crosses PCIe.
        if cursor.sequence > cached_tail {
            cached_tail = warp::broadcast_u64(tail_hint.read(), 0);
        }
        let groups_ahead = cursor
            .sequence
            .saturating_sub(cached_tail)
            .min(MAX_WARPS.into()) as u32;
        // SAFETY: the masked index is below `slot_count`, and a slot has `SLOT_WORDS` words.
        let slot = unsafe {
            let first_word = get_word(
                queue.slots,
                (cursor.sequence & (queue.slot_count - 1)) * SLOT_WORDS as u64,
            );
            slice::from_raw_parts(ptr::from_ref(first_word), 1 + GROUP_SIZE)
        };
        let phase = Phase::from_sequence(cursor.sequence, queue.slot_count);
        if groups_ahead == 0
            && let Some((header, descriptors)) =
                (0..polls_per_iteration).find_map(|_| poll_slot(slot, phase))
        {
            // SAFETY: `poll_slot` acquired this group, and only this warp's cursor reaches it.
            unsafe {
                serve_group(
                    &ring,
                    arguments.scratch + u64::from(warp_index) * SCRATCH_BYTES_PER_WARP as u64,
                    header,
                    &descriptors,
                    arguments.is_warp_per_packet != 0,
                    &function,
                )
            };
            cursor.advance();
            idle_poll_count = 0;
        } else if warp::LANES > 1 {
            arch::sleep_ns(groups_ahead * SLEEP_PER_GROUP_NS);
        } else {
            idle_poll_count = idle_poll_count.saturating_add(1);
            arch::pause(idle_poll_count);
        }
        if warp::any(should_exit) {
            break;
        }
    }
}

/// # Safety
/// `address` points to more than `index` aligned 64-bit words, which outlive `'a`.
#[inline(always)]
pub(super) unsafe fn get_word<'a>(address: u64, index: u64) -> &'a AtomicU64 {
    // SAFETY: word `index` is in bounds, aligned and live, as `# Safety` requires.
    unsafe { &*(address as *const AtomicU64).add(index as usize) }
}

/// The exit conditions of a launch.
struct Lease<'a> {
    arguments: &'a ServeArguments,
    preempt_before: &'a AtomicU64,
    start_ns: u64,
}

impl Lease<'_> {
    #[inline(always)]
    fn has_expired(&self) -> bool {
        arch::nanoseconds().wrapping_sub(self.start_ns) >= self.arguments.lease_ns
    }

    #[inline(always)]
    fn should_exit(&self) -> bool {
        (self.arguments.launch_id < self.preempt_before.read()) | self.has_expired()
    }
}

/// Copies each ring's tail and the preemption word into device memory, where idle warps poll them
/// without PCIe traffic. A tail is only a hint: the phase bits decide whether a slot is valid.
///
/// # Safety
/// The addresses in `lease.arguments` and `rings` stay valid until this returns.
#[inline(always)]
unsafe fn run_tail_poller(lease: &Lease, rings: &[RingEntry]) {
    // The table is in host memory, so each lane keeps its rings' addresses in registers.
    let lane_rings: [_; MAX_RINGS / warp::LANES as usize] = core::array::from_fn(|index| {
        let ring = rings.get(index * warp::LANES as usize + warp::lane() as usize)?;
        // SAFETY: `tail` and `main.control` each point to a word that outlives the launch.
        Some(unsafe { (get_word(ring.tail, 0), get_word(ring.main.control, 0)) })
    });
    let mut poll_count = 0_u32;
    loop {
        // SAFETY: `preempt_before` points to a word that outlives the launch.
        let preempt_before = unsafe { get_word(lease.arguments.preempt_before, 0) }.read();
        for (tail, tail_hint) in lane_rings.into_iter().flatten() {
            tail_hint.write(tail.read());
        }
        lease.preempt_before.write(preempt_before);
        if warp::any(lease.arguments.launch_id < preempt_before || lease.has_expired()) {
            return;
        }
        if warp::LANES == 1 {
            poll_count = poll_count.saturating_add(1);
            arch::pause(poll_count);
        }
    }
}
