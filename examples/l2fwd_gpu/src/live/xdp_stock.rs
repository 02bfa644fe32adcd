//! Decides which of a socket's free buffers go back to the kernel.
//!
//! All do, to ride out bursts. But while frames are being dropped all the time, a long queue only
//! delays the rest, and its buffers outgrow the caches. Then most are held back.

/// How many stay in use under overload.
const UNDER_OVERLOAD: usize = 768;
/// With fewer frames waiting for us, it is the device or the port that needs the buffers.
const STANDING_QUEUE: usize = UNDER_OVERLOAD / 3;
/// Overload is so many counts in a row that show new drops. One could be a passing stall.
const STREAK: u32 = 2;

pub struct Stock {
    /// Where the buffers that can be spared begin.
    first_spare: usize,
    held: Vec<usize>,
    streak: u32,
}

impl Stock {
    pub fn new(mut buffers: impl Iterator<Item = usize>) -> Self {
        Self {
            first_spare: buffers.nth(UNDER_OVERLOAD).unwrap_or(usize::MAX),
            held: Vec::new(),
            streak: 0,
        }
    }

    /// Whether to give the kernel this buffer. If not, it is held.
    #[inline]
    pub fn passes(&mut self, buffer: usize) -> bool {
        let is_held = buffer >= self.first_spare && self.streak >= STREAK;
        if is_held {
            self.held.push(buffer);
        }
        !is_held
    }

    /// Takes the news from a count of drops, and returns the buffers that are wanted again, in order.
    pub fn note(&mut self, has_dropped: bool, waiting: usize) -> Vec<usize> {
        if has_dropped && waiting >= STANDING_QUEUE {
            self.streak = self.streak.saturating_add(1);
            return Vec::new();
        }
        self.streak = 0;
        self.held.sort_unstable();
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFERS: usize = 2048;

    fn passing(stock: &mut Stock) -> usize {
        (0..BUFFERS).rev().filter(|&at| stock.passes(at)).count()
    }

    #[test]
    fn spare_buffers_are_held_only_while_a_standing_queue_overflows() {
        for (has_dropped, waiting) in [(false, BUFFERS), (true, STANDING_QUEUE - 1)] {
            let mut stock = Stock::new(0..BUFFERS);
            for in_use in [BUFFERS, UNDER_OVERLOAD] {
                assert!(stock.note(true, STANDING_QUEUE).is_empty());
                assert_eq!(passing(&mut stock), in_use);
            }
            let wanted = stock.note(has_dropped, waiting);
            assert!(wanted.into_iter().eq(UNDER_OVERLOAD..BUFFERS));
            assert_eq!(passing(&mut stock), BUFFERS);
        }
    }
}
