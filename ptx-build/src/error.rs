//! The error type, whose messages include the fix.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Why a compilation failed.
#[non_exhaustive]
pub enum Error {
    /// [`build_function`](crate::build_function) was called without `OUT_DIR`.
    NotInBuildScript,
    /// The source of `core` is not installed.
    MissingRustSource {
        /// The file that does not exist.
        path: PathBuf,
    },
    /// `core` did not compile, usually because its source is that of another Rust version.
    IncompatibleRustSource {
        /// The root file of `core`.
        path: PathBuf,
        /// The output of `rustc --version`.
        rustc_version: String,
        /// The compiler's first error.
        log: String,
    },
    /// The manifest defines no library.
    NotALibrary {
        /// The path of `Cargo.toml`.
        manifest: PathBuf,
    },
    /// The crate is outside the caller's workspace, so the GPU could get other dependency versions.
    NotInWorkspace {
        /// The path of `Cargo.toml`.
        manifest: PathBuf,
    },
    /// The function, or one of its dependencies, uses `std` or `alloc`.
    NeedsStd {
        /// The name of the crate that uses it.
        crate_name: String,
        /// The compiler's first error.
        log: String,
    },
    /// The crate exports neither a packet function nor a kernel.
    NoFunction {
        /// The name of the crate.
        crate_name: String,
    },
    /// `rustc` or `cargo` reported an error.
    CommandFailed {
        /// The program that failed.
        program: PathBuf,
        /// Its diagnostics.
        log: String,
    },
    /// A file could not be accessed, or a program could not be started.
    Io {
        /// The operation, such as `read`.
        operation: &'static str,
        /// The file or program.
        path: PathBuf,
        /// The operating system's error.
        error: io::Error,
    },
}

impl Error {
    pub(crate) fn from_io(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        move |error| Self::Io {
            operation,
            path,
            error,
        }
    }

    /// Returns `NeedsStd` if `diagnostic`, from compiling `crate_name`, reports a missing `std` or
    /// `alloc`. The compiler's own advice, to install the target, would not help.
    pub(crate) fn detect_std_use(crate_name: &str, diagnostic: &str) -> Option<Self> {
        let line = diagnostic.lines().find(|line| {
            line.ends_with("can't find crate for `std`")
                || line.ends_with("can't find crate for `alloc`")
        })?;
        Some(Self::NeedsStd {
            crate_name: crate_name.into(),
            log: line.into(),
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NotInBuildScript => {
                write!(
                    formatter,
                    "OUT_DIR is not set: call `build_function` from build.rs"
                )
            }
            Self::MissingRustSource { path } => write!(
                formatter,
                "{} is missing: run `rustup component add rust-src`, or set RUST_SRC to the \
                 directory that contains `library`",
                path.display()
            ),
            Self::IncompatibleRustSource {
                path,
                rustc_version,
                log,
            } => write!(
                formatter,
                "{} does not compile with {rustc_version}: use the `rust-src` of that version, \
                 and check RUST_SRC\n{log}",
                path.display()
            ),
            Self::NotALibrary { manifest } => write!(
                formatter,
                "{} defines no library: name the directory of the crate whose src/lib.rs calls \
                 `packet_function!`",
                manifest.display()
            ),
            Self::NotInWorkspace { manifest } => write!(
                formatter,
                "{} is not in this workspace: add its directory to `members` under \
                 `[workspace]` in your top-level Cargo.toml",
                manifest.display()
            ),
            Self::NeedsStd { crate_name, log } => write!(
                formatter,
                "crate `{crate_name}` uses `std` or `alloc`, but the GPU has only `core`. If it is \
                 your crate, add `#![no_std]`. If it is a dependency, set `default-features = \
                 false` on it, or on the dependency that uses it, and enable neither `std` nor \
                 `alloc`; otherwise replace it with a `no_std` crate\n{log}"
            ),
            Self::NoFunction { crate_name } => write!(
                formatter,
                "crate `{crate_name}` exports no packet function: add \
                 `gpudev_kernel::packet_function!(thread, FUNCTION);`"
            ),
            Self::CommandFailed { program, log } => {
                write!(
                    formatter,
                    "{} failed:\n{}",
                    program.display(),
                    log.trim_end()
                )
            }
            Self::Io {
                operation,
                path,
                error,
            } => {
                write!(formatter, "cannot {operation} {}: {error}", path.display())
            }
        }
    }
}

// `unwrap`, and an error returned from `main`, print `Debug`, which must show the fix too.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for Error {}
