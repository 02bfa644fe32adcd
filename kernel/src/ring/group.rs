//! Runs the packet function on one group, and writes its results and completion.

use core::mem::offset_of;
use core::ptr;

use super::serve::get_word;
use super::staging::StagedPackets;
use super::*;
use crate::arch::{self, Lanes};
use crate::{Packet, Verdict};

/// A [`RingEntry`] with one word in each lane. It loads in one PCIe round trip, and takes two
/// registers where a copy in every lane would take thirty.
pub(super) struct RingView(Lanes<u64>);

impl RingView {
    #[inline(always)]
    pub fn load(entry: &RingEntry) -> Self {
        const WORD_COUNT: usize = size_of::<RingEntry>() / 8;
        const { assert!(WORD_COUNT <= GROUP_SIZE) };
        let words = ptr::from_ref(entry).cast::<u64>();
        // SAFETY: a `RingEntry` consists of `WORD_COUNT` `u64` fields and has no padding.
        Self(Lanes::new(|lane| unsafe {
            words.add(lane as usize % WORD_COUNT).read()
        }))
    }

    /// Returns the field at byte `offset`. All lanes call this together.
    #[inline(always)]
    pub fn get(&self, offset: usize) -> u64 {
        self.0.get(offset as u32 / 8)
    }

    #[inline(always)]
    pub fn get_queue(&self, offset: usize) -> Queue {
        Queue {
            slots: self.get(offset + offset_of!(Queue, slots)),
            slot_count: self.get(offset + offset_of!(Queue, slot_count)),
            control: self.get(offset + offset_of!(Queue, control)),
        }
    }

    /// Returns the group's position in the ring's arrays.
    #[inline(always)]
    fn get_index(&self, header: GroupHeader) -> usize {
        (header.group_number() & (self.get(offset_of!(RingEntry, main.slot_count)) - 1)) as usize
    }

    #[inline(always)]
    fn get_extended_descriptors(&self, header: GroupHeader) -> *const ExtendedDescriptor {
        (self.get(offset_of!(RingEntry, extended_descriptors)) as *const ExtendedDescriptor)
            .wrapping_add(self.get_index(header) * GROUP_SIZE)
    }
}

