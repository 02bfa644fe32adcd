//! The argument and the result of a packet function.

use core::marker::PhantomData;
use core::slice;

use crate::arch;
use crate::ring::ExtendedDescriptor;

/// The version of [`Packet`]'s layout. A function's symbol ends in it, because the linker
/// checks only the sizes of arguments.
pub const ABI_VERSION: u32 = 1;

/// The ring reports the distance by which a packet's start has moved as an `i32`.
const MAX_START_OFFSET: u32 = i32::MAX as u32;

/// A packet function's decision for one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Verdict {
    /// Forward the packet.
    #[default]
    Forward = 0,
    /// Drop the packet.
    Drop = 1,
    /// The function failed or set invalid bounds, or the ring stopped before it ran. The packet's
    /// data may be partially modified.
    Failed = 2,
}

impl Verdict {
    /// Converts a function's return code. An unknown `code` becomes [`Failed`](Self::Failed).
    #[inline]
    pub fn from_code(code: u32) -> Self {
        match code {
            0 => Self::Forward,
            1 => Self::Drop,
            _ => Self::Failed,
        }
    }
}

/// A packet function's view of a packet: the first segment, with its headroom and tailroom.
///
/// In the `warp` shape each lane has its own copy of this struct, pointing to the same data. Lanes
/// must write disjoint bytes. The ring uses the verdict, bounds and word of lane 0.
#[derive(Debug)]
#[repr(C)]
pub struct Packet<'call> {
    pub(crate) data: *mut u8,
    pub(crate) state: *mut u8,
    /// The descriptor of the next segment, or null.
    pub(crate) next: *const ExtendedDescriptor,
    pub(crate) len: u32,
    /// The number of bytes from `data` to the end of the buffer.
    pub(crate) capacity: u32,
    pub(crate) headroom: u32,
    pub(crate) word: u32,
    /// Makes `'call` invariant in `&mut Packet`, so that two calls cannot swap their packets.
    pub(crate) call: PhantomData<&'call mut [u8]>,
}

