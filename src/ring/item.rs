//! The item types that a ring can carry, and their vectorized validation.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::ManuallyDrop;
use std::ptr;

use gpudev_kernel::ring::{Descriptor, ExtendedDescriptor};

use crate::packet::{Frame, Packet, Room};

/// An item type that a ring can carry: a [`Packet`] or a [`Frame`].
pub trait Item: Sealed + Send + 'static {}

impl Item for Packet {}
impl Item for Frame {}

pub trait Sealed {
    /// A type with the same layout that owns nothing and needs only 8-byte alignment.
    type Raw: RawItem;
}

impl Sealed for Packet {
    type Raw = ExtendedDescriptor;
}

impl Sealed for Frame {
    type Raw = Self;
}

/// An item as it is stored in a ring.
pub trait RawItem: Copy {
    fn to_extended(self, room: Room) -> ExtendedDescriptor;

    fn from_extended(descriptor: ExtendedDescriptor) -> Self;

    #[inline]
    fn is_continued(self) -> bool {
        self.to_extended(Room::default()).flags & Packet::CONTINUED != 0
    }

    fn without_verdict(&self) -> Self;

    /// Calls `update` on the item as a packet, which is not dropped afterwards.
    #[inline(always)]
    fn modify(&mut self, room: Room, update: impl FnOnce(&mut Packet)) {
        let mut packet = ManuallyDrop::new(Packet(self.to_extended(room)));
        update(&mut packet);
        *self = Self::from_extended(packet.0);
    }

    /// The 8-byte descriptor. Valid only for an item of a compact group.
    fn descriptor(&self) -> Descriptor;

    /// Copies `items` to `destination`, and returns whether each field of each item, except the
    /// cookie, is between those of `min` and `max`. The bounds differ only in address and length.
    ///
    /// # Safety
    /// `destination` is writable for `items.len()` items and 32-byte aligned. The CPU has AVX2.
    unsafe fn copy_and_compare(
        items: &[Self],
        destination: *mut Self,
        min: &ExtendedDescriptor,
        max: &ExtendedDescriptor,
    ) -> bool;
}

impl RawItem for ExtendedDescriptor {
    #[inline(always)]
    fn to_extended(self, _: Room) -> ExtendedDescriptor {
        self
    }

    #[inline(always)]
    fn from_extended(descriptor: ExtendedDescriptor) -> Self {
        descriptor
    }

    #[inline(always)]
    fn descriptor(&self) -> Descriptor {
        Descriptor::new(self.address, self.len)
    }

    #[inline(always)]
    fn without_verdict(&self) -> Self {
        // Masking whole vectors takes six instructions, where a copy by field would take sixteen.
        // SAFETY: a descriptor is 32 bytes of integers with no padding, and x86-64 has SSE2.
        unsafe {
            let [low, high] = std::mem::transmute::<Self, [__m128i; 2]>(*self);
            std::mem::transmute([low, _mm_andnot_si128(_mm_cvtsi32_si128(0xff << 24), high)])
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_and_compare(
        items: &[Self],
        destination: *mut Self,
        min: &ExtendedDescriptor,
        max: &ExtendedDescriptor,
    ) -> bool {
        // SAFETY: a descriptor is 32 readable bytes, and the load may be unaligned.
        let load = |descriptor: &ExtendedDescriptor| unsafe {
            _mm256_loadu_si256(ptr::from_ref(descriptor).cast())
        };
        let (min, max, mut sign_bits) = (load(min), load(max), _mm256_setzero_si256());
        for (index, words) in items.iter().map(load).enumerate() {
            // SAFETY: `index < items.len()`, so the store is in bounds and aligned.
            unsafe { store_vector(destination.add(index), words) };
            // A word outside its bounds makes one of the two differences negative.
            sign_bits = _mm256_or_si256(
                sign_bits,
                _mm256_or_si256(_mm256_sub_epi64(words, min), _mm256_sub_epi64(max, words)),
            );
        }
        // The last word is the cookie.
        _mm256_movemask_pd(_mm256_castsi256_pd(sign_bits)) & 0b0111 == 0
    }
}

impl RawItem for Frame {
    #[inline(always)]
    fn to_extended(self, room: Room) -> ExtendedDescriptor {
        self.to_extended(room)
    }

    #[inline(always)]
    fn from_extended(descriptor: ExtendedDescriptor) -> Self {
        Self(descriptor.descriptor().0 | u64::from(descriptor.verdict) << Self::VERDICT_SHIFT)
    }

    #[inline(always)]
    fn descriptor(&self) -> Descriptor {
        Descriptor(self.0)
    }

    #[inline(always)]
    fn without_verdict(&self) -> Self {
        Self(self.0 & !(u64::MAX << Self::VERDICT_SHIFT))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_and_compare(
        items: &[Self],
        destination: *mut Self,
        min: &ExtendedDescriptor,
        max: &ExtendedDescriptor,
    ) -> bool {
        // The address wraps in its 48 bits, so one below `min` gives an offset above `span`.
        let [mask, min, span] = [
            Descriptor::MAX_ADDRESS,
            min.address,
            max.address.wrapping_sub(min.address),
        ]
        .map(|word| _mm256_set1_epi64x(word as i64));
        let (mut sign_bits, mut max_lengths) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        let mut compare = |frames| {
            let offsets = _mm256_and_si256(_mm256_sub_epi64(frames, min), mask);
            sign_bits = _mm256_or_si256(sign_bits, _mm256_sub_epi64(span, offsets));
            max_lengths = _mm256_max_epu16(max_lengths, frames);
        };
        let (chunks, remainder) = items.as_chunks::<4>();
        // SAFETY: four frames are 32 bytes, and `destination` is aligned and holds all of `items`.
        unsafe {
            for (index, chunk) in chunks.iter().enumerate() {
                let frames = _mm256_loadu_si256(chunk.as_ptr().cast());
                store_vector(destination.add(4 * index), frames);
                compare(frames);
            }
            for (index, &frame) in (4 * chunks.len()..).zip(remainder) {
                destination.add(index).write_volatile(frame);
                compare(_mm256_set1_epi64x(frame.0 as i64));
            }
        }
        // A previous verdict is compared as part of the length, and so is out of bounds.
        let length_margin = _mm256_sub_epi64(
            _mm256_set1_epi64x(max.len.into()),
            _mm256_srli_epi64::<48>(max_lengths),
        );
        _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_or_si256(
            sign_bits,
            length_margin,
        ))) == 0
    }
}

/// Volatile, because the compiler would otherwise turn a loop's stores into a call to `memcpy`,
/// which reads the source again.
///
/// # Safety
/// `destination` is writable for 32 bytes, and 32-byte aligned.
#[inline(always)]
unsafe fn store_vector<R>(destination: *mut R, bytes: __m256i) {
    // SAFETY: `destination` is writable and aligned, as `# Safety` requires.
    unsafe { destination.cast::<__m256i>().write_volatile(bytes) };
}