/// # Safety
/// This warp has acquired the group, and the addresses in `ring` are valid. If the ring stages its
/// packets, the warp owns [`SCRATCH_BYTES_PER_WARP`] bytes at `scratch`.
#[inline(always)]
pub(super) unsafe fn serve_group(
    ring: &RingView,
    scratch: u64,
    header: GroupHeader,
    descriptors: &Lanes<Descriptor>,
    is_warp_per_packet: bool,
    function: impl Fn(&mut Packet) -> u32,
) {
    // Each lane acquired only its own descriptor, and may go on to read any packet.
    arch::sync_warp();
    let extended = ring.get_extended_descriptors(header);
    let descriptors = descriptors.map(|lane, descriptor| {
        if header.is_extended() && lane < header.packet_count() {
            // SAFETY: the host wrote this 32-byte-aligned descriptor before publishing the group.
            unsafe { load_extended_descriptor(extended.add(lane as usize)) }
        } else {
            descriptor.to_extended(header)
        }
    });
    let heads =
        header.lane_mask() & !(descriptors.ballot(|descriptor| descriptor.is_continued()) << 1);

    let mut results = descriptors.map(|_, descriptor| make_unchanged_result(descriptor));
    let mut pending = header.lane_mask();
    while pending != 0 {
        let config = StagingConfig(ring.get(offset_of!(RingEntry, staging)));
        let header_bytes = ring.get(offset_of!(RingEntry, header_bytes)) as u32;
        let get_visible = |descriptor| get_visible_part(descriptor, header_bytes);
        let mut segments = ring.get_extended_descriptors(header);
        let (mut staged, mut lanes) = (None, pending);
        let mut located = descriptors.map(|_, descriptor| descriptor);
        if config.is_enabled() {
            // SAFETY: the warp owns the group's packets and `scratch`, as `# Safety` requires.
            let (packets, staged_lanes, addresses) = unsafe {
                StagedPackets::stage(config, scratch, &descriptors, get_visible, pending, heads)
            };
            located = descriptors.map(|lane, descriptor| ExtendedDescriptor {
                address: addresses.get_own(lane),
                ..descriptor
            });
            if heads != header.lane_mask() {
                let array = packets.get_descriptor_array();
                // SAFETY: the array has one element for each lane.
                located
                    .map(|lane, descriptor| unsafe { array.add(lane as usize).write(descriptor) });
                arch::sync_warp();
                segments = array;
            }
            (staged, lanes) = (Some(packets), staged_lanes);
        }

        let state = ring.get(offset_of!(RingEntry, state));
        let run_packet = |lane: u32, descriptor: ExtendedDescriptor| {
            call_function(
                &function,
                state,
                header_bytes,
                descriptor,
                segments.wrapping_add(lane as usize),
            )
        };
        results = match is_warp_per_packet {
            #[cfg(target_arch = "nvptx64")]
            true => Lanes(run_warp_per_packet(
                heads & lanes,
                located.0,
                results.0,
                run_packet,
            )),
            _ => located.map(|lane, descriptor| match (heads & lanes) >> lane & 1 {
                0 => results.get_own(lane),
                _ => run_packet(lane, descriptor),
            }),
        };
        if let Some(staged) = staged {
            // SAFETY: the group is not complete, so the warp still owns its packets.
            unsafe { staged.write_back() };
        }
        pending &= !lanes;
    }
    let served = descriptors.map(|lane, descriptor| (descriptor, results.get_own(lane)));
    let index = ring.get_index(header);

    // Headers packed after the low-latency slot are in device memory, where each CPU read takes a
    // microsecond. Copy them to host memory.
    arch::sync_warp();
    let size = ring.get(offset_of!(RingEntry, header_bytes));
    let inline_headers = ring.get(offset_of!(RingEntry, low_latency.slots)) + 8 * SLOT_WORDS as u64;
    let packed_headers = ring.get(offset_of!(RingEntry, packed_headers));
    served.map(|lane, (descriptor, _)| {
        if lane < header.packet_count()
            && descriptor.address == inline_headers + u64::from(lane) * size
        {
            let destination =
                packed_headers + ((index * GROUP_SIZE) as u64 + u64::from(lane)) * size;
            // SAFETY: both ranges are 16-byte aligned, and the device owns them until it completes
            // the group.
            unsafe { copy_header(descriptor.address, destination, size) };
        }
    });

    let has_results = served.ballot(|(descriptor, result)| {
        result.offset != 0
            || result.len != descriptor.len
            || result.word != descriptor.word
            || result.verdict > Verdict::Drop as u32
    }) != 0;
    if has_results {
        let results = ring.get(offset_of!(RingEntry, results)) as *mut PacketResult;
        served.map(|lane, (_, result)| {
            if lane < header.packet_count() {
                // SAFETY: the device owns the group's results until it completes the group.
                unsafe {
                    results
                        .add(index * GROUP_SIZE + lane as usize)
                        .write(result)
                };
            }
        });
    }
    let drop_mask = served.ballot(|(_, result)| result.verdict == Verdict::Drop as u32);
    complete_group(
        // SAFETY: `index` is below `slot_count`, the number of completions.
        unsafe {
            get_word(
                ring.get(offset_of!(RingEntry, completions)),
                (index * COMPLETION_WORDS) as u64,
            )
        },
        Completion::new(header.group_number(), drop_mask, has_results),
    );
}

/// Loads a descriptor with two 16-byte loads. The compiler would emit one load for each field.
///
/// # Safety
/// `descriptor` is readable and 16-byte aligned.
#[inline(always)]
unsafe fn load_extended_descriptor(descriptor: *const ExtendedDescriptor) -> ExtendedDescriptor {
    // SAFETY: both halves are readable and aligned, and any 32 bytes are a valid descriptor.
    unsafe {
        core::mem::transmute(
            [0, 1].map(|half| arch::load_u128(descriptor.cast::<u128>().add(half))),
        )
    }
}

