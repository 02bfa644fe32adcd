//! The kernel that splits an array into packets.

use super::{Field, fold_checksum};
use crate::functions::warp_reader::{MaskedUnit, UNIT_SIZE, WarpReader, reduce_checksum};
use crate::warp;

/// The header template of a scatter. A field of width 0 is absent.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(bytemuck::Pod, bytemuck::Zeroable)
)]
#[repr(C)]
pub struct Template {
    /// The address of the header, in which every field below is zero.
    pub header: u64,
    pub header_size: u32,
    pub payload_size: u32,
    pub sequence: Field,
    pub ip_length: Field,
    pub ip_checksum: Field,
    pub udp_length: Field,
    pub udp_checksum: Field,
    /// The offsets from which the two lengths count.
    pub ip_length_from: u32,
    pub udp_start: u32,
    /// The contributions of the header's constant bytes to the two checksums.
    pub ip_sum: u32,
    pub udp_sum: u32,
}

/// The kernel's argument.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(bytemuck::Pod, bytemuck::Zeroable)
)]
#[repr(C)]
pub struct ScatterParams {
    pub template: Template,
    pub array: u64,
    pub size: u64,
    /// The address of a table of each packet's address.
    pub packets: u64,
    pub first_sequence: u64,
    pub warp_count: u64,
}

/// Writes packets `index`, `index + warp_count`, and so on.
///
/// # Safety
/// The addresses in `params` are valid, the kernel has exclusive access to the packets, each has
/// capacity for its header and payload, and exactly one warp runs with each `index`.
#[inline(always)]
pub unsafe fn scatter(params: &ScatterParams, index: u64) {
    let payload_size = u64::from(params.template.payload_size);
    let mut packet = index;
    while packet * payload_size < params.size {
        let offset = packet * payload_size;
        // SAFETY: `offset < size`, so the table has this entry and the payload lies in the array.
        // No other warp writes this packet.
        unsafe {
            write_packet(
                &params.template,
                (params.packets as *const u64).add(packet as usize).read() as *mut u8,
                (params.array + offset) as *const u8,
                payload_size.min(params.size - offset) as u32,
                params.first_sequence.wrapping_add(packet),
            );
        }
        packet += params.warp_count;
    }
}

/// A field's bytes, packed as a little-endian integer, and their offset in the packet.
#[derive(Clone, Copy)]
struct Patch(u64, u32);

impl Patch {
    #[inline(always)]
    fn new(field: Field, value: u64) -> Self {
        Self(field.convert(value), field.offset)
    }

    /// Returns the field's bytes that lie in the 16-byte unit at packet offset `start`.
    #[inline(always)]
    fn extract_unit(self, start: i32) -> u128 {
        match self.1 as i32 - start {
            after @ 0..16 => u128::from(self.0) << (8 * after),
            before @ -7..0 => (self.0 >> (-8 * before)).into(),
            _ => 0,
        }
    }
}

/// Each store is a PCIe write, so the packet is built in aligned 16-byte units.
///
/// # Safety
/// `payload` is readable for `size` bytes, and `destination` is writable for `header_size + size`.
#[inline(always)]
unsafe fn write_packet(
    template: &Template,
    destination: *mut u8,
    payload: *const u8,
    size: u32,
    sequence: u64,
) {
    let (header_size, len) = (template.header_size, template.header_size + size);
    let sequence = Patch::new(template.sequence, sequence);
    let ip_length = u64::from(len - template.ip_length_from);
    let udp_length = u64::from(len - template.udp_start);
    // In ones'-complement arithmetic, multiplying by 256 swaps the bytes of each 16-bit word.
    let align_sum = |sum: u16, offset: u32| u64::from(sum) << (8 * (offset % 2));
    // SAFETY: the payload outlives this call.
    let lane_sum = unsafe { WarpReader::from_raw(payload, size) }.partial_sum(0..size);
    let udp_sum = reduce_checksum(
        align_sum(fold_checksum(lane_sum), header_size),
        u64::from(template.udp_sum)
            + 2 * udp_length
            + align_sum(fold_checksum(sequence.0), sequence.1 + 1),
    );
    // A UDP checksum of zero means that there is none (RFC 768).
    let udp_checksum = if udp_sum == 0xffff { udp_sum } else { !udp_sum };
    let ip_checksum = !fold_checksum(u64::from(template.ip_sum) + ip_length);
    let patches = [
        sequence,
        Patch::new(template.ip_length, ip_length),
        Patch::new(template.ip_checksum, ip_checksum.into()),
        Patch::new(template.udp_length, udp_length),
        Patch::new(template.udp_checksum, udp_checksum.into()),
    ];

    let read_byte = |offset: u32| match offset.checked_sub(header_size) {
        // SAFETY: `offset < header_size`.
        None => unsafe { *(template.header as *const u8).add(offset as usize) },
        // SAFETY: `offset < size`, the length of the payload.
        Some(offset) if offset < size => unsafe { *payload.add(offset as usize) },
        Some(_) => 0,
    };
    let misalignment = destination.addr() as u32 % UNIT_SIZE;
    let mut unit_offset = warp::lane() * UNIT_SIZE;
    while unit_offset < misalignment + len {
        let start = unit_offset as i32 - misalignment as i32;
        let bytes = if start >= header_size as i32 && start as u32 + UNIT_SIZE <= len {
            let source = payload.wrapping_add((start as u32 - header_size) as usize);
            // SAFETY: the whole unit lies in the payload.
            unsafe { source.cast::<u128>().read_unaligned() }
        } else {
            // A negative offset wraps to a large one, which reads as zero.
            let bytes = core::array::from_fn(|index| read_byte((start + index as i32) as u32));
            let patch = |bytes, patch: Patch| bytes | patch.extract_unit(start);
            patches.into_iter().fold(u128::from_le_bytes(bytes), patch)
        };
        let unit = MaskedUnit::new(
            bytes,
            MaskedUnit::range_mask(unit_offset, &(misalignment..misalignment + len)),
        );
        // SAFETY: the mask covers only the packet's bytes.
        unsafe { unit.store(destination.wrapping_offset(start as isize)) };
        unit_offset += warp::LANES * UNIT_SIZE;
    }
}
