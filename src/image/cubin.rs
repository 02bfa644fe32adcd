//! NVIDIA's machine code. The layout is undocumented: this is what `ptxas` 12 and 13 write.

use std::collections::HashMap;

use object::LittleEndian as LE;
use object::elf::{SHT_SYMTAB, STT_FUNC, STT_OBJECT};
use object::read::elf::{FileHeader, SectionHeader, Sym};

use super::byte_reader::ByteReader;
use super::elf::{Elf, Section};
use super::{Argument, Format, Global, Image, Kernel};
use crate::Result;

const SECTION_INFO: u32 = 0x7000_0000;
const SECTION_COMPAT: u32 = 0x7000_0086;

/// The symbol type of a variable in an unlinked cubin.
const STT_CUDA_OBJECT: u8 = 13;
const SYMBOL_IS_KERNEL: u8 = 0x10;

/// The format of an attribute whose value is a length and that many bytes.
const FORMAT_SIZED: u8 = 4;
const INFO_PARAMETER: u8 = 0x17;
/// Used by kernels with more than 4 KiB of arguments.
const INFO_LARGE_PARAMETER: u8 = 0x45;
const COMPAT_ARCH_SPECIFIC: u8 = 0x09;

pub(super) fn read<'a>(elf: &Elf<'a>) -> Result<Image<'a>> {
    let mut image = Image::new(Format::Cubin, read_target(elf)?, elf.file);
    image.relocatable = elf.is_relocatable();
    let info_by_code_section: HashMap<usize, &Section> = elf
        .sections
        .iter()
        .filter(|section| section.sh_type(LE) == SECTION_INFO)
        .map(|section| (section.sh_info(LE) as usize, section))
        .collect();

    let symbols = elf.symbols(SHT_SYMTAB)?;
    for (index, symbol) in symbols.enumerate() {
        let section = symbols.symbol_section(LE, symbol, index);
        let Some(section) = section.map_err(|error| elf.malformed_error(error))? else {
            continue;
        };
        match symbol.st_type() {
            STT_FUNC if symbol.st_other() & SYMBOL_IS_KERNEL != 0 => {
                let info = info_by_code_section.get(&section.0);
                let info = info.ok_or_else(|| elf.malformed_error("a kernel has no attributes"))?;
                image.kernels.push(Kernel {
                    name: elf.symbol_name(&symbols, symbol)?,
                    arguments: read_arguments(elf, info)?,
                    amd: None,
                });
            }
            STT_OBJECT | STT_CUDA_OBJECT => {
                let (name, section_name) = (
                    elf.symbol_name(&symbols, symbol)?,
                    elf.section_name(section)?,
                );
                let is_global_or_constant = section_name.starts_with(b".nv.global")
                    || section_name.starts_with(b".nv.constant");
                if is_global_or_constant && !name.starts_with(['.', '$']) {
                    let size = symbol.st_size(LE);
                    image.globals.push(Global { name, size });
                }
            }
            _ => {}
        }
    }
    Ok(image)
}

fn read_target(elf: &Elf<'_>) -> Result<String> {
    let flags = elf.header.e_flags(LE);
    let (number, mut is_arch_specific) = if elf.header.e_ident.abi_version < 8 {
        (flags & 0xff, flags & 0x800 != 0)
    } else {
        (flags >> 8 & 0xff, flags & 0x8 != 0)
    };
    // CUDA 13 leaves the `e_flags` bit clear and records it in the compatibility section.
    let mut sections = elf.sections.iter();
    if let Some(compat) = sections.find(|section| section.sh_type(LE) == SECTION_COMPAT) {
        for_each_attribute(elf.data(compat)?, |id, mut value| {
            is_arch_specific |= id == COMPAT_ARCH_SPECIFIC && value.read_u8()? != 0;
            Ok(())
        })?;
    }
    Ok(format!(
        "sm_{number}{}",
        if is_arch_specific { "a" } else { "" }
    ))
}

fn read_arguments(elf: &Elf<'_>, info: &Section) -> Result<Vec<Argument>> {
    let mut arguments = Vec::new();
    for_each_attribute(elf.data(info)?, |id, mut value| {
        if matches!(id, INFO_PARAMETER | INFO_LARGE_PARAMETER) {
            let _index = value.read_u32()?;
            let (ordinal, offset, packed) =
                (value.read_u16()?, value.read_u16()?, value.read_u32()?);
            let size = match id {
                INFO_PARAMETER => packed >> 18,
                _ => packed & 0xffff,
            };
            arguments.push((ordinal, Argument::new_explicit(Some(offset.into()), size)));
        }
        Ok(())
    })?;
    arguments.sort_by_key(|(ordinal, _)| *ordinal);
    Ok(arguments
        .into_iter()
        .map(|(_, argument)| argument)
        .collect())
}

fn for_each_attribute(
    data: &[u8],
    mut visit: impl FnMut(u8, ByteReader<'_>) -> Result<()>,
) -> Result<()> {
    let mut data = ByteReader::new(data, "cubin");
    while !data.remaining_bytes().is_empty() {
        let (format, id) = (data.read_u8()?, data.read_u8()?);
        let size = match format {
            FORMAT_SIZED => data.read_u16()?,
            _ => 2,
        };
        visit(id, data.take_reader(size.into())?)?;
    }
    Ok(())
}
