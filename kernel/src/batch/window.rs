//! What becomes of a packet that no open batch takes: it opens one, or it is refused.
//!
//! Deciding takes no lock, so a flood of refused packets does not queue behind one. A decision
//! stands only if the window's version has not changed meanwhile.

use core::sync::atomic::Ordering::Relaxed;

use super::{GatherView, Generation, Refusal, Summary, fence, store_release_u64};
use crate::nanoseconds;
use crate::ring::Word;

/// Batches to open, one after another.
#[derive(Clone, Copy)]
struct Opening {
    first: u64,
    batches: u64,
    /// Whether they do not follow the latest batch.
    is_restart: bool,
}

impl GatherView<'_> {
    /// Takes the lock if nobody has since `version` was read.
    #[inline(always)]
    pub(super) fn try_lock(&self, version: u64) -> bool {
        let word = &self.window.version;
        let is_ours = version.is_multiple_of(2)
            && (word.compare_exchange(version, version + 1, Relaxed, Relaxed)).is_ok();
        fence();
        is_ours
    }

    #[inline(always)]
    pub(super) fn unlock(&self, version: u64) {
        store_release_u64(&self.window.version, version + 2);
    }

    /// Judges a number that matched no label at `version`. `None` means: search again.
    #[inline(always)]
    pub(super) fn admit(&self, sequence: u64, version: u64) -> Option<Refusal> {
        if !version.is_multiple_of(2) {
            return None;
        }
        let asked = self.window.restarts_asked.read();
        match self.decide(sequence, asked) {
            Ok(opening) => {
                if self.try_lock(version) {
                    self.window.restarts_seen.write(asked);
                    self.open(opening);
                    self.unlock(version);
                }
                None
            }
            Err(refusal) => {
                let (opened, next) = (self.window.opened.read(), self.window.runs[0].next.read());
                fence();
                if self.window.version.read() != version {
                    return None;
                }
                if refusal == Refusal::Stray {
                    self.window.strays.write(self.strays_near(sequence) + 1);
                    self.window.stray.write(sequence);
                } else if refusal == Refusal::Early && self.distance(next, sequence) < self.span() {
                    self.window.overrun.write(opened);
                }
                Some(refusal)
            }
        }
    }

    /// How many numbers all the arrays hold.
    #[inline(always)]
    fn span(&self) -> u64 {
        u64::from(self.params.packets) * u64::from(self.params.depth)
    }

    #[inline(always)]
    fn decide(&self, sequence: u64, restarts_asked: u64) -> Result<Opening, Refusal> {
        let (window, span) = (self.window, self.span());
        let opened = window.opened.read();
        let is_fresh =
            window.runs[0].opened.read() == 0 || restarts_asked != window.restarts_seen.read();
        // Packets overtake each other, so after a restart the old run goes on for a while.
        for (age, run) in window.runs.iter().enumerate() {
            let (next, last) = (run.next.read(), run.opened.read());
            let is_over = last == 0 || opened.wrapping_sub(last) >= self.params.depth.into();
            if is_fresh || (age > 0 && is_over) {
                break;
            } else if self.distance(next, sequence) < span {
                return self.reach(opened, next, sequence, age > 0);
            } else if self.distance(sequence, next) <= 2 * span {
                return Err(Refusal::Late);
            }
        }
        let (from_first, needed) = (
            self.distance(self.params.first, sequence),
            u64::from(self.params.restart_after),
        );
        if from_first < span && (is_fresh || needed > 0) {
            return self.reach(opened, self.params.first, sequence, true);
        }
        let first = sequence.wrapping_sub(from_first % u64::from(self.params.packets));
        let opening = self.reach(opened, first, sequence, true)?;
        if is_fresh || (needed > 0 && self.strays_near(sequence) + 1 >= needed) {
            Ok(opening)
        } else {
            Err(Refusal::Stray)
        }
    }

    /// Every batch from the one that starts at `first` to that of `sequence`, if arrays are free.
    #[inline(always)]
    fn reach(
        &self,
        opened: u64,
        first: u64,
        sequence: u64,
        is_restart: bool,
    ) -> Result<Opening, Refusal> {
        let batches = self.distance(first, sequence) / u64::from(self.params.packets) + 1;
        // From the last, which is the likeliest to be in use.
        for batch in (opened..opened + batches).rev() {
            let (array, generation) = self.locate(batch);
            if self.array(array).release_count.acquire() as u32 != generation as u32 {
                return Err(Refusal::Early);
            }
        }
        Ok(Opening {
            first,
            batches,
            is_restart,
        })
    }

    /// Strays that race may lose a count, which only delays the restart.
    #[inline(always)]
    fn strays_near(&self, sequence: u64) -> u64 {
        let other = self.window.stray.read();
        let apart = (self.distance(other, sequence)).min(self.distance(sequence, other));
        if apart < self.span() {
            self.window.strays.read()
        } else {
            0
        }
    }

    #[inline(always)]
    fn open(&self, opening: Opening) {
        let (window, [latest, previous]) = (self.window, &self.window.runs);
        let mut flags = Summary::NUMBERED;
        if opening.is_restart && latest.opened.read() != 0 {
            previous.next.write(latest.next.read());
            previous.opened.write(latest.opened.read());
            self.counters.restarts.add(1);
            flags |= Summary::RESTARTED;
        }
        let (opened, now, mask) = (
            window.opened.read(),
            nanoseconds(),
            self.params.sequence.mask(),
        );
        let mut first = opening.first & mask;
        for batch in opened..opened + opening.batches {
            let (array, generation) = self.locate(batch);
            let (range, array) = (self.sequence_range(array), self.array(array));
            array.summary.first.write(first);
            array.summary.flags.store(flags, Relaxed);
            array.opened_at.write(now);
            fence();
            range.set(Some((Generation::new(generation), first)));
            first = first.wrapping_add(self.params.packets.into()) & mask;
            flags = Summary::NUMBERED;
        }
        latest.next.write(first);
        latest.opened.write(opened + opening.batches);
        window.strays.write(0);
        store_release_u64(&window.opened, opened + opening.batches);
    }
}
