//! `gpudev compile`: compiles a crate or one Rust file to PTX.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use gpudev_build::Compiler;
use include_dir::{Dir, include_dir};
use tempfile::TempDir;

/// The source of `gpudev_kernel`, since a single file has no manifest that could locate it.
static KERNEL_SOURCE: [(&str, Dir); 2] = [
    (
        "kernel/src",
        include_dir!("$CARGO_MANIFEST_DIR/../kernel/src"),
    ),
    (
        "kernel/include",
        include_dir!("$CARGO_MANIFEST_DIR/../kernel/include"),
    ),
];

pub fn run(path: &Path, output: &Path) -> Result<()> {
    let input = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    let is_input = fs::metadata(output)
        .is_ok_and(|file| (file.dev(), file.ino()) == (input.dev(), input.ino()));
    ensure!(
        !is_input,
        "--output {} would overwrite the input",
        output.display()
    );

    let compiler = Compiler::new(&get_cache_directory()?)?;
    let ptx = if input.is_dir() {
        compiler.compile_crate(path)?
    } else {
        let root = extract_kernel_source().context("cannot extract the source of gpudev_kernel")?;
        compiler.compile_file(path, root.path())?
    };
    fs::write(output, ptx).with_context(|| format!("cannot write {}", output.display()))
}

fn get_cache_directory() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base
        .context("no cache directory: set HOME or XDG_CACHE_HOME")?
        .join("gpudev"))
}

fn extract_kernel_source() -> Result<TempDir> {
    let root = TempDir::new()?;
    for (name, files) in &KERNEL_SOURCE {
        let directory = root.path().join(name);
        fs::create_dir_all(&directory)?;
        files.extract(directory)?;
    }
    Ok(root)
}
