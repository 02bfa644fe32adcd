//! NVIDIA's container of cubins and PTX. The layout is undocumented: this is what `fatbinary`
//! writes.

use std::borrow::Cow;

use super::byte_reader::ByteReader;
use super::decompress::Decompressor;
use super::{Format, Image, elf, malformed_error, ptx, read_containers};
use crate::{Error, Result};

pub(super) const MAGIC: &[u8] = &0xba55_ed50_u32.to_le_bytes();
const FORMAT_NAME: &str = "fatbin";

const KIND_PTX: u16 = 1;
const KIND_CUBIN: u16 = 2;
const KIND_LINK_TIME_IR: u16 = 8;
/// Several images that are compressed together, as `nvcc --concat` writes.
const KIND_GROUP: u16 = 0x100;

const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
const FLAG_FAMILY: u64 = 0x20_0000;

/// The size of the fixed part of an entry header.
const ENTRY_HEADER_SIZE: u64 = 64;

pub(super) fn read(file: &[u8]) -> Result<Vec<Image<'_>>> {
    let mut decompressor = Decompressor::new(FORMAT_NAME);
    let images = read_containers(file, FORMAT_NAME, |reader| {
        read_container(reader, &mut decompressor)
    })?;
    if images.is_empty() {
        return Err(Error::Image(
            "the fatbin contains no PTX and no cubin; link-time IR must be linked first".into(),
        ));
    }
    Ok(images)
}

fn read_container<'a>(
    reader: &mut ByteReader<'a>,
    decompressor: &mut Decompressor,
) -> Result<Vec<Image<'a>>> {
    let mut header = reader.clone();
    header.expect_magic(MAGIC)?;
    let (_version, header_size, entries_size) =
        (header.read_u16()?, header.read_u16()?, header.read_u64()?);
    if header_size < 16 {
        return Err(malformed_error(
            FORMAT_NAME,
            format!("its header size is {header_size}, expected at least 16"),
        ));
    }
    reader.take(header_size.into())?;
    let mut entries = reader.take_reader(entries_size)?;
    let mut images: Vec<Image<'a>> = Vec::new();
    while !entries.remaining_bytes().is_empty() {
        let entry = EntryHeader::peek(&entries)?;
        let mut variable_header = entries.take_reader(entry.size_or_offset.into())?;
        variable_header.take(ENTRY_HEADER_SIZE)?;
        let payload = entries.take(entry.payload_size)?;
        if entry.kind == KIND_GROUP {
            let block = entry.decompress(payload, decompressor)?;
            for image in read_group(variable_header, &block)? {
                images.push(image.into_owned());
            }
            continue;
        }
        // The flags of other kinds may have other meanings.
        let code = match entry.kind {
            KIND_PTX | KIND_CUBIN => entry.decompress(payload, decompressor)?,
            _ => payload.into(),
        };
        let image: Option<Image<'a>> = match code {
            Cow::Borrowed(code) => entry.read_image(code)?,
            Cow::Owned(code) => entry.read_image(&code)?.map(Image::into_owned),
        };
        images.extend(image);
    }
    Ok(images)
}

/// Reads the members of a group. `headers` follows the group's fixed header, and `block` is its
/// decompressed payload.
fn read_group<'a>(mut headers: ByteReader<'_>, block: &'a [u8]) -> Result<Vec<Image<'a>>> {
    let (member_count, _headers_size) = (headers.read_u32()?, headers.read_u32()?);
    let (mut images, mut unreferenced) = (Vec::new(), ByteReader::new(block, FORMAT_NAME));
    for _ in 0..member_count {
        let member = EntryHeader::peek(&headers)?;
        headers.take(member.get_member_header_size(&headers)?)?;
        // Members that share bytes would make a small file cost quadratic time and memory.
        unreferenced.take(member.payload_size)?;
        let mut payload =
            ByteReader::new(block, FORMAT_NAME).at_offset(member.size_or_offset.into())?;
        images.extend(member.read_image(payload.take(member.payload_size)?)?);
    }
    if headers.remaining_bytes().iter().any(|&byte| byte != 0) {
        let reason = format!("a group has more headers than its member count of {member_count}");
        return Err(malformed_error(FORMAT_NAME, reason));
    }
    Ok(images)
}

