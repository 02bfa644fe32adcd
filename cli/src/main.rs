//! The `gpudev` command.

mod bench;
mod check;
mod compile;
mod info;
mod inspect;
mod json;
mod timeout;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use gpudev::Selector;

/// Lists, checks and measures the GPUs that gpudev can drive.
#[derive(Parser)]
#[command(name = "gpudev", version)]
enum Command {
    /// List the GPUs, their capabilities, and how to enable missing ones
    Info {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Run a self-test for each capability of a device; exit with 1 if one fails
    Check {
        /// cpu, or a GPU's index, PCI address or UUID
        #[arg(long, default_value = "0")]
        device: Selector,
    },
    /// List the images, kernels and globals in a file of GPU code; needs no GPU
    Inspect {
        /// PTX, a cubin or fatbin, an AMD code object or a Clang offload bundle
        file: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Compile a packet function from Rust to PTX; needs Rust with rust-src, and no GPU
    Compile {
        /// The directory of a no_std library crate, or one Rust file
        path: PathBuf,
        /// The PTX file to write
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Benchmark a device and verify every result
    Bench(bench::Options),
    /// The child process of the sharing self-test; standard input is the shared buffer's descriptor
    #[command(name = check::IMPORTER, hide = true)]
    Importer { device: Selector },
}

fn run(command: Command) -> Result<()> {
    let output = &mut io::stdout();
    match command {
        Command::Info { json } => info::run(output, json),
        Command::Check { device } => check::run(output, device),
        Command::Inspect { file, json } => inspect::run(output, &file, json),
        Command::Compile { path, output } => compile::run(&path, &output),
        Command::Bench(options) => bench::run(options),
        Command::Importer { device } => check::run_importer(device),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else {
        return ExitCode::SUCCESS;
    };
    // A reader such as `head` closed the pipe, which needs no message.
    let is_broken_pipe = error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe);
    if !is_broken_pipe {
        eprintln!("gpudev: {error:#}");
    }
    ExitCode::FAILURE
}
