//! Header packing: copies a group's headers into a contiguous buffer in the ring, and back.
//!
//! A header in its packet costs the device one PCIe read and one write. When packed, eight 16-byte
//! headers share those transactions. Packing costs the CPU a cache miss for each packet, so it packs
//! only while the device has a backlog, and for a single burst, whose headers are then written to
//! device memory with its descriptors.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::item::RawItem;

/// Headers are copied in units of this many bytes.
pub(super) const COPY_UNIT: usize = size_of::<__m128i>();

/// Decides which groups to pack: the fraction rises while the device has a backlog, and falls
/// otherwise.
#[derive(Default)]
pub(super) struct PackingController {
    /// The number of groups to pack out of every [`Self::SHARE_SCALE`].
    share: u32,
    /// Accumulates `share`, which spreads the packed groups evenly.
    credit: u32,
    group_count: u64,
}

impl PackingController {
    const SHARE_SCALE: u32 = 1024;
    /// The number of groups between adjustments. A change takes one generation to have an effect.
    const ADJUSTMENT_INTERVAL: u64 = 256;

    /// Whether to pack the next group. `had_backlog` reports on the time since it was last called.
    #[inline(always)]
    pub fn should_pack(&mut self, had_backlog: impl FnOnce() -> bool) -> bool {
        self.group_count += 1;
        if self.group_count.is_multiple_of(Self::ADJUSTMENT_INTERVAL) {
            // Rises faster than it falls, because a backlog can go undetected for a generation.
            self.share = match had_backlog() {
                true => (self.share + 2 + self.share / 16).min(Self::SHARE_SCALE),
                false => self.share.saturating_sub(1 + self.share / 64),
            };
        }
        self.credit = self.credit % Self::SHARE_SCALE + self.share;
        self.credit >= Self::SHARE_SCALE
    }
}

/// Copies the first `size` bytes of each item to `packed`. Returns false, and copies nothing, if
/// any item is shorter.
///
/// # Safety
/// `items` is a compact group in host memory that the caller owns. `packed` is writable for
/// `items.len() * size` bytes, and `size` is a multiple of [`COPY_UNIT`].
#[inline]
pub(super) unsafe fn pack_headers<R: RawItem>(items: &[R], size: usize, packed: *mut u8) -> bool {
    let mut has_short_item = false;
    for descriptor in items.iter().map(R::descriptor) {
        has_short_item |= (descriptor.length() as usize) < size;
        // SAFETY: a prefetch never faults. It targets L2, which supports more outstanding misses
        // than L1.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(descriptor.address() as *const i8) };
    }
    if !has_short_item {
        // SAFETY: every item has `size` readable bytes, and `packed` is writable for all of them.
        for_each_unit(items, size, packed, |original, copy| unsafe {
            copy.write_unaligned(original.read_unaligned())
        });
    }
    !has_short_item
}

/// Copies packed headers back. Unchanged units are not written, because the memory may be read-only.
///
/// # Safety
/// [`pack_headers`] succeeded with these arguments, and the device has completed the group.
#[inline]
pub(super) unsafe fn unpack_headers<R: RawItem>(items: &[R], size: usize, packed: *mut u8) {
    // SAFETY: both ranges were valid for packing, and the device no longer accesses them.
    for_each_unit(items, size, packed, |original, copy| unsafe {
        let bytes = copy.read_unaligned();
        if _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, original.read_unaligned())) != 0xffff {
            original.write_unaligned(bytes);
        }
    });
}

#[inline(always)]
fn for_each_unit<R: RawItem>(
    items: &[R],
    size: usize,
    packed: *mut u8,
    visit: impl Fn(*mut __m128i, *mut __m128i),
) {
    // In address order, so that write-combining buffers fill whole cache lines.
    let visit_units = |units: usize| {
        for (index, item) in items.iter().enumerate() {
            let original = item.descriptor().address() as *mut __m128i;
            let copy = packed.cast::<__m128i>().wrapping_add(index * units);
            (0..units).for_each(|unit| visit(original.wrapping_add(unit), copy.wrapping_add(unit)));
        }
    };
    match size / COPY_UNIT {
        // The same code, specialized to have no inner loop.
        1 => visit_units(1),
        units => visit_units(units),
    }
}

#[cfg(test)]
mod tests {
    use super::PackingController;

    /// Returns the steady-state packed fraction, if the device has a backlog below `required`.
    fn run_to_steady_state(controller: &mut PackingController, required: f64) -> f64 {
        let mut share = 0.0;
        for _ in 0..2000 {
            let packed = (0..PackingController::ADJUSTMENT_INTERVAL)
                .filter(|_| controller.should_pack(|| share < required));
            share = packed.count() as f64 / PackingController::ADJUSTMENT_INTERVAL as f64;
        }
        share
    }

    #[test]
    fn packed_fraction_converges_to_what_the_device_needs() {
        let mut controller = PackingController::default();
        for required in [0.0, 0.08, 1.0, 0.7, 0.3, 0.0] {
            let share = run_to_steady_state(&mut controller, required);
            assert!(
                (share - required).abs() <= required / 10.0,
                "{share} for {required}"
            );
        }
    }
}
