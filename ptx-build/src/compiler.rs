//! Runs `rustc` for the GPU target: its flags, its sysroot, and single files.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{self, Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use tempfile::TempDir;

use crate::Error;
use crate::cargo::Package;

pub(crate) const TARGET: &str = "nvptx64-nvidia-cuda";

/// Old PTX links with newer PTX, and loads on every GPU from Volta on.
const CODEGEN_FLAGS: [&str; 8] = [
    "-Ctarget-cpu=sm_70",
    "-Ctarget-feature=+ptx70",
    "-Copt-level=3",
    "-Ccodegen-units=1",
    "-Cdebuginfo=0",
    "-Zunstable-options",
    "-Zmerge-functions=disabled",
    "-Awarnings",
];

const COMPILER_BUILTINS: &str = "#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]";

/// The installed Rust compiler, with `core` compiled for the GPU.
#[derive(Debug)]
pub struct Compiler {
    sysroot: PathBuf,
    rust_source: PathBuf,
    has_immediate_abort: bool,
}

impl Compiler {
    /// Compiles `core` into `cache_directory`, or into `$GPUDEV_PTX_CACHE` if that is set, unless
    /// it is already there. Concurrent processes can share the directory.
    pub fn new(cache_directory: &Path) -> Result<Self, Error> {
        let version = read_stdout(create_command("RUSTC", "rustc").arg("--version"))?;
        let rust_source = match get_path_variable("RUST_SRC") {
            Some(directory) => directory,
            None => {
                let sysroot = read_stdout(create_command("RUSTC", "rustc").arg("--print=sysroot"))?;
                Path::new(&sysroot).join("lib/rustlib/src/rust")
            }
        };
        let cache_directory =
            get_path_variable("GPUDEV_PTX_CACHE").unwrap_or(cache_directory.into());
        let cache_directory = make_absolute(&cache_directory)?;
        let mut hasher = DefaultHasher::new();
        (&version, CODEGEN_FLAGS).hash(&mut hasher);
        let compiler = Self {
            sysroot: cache_directory.join(format!("sysroot-{:016x}", hasher.finish())),
            rust_source: make_absolute(&rust_source)?,
            has_immediate_abort: has_immediate_abort(&version),
        };
        if !compiler.sysroot.exists() {
            compiler.build_sysroot(&cache_directory, version)?;
        }
        Ok(compiler)
    }

    /// Returns the PTX of the library crate in `crate_directory`, with its dependencies and default
    /// features. Intermediate files stay in the crate's target directory.
    pub fn compile_crate(&self, crate_directory: &Path) -> Result<String, Error> {
        let package = Package::read(crate_directory)?;
        Ok(package
            .compile(self, &package.target_directory.join("gpudev"), &[])?
            .ptx)
    }

    /// Returns the PTX of the file `source`, which can use only `core` and `gpudev_kernel`.
    /// `gpudev_root` is a directory that contains gpudev's `kernel/src` and `kernel/include`.
    pub fn compile_file(&self, source: &Path, gpudev_root: &Path) -> Result<String, Error> {
        let scratch = create_scratch_directory(&env::temp_dir())?;
        let create_rustc = |crate_type, crate_name| {
            let mut command = self.create_rustc(crate_type, crate_name, scratch.path());
            command.arg(format_remap_flag(gpudev_root));
            command
        };
        read_stdout(
            create_rustc("rlib", "gpudev_kernel").arg(gpudev_root.join("kernel/src/lib.rs")),
        )?;

        let mut extern_flag = OsString::from("--extern=gpudev_kernel=");
        extern_flag.push(scratch.path().join("libgpudev_kernel.rlib"));
        // LTO includes the functions that were not inlined. It runs only for an archive.
        let mut command = create_rustc("staticlib", "function");
        command
            .args(["-Clto=fat", "--emit=asm,link"])
            .arg(extern_flag)
            .arg("--")
            .arg(source);
        read_stdout(&mut command).map_err(|error| match &error {
            Error::CommandFailed { log, .. } => {
                Error::detect_std_use(&source.to_string_lossy(), log).unwrap_or(error)
            }
            _ => error,
        })?;
        read_ptx(&scratch.path().join("function.s"))
    }

    /// The flags for every crate that is compiled for the GPU.
    pub(crate) fn get_flags(&self) -> Vec<OsString> {
        let panic_flag = if self.has_immediate_abort {
            "-Cpanic=immediate-abort"
        } else {
            "-Cpanic=abort"
        };
        let mut flags = Vec::from(CODEGEN_FLAGS.map(OsString::from));
        flags.extend([panic_flag.into(), format_remap_flag(&self.rust_source)]);
        flags.extend(["--sysroot".into(), self.sysroot.clone().into()]);
        flags
    }

