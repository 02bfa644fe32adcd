//! AMD's code objects, as LLVM's "User Guide for AMDGPU Backend" describes them.

use std::collections::BTreeMap;

use object::LittleEndian as LE;
use object::elf::{SHT_DYNSYM, SHT_NOTE, SHT_SYMTAB, STT_OBJECT};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use rmpv::ValueRef;

use super::amd_target::{decode_elf_flags, parse_target_id};
use super::elf::Elf;
use super::{AmdKernel, Argument, Format, Global, Image, Kernel, malformed_error};
use crate::{Error, Result};

const FORMAT_NAME: &str = "AMD code object";
const OS_ABI_HSA: u8 = 64;
const NT_AMDGPU_METADATA: u32 = 32;
/// The metadata nests five containers deep, and the decoder counts two levels per container.
const MAX_DEPTH: usize = 32;

pub(super) fn read<'a>(elf: &Elf<'a>) -> Result<Image<'a>> {
    let ident = &elf.header.e_ident;
    if ident.os_abi != OS_ABI_HSA {
        return Err(Error::Image(format!(
            "the {FORMAT_NAME} is for a graphics driver: build it for amdgcn-amd-amdhsa"
        )));
    }
    let version = ident.abi_version.saturating_add(2);
    if !(3..=6).contains(&version) {
        return Err(Error::Image(format!(
            "the {FORMAT_NAME} has version {version}; the supported versions are 3 to 6"
        )));
    }

    let mut notes = read_metadata_notes(elf)?;
    let target = match notes.first_mut() {
        None => return Err(elf.malformed_error("it has no metadata")),
        Some(note) if version > 3 && note.0.contains_key("amdhsa.target") => {
            parse_target_id(&note.take_string("amdhsa.target")?)?
        }
        // Version 3 has no `amdhsa.target`, and hand-written assembly often omits it.
        Some(_) => decode_elf_flags(elf.header.e_flags(LE), version)?,
    };
    let mut image = Image::new(Format::AmdCodeObject { version }, target, elf.file);
    image.relocatable = elf.is_relocatable();
    for mut note in notes {
        for fields in note.take_array("amdhsa.kernels")? {
            image.kernels.push(read_kernel(MetadataMap::new(fields)?)?);
        }
    }
    image.globals = read_globals(elf)?;
    Ok(image)
}

/// Reads every metadata note. A linked file has one note per input object file.
fn read_metadata_notes<'a>(elf: &Elf<'a>) -> Result<Vec<MetadataMap<'a>>> {
    let mut notes_found = Vec::new();
    for section in elf.sections.iter().filter(|s| s.sh_type(LE) == SHT_NOTE) {
        elf.data(section)?;
        let notes = section.notes(LE, elf.file);
        for note in notes
            .map_err(|e| elf.malformed_error(e))?
            .into_iter()
            .flatten()
        {
            let note = note.map_err(|error| elf.malformed_error(error))?;
            if note.name() == b"AMDGPU" && note.n_type(LE) == NT_AMDGPU_METADATA {
                let value =
                    rmpv::decode::read_value_ref_with_max_depth(&mut note.desc(), MAX_DEPTH);
                let value =
                    value.map_err(|_| elf.malformed_error("its metadata is not MessagePack"))?;
                notes_found.push(MetadataMap::new(value)?);
            }
        }
    }
    Ok(notes_found)
}

fn read_kernel(mut fields: MetadataMap<'_>) -> Result<Kernel> {
    let name = fields.take_string(".name")?;
    let arguments = fields.take_array(".args")?.into_iter().map(read_argument);
    let arguments = arguments.collect::<Result<Vec<_>>>()?;
    let required_workgroup_size = match &fields.take_array(".reqd_workgroup_size")?[..] {
        [] => None,
        [x, y, z] => as_u32(x).zip(as_u32(y)).zip(as_u32(z)),
        _ => return Err(invalid_field_error(".reqd_workgroup_size")),
    };
    let amd = AmdKernel {
        symbol: fields.take_string(".symbol")?,
        kernarg_size: fields.take_u32(".kernarg_segment_size")?,
        kernarg_align: fields.take_u32(".kernarg_segment_align")?,
        sgpr_count: fields.take_u32(".sgpr_count")?,
        vgpr_count: fields.take_u32(".vgpr_count")?,
        group_segment_size: fields.take_u32(".group_segment_fixed_size")?,
        private_segment_size: fields.take_u32(".private_segment_fixed_size")?,
        wavefront_size: fields.take_u32(".wavefront_size")?,
        max_workgroup_size: fields.take_u32(".max_flat_workgroup_size")?,
        required_workgroup_size: required_workgroup_size.map(|((x, y), z)| [x, y, z]),
        attributes: fields.into_attributes(),
    };
    Ok(Kernel {
        name,
        arguments,
        amd: Some(amd),
    })
}

