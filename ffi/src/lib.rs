//! The C ABI of gpudev. `include/gpudev.h` is generated from this crate. Its preamble, which is in
//! `cbindgen.toml`, states the conventions that every function follows.
//!
//! Exporting a symbol is unsafe, so the whole crate allows `unsafe`. Pointers from C are
//! dereferenced only in `boundary`, and handles are resolved only in `handle`.
#![allow(unsafe_code, non_camel_case_types)]

mod allocations;
mod batch;
mod biased_lock;
mod boundary;
mod copy;
mod device;
mod flag;
mod function;
mod gather;
mod handle;
mod image;
mod info;
mod launch;
mod log;
mod mapping;
mod memory;
mod module;
mod packet;
mod pool;
mod ring;
mod scatter;
mod stream;

// Included by path, because these are not part of the public Rust API.
#[path = "../../src/sys/lock.rs"]
mod lock;
#[path = "../../src/sys/membarrier.rs"]
mod membarrier;
#[path = "../../src/sys/per_process.rs"]
mod per_process;
#[path = "../../src/sys/thread_index.rs"]
mod thread_index;
