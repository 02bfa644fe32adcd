//! Reads GPU code without a GPU: PTX, cubins and fatbins, AMD code objects and Clang offload
//! bundles.
//!
//! ```
//! let file = b".version 7.0 .target sm_70 .entry scale(.param .u64 p, .param .f32 by) { ret; }";
//! let images = gpudev::image::read(file)?;
//! assert_eq!(images[0].target, "sm_70");
//! assert_eq!(images[0].kernels[0].argument_sizes(), [8, 4]);
//! # Ok::<(), gpudev::Error>(())
//! ```

mod amd_target;
mod bundle;
mod byte_reader;
mod code_object;
mod compatibility;
mod cubin;
mod decompress;
mod elf;
mod fatbin;
mod file;
mod ptx;
mod ptx_tokens;
mod unsupported;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

pub use compatibility::{best, select_per_container};
pub use decompress::MAX_UNPACKED;
pub use file::read_file;
pub(crate) use ptx_tokens::Tokens;

use self::byte_reader::ByteReader;
use crate::{Error, Result};

/// Parses every image in `file`. A fatbin or offload bundle can contain several; the other formats
/// contain one.
///
/// # Errors
/// [`Error::Image`] if `file` has an unsupported format or is malformed. The message names the
/// detected format or the defect.
pub fn read(file: &[u8]) -> Result<Vec<Image<'_>>> {
    if file.starts_with(fatbin::MAGIC) {
        fatbin::read(file)
    } else if file.starts_with(bundle::MAGIC) || file.starts_with(bundle::COMPRESSED_MAGIC) {
        bundle::read(file)
    } else if file.starts_with(elf::MAGIC) {
        Ok(vec![elf::read(file)?])
    } else {
        Ok(vec![ptx::read(file)?])
    }
}

/// Calls `read_container` until `file` is consumed, and numbers the containers that have images.
/// A linker concatenates one container per source file, with zero padding between them.
fn read_containers<'a>(
    file: &'a [u8],
    format_name: &'static str,
    mut read_container: impl FnMut(&mut ByteReader<'a>) -> Result<Vec<Image<'a>>>,
) -> Result<Vec<Image<'a>>> {
    let (mut reader, mut images) = (ByteReader::new(file, format_name), Vec::<Image>::new());
    loop {
        let container = images.last().map_or(0, |image| image.container + 1);
        images.extend(
            read_container(&mut reader)?
                .into_iter()
                .map(|image| Image { container, ..image }),
        );
        match reader.remaining_bytes().iter().position(|&byte| byte != 0) {
            Some(padding_size) => reader.take(padding_size as u64)?,
            None => return Ok(images),
        };
    }
}

/// GPU code compiled for one target architecture, and the symbols that it defines.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Image<'a> {
    /// The format of `code`.
    pub format: Format,
    /// The target architecture, such as `sm_90a`, `gfx942:sramecc+:xnack-` or `gfx11-generic`.
    pub target: String,
    /// The bytes to pass to a driver, extracted from their container and decompressed. PTX is ASCII
    /// and contains no NUL.
    pub code: Cow<'a, [u8]>,
    /// The kernels that it defines.
    pub kernels: Vec<Kernel>,
    /// The variables that it defines in global and constant memory.
    pub globals: Vec<Global>,
    /// The names of the `.func`s that PTX defines. Empty for other formats.
    pub functions: Vec<String>,
    /// Whether the image is a relocatable object file that has not been linked.
    pub relocatable: bool,
    /// The index of its fatbin or bundle, in a file that concatenates several, and otherwise 0.
    /// Images of one container are alternatives; different containers hold different code.
    pub container: usize,
}

/// The kind of code in an [`Image`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// NVIDIA's virtual ISA in text form, which the driver JIT-compiles.
    Ptx {
        /// The major and minor version of the ISA.
        version: (u32, u32),
    },
    /// NVIDIA's machine code.
    Cubin,
    /// AMD's machine code.
    AmdCodeObject {
        /// The code object version, from 3 to 6.
        version: u8,
    },
    /// A fatbin entry that this library cannot parse or load. `code` is its payload as stored.
    UnknownFatbinEntry {
        /// The kind field of the entry's header.
        kind: u16,
    },
    /// An offload bundle entry that this library cannot parse or load. `target` is its quoted ID.
    UnknownBundleEntry,
}

/// A function that the host can launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kernel {
    /// The symbol name, mangled if the source was C++.
    pub name: String,
    /// The arguments in declaration order, including hidden arguments.
    pub arguments: Vec<Argument>,
    /// Additional metadata, present only in AMD code objects.
    pub amd: Option<AmdKernel>,
}