    fn create_rustc(&self, crate_type: &str, crate_name: &str, output_directory: &Path) -> Command {
        let mut command = create_command("RUSTC", "rustc");
        command.env("RUSTC_BOOTSTRAP", "1").args(self.get_flags());
        command.args(["--edition=2024", "--target", TARGET]);
        command.args(["--crate-type", crate_type, "--crate-name", crate_name]);
        command.arg("--out-dir").arg(output_directory);
        command
    }

    /// Builds in a scratch directory and renames it, so that no process sees a partial sysroot.
    fn build_sysroot(&self, cache_directory: &Path, rustc_version: String) -> Result<(), Error> {
        let path = self.rust_source.join("library/core/src/lib.rs");
        if !path.is_file() {
            return Err(Error::MissingRustSource { path });
        }
        let scratch = create_scratch_directory(cache_directory)?;
        let staging = Self {
            sysroot: scratch.path().join("sysroot"),
            rust_source: self.rust_source.clone(),
            ..*self
        };
        let library_directory = staging.sysroot.join(format!("lib/rustlib/{TARGET}/lib"));
        fs::create_dir_all(&library_directory)
            .map_err(Error::from_io("create", &library_directory))?;

        let mut command = staging.create_rustc("rlib", "core", &library_directory);
        if !self.has_immediate_abort {
            command.arg(r#"--cfg=feature="panic_immediate_abort""#);
        }
        read_stdout(command.arg(&path)).map_err(|error| match error {
            Error::CommandFailed { log, .. } if log.starts_with("error") => {
                let log = log.split("\n\n").next().unwrap_or_default().into();
                Error::IncompatibleRustSource {
                    path,
                    rustc_version,
                    log,
                }
            }
            error => error,
        })?;

        let builtins = scratch.path().join("compiler_builtins.rs");
        fs::write(&builtins, COMPILER_BUILTINS).map_err(Error::from_io("write", &builtins))?;
        let mut command = staging.create_rustc("rlib", "compiler_builtins", &library_directory);
        read_stdout(command.arg(format_remap_flag(scratch.path())).arg(builtins))?;

        match fs::rename(&staging.sysroot, &self.sysroot) {
            // A concurrent build finished first.
            Err(_) if self.sysroot.exists() => Ok(()),
            result => result.map_err(Error::from_io("create", &self.sysroot)),
        }
    }
}

/// Rust 1.92 replaced the `panic_immediate_abort` feature of `core` with a panic strategy.
fn has_immediate_abort(rustc_version: &str) -> bool {
    let minor_version = rustc_version
        .split('.')
        .nth(1)
        .and_then(|text| text.parse::<u32>().ok());
    minor_version.is_none_or(|minor_version| minor_version >= 92)
}

/// Keeps `directory` out of the PTX, so that the output is the same on every machine.
fn format_remap_flag(directory: &Path) -> OsString {
    OsString::from_iter([
        "--remap-path-prefix=".as_ref(),
        directory.as_os_str(),
        "=".as_ref(),
    ])
}

fn get_path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn make_absolute(path: &Path) -> Result<PathBuf, Error> {
    path::absolute(path).map_err(Error::from_io("resolve", path))
}

pub(crate) fn create_scratch_directory(parent: &Path) -> Result<TempDir, Error> {
    fs::create_dir_all(parent)
        .and_then(|()| TempDir::new_in(parent))
        .map_err(Error::from_io("create a directory in", parent))
}

/// A command for the program that the environment variable `variable` names, or `default_program`.
pub(crate) fn create_command(variable: &str, default_program: &str) -> Command {
    Command::new(get_path_variable(variable).unwrap_or(default_program.into()))
}

pub(crate) fn run_command(command: &mut Command) -> Result<Output, Error> {
    command
        .output()
        .map_err(Error::from_io("run", command.get_program().as_ref()))
}

/// Runs `command`, and returns its trimmed standard output if it succeeds.
pub(crate) fn read_stdout(command: &mut Command) -> Result<String, Error> {
    let output = run_command(command)?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr).into();
        return Err(Error::CommandFailed {
            program: command.get_program().into(),
            log,
        });
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// Reads the PTX at `path`, without comment lines and blank lines.
pub(crate) fn read_ptx(path: &Path) -> Result<String, Error> {
    let ptx = fs::read_to_string(path).map_err(Error::from_io("read", path))?;
    let is_code = |line: &&str| !line.trim().is_empty() && !line.trim_start().starts_with("//");
    Ok(ptx
        .lines()
        .filter(is_code)
        .flat_map(|line| [line, "\n"])
        .collect())
}

#[cfg(test)]
mod tests {
    use super::has_immediate_abort;

    #[test]
    fn panic_strategy_depends_on_rustc_version() {
        assert!(!has_immediate_abort("rustc 1.88.0 (6b00bc388 2025-06-23)"));
        assert!(!has_immediate_abort("rustc 1.91.1"));
        assert!(has_immediate_abort("rustc 1.92.0"));
        assert!(has_immediate_abort("rustc 1.100.0-nightly"));
    }
}