fn read_argument(value: ValueRef<'_>) -> Result<Argument> {
    let mut fields = MetadataMap::new(value)?;
    let (offset, size) = (fields.take_u32(".offset")?, fields.take_u32(".size")?);
    // An argument may lie past `.kernarg_segment_size`, as padding in hand-written kernels does.
    if offset.checked_add(size).is_none() {
        let reason = format!("an argument with offset={offset} and size={size} ends past 4 GiB");
        return Err(malformed_error(FORMAT_NAME, reason));
    }
    let attributes = fields.into_attributes();
    let kind = attributes.get("value_kind");
    Ok(Argument {
        offset: Some(offset),
        size,
        // Matched by prefix, because each version adds hidden kinds.
        hidden: kind
            .ok_or_else(|| invalid_field_error(".value_kind"))?
            .starts_with("hidden_"),
        attributes,
    })
}

fn read_globals(elf: &Elf<'_>) -> Result<Vec<Global>> {
    let mut symbols = elf.symbols(SHT_SYMTAB)?;
    if symbols.is_empty() {
        symbols = elf.symbols(SHT_DYNSYM)?;
    }
    let mut globals = Vec::new();
    for symbol in symbols.iter() {
        if symbol.st_type() == STT_OBJECT && !symbol.is_undefined(LE) {
            let name = elf.symbol_name(&symbols, symbol)?;
            // Skips compiler-generated symbols: kernel descriptors, literals and device library
            // settings.
            if !name.contains('.') && !name.starts_with("__oclc_") {
                let size = symbol.st_size(LE);
                globals.push(Global { name, size });
            }
        }
    }
    Ok(globals)
}

/// A MessagePack map in the metadata. Reading a field removes it.
struct MetadataMap<'a>(BTreeMap<&'a str, ValueRef<'a>>);

impl<'a> MetadataMap<'a> {
    fn new(value: ValueRef<'a>) -> Result<Self> {
        let ValueRef::Map(pairs) = value else {
            return Err(malformed_error(
                FORMAT_NAME,
                "expected a map in its metadata",
            ));
        };
        let named = pairs.into_iter().filter_map(|(key, value)| match key {
            ValueRef::String(key) => Some((key.into_str()?, value)),
            _ => None,
        });
        Ok(Self(named.collect()))
    }

    fn take_u32(&mut self, key: &str) -> Result<u32> {
        let value = self.0.remove(key);
        value
            .as_ref()
            .and_then(as_u32)
            .ok_or_else(|| invalid_field_error(key))
    }

    fn take_string(&mut self, key: &str) -> Result<String> {
        match self.0.remove(key) {
            Some(ValueRef::String(text)) => {
                text.into_string().ok_or_else(|| invalid_field_error(key))
            }
            _ => Err(invalid_field_error(key)),
        }
    }

    /// Returns an empty array if `key` is absent.
    fn take_array(&mut self, key: &str) -> Result<Vec<ValueRef<'a>>> {
        match self.0.remove(key) {
            Some(ValueRef::Array(items)) => Ok(items),
            Some(_) => Err(invalid_field_error(key)),
            None => Ok(Vec::new()),
        }
    }

    fn into_attributes(self) -> BTreeMap<String, String> {
        let render = |value| match value {
            ValueRef::String(text) => String::from_utf8_lossy(text.as_bytes()).into_owned(),
            other => other.to_string(),
        };
        let fields = self.0.into_iter();
        fields
            .map(|(key, value)| (key.trim_start_matches('.').into(), render(value)))
            .collect()
    }
}

fn as_u32(value: &ValueRef<'_>) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn invalid_field_error(key: &str) -> Error {
    malformed_error(FORMAT_NAME, format!("its metadata has no valid {key}"))
}