impl Packet<'_> {
    /// Runs `function` on `buffer[range]`, with no ring and no state. Intended for unit tests.
    ///
    /// A packet cannot outlive its call:
    ///
    /// ```compile_fail
    /// use gpudev_kernel::Packet;
    /// Packet::with(&mut [0; 8], 0..8, |outer| {
    ///     Packet::with(&mut [1; 8], 0..8, |inner| core::mem::swap(outer, inner));
    /// });
    /// ```
    ///
    /// # Panics
    /// If `range` is not within `buffer`, or the buffer holds 4 GiB or more.
    pub fn with<R>(
        buffer: &mut [u8],
        range: core::ops::Range<usize>,
        function: impl FnOnce(&mut Packet) -> R,
    ) -> R {
        let size = u32::try_from(buffer.len()).expect("buffer.len() must be less than 4 GiB");
        let len = buffer[range.clone()].len() as u32;
        function(&mut Packet {
            data: buffer.as_mut_ptr().wrapping_add(range.start),
            state: core::ptr::null_mut(),
            next: core::ptr::null(),
            len,
            capacity: size - range.start as u32,
            headroom: range.start as u32,
            word: 0,
            call: PhantomData,
        })
    }

    /// The length of this segment in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether this segment's length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of unused bytes before the packet.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.headroom as usize
    }

    /// The number of unused bytes after the packet.
    #[inline]
    pub fn tailroom(&self) -> usize {
        (self.capacity - self.len) as usize
    }

    /// The data of this segment. If the ring's staging is off, every load from host memory is a
    /// PCIe round trip, and [`head`](Self::head) is faster.
    #[inline]
    pub fn data(&self) -> &[u8] {
        // SAFETY: `data` is valid for `len` bytes, which the function borrows for the whole call.
        unsafe { slice::from_raw_parts(self.data, self.len()) }
    }

    /// The mutable data of this segment.
    #[inline]
    pub fn data_mut(&mut self) -> &mut [u8] {
        // SAFETY: `data` is valid for `len` bytes during the call, and `self` is borrowed mutably.
        unsafe { slice::from_raw_parts_mut(self.data, self.len()) }
    }

    /// A copy of the first `N` bytes, or `None` if the segment is shorter. It takes one PCIe round
    /// trip, with the widest loads that the packet's alignment allows.
    #[inline]
    pub fn head<const N: usize>(&self) -> Option<[u8; N]> {
        let bytes = self.data().first_chunk::<N>()?;
        if !self.data.addr().is_multiple_of(16) {
            return Some(*bytes);
        }
        let mut copy = [0; N];
        let (wide, rest) = copy.split_at_mut(N / 16 * 16);
        for (index, part) in wide.chunks_exact_mut(16).enumerate() {
            // SAFETY: `data` is 16-byte aligned, and this unit is within its first `N <= len` bytes.
            part.copy_from_slice(
                &unsafe { arch::load_u128(self.data.cast::<u128>().add(index)) }.to_ne_bytes(),
            );
        }
        rest.copy_from_slice(&bytes[wide.len()..]);
        Some(copy)
    }

    /// The 32-bit value that the host attached to the packet.
    #[inline]
    pub fn word(&self) -> u32 {
        self.word
    }

    /// Sets the word that the host reads when it collects the packet.
    #[inline]
    pub fn set_result(&mut self, result: u32) {
        self.word = result;
    }

    /// Sets the length. Returns false, and changes nothing, if the tailroom is too small.
    #[inline]
    #[must_use]
    pub fn set_len(&mut self, len: usize) -> bool {
        let fits = len <= self.capacity as usize;
        if fits {
            self.len = len as u32;
        }
        fits
    }

    /// Extends the packet by `bytes` at its start. Returns false, and changes nothing, if the
    /// headroom is too small or `bytes` is 2 GiB or more.
    #[inline]
    #[must_use]
    pub fn prepend(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.headroom() && bytes <= MAX_START_OFFSET as usize;
        if fits {
            self.move_start(-(bytes as i32));
        }
        fits
    }

    /// Removes `bytes` from the start. Returns false, and changes nothing, if the segment is
    /// shorter than that or `bytes` is 2 GiB or more.
    #[inline]
    #[must_use]
    pub fn strip(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.len() && bytes <= MAX_START_OFFSET as usize;
        if fits {
            self.move_start(bytes as i32);
        }
        fits
    }

    /// No field wraps, because `headroom + capacity` fits in 32 bits. Checking the fields here
    /// would make staging copy the headroom and tailroom.
    #[inline]
    fn move_start(&mut self, offset: i32) {
        self.data = self.data.wrapping_offset(offset as isize);
        self.headroom = self.headroom.wrapping_add_signed(offset);
        self.len = self.len.wrapping_add_signed(-offset);
        self.capacity = self.capacity.wrapping_add_signed(-offset);
    }

    /// Whether more segments follow.
    #[inline]
    pub fn is_chained(&self) -> bool {
        !self.next.is_null()
    }

    /// Iterates over the data of every segment, starting with this one.
    #[inline]
    pub fn segments(&mut self) -> Segments<'_> {
        Segments {
            first: Some((self.data, self.len)),
            next: self.next,
            packet: PhantomData,
        }
    }

    /// The state that was published for this function, if any. It does not change during the
    /// call.
    ///
    /// # Safety
    /// The state holds a `T`, every field that packets modify is atomic, and the reference is not
    /// used after the call.
    #[inline]
    pub unsafe fn state<'a, T: Sync>(&self) -> Option<&'a T> {
        // SAFETY: `state` is null or points to a `T` that outlives the call, as `# Safety` requires.
        unsafe { self.state.cast::<T>().as_ref() }
    }
}

/// The segments of a packet. See [`Packet::segments`].
#[derive(Debug)]
pub struct Segments<'a> {
    first: Option<(*mut u8, u32)>,
    next: *const ExtendedDescriptor,
    packet: PhantomData<&'a mut [u8]>,
}

impl<'a> Iterator for Segments<'a> {
    type Item = &'a mut [u8];

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (data, len) = self.first.take().or_else(|| {
            // SAFETY: a chain's descriptors are consecutive, and unchanged while it is in flight.
            let descriptor = unsafe { self.next.as_ref() }?;
            self.next = descriptor.next(self.next);
            Some((descriptor.address as *mut u8, descriptor.len))
        })?;
        // SAFETY: each segment is yielded once, and is valid while the packet is borrowed.
        Some(unsafe { slice::from_raw_parts_mut(data, len as usize) })
    }
}

/// Exports a `fn(&mut Packet) -> Verdict` as the crate's packet function, when it is built for
/// the GPU. The shape is `thread` (one thread per packet) or `warp` (one [warp](crate::warp) per
/// packet).
#[macro_export]
macro_rules! packet_function {
    (thread, $function:path) => {
        $crate::packet_function!(@export "gpudev_thread_function_v1", $function);
    };
    (warp, $function:path) => {
        $crate::packet_function!(@export "gpudev_warp_function_v1", $function);
    };
    (@export $symbol:literal, $function:path) => {
        const _: fn(&mut $crate::Packet) -> $crate::Verdict = $function;
        #[cfg(target_arch = "nvptx64")]
        const _: () = {
            #[unsafe(export_name = $symbol)]
            extern "C" fn exported(packet: &mut $crate::Packet) -> u32 {
                $function(packet) as u32
            }
        };
    };
}
