//! The packet function that copies each payload to the array index of its sequence number.

use core::sync::atomic::Ordering::Relaxed;

use super::{GatherView, Generation, Refusal, run_on_first_lane, store_release_u32};
use crate::functions::warp_reader::WarpReader;
use crate::ring::Word;
use crate::warp::{self, LANES};
use crate::{Packet, Verdict, arch};

/// Copies the packet's payload to the index that its sequence field selects.
///
/// # Safety
/// The packet's state is null, or points to an initialised [`GatherState`](super::GatherState).
#[inline(always)]
pub unsafe fn gather(packet: &mut Packet) -> Verdict {
    if packet.state.is_null() {
        return Verdict::Failed;
    }
    // SAFETY: a non-null state points to a `GatherState`, as `# Safety` requires.
    let view = unsafe { GatherView::from_address(packet.state) };
    let (field, payload_offset) = (view.params.sequence, view.params.payload_offset);
    // Headers before both the sequence field and the payload are not transferred over PCIe.
    let skipped = field.offset.min(payload_offset).min(packet.len);
    let rest = Packet {
        data: packet.data.wrapping_add(skipped as usize),
        len: packet.len - skipped,
        ..*packet
    };
    // SAFETY: `rest` lies within the packet, and the reader is dropped before this call returns.
    let reader = unsafe { WarpReader::from_packet(&rest) };
    let range = view.sequence_range(warp::lane()).get();
    let start = field.offset - skipped;
    let end = start + u32::from(field.width);
    let result = if reader.len() < end {
        Err(Refusal::Short)
    } else {
        let bytes = (start..end).rfold(0, |bytes, offset| {
            bytes << 8 | u64::from(reader.read_u8(offset))
        });
        store_payload(
            view,
            &reader,
            payload_offset - skipped,
            field.convert(bytes),
            range,
        )
    };
    report_result(view, packet, result)
}

/// Like [`gather`], but the sequence number is the result word that `function` sets. `function` may
/// move the packet's bounds to locate the payload; `packet` keeps its original bounds.
///
/// # Safety
/// The packet's state is null, or points to an initialised [`GatherState`](super::GatherState).
#[inline(always)]
pub unsafe fn gather_by(packet: &mut Packet, function: impl Fn(&mut Packet) -> u32) -> Verdict {
    if packet.state.is_null() {
        return Verdict::Failed;
    }
    // SAFETY: a non-null state points to a `GatherState`, as `# Safety` requires.
    let view = unsafe { GatherView::from_address(packet.state) };
    let mut user_packet = Packet {
        state: view.params.user_state as *mut u8,
        ..*packet
    };
    let is_caller = warp::lane() == 0 || view.params.is_warp_function != 0;
    let code = if is_caller {
        function(&mut user_packet)
    } else {
        0
    };
    warp::sync();
    let (data, len) = (
        warp::broadcast_u64(user_packet.data as u64, 0),
        warp::broadcast(user_packet.len, 0),
    );
    let sequence = warp::broadcast(user_packet.word, 0);
    let start = data.wrapping_sub(packet.data as u64 - u64::from(packet.headroom));
    let buffer_size = u64::from(packet.headroom) + u64::from(packet.capacity);
    match Verdict::from_code(warp::broadcast(code, 0)) {
        Verdict::Forward if start <= buffer_size && u64::from(len) <= buffer_size - start => {}
        Verdict::Drop => {
            packet.set_result(0);
            return Verdict::Drop;
        }
        _ => return Verdict::Failed,
    }
    user_packet = Packet {
        data: data as *mut u8,
        len,
        ..*packet
    };
    // SAFETY: the bounds lie within the packet's buffer, as checked above, and the reader is dropped
    // before this call returns.
    let reader = unsafe { WarpReader::from_packet(&user_packet) };
    let range = view.sequence_range(warp::lane()).get();
    let result = store_payload(
        view,
        &reader,
        view.params.payload_offset,
        sequence.into(),
        range,
    );
    report_result(view, packet, result)
}