/// # Safety
/// `source` is readable and `destination` is writable for `size` bytes. All three are multiples
/// of 16.
#[inline(always)]
unsafe fn copy_header(source: u64, destination: u64, size: u64) {
    for offset in (0..size).step_by(size_of::<u128>()) {
        // SAFETY: `offset + 16 <= size`, and both addresses are 16-byte aligned.
        unsafe {
            ((destination + offset) as *mut u128).write(((source + offset) as *const u128).read())
        };
    }
}

/// Applies `header_bytes`. The function gets the same view whether or not the host packed the header.
#[inline(always)]
fn get_visible_part(descriptor: ExtendedDescriptor, header_bytes: u32) -> ExtendedDescriptor {
    match header_bytes {
        0 => descriptor,
        max_len => ExtendedDescriptor {
            len: descriptor.len.min(max_len),
            capacity: descriptor.len.min(max_len),
            headroom: 0,
            flags: if descriptor.len < max_len {
                descriptor.flags
            } else {
                0
            },
            ..descriptor
        },
    }
}

/// Calls `function` on one packet. `location` is the address of `descriptor` in the ring.
#[inline(always)]
fn call_function(
    function: impl Fn(&mut Packet) -> u32,
    state: u64,
    header_bytes: u32,
    descriptor: ExtendedDescriptor,
    location: *const ExtendedDescriptor,
) -> PacketResult {
    let visible = get_visible_part(descriptor, header_bytes);
    let mut packet = Packet {
        data: visible.address as *mut u8,
        state: state as *mut u8,
        next: visible.next(location),
        len: visible.len,
        // Keeps `headroom + capacity` within 32 bits, and the result's offset within 31.
        capacity: visible.capacity.min(i32::MAX as u32),
        headroom: visible.headroom.into(),
        word: visible.word,
        call: core::marker::PhantomData,
    };
    let verdict = function(&mut packet);
    let result = PacketResult {
        offset: (packet.data as u64).wrapping_sub(visible.address) as i32,
        len: packet.len,
        word: packet.word,
        verdict,
    };
    if header_bytes == 0 {
        return result;
    }
    let has_changed_bounds = (result.offset, result.len) != (0, visible.len);
    PacketResult {
        word: result.word,
        verdict: if has_changed_bounds {
            Verdict::Failed as u32
        } else {
            verdict
        },
        ..make_unchanged_result(descriptor)
    }
}

#[inline(always)]
fn make_unchanged_result(descriptor: ExtendedDescriptor) -> PacketResult {
    PacketResult {
        offset: 0,
        len: descriptor.len,
        word: descriptor.word,
        verdict: Verdict::Forward as u32,
    }
}

/// Runs each packet in `pending_mask` on all lanes. Returns the result of this lane's packet.
#[cfg(target_arch = "nvptx64")]
#[inline(always)]
fn run_warp_per_packet(
    mut pending_mask: u32,
    lane_descriptor: ExtendedDescriptor,
    mut lane_result: PacketResult,
    run_packet: impl Fn(u32, ExtendedDescriptor) -> PacketResult,
) -> PacketResult {
    use crate::warp;

    while pending_mask != 0 {
        let lane = pending_mask.trailing_zeros();
        pending_mask &= pending_mask - 1;
        let descriptor = ExtendedDescriptor {
            address: warp::broadcast_u64(lane_descriptor.address, lane),
            len: warp::broadcast(lane_descriptor.len, lane),
            capacity: warp::broadcast(lane_descriptor.capacity, lane),
            headroom: warp::broadcast(lane_descriptor.headroom.into(), lane) as u16,
            flags: warp::broadcast(lane_descriptor.flags.into(), lane) as u8,
            word: warp::broadcast(lane_descriptor.word, lane),
            ..lane_descriptor
        };
        let result = run_packet(lane, descriptor);
        let result = PacketResult {
            offset: warp::broadcast(result.offset as u32, 0) as i32,
            len: warp::broadcast(result.len, 0),
            word: warp::broadcast(result.word, 0),
            verdict: warp::broadcast(result.verdict, 0),
        };
        if lane == warp::lane() {
            lane_result = result;
        }
    }
    lane_result
}
