//! The program behind `scripts/rust-to-ptx`. Unlike `gpudev compile`, it builds without `gpudev`,
//! which embeds the PTX that it generates. Usage: rust_to_ptx GPUDEV_ROOT PATH OUTPUT

use std::path::PathBuf;
use std::{env, fs};

use gpudev_build::Compiler;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [gpudev_root, path, output] = &arguments[..] else {
        return Err("usage: rust_to_ptx GPUDEV_ROOT PATH OUTPUT".into());
    };
    let compiler = Compiler::new(&gpudev_root.join("target/ptx-sysroot"))?;
    let ptx = if path.is_dir() {
        compiler.compile_crate(path)?
    } else {
        compiler.compile_file(path, gpudev_root)?
    };
    Ok(fs::write(output, ptx)?)
}
