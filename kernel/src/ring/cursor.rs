//! A warp's position in a queue, which persists across launches.

use core::slice;
use core::sync::atomic::AtomicU64;

use super::{CURSOR_OFFSET, MAX_WARPS, Queue, Word};
use crate::warp;

/// Iterates over every `stride`th group of a queue.
///
/// Progress is stored per residue class of the sequence number, not per warp, so that the next
/// launch can divide the queue among a different number of warps.
pub(super) struct Cursor<'a> {
    /// The number of groups served in each residue class. Its length is a power of two.
    served_counts: &'a [AtomicU64],
    /// The next group to serve.
    pub sequence: u64,
    stride: u64,
    /// Earlier launches served no group at or after this sequence number.
    served_end: u64,
}

impl Cursor<'_> {
    /// Finds the first unserved group among `first`, `first + stride`, and so on.
    ///
    /// # Safety
    /// `queue.control` is a control block that outlives the cursor.
    #[inline(always)]
    pub unsafe fn resume(queue: Queue, first: u64, stride: u64, is_first_launch: bool) -> Self {
        let residue_count = queue.slot_count.min(MAX_WARPS.into());
        // SAFETY: a control block has `MAX_WARPS` cursors at `CURSOR_OFFSET`.
        let served_counts = unsafe {
            slice::from_raw_parts(
                (queue.control as *const AtomicU64).add(CURSOR_OFFSET),
                residue_count as usize,
            )
        };
        let mut cursor = Self {
            served_counts,
            sequence: u64::MAX,
            stride,
            served_end: 0,
        };
        let mut residue = first + u64::from(warp::lane()) * stride;
        while residue < residue_count {
            if is_first_launch {
                cursor.served_count(residue).write(0);
            }
            let next = cursor.served_count(residue).read() * residue_count + residue;
            cursor.sequence = cursor.sequence.min(next);
            cursor.served_end = cursor
                .served_end
                .max((next + 1).saturating_sub(residue_count));
            residue += u64::from(warp::LANES) * stride;
        }
        for step in 0..warp::LANES.ilog2() {
            let other_lane = warp::lane() ^ 1 << step;
            cursor.sequence = cursor
                .sequence
                .min(warp::broadcast_u64(cursor.sequence, other_lane));
            cursor.served_end = cursor
                .served_end
                .max(warp::broadcast_u64(cursor.served_end, other_lane));
        }
        cursor
    }

    #[inline(always)]
    fn served_count(&self, sequence: u64) -> &AtomicU64 {
        &self.served_counts[sequence as usize & (self.served_counts.len() - 1)]
    }

    /// The index of the current group within its residue class.
    #[inline(always)]
    fn index_in_class(&self) -> u64 {
        self.sequence >> self.served_counts.len().trailing_zeros()
    }

    /// Records the current group as served, and skips groups that an earlier launch served.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.served_count(self.sequence)
            .write(self.index_in_class() + 1);
        self.sequence += self.stride;
        while self.sequence < self.served_end
            && self.served_count(self.sequence).read() > self.index_in_class()
        {
            self.sequence += self.stride;
        }
    }
}