#[inline(always)]
fn report_result(view: GatherView, packet: &mut Packet, result: Result<(), Refusal>) -> Verdict {
    let Err(rejection) = result else {
        return Verdict::Forward;
    };
    if warp::lane() == 0 {
        view.counters.rejected[rejection as usize - 1].add(1);
    }
    packet.set_result(rejection as u32);
    Verdict::Drop
}

#[derive(Clone, Copy)]
struct SlotPosition {
    array: u32,
    generation: Generation,
    index: u32,
}

/// Copies the payload at offset `start` into its slot. `range` is the sequence range of the array
/// whose index is this lane's, loaded while the packet's loads were in flight.
#[inline(always)]
fn store_payload(
    view: GatherView,
    reader: &WarpReader,
    start: u32,
    sequence: u64,
    range: Option<(Generation, u64)>,
) -> Result<(), Refusal> {
    let payload = start..start + view.params.payload_size;
    if reader.len() < payload.end {
        return Err(Refusal::Short);
    }
    let SlotPosition {
        array,
        generation,
        index,
    } = match find_slot(view, sequence, 0, range) {
        Some(position) => position,
        None => find_or_open_slot(view, sequence)?,
    };
    let slot = view.slot(array, index);
    let previous = run_on_first_lane(|| {
        let claim = slot.compare_exchange(
            generation.0,
            generation.0 | Generation::CLAIMED,
            Relaxed,
            Relaxed,
        );
        claim.unwrap_or_else(|previous| previous)
    });
    if previous != generation.0 {
        let is_open = previous & !3 == generation.0;
        return Err(if is_open {
            Refusal::Duplicate
        } else {
            Refusal::Late
        });
    }
    // SAFETY: claiming the slot gave this warp exclusive access to its `payload_size` bytes.
    unsafe { reader.copy(payload, view.payload(array, index)) };
    warp::sync();
    if warp::lane() == 0 {
        // Incremented before the slot is marked written, so that it counts in this generation.
        view.array(array).claimed.fetch_add(1, Relaxed);
        store_release_u32(slot, generation.0 | Generation::WRITTEN);
    }
    Ok(())
}

#[inline(always)]
fn find_or_open_slot(view: GatherView, sequence: u64) -> Result<SlotPosition, Refusal> {
    let mut attempt_count = 0_u32;
    loop {
        let version = view.window.version.acquire();
        warp::sync();
        for first in (0..view.params.depth).step_by(LANES as usize) {
            let range = view.sequence_range(first + warp::lane()).get();
            if let Some(position) = find_slot(view, sequence, first, range) {
                return Ok(position);
            }
        }
        let rejection = run_on_first_lane(|| {
            view.admit(sequence, version)
                .map_or(0, |reason| reason as u32)
        });
        if let Some(&rejection) = Refusal::ALL
            .iter()
            .find(|&&reason| reason as u32 == rejection)
        {
            return Err(rejection);
        }
        attempt_count = attempt_count.saturating_add(1);
        arch::pause(attempt_count);
    }
}

/// Finds the open array that contains `sequence`. Lane `i` passes the range of array `first_array + i`.
#[inline(always)]
fn find_slot(
    view: GatherView,
    sequence: u64,
    first_array: u32,
    range: Option<(Generation, u64)>,
) -> Option<SlotPosition> {
    let (generation, index) = range.map_or((Generation(0), u64::MAX), |(generation, first)| {
        (generation, view.distance(first, sequence))
    });
    let matches = arch::ballot(index < view.params.packets.into());
    let lane = (matches != 0).then(|| matches.trailing_zeros())?;
    Some(SlotPosition {
        array: first_array + lane,
        generation: Generation(warp::broadcast(generation.0, lane)),
        index: warp::broadcast(index as u32, lane),
    })
}
