//! Clang's offload bundle, which `hipcc --genco` writes.

use super::byte_reader::ByteReader;
use super::decompress::Decompressor;
use super::{Format, Image, elf, malformed_error, ptx, quote_text, read_containers};
use crate::{Error, Result};

pub(super) const MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
pub(super) const COMPRESSED_MAGIC: &[u8] = b"CCOB";
const FORMAT_NAME: &str = "offload bundle";

const METHOD_ZSTD: u16 = 1;

pub(super) fn read(file: &[u8]) -> Result<Vec<Image<'_>>> {
    let mut decompressor = Decompressor::new(FORMAT_NAME);
    let images = read_containers(file, FORMAT_NAME, |reader| {
        if !reader.remaining_bytes().starts_with(COMPRESSED_MAGIC) {
            return read_bundle(reader);
        }
        let bundle = decompress_bundle(reader, &mut decompressor)?;
        let images = read_containers(&bundle, FORMAT_NAME, read_bundle)?;
        if images.last().is_some_and(|image| image.container > 0) {
            return Err(malformed_error(
                FORMAT_NAME,
                "a compressed block contains several bundles",
            ));
        }
        Ok(images.into_iter().map(Image::into_owned).collect())
    })?;
    if images.is_empty() {
        return Err(Error::Image(format!(
            "the {FORMAT_NAME} contains no AMD code object"
        )));
    }
    Ok(images)
}

/// Consumes one uncompressed bundle, which ends with its table or its last entry.
fn read_bundle<'a>(reader: &mut ByteReader<'a>) -> Result<Vec<Image<'a>>> {
    let mut table = reader.clone();
    table.expect_magic(MAGIC)?;
    let (mut entries, mut bundle_size, mut total_code_size) = (Vec::new(), 0, 0_u64);
    for _ in 0..table.read_u64()? {
        let (offset, size, id_size) = (table.read_u64()?, table.read_u64()?, table.read_u64()?);
        entries.push((table.take(id_size)?, reader.at_offset(offset)?.take(size)?));
        bundle_size = bundle_size.max(offset + size);
        total_code_size = total_code_size.saturating_add(size);
    }
    // Entries that share bytes would make a small file cost quadratic time.
    if total_code_size > bundle_size {
        return Err(malformed_error(FORMAT_NAME, "its entries overlap"));
    }
    let table_size = reader.remaining_bytes().len() - table.remaining_bytes().len();
    reader.take(bundle_size.max(table_size as u64))?;
    let read_with_context = |(id, code)| {
        let id = String::from_utf8_lossy(id);
        read_entry(&id, code)
            .map_err(|error| {
                Error::Image(format!(
                    "in entry {} of the {FORMAT_NAME}, {error}",
                    quote_text(&id)
                ))
            })
            .transpose()
    };
    entries.into_iter().filter_map(read_with_context).collect()
}

/// `id` is the offload kind, the target triple and the target ID, joined by hyphens. Returns `None`
/// for an empty entry, host code and SPIR-V.
fn read_entry<'a>(id: &str, code: &'a [u8]) -> Result<Option<Image<'a>>> {
    let architecture = id.split('-').nth(1).unwrap_or_default();
    if code.is_empty() || id.starts_with("host-") || architecture.starts_with("spirv") {
        return Ok(None);
    }
    let unknown_entry = || Image::new(Format::UnknownBundleEntry, quote_text(id), code);
    Ok(Some(match architecture {
        "amdgcn" => elf::read(code)?,
        "nvptx64" if code.starts_with(elf::MAGIC) => elf::read(code)?,
        "nvptx64" => ptx::read(code).unwrap_or_else(|_| unknown_entry()),
        _ => unknown_entry(),
    }))
}

/// Consumes one compressed bundle, and returns its uncompressed form.
fn decompress_bundle(
    reader: &mut ByteReader<'_>,
    decompressor: &mut Decompressor,
) -> Result<Vec<u8>> {
    let mut header = reader.clone();
    header.expect_magic(COMPRESSED_MAGIC)?;
    let (version, method) = (header.read_u16()?, header.read_u16()?);
    let (declared_size, decompressed_size) = match version {
        1 => (0, header.read_u32()?.into()),
        2 => (header.read_u32()?.into(), header.read_u32()?.into()),
        3 => (header.read_u64()?, header.read_u64()?),
        _ => {
            return Err(Error::Image(format!(
                "the compressed {FORMAT_NAME} has version {version}; the supported versions are 1 to 3"
            )));
        }
    };
    reader.at_offset(declared_size)?;
    let _hash = header.read_u64()?;
    if method != METHOD_ZSTD {
        return Err(Error::Image(format!(
            "the {FORMAT_NAME} is not compressed with Zstandard: build it with --no-offload-compress"
        )));
    }
    // Version 1 declares no size, so the end of the Zstandard frame delimits the bundle.
    let mut unread = header.remaining_bytes();
    let bundle = decompressor.decompress_zstd(&mut unread, decompressed_size)?;
    reader.take((reader.remaining_bytes().len() - unread.len()) as u64)?;
    Ok(bundle)
}
