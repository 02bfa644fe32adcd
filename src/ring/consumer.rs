//! The endpoint of a ring that collects processed packets.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use gpudev_kernel::Verdict;
use gpudev_kernel::ring::{Completion, PacketResult};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::item::{Item, RawItem};
use super::launcher::Launcher;
use super::packing::unpack_headers;
use super::shared::{FIRST_GROUP, GroupInfo, SharedRing};
use super::{Function, Monitor, Room};
use crate::backend::Lease;
use crate::sys::Backoff;
use crate::sys::prefetch::{lines, prefetch, prefetch_for_write};
use crate::{Error, Packet, Result};

/// How long [`Consumer::wait`] busy-polls before it sleeps.
const SPIN_DURATION: Duration = Duration::from_micros(50);

/// The longest single `ppoll`, which keeps a very long timeout within a `timespec`.
const MAX_POLL_TIMEOUT: Duration = Duration::from_secs(3600);

/// How many completions ahead the consumer prefetches.
const PREFETCH_DISTANCE: u64 = 4;
/// The same for per-packet results, which take eight cache lines for each group.
const RESULT_PREFETCH_DISTANCE: u64 = 2;

/// How long dropping a consumer waits for the kernel to exit.
const DROP_TIMEOUT: Duration = Duration::from_secs(5);

/// Collects packets from a ring, in submission order. Dropping it stops the ring.
///
/// Its file descriptor can be added to epoll, and is readable when there is something to collect.
/// After each wakeup, call [`collect`](Self::collect) until it returns 0, which rearms it.
///
/// ```
/// use gpudev::{Builtin, Device, Function, Pool, PoolConfig, Ring, Selector, Verdict};
/// use std::time::Duration;
///
/// let device = Device::open(Selector::Cpu)?;
/// let pool = Pool::new(&device, PoolConfig::default())?;
/// let function = Function::builtin(&device, Builtin::Pass)?;
/// let (mut producer, mut consumer) = Ring::builder(&function).build()?;
///
/// let mut burst = Vec::new();
/// pool.take_burst(&mut burst, 100);
/// producer.submit(&mut burst)?;
/// while !consumer.is_empty() && consumer.wait(Duration::from_secs(60))? {
///     consumer.collect(&mut burst, 32)?;
/// }
/// assert_eq!(burst.len(), 100);
/// assert!(burst.iter().all(|packet| packet.verdict() == Verdict::Forward));
/// # Ok::<(), gpudev::Error>(())
/// ```
#[repr(align(128))]
pub struct Consumer<T: Item = Packet> {
    pub(super) shared: Arc<SharedRing>,
    /// The oldest group that has not been collected completely.
    next_group: u64,
    /// The number of packets of `next_group` that have been collected.
    collected_count: usize,
    /// Whether the results of `next_group` have been applied to its items.
    are_results_applied: bool,
    /// The last value read from `shared.submitted`.
    cached_submitted: u64,
    is_fd_in_use: Cell<bool>,
    /// Set once `stop` has succeeded or the drop has begun. The packets' memory may then be freed.
    has_stopped: bool,
    launcher: Arc<Launcher>,
    function: Function,
    item: PhantomData<T>,
}

impl<T: Item> Consumer<T> {
    pub(super) fn new(
        shared: Arc<SharedRing>,
        launcher: Arc<Launcher>,
        function: Function,
    ) -> Self {
        Self {
            shared,
            next_group: FIRST_GROUP,
            collected_count: 0,
            are_results_applied: false,
            cached_submitted: FIRST_GROUP,
            is_fd_in_use: Cell::new(false),
            has_stopped: false,
            launcher,
            function,
            item: PhantomData,
        }
    }

    /// Appends up to `max` processed packets to `burst`, and returns how many. Does not block.
    ///
    /// Chains are returned whole, so the count can be below `max` although more packets are ready.
    /// Only a chain of more than `max` segments is split across calls.
    ///
    /// After the ring has stopped or its kernel has crashed, unprocessed packets are returned with
    /// [`Verdict::Failed`]. Once the ring is empty, the call fails with
    /// [`Error::RingStopped`] or the cause of the crash.
    #[inline]
    pub fn collect(&mut self, burst: &mut Vec<T>, max: usize) -> Result<usize> {
        let max = max.min(self.shared.slot_count() * Packet::MAX_SEGMENTS);
        burst.reserve(max);
        // SAFETY: the spare capacity holds `max` packets, and `collect_array` initializes `count`.
        unsafe {
            let count = self.collect_array(burst.as_mut_ptr().add(burst.len()), max)?;
            burst.set_len(burst.len() + count);
            Ok(count)
        }
    }

