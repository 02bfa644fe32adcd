//! ELF parsing shared by cubins and AMD code objects.

use std::cell::Cell;

use object::elf::{self, FileHeader64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, SymbolTable};
use object::{LittleEndian as LE, SectionIndex};

use super::{Image, code_object, cubin, malformed_error, unsupported};
use crate::{Error, Result};

pub(super) const MAGIC: &[u8] = &elf::ELFMAG;

const MACHINE_OFFSET: usize = 18;
const EM_CUDA: u16 = 190;

pub(super) fn read(file: &[u8]) -> Result<Image<'_>> {
    if !file.starts_with(MAGIC) {
        return Err(unsupported::unsupported_format_error(file));
    }
    let Some(&[low, high]) = file.get(MACHINE_OFFSET..MACHINE_OFFSET + 2) else {
        return Err(malformed_error("ELF file", "it ends inside its header"));
    };
    match u16::from_le_bytes([low, high]) {
        EM_CUDA => cubin::read(&Elf::parse(file, "cubin")?),
        elf::EM_AMDGPU => code_object::read(&Elf::parse(file, "AMD code object")?),
        machine => {
            let machine = match machine {
                elf::EM_X86_64 => "x86-64".into(),
                elf::EM_AARCH64 => "AArch64".into(),
                other => format!("machine {other}"),
            };
            Err(Error::Image(format!(
                "the data is an ELF file for {machine}, not GPU code: \
                 build it with `nvcc --fatbin` or `hipcc --genco`"
            )))
        }
    }
}

pub(super) type Section = SectionHeader64<LE>;
pub(super) type Symbols<'a> = SymbolTable<'a, FileHeader64<LE>>;

/// A 64-bit ELF file whose sections and segments have been bounds-checked.
pub(super) struct Elf<'a> {
    pub file: &'a [u8],
    pub header: &'a FileHeader64<LE>,
    pub sections: SectionTable<'a, FileHeader64<LE>>,
    format_name: &'static str,
    /// How many more bytes of names and section data may be read. Table entries can reference the
    /// same bytes repeatedly, so without a limit a small file could cost quadratic time and memory.
    remaining_budget: Cell<usize>,
}

impl<'a> Elf<'a> {
    fn parse(file: &'a [u8], format_name: &'static str) -> Result<Self> {
        let to_error = |error| malformed_error(format_name, error);
        let header = FileHeader64::<LE>::parse(file).map_err(to_error)?;
        header.endian().map_err(to_error)?;
        let sections = header.sections(LE, file).map_err(to_error)?;
        // Drivers receive no file size and trust these tables, so check their bounds here.
        for segment in header.program_headers(LE, file).map_err(to_error)? {
            let to_segment_error =
                |()| malformed_error(format_name, "a segment extends past the end of the file");
            segment.data(LE, file).map_err(to_segment_error)?;
        }
        // Some vendor-specific section types have a size but no data in the file.
        for section in sections.iter().filter(|s| s.sh_type(LE) <= elf::SHT_LOPROC) {
            section.data(LE, file).map_err(to_error)?;
        }
        Ok(Self {
            file,
            header,
            sections,
            format_name,
            remaining_budget: Cell::new(file.len().saturating_mul(8)),
        })
    }

    pub fn malformed_error(&self, reason: impl std::fmt::Display) -> Error {
        malformed_error(self.format_name, reason)
    }

    pub fn is_relocatable(&self) -> bool {
        self.header.e_type(LE) == elf::ET_REL
    }

    pub fn symbols(&self, table_type: u32) -> Result<Symbols<'a>> {
        let symbols = self.sections.symbols(LE, self.file, table_type);
        symbols.map_err(|error| self.malformed_error(error))
    }

    pub fn symbol_name(&self, symbols: &Symbols<'a>, symbol: &Sym64<LE>) -> Result<String> {
        let name = self.charge_budget(symbols.symbol_name(LE, symbol))?;
        Ok(String::from_utf8_lossy(name).into_owned())
    }

    pub fn section_name(&self, index: SectionIndex) -> Result<&'a [u8]> {
        let section = self.sections.section(index);
        self.charge_budget(section.and_then(|section| self.sections.section_name(LE, section)))
    }

    pub fn data(&self, section: &Section) -> Result<&'a [u8]> {
        self.charge_budget(section.data(LE, self.file))
    }

    fn charge_budget(&self, bytes: object::Result<&'a [u8]>) -> Result<&'a [u8]> {
        let bytes = bytes.map_err(|error| self.malformed_error(error))?;
        let remaining = self.remaining_budget.get().checked_sub(bytes.len());
        self.remaining_budget
            .set(remaining.ok_or_else(|| self.malformed_error("its names or sections overlap"))?);
        Ok(bytes)
    }
}
