//! The two kernels that complete a batch, on the user's stream.
//!
//! Batches are waited for in order, each after its array's previous generation was released. Both
//! kernels terminate: they wait only for a timeout, or for a warp that is already running.

use core::sync::atomic::Ordering::Relaxed;

use super::{GatherView, Generation, Summary, fence};
use crate::arch::{self, Lanes};
use crate::functions::warp_reader::{MaskedUnit, UNIT_SIZE};
use crate::ring::{GROUP_SIZE, Word};
use crate::{nanoseconds, warp};

/// The argument of both kernels.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(bytemuck::Pod, bytemuck::Zeroable)
)]
#[repr(C)]
pub struct FinalizeParams {
    pub gather_state: u64,
    pub batch: u64,
    pub bitmap: u64,
    pub warp_count: u64,
}

/// Returns when the batch is full, has timed out, or blocks a later batch. Runs on one lane.
///
/// # Safety
/// The addresses in `params` are valid, and all earlier batches have been finalized.
#[inline(always)]
pub unsafe fn wait_for_batch(params: &FinalizeParams) {
    // SAFETY: `params.gather_state` points to a gather's memory, as `# Safety` requires.
    let view = unsafe { GatherView::from_address(params.gather_state as *const u8) };
    let (index, _) = view.locate(params.batch);
    let (array, window) = (view.array(index), view.window);
    let has_expired = |start: u64| nanoseconds().saturating_sub(start) >= view.params.timeout_ns;
    let mut poll_count = 0_u32;
    let mut pause = || {
        poll_count = poll_count.saturating_add(1);
        arch::pause(poll_count);
    };
    array.summary.present.store(0, Relaxed);
    let start = nanoseconds();
    loop {
        let version = window.version.acquire();
        if window.opened.acquire() > params.batch {
            break;
        }
        // A batch for which no packet arrived completes without consuming sequence numbers.
        if has_expired(start) && view.try_lock(version) {
            array.summary.first.write(0);
            array.summary.flags.store(0, Relaxed);
            window.opened.write(params.batch + 1);
            return view.unlock(version);
        }
        pause();
    }
    let opened_at = array.opened_at.read();
    // Waiting longer for a packet that is a whole window late would drop many that are on time.
    let is_overrun = || {
        view.params.restart_after != 0
            && window.overrun.read() == params.batch + u64::from(view.params.depth)
    };
    while array.claimed.read() < view.params.packets.into()
        && !has_expired(opened_at)
        && !is_overrun()
    {
        pause();
    }
    view.sequence_range(index).set(None);
}

/// Closes the slots assigned to warp `index`, zero-fills missing payloads and writes the bitmap.
///
/// # Safety
/// The addresses in `params` are valid, [`wait_for_batch`] has returned for this batch, and exactly
/// one warp runs with each `index`.
#[inline(always)]
pub unsafe fn finalize_batch(params: &FinalizeParams, index: u64) {
    // SAFETY: `params.gather_state` points to a gather's memory, as `# Safety` requires.
    let view = unsafe { GatherView::from_address(params.gather_state as *const u8) };
    let (array, generation) = view.locate(params.batch);
    let (generation, packets, summary) = (
        Generation::new(generation),
        view.params.packets,
        &view.array(array).summary,
    );
    let (mut placed, mut missing) = (0, 0);
    let mut word_index = index;
    while word_index < packets.div_ceil(GROUP_SIZE as u32).into() {
        let first = word_index as u32 * GROUP_SIZE as u32;
        let count = (packets - first).min(GROUP_SIZE as u32);
        let present =
            Lanes::new(|lane| lane < count && close_slot(view, array, first + lane, generation))
                .ballot(|is_present| is_present);
        let mut missing_mask = !present & u32::MAX >> (GROUP_SIZE as u32 - count);
        placed += present.count_ones();
        missing += missing_mask.count_ones();
        while missing_mask != 0 {
            let payload = view.payload(array, first + missing_mask.trailing_zeros());
            // SAFETY: the slot is closed, so no packet can write its `payload_size` bytes.
            unsafe { fill_zeros(payload, view.params.payload_size) };
            missing_mask &= missing_mask - 1;
        }
        if warp::lane() == 0 {
            // SAFETY: the bitmap has a bit for each payload.
            unsafe {
                (params.bitmap as *mut u32)
                    .add(word_index as usize)
                    .write(present)
            };
        }
        word_index += params.warp_count;
    }
    if warp::lane() == 0 {
        // Each slot was counted before it was marked written, so all warps together reset the count.
        view.array(array).claimed.fetch_sub(placed.into(), Relaxed);
        summary.present.fetch_add(placed, Relaxed);
        view.counters.placed.add(placed.into());
        view.counters.batches.add((index == 0).into());
        if summary.flags.load(Relaxed) & Summary::NUMBERED != 0 {
            view.counters.missing.add(missing.into());
        }
    }
}

/// Advances a slot to the next generation, and returns whether it holds a payload.
#[inline(always)]
fn close_slot(view: GatherView, array: u32, index: u32, generation: Generation) -> bool {
    let slot = view.slot(array, index);
    if (slot.compare_exchange(generation.0, generation.next().0, Relaxed, Relaxed)).is_ok() {
        return false;
    }
    let mut poll_count = 0_u32;
    while slot.load(Relaxed) == generation.0 | Generation::CLAIMED {
        poll_count = poll_count.saturating_add(1);
        arch::pause(poll_count);
    }
    fence();
    slot.store(generation.next().0, Relaxed);
    true
}

/// # Safety
/// This warp has exclusive access to `size` bytes at `destination`.
#[inline(always)]
unsafe fn fill_zeros(destination: *mut u8, size: u32) {
    let misalignment = destination.addr() as u32 % UNIT_SIZE;
    let mut unit_offset = warp::lane() * UNIT_SIZE;
    while unit_offset < misalignment + size {
        let unit = MaskedUnit {
            words: [0; 4],
            mask: MaskedUnit::range_mask(unit_offset, &(misalignment..misalignment + size)),
        };
        // SAFETY: the mask covers only the `size` bytes at `destination`.
        unsafe {
            unit.store(
                destination
                    .wrapping_add(unit_offset as usize)
                    .wrapping_sub(misalignment as usize),
            )
        };
        unit_offset += warp::LANES * UNIT_SIZE;
    }
}