    /// Like [`collect`](Self::collect), for a raw array such as a C caller's. The caller owns the
    /// packets that are written.
    ///
    /// # Safety
    /// `burst` is writable for `max` packets, and is aligned to at least 8 bytes.
    #[inline]
    pub unsafe fn collect_array(&mut self, burst: *mut T, max: usize) -> Result<usize> {
        self.function.device().check_process()?;
        let mut count = 0;
        while count < max {
            let Some(group_size) = self.poll_next_group() else {
                return if count == 0 {
                    self.handle_empty_poll()
                } else {
                    Ok(count)
                };
            };
            let mut copy_count = group_size - self.collected_count;
            let is_partial = copy_count > max - count;
            if is_partial {
                copy_count = self.count_whole_chains(max - count);
                if count + copy_count == 0 {
                    copy_count = max;
                }
            }
            // SAFETY: the consumer owns a completed group's items, and moves each out once.
            // `count + copy_count <= max`, so the destination is within `burst`.
            unsafe {
                let items = self.shared.items::<T::Raw>(self.next_group);
                let source = items.add(self.collected_count);
                ptr::copy_nonoverlapping(source, burst.add(count).cast(), copy_count);
            }
            count += copy_count;
            self.are_results_applied = is_partial;
            if is_partial {
                self.collected_count += copy_count;
                break;
            }
            (self.next_group, self.collected_count) = (self.next_group + 1, 0);
            let collected = &self.shared.collected;
            collected.store(self.next_group, Ordering::Release);
        }
        Ok(count)
    }

    /// How many of the next `max_count` items belong to chains that end among them. The next group
    /// must be ready, with more than `max_count` uncollected items.
    #[inline]
    fn count_whole_chains(&self, max_count: usize) -> usize {
        let items = self.shared.items::<T::Raw>(self.next_group);
        // SAFETY: the consumer owns a ready group, which has this many uncollected items.
        let items = unsafe { slice::from_raw_parts(items.add(self.collected_count), max_count) };
        let last = items.iter().rposition(|item| !item.is_continued());
        last.map_or(0, |index| index + 1)
    }

    /// If the next group is ready to collect, applies its results and returns its packet count.
    #[inline(always)]
    fn poll_next_group(&mut self) -> Option<usize> {
        let (shared, group) = (&*self.shared, self.next_group);
        if group == self.cached_submitted {
            self.cached_submitted = shared.submitted.load(Ordering::Acquire);
            if group == self.cached_submitted {
                return None;
            }
        }
        let GroupInfo {
            packet_count,
            is_packed,
        } = shared.group_info(group);
        if self.are_results_applied {
            return Some(packet_count);
        }
        let completion = match shared.poll_completion(group) {
            // The device may have completed the group just before the ring halted.
            None if shared.status.is_halted() => shared.poll_completion(group),
            None => {
                self.detect_backlog();
                return None;
            }
            completion => completion,
        }
        // This group's submit raced with `stop`, so its headers can no longer be copied back.
        .filter(|_| !(is_packed && self.has_stopped));
        let later_completion = shared.completion_word(group + PREFETCH_DISTANCE);
        prefetch(later_completion.as_ptr().cast());
        if is_packed {
            self.unpack_group(group);
        }
        if completion.is_some_and(Completion::is_all_forwarded) {
            shared.status.consumer.forwarded.add(packet_count);
        } else {
            self.apply_results(completion, packet_count);
        }
        Some(packet_count)
    }

    /// Tells the producer when the ring is at least 7/8 full, so that it packs more headers.
    #[inline]
    fn detect_backlog(&self) {
        let shared = &*self.shared;
        let in_flight = (shared.submitted.load(Ordering::Relaxed) - self.next_group) as usize;
        if in_flight >= shared.slot_count() - shared.slot_count() / 8
            && !shared.had_backlog.load(Ordering::Relaxed)
        {
            shared.had_backlog.store(true, Ordering::Relaxed);
        }
    }

