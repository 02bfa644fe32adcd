//! Brings frames into this core's cache before they are read, which would wait for each line in turn.
//!
//! Fetching a long frame takes a third as long as sending it. But where frames lie end to end, the
//! processor's own prefetcher fetches each while the kernel sends the one before. It needs a start
//! on every page, and loses its way if anything else has read from the frames.

use std::arch::x86_64::_MM_HINT_T0;

use gpudev::Packet;

use crate::region::{PAGE_SIZE, prefetch_address};

const CACHE_LINE: usize = 64;
/// The kernel's copy is slow unless both lines of each pair are at hand, even past a frame's end.
const PAIR: usize = 2 * CACHE_LINE;
/// Of a frame. After this many, the prefetcher has caught on.
const MOST_LINES: usize = 24;
/// The widest gap between frames that the prefetcher crosses.
const GAP: usize = 3 * CACHE_LINE;
/// How many lines start it on a page. Sapphire Rapids needs 16; Emerald Rapids gains from more.
const LEAD_IN: usize = 24;
/// Lines come sooner from many pages at once than from one.
const ABREAST: usize = 32;

#[derive(Default)]
pub struct Fetcher {
    /// Where each begins, and its lines.
    stretches: Vec<(usize, usize)>,
}

impl Fetcher {
    /// For us to read now.
    pub fn fetch(&mut self, segments: &[Packet]) {
        self.fetch_unless(segments, |_gap| false);
    }

    /// For the kernel to send, in this order.
    pub fn fetch_for_kernel(&mut self, segments: &[Packet]) {
        self.fetch_unless(segments, |gap| gap <= GAP);
    }

    #[inline]
    fn fetch_unless(&mut self, segments: &[Packet], is_crossed: impl Fn(usize) -> bool) {
        let mut last_end = 0;
        for segment in segments {
            let start = segment.address() as usize;
            let frame = start / PAIR * PAIR..start + segment.len();
            if frame.len() <= PAIR {
                prefetch(frame.start);
                prefetch(frame.start + CACHE_LINE);
            } else if !is_crossed(frame.start.wrapping_sub(last_end)) {
                let lines = frame.len().div_ceil(PAIR) * 2;
                self.stretches.push((frame.start, lines.min(MOST_LINES)));
            } else if let page = last_end.next_multiple_of(PAGE_SIZE)
                && page < frame.end
            {
                self.stretches.push((page, LEAD_IN));
            }
            last_end = frame.end;
        }
        for abreast in self.stretches.chunks(ABREAST) {
            let longest = abreast.iter().map(|&(_, lines)| lines).max();
            for line in 0..longest.unwrap_or(0) {
                for &(start, lines) in abreast {
                    // Without a branch, which frames of mixed sizes would defeat.
                    prefetch(start + line.min(lines - 1) * CACHE_LINE);
                }
            }
        }
        self.stretches.clear();
    }
}

/// With any weaker hint, Emerald Rapids leaves the kernel to wait for many of the lines.
#[inline]
fn prefetch(address: usize) {
    prefetch_address::<_MM_HINT_T0>(address);
}