/// The fixed part of the header of an entry, or of a member of a group.
struct EntryHeader {
    kind: u16,
    /// For an entry, the size of its header. For a member, the offset of its payload in the
    /// group's decompressed block.
    size_or_offset: u32,
    /// Includes trailing padding.
    payload_size: u64,
    compressed_size: u32,
    /// The offset in the header of the compiler options' offset and length, or 0.
    options_field_offset: u32,
    architecture: u32,
    name_offset: u32,
    name_length: u32,
    flags: u64,
    decompressed_size: u64,
}

impl EntryHeader {
    /// Parses the header at the start of `reader`, without consuming it.
    fn peek(reader: &ByteReader<'_>) -> Result<Self> {
        let mut reader = reader.clone();
        let (kind, _version, size_or_offset) =
            (reader.read_u16()?, reader.read_u16()?, reader.read_u32()?);
        let (payload_size, compressed_size) = (reader.read_u64()?, reader.read_u32()?);
        let (options_field_offset, _code_version) = (reader.read_u32()?, reader.read_u32()?);
        let (architecture, name_offset, name_length) =
            (reader.read_u32()?, reader.read_u32()?, reader.read_u32()?);
        let (flags, _obfuscation_key, decompressed_size) =
            (reader.read_u64()?, reader.read_u64()?, reader.read_u64()?);
        Ok(Self {
            kind,
            size_or_offset,
            payload_size,
            compressed_size,
            options_field_offset,
            architecture,
            name_offset,
            name_length,
            flags,
            decompressed_size,
        })
    }

    /// A member does not store the size of its header, which `header` starts with. The header ends
    /// after its last NUL-terminated string, at a multiple of 8 bytes.
    fn get_member_header_size(&self, header: &ByteReader<'_>) -> Result<u64> {
        let get_string_end = |offset: u32, length: u32| u64::from(offset) + u64::from(length) + 1;
        let mut end = ENTRY_HEADER_SIZE.max(get_string_end(self.name_offset, self.name_length));
        if self.options_field_offset != 0 {
            let field_offset = self.options_field_offset.into();
            let mut field = header.at_offset(field_offset)?;
            end = end
                .max(field_offset + 8)
                .max(get_string_end(field.read_u32()?, field.read_u32()?));
        }
        Ok(end.next_multiple_of(8))
    }

    fn decompress<'a>(
        &self,
        payload: &'a [u8],
        decompressor: &mut Decompressor,
    ) -> Result<Cow<'a, [u8]>> {
        let compressed = || ByteReader::new(payload, FORMAT_NAME).take(self.compressed_size.into());
        Ok(if self.flags & FLAG_ZSTD != 0 {
            decompressor
                .decompress_zstd(&mut compressed()?, self.decompressed_size)?
                .into()
        } else if self.flags & FLAG_LZ4 != 0 {
            decompressor
                .decompress_lz4(compressed()?, self.decompressed_size)?
                .into()
        } else {
            payload.into()
        })
    }

    /// Returns `None` for link-time IR, which no driver call loads.
    fn read_image<'a>(&self, code: &'a [u8]) -> Result<Option<Image<'a>>> {
        let image = match self.kind {
            KIND_LINK_TIME_IR => return Ok(None),
            KIND_PTX => ptx::read(code),
            KIND_CUBIN => elf::read(code).and_then(|image| self.check_cubin(image)),
            kind => Ok(Image::new(
                Format::UnknownFatbinEntry { kind },
                format!("sm_{}", self.architecture),
                code,
            )),
        };
        image
            .map(Some)
            .map_err(|error| malformed_error(FORMAT_NAME, error))
    }

    fn check_cubin<'a>(&self, mut image: Image<'a>) -> Result<Image<'a>> {
        if image.format != Format::Cubin {
            return Err(Error::Image(format!("a cubin entry contains an {image}")));
        }
        // A family-specific cubin is identical to a generic one; only the entry's flags differ.
        if self.flags & FLAG_FAMILY != 0 && !image.target.ends_with('a') {
            image.target.push('f');
        }
        Ok(image)
    }
}
