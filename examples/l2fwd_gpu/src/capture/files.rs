//! Opens the input and the output.

use std::fs::{File, Metadata};
use std::io::{self, Cursor, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::{AccessFlags, eaccess};

use super::compression::{ByteStream, decompress};
use super::format::{Next, Parser};
use super::replacement::Replacement;

/// A stream that starts as a capture does, with any compression removed.
pub struct Input {
    pub name: String,
    pub bytes: ByteStream,
    metadata: Metadata,
}

impl Input {
    /// `progress` follows the bytes that are read from a regular file.
    pub fn open(path: &Path, progress: &ProgressBar) -> Result<Self> {
        let (name, file) = if is_standard(path) {
            ("standard input".into(), duplicate(io::stdin()))
        } else {
            (format!("{path:?}"), File::open(path))
        };
        let opened = file
            .map_err(Into::into)
            .and_then(|file| decode(file, progress));
        let (bytes, metadata) = opened.with_context(|| format!("cannot read {name}"))?;
        Ok(Self {
            name,
            bytes,
            metadata,
        })
    }

    /// Whether another process is writing it.
    pub fn is_pipe(&self) -> bool {
        let kind = self.metadata.file_type();
        kind.is_fifo() || kind.is_socket()
    }
}

fn decode(file: File, progress: &ProgressBar) -> Result<(ByteStream, Metadata)> {
    ensure!(!file.is_terminal(), "it is a terminal");
    let metadata = file.metadata()?;
    if metadata.is_file() {
        progress.set_length(metadata.len());
    }
    widen_pipe(&file);
    let mut bytes = decompress(Box::new(progress.wrap_read(file)))?;
    let mut start = Vec::new();
    // The whole file header is judged here, before the output is touched.
    while let Next::Incomplete(size) = Parser::default().next(&start)? {
        let missing = (size - start.len()) as u64;
        if bytes.by_ref().take(missing).read_to_end(&mut start)? == 0 {
            match start.len() {
                0 => bail!("not a capture: it is empty"),
                size => bail!("not a capture: it ends after {size} bytes, inside the file header"),
            }
        }
    }
    Ok((Box::new(Cursor::new(start).chain(bytes)), metadata))
}

/// Where the capture goes.
pub struct Output {
    pub name: String,
    target: Target,
}

enum Target {
    /// A file that does not exist yet.
    New(PathBuf),
    /// A regular file whose content must survive an incomplete run.
    Existing(PathBuf, File),
    /// An empty regular file.
    Empty(File),
    /// Standard output, a FIFO or a device.
    Stream(File),
}

impl Output {
    /// Validates `path`, without creating or changing any file.
    pub fn open(path: &Path, input: &Input) -> Result<Self> {
        // Reopening `/dev/stdout` would lose the shell's file offset and append mode.
        let is_stdout = is_standard_output(path);
        let (name, file) = if is_stdout {
            ("standard output".into(), duplicate(io::stdout()))
        } else {
            (format!("{path:?}"), File::options().write(true).open(path))
        };
        let prepare = || {
            let file = match file {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let directory = Path::new(".").join(path.parent().ok_or(error)?);
                    eaccess(&directory, AccessFlags::W_OK).map_err(io::Error::from)?;
                    return Ok(Target::New(path.into()));
                }
                file => file?,
            };
            ensure!(!file.is_terminal(), "it is a terminal");
            let metadata = file.metadata()?;
            // A socket has a stream for each direction.
            let is_input =
                same_file(&metadata, &input.metadata) && !metadata.file_type().is_socket();
            ensure!(!is_input, "it is the same file as the input");
            widen_pipe(&file);
            Ok(match metadata.len() {
                _ if is_stdout || !metadata.is_file() => Target::Stream(file),
                0 => Target::Empty(file),
                _ => Target::Existing(path.into(), file),
            })
        };
        let target = prepare().with_context(|| format!("cannot write {name}"))?;
        Ok(Self { name, target })
    }

    /// If the output file has content, redirects the output to a temporary file and returns that.
    pub(super) fn redirect_to_temporary(&mut self) -> Result<Option<Replacement>> {
        let Target::Existing(path, file) = &self.target else {
            return Ok(None);
        };
        let replacement = Replacement::create(path, file.try_clone()?)
            .with_context(|| format!("cannot create a temporary file to replace {}", self.name))?;
        self.target = Target::Empty(replacement.clone_file()?);
        Ok(Some(replacement))
    }

    /// Whether bytes that have been written can be corrected later.
    pub(super) fn is_seekable(&self) -> bool {
        !matches!(self.target, Target::Stream(_))
    }

    pub(super) fn start(self) -> io::Result<File> {
        match self.target {
            Target::New(path) => File::create(path),
            Target::Empty(file) | Target::Stream(file) => Ok(file),
            Target::Existing(..) => Err(io::ErrorKind::AlreadyExists.into()),
        }
    }
}

/// Whether a capture written to `path` would mix with text on standard output.
pub fn is_standard_output(path: &Path) -> bool {
    let standard = duplicate(io::stdout()).and_then(|file| file.metadata());
    is_standard(path)
        || matches!((path.metadata(), standard), (Ok(named), Ok(standard))
            if same_file(&named, &standard) && !named.file_type().is_char_device())
}

fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// A standard stream without Rust's line buffer.
fn duplicate(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}

/// Saves wake-ups. It fails, harmlessly, on anything but a pipe.
fn widen_pipe(file: &File) {
    let _ = fcntl(file, FcntlArg::F_SETPIPE_SZ(1 << 20));
}
