//! The four steps of a hand-off, which contain all of the ring's memory ordering. They are generic
//! over the atomic type so that loom checks the production code.

use super::{Completion, Descriptor, GroupHeader, Phase};
use crate::arch::{self, Lanes};

/// A 64-bit atomic that the host and the device share. All orderings have system scope.
pub trait Word {
    /// A relaxed load.
    fn read(&self) -> u64;
    /// An acquire load.
    fn acquire(&self) -> u64;
    /// A relaxed store.
    fn write(&self, value: u64);
    /// Orders all earlier accesses before later stores.
    fn release_fence();
}

/// Host: transfers a group, including its packet data, to the device. `previous_count` is the
/// number of descriptors that `slot` held in the previous generation.
#[inline(always)]
pub fn publish_group<W: Word>(
    slot: &[W],
    phase: Phase,
    header: GroupHeader,
    descriptors: impl Iterator<Item = Descriptor>,
    previous_count: usize,
) {
    let Some((header_word, words)) = slot.split_last() else {
        return;
    };
    // A stale descriptor would have the current phase bits again in the next generation.
    for word in words
        .iter()
        .take(previous_count)
        .skip(header.packet_count() as usize)
    {
        word.write(0);
    }
    W::release_fence();
    header_word.write(phase.0 | header.0);
    for (word, descriptor) in words.iter().zip(descriptors) {
        word.write(phase.0 | descriptor.0);
    }
}

/// Device: returns the group in `slot` if all of it is visible. Every word has phase bits, so all
/// words are loaded concurrently and in any order.
#[inline(always)]
pub fn poll_slot<W: Word>(slot: &[W], phase: Phase) -> Option<(GroupHeader, Lanes<Descriptor>)> {
    let (header, descriptors) = slot.split_last()?;
    let header = header.read();
    // The GPU overlaps the two loads. On the CPU, loading the descriptors early would only contend
    // for the producer's cache lines.
    if arch::WARP_THREADS == 1 && !phase.matches_both(header, header) {
        return None;
    }
    let descriptors =
        Lanes::new(|lane| Descriptor(descriptors.get(lane as usize).map_or(0, W::acquire)));
    let valid_mask = descriptors.ballot(|descriptor| phase.matches_both(header, descriptor.0));
    let header = GroupHeader(header);
    (arch::ballot(header.lane_mask() & !valid_mask != 0) == 0).then_some((header, descriptors))
}

/// Device: returns a group to the host, ordered after every lane's earlier accesses.
#[inline(always)]
pub fn complete_group<W: Word>(word: &W, completion: Completion) {
    arch::sync_warp();
    if arch::lane() == 0 {
        W::release_fence();
        word.write(completion.0);
    }
}

/// Host: returns the completion of group `group_number` if the device has written it.
#[inline(always)]
pub fn poll_completion<W: Word>(word: &W, group_number: u64) -> Option<Completion> {
    Some(Completion(word.acquire())).filter(|completion| completion.matches_group(group_number))
}