    /// Copies a completed group's packed headers back into its packets, at most once.
    #[inline(never)]
    fn unpack_group(&self, group: u64) {
        let shared = &*self.shared;
        let mut info = shared.group_info(group);
        if info.is_packed && !self.has_stopped && shared.poll_completion(group).is_some() {
            let (count, header_bytes) = (info.packet_count, shared.config.header_bytes);
            lines(shared.packed_headers(group + 2), count * header_bytes).for_each(prefetch);
            // SAFETY: the consumer owns a completed group, whose items are unchanged since packing.
            unsafe {
                let items = slice::from_raw_parts(shared.items::<T::Raw>(group), count);
                unpack_headers(items, header_bytes, shared.packed_headers(group));
            }
            info.is_packed = false;
            shared.set_group_info(group, info);
        }
    }

    /// Writes each packet's verdict, bounds and word into the next group's items. If `completion`
    /// is `None`, all of them fail.
    #[inline(never)]
    fn apply_results(&self, completion: Option<Completion>, packet_count: usize) {
        let (shared, group) = (&*self.shared, self.next_group);
        // SAFETY: the consumer owns the items, because the group is complete or the ring has halted.
        let items =
            unsafe { slice::from_raw_parts_mut(shared.items::<T::Raw>(group), packet_count) };
        let frame_room = shared.config.frame_room.unwrap_or_default();
        let verdict_counts = match completion {
            Some(completion) if completion.has_results() => {
                let later = group + RESULT_PREFETCH_DISTANCE;
                lines(
                    shared.results(later).cast(),
                    packet_count * size_of::<PacketResult>(),
                )
                .for_each(prefetch);
                lines(shared.items::<T::Raw>(later).cast(), size_of_val(items))
                    .for_each(prefetch_for_write);
                let results = shared.results(group);
                set_verdicts(items, frame_room, |lane, packet| {
                    // SAFETY: the device wrote the group's results before its completion.
                    apply_result(unsafe { results.add(lane).read_volatile() }, packet)
                })
            }
            Some(completion) => set_verdicts(items, frame_room, |lane, _| {
                Verdict::from_code(completion.drop_mask() >> lane & 1)
            }),
            None => set_verdicts(items, frame_room, |_, _| Verdict::Failed),
        };
        let count_of = |verdict: Verdict| verdict_counts[verdict as usize].into();
        let counters = &shared.status.consumer;
        counters.forwarded.add(count_of(Verdict::Forward));
        counters.dropped.add(count_of(Verdict::Drop));
        counters.failed.add(count_of(Verdict::Failed));
    }

    /// Returns the result of a `collect` that found no packets.
    #[inline]
    fn handle_empty_poll(&self) -> Result<usize> {
        let status = &self.shared.status;
        if self.is_fd_in_use.get() {
            self.arm_notification();
        }
        match status.close_reason.get() {
            Some(error) if status.is_halted() && self.is_empty() => Err(error.clone()),
            _ => Ok(0),
        }
    }

    /// Asks the scheduler to signal the eventfd when there is something to collect.
    fn arm_notification(&self) {
        let status = &self.shared.status;
        if !status.is_notification_armed.load(Ordering::Acquire) {
            status.reset_eventfd();
            status.is_notification_armed.store(true, Ordering::Release);
            status.scheduler_thread.unpark();
            if status.is_halted.load(Ordering::SeqCst) {
                status.signal_eventfd();
            }
        }
    }

