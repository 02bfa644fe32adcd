//! Compiles packet functions from Rust to PTX, on stable Rust with the `rust-src` component.
//!
//! In `build.rs`, name the directory of a `no_std` library crate in your workspace:
//!
//! ```no_run
//! gpudev_build::build_function("filter")?;
//! # Ok::<(), gpudev_build::Error>(())
//! ```
//!
//! `gpudev::load_function!` then loads the function on a GPU or on the CPU device.
//!
//! | Environment variable | Meaning |
//! |---|---|
//! | `RUSTC`, `CARGO` | The programs to run. By default they are found in `PATH` |
//! | `RUST_SRC` | The directory that contains `library/core`, instead of the `rust-src` component |
//! | `GPUDEV_PTX_CACHE` | A directory in which all builds share `core`, compiled for the GPU |

mod cargo;
mod compiler;
mod error;

use std::path::{Path, PathBuf};
use std::{env, fs};

pub use compiler::Compiler;
pub use error::Error;

/// Compiles the library crate in `crate_directory`, with its dependencies and default features,
/// to `$OUT_DIR/CRATE_NAME.ptx`, and tells Cargo which files it depends on. Call it in `build.rs`.
///
/// A relative `crate_directory` starts at the calling package. The crate must be a member of that
/// package's workspace, so that one `Cargo.lock` selects the dependencies for the host and the GPU.
pub fn build_function(crate_directory: impl AsRef<Path>) -> Result<(), Error> {
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").ok_or(Error::NotInBuildScript)?);
    let package = cargo::Package::read(crate_directory.as_ref())?;
    // A build script runs in the directory of its package.
    package.check_same_workspace(Path::new("."))?;
    let compiler = Compiler::new(&output_directory)?;
    let target_directory = output_directory.join("gpudev-target");
    let output = package.compile(&compiler, &target_directory, &["--locked"])?;

    let ptx_path = output_directory.join(format!("{}.ptx", package.crate_name));
    fs::write(&ptx_path, output.ptx).map_err(Error::from_io("write", &ptx_path))?;
    for input in [output.manifests, package.list_inputs(&target_directory)?].concat() {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    Ok(())
}