/// One argument of a [`Kernel`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Argument {
    /// The byte offset in the kernel's argument buffer. In PTX it is `None` for an argument aligned
    /// to more than 16 bytes and for all later arguments, whose offsets depend on the architecture.
    pub offset: Option<u32>,
    /// The size in bytes.
    pub size: u32,
    /// Whether the runtime supplies it, and not the caller.
    pub hidden: bool,
    /// AMD's other metadata, such as `value_kind` and `type_name`.
    pub attributes: BTreeMap<String, String>,
}

/// The metadata of a kernel in an AMD code object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AmdKernel {
    /// The symbol name of the kernel descriptor.
    pub symbol: String,
    /// The declared size of the kernarg segment in bytes. It can end before or after the last listed
    /// argument.
    pub kernarg_size: u32,
    /// The alignment of the kernarg segment in bytes.
    pub kernarg_align: u32,
    /// The number of scalar registers per wavefront.
    pub sgpr_count: u32,
    /// The number of vector registers per work item.
    pub vgpr_count: u32,
    /// The bytes of static shared memory (LDS) per work group.
    pub group_segment_size: u32,
    /// The bytes of fixed private (stack) memory per work item.
    pub private_segment_size: u32,
    /// The number of work items per wavefront.
    pub wavefront_size: u32,
    /// The maximum number of work items per work group.
    pub max_workgroup_size: u32,
    /// The work-group dimensions that the kernel requires, if any.
    pub required_workgroup_size: Option<[u32; 3]>,
    /// The other metadata, such as `agpr_count` and `uses_dynamic_stack`.
    pub attributes: BTreeMap<String, String>,
}

/// A variable in device memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Global {
    /// The symbol name.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
}

impl<'a> Image<'a> {
    fn new(format: Format, target: String, code: &'a [u8]) -> Self {
        Self {
            format,
            target,
            code: code.into(),
            kernels: Vec::new(),
            globals: Vec::new(),
            functions: Vec::new(),
            relocatable: false,
            container: 0,
        }
    }

    /// Returns the kernel called `name`, if the image defines one.
    pub fn kernel(&self, name: &str) -> Option<&Kernel> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }

    /// Returns the source text if the image is PTX.
    pub fn ptx(&self) -> Option<&str> {
        match self.format {
            Format::Ptx { .. } => str::from_utf8(&self.code).ok(),
            _ => None,
        }
    }

    /// Copies the code, so that the image outlives the file.
    pub fn into_owned(self) -> Image<'static> {
        Image {
            format: self.format,
            target: self.target,
            code: self.code.into_owned().into(),
            kernels: self.kernels,
            globals: self.globals,
            functions: self.functions,
            relocatable: self.relocatable,
            container: self.container,
        }
    }
}

impl Kernel {
    /// The size of each argument that the caller passes.
    pub fn argument_sizes(&self) -> Vec<usize> {
        let explicit = self.arguments.iter().filter(|argument| !argument.hidden);
        explicit.map(|argument| argument.size as usize).collect()
    }
}

impl Argument {
    fn new_explicit(offset: Option<u32>, size: u32) -> Self {
        Self {
            offset,
            size,
            hidden: false,
            attributes: BTreeMap::new(),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ptx { version } => write!(f, "PTX {}.{}", version.0, version.1),
            Self::Cubin => f.write_str("cubin"),
            Self::AmdCodeObject { version } => write!(f, "AMD code object v{version}"),
            Self::UnknownFatbinEntry { kind } => {
                write!(f, "fatbin entry of unknown kind {kind:#x}")
            }
            Self::UnknownBundleEntry => f.write_str("unknown bundle entry"),
        }
    }
}

/// The format and the target: `PTX 8.0 for sm_90`.
impl fmt::Display for Image<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.format, self.target)
    }
}

/// Omits `code`, which can be megabytes long.
impl fmt::Debug for Image<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image")
            .field("format", &self.format)
            .field("target", &self.target)
            .field("kernels", &self.kernels)
            .field("globals", &self.globals)
            .field("functions", &self.functions)
            .finish_non_exhaustive()
    }
}

fn malformed_error(format_name: &str, reason: impl fmt::Display) -> Error {
    Error::Image(format!(
        "the {format_name} is truncated or damaged: {reason}"
    ))
}

/// Truncates and escapes untrusted `text` for use in a single-line error message.
fn quote_text(text: &str) -> String {
    format!("{:?}", text.chars().take(80).collect::<String>())
}