    /// Waits until [`collect`](Self::collect) would return packets or an error. Returns false if
    /// `timeout` expires, or as soon as the ring is both [abandoned](Self::is_abandoned) and empty.
    /// It busy-polls for 50 µs, then sleeps.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.function.device().check_process()?;
        let status = &self.shared.status;
        let start = Instant::now();
        let mut backoff = Backoff::new(timeout.min(SPIN_DURATION));
        while !(self.shared.has_completion() || status.is_halted()) {
            self.detect_backlog();
            if backoff.pause() {
                continue;
            }
            let Some(remaining) = timeout.checked_sub(start.elapsed()) else {
                return Ok(false);
            };
            self.arm_notification();
            // Checked after arming, which discards an earlier notification.
            if self.shared.is_at_end_of_stream() {
                return Ok(status.is_halted());
            }
            let mut fds = [PollFd::new(status.eventfd.as_fd(), PollFlags::POLLIN)];
            match ppoll(&mut fds, Some(remaining.min(MAX_POLL_TIMEOUT).into()), None) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(Error::system("ppoll")(error)),
            }
        }
        Ok(true)
    }

    /// Whether every packet submitted so far has been collected.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next_group == self.shared.submitted.load(Ordering::Acquire)
    }

    /// Whether the [`Producer`](super::Producer) has been dropped. Its packets can still be
    /// collected. If this returns true and then [`is_empty`](Self::is_empty) does, no more will
    /// arrive, and the file descriptor is signaled once.
    pub fn is_abandoned(&self) -> bool {
        let status = &self.shared.status;
        status.is_producer_dropped.load(Ordering::Acquire)
    }

    /// Rejects further submits, and waits until the device no longer accesses the packets in the
    /// ring. They can then be collected. Those that it did not process have [`Verdict::Failed`].
    ///
    /// A concurrent submit on another thread may still succeed, and reads its packets until it
    /// returns. Collect once more after it has returned.
    ///
    /// [`Error::TimedOut`] means that the packet function has not returned. The ring then keeps its
    /// packets until the function returns, even if the ring is dropped.
    pub fn stop(&mut self, timeout: Duration) -> Result<()> {
        self.function.device().check_process()?;
        let status = &self.shared.status;
        if status.close_reason.set(Error::RingStopped).is_ok() {
            self.launcher.preempt();
        }
        let mut backoff = Backoff::new(timeout);
        while !status.is_halted() {
            if !backoff.pause() {
                return Err(Error::TimedOut("the packet function to return".into()));
            }
        }
        // The caller may free the packets' memory before it collects them.
        for group in self.shared.groups_in_flight() {
            self.unpack_group(group);
        }
        self.has_stopped = true;
        Ok(())
    }

    /// A handle to the ring's counters.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.shared.status.clone())
    }
}

/// Gives each chain the verdict that `update` returns for its first segment. Returns the number of
/// items with each verdict.
#[inline(always)]
fn set_verdicts<R: RawItem>(
    items: &mut [R],
    frame_room: Room,
    update: impl Fn(usize, &mut Packet) -> Verdict,
) -> [u8; 4] {
    // One byte for each verdict, so that the counts stay in a register.
    let (mut counts, mut verdict, mut is_continuation) = (0_u32, Verdict::Forward, false);
    for (lane, item) in items.iter_mut().enumerate() {
        item.modify(frame_room, |packet| {
            if !is_continuation {
                verdict = update(lane, packet);
            }
            packet.set_verdict(verdict);
            is_continuation = packet.is_continued();
        });
        counts += 1 << (8 * verdict as u32);
    }
    counts.to_le_bytes()
}

/// The device is not trusted: bounds outside the packet's buffer fail the packet.
#[inline(always)]
fn apply_result(result: PacketResult, packet: &mut Packet) -> Verdict {
    packet.set_word(result.word);
    let (offset, len) = (result.offset as isize, result.len as usize);
    let is_unchanged = offset == 0 && len == packet.len();
    if is_unchanged || (len <= Packet::MAX_LEN && packet.try_set_bounds(offset, len)) {
        Verdict::from_code(result.verdict)
    } else {
        Verdict::Failed
    }
}

impl<T: Item> AsFd for Consumer<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        if !self.is_fd_in_use.replace(true) && self.function.device().process().is_current() {
            self.arm_notification();
        }
        self.shared.status.eventfd.as_fd()
    }
}

impl<T: Item> Drop for Consumer<T> {
    fn drop(&mut self) {
        self.has_stopped = true;
        let partial_count = &self.shared.partially_collected_count;
        partial_count.store(self.collected_count, Ordering::Relaxed);
        // If `stop` was called, the caller has already waited for its chosen timeout.
        let timeout = match self.shared.status.close_reason.get() {
            Some(_) => Duration::ZERO,
            None => DROP_TIMEOUT,
        };
        if let Err(error @ Error::TimedOut(_)) = self.stop(timeout) {
            tracing::warn!(%error, "a dropped ring keeps its packets until its kernel exits");
        }
    }
}

impl<T: Item> std::fmt::Debug for Consumer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Consumer")
            .field(&self.monitor().stats())
            .finish()
    }
}
