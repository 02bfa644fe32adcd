//! Builds and controls the mock runtime in this directory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicI64, AtomicU32};

use gpudev::probe::{BackendKind, DeviceInfo, probe};
use gpudev::{Device, Selector};
use libloading::Library;

use crate::common::{TIMEOUT, enter_subprocess, skip_test};

/// The mock's GPUs. The last has no peer access to the others.
pub const GFX942: usize = 0;
pub const GFX90A: usize = 1;
pub const GFX1100: usize = 2;

pub struct MockRuntime(&'static Library);

/// Runs `test` in a separate process, whose `libhsa-runtime64.so.1` is the mock.
/// `mock.h` lists the options.
pub fn with_mock(options: &str, test: impl FnOnce(&MockRuntime)) {
    if !Path::new("/usr/include/hsa/hsa.h").exists() {
        return skip_test("the mock runtime needs libhsa-runtime-dev");
    }
    if !enter_subprocess() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let library = directory.path().join("mock.so");
    let built = Command::new("cc")
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hsa/mock"))
        .args([
            "-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror",
        ])
        .args(["agents.c", "executables.c", "memory.c", "queues.c"])
        .args(["-Wl,-soname,libhsa-runtime64.so.1", "-o"])
        .arg(&library)
        .status();
    assert!(built.unwrap().success());
    // SAFETY: no other thread reads the environment, and the library has no initializers.
    let library = unsafe {
        std::env::set_var("MOCK_HSA", options);
        Library::new(library).unwrap()
    };
    drop(directory);
    test(&MockRuntime(Box::leak(Box::new(library))));
}

impl MockRuntime {
    /// # Safety
    /// `T` is the symbol's type.
    unsafe fn get_symbol<T: Copy>(&self, name: &str) -> T {
        // SAFETY: `T` is the symbol's type, as `# Safety` requires.
        *unsafe { self.0.get::<T>(format!("mock_{name}")) }.unwrap()
    }

    /// Returns one of the `atomic_long` counters of `mock.h`.
    pub fn get_counter(&self, name: &str) -> &'static AtomicI64 {
        // SAFETY: the counters are `atomic_long`s, and the library is never unloaded.
        unsafe { self.get_symbol(name) }
    }

    pub fn get_flush_register(&self) -> &'static AtomicU32 {
        // SAFETY: the register is an aligned `uint32_t`, and the library is never unloaded.
        unsafe { self.get_symbol("flush_register") }
    }

    /// Returns the owner and the kind of the pool that contains `address`.
    pub fn get_pool(&self, address: u64) -> (&'static str, &'static str) {
        // SAFETY: this is the signature of `mock_get_pool` in `memory.c`.
        let pool = unsafe { self.get_symbol::<extern "C" fn(u64) -> usize>("get_pool") }(address);
        let owners = ["", "far cpu", "near cpu", "gfx942", "gfx90a", "gfx1100"];
        (
            owners[pool / 4],
            ["group", "kernarg", "fine", "coarse"][pool % 4],
        )
    }

    /// Raises a memory fault on the first GPU, and returns whether a handler handled it.
    pub fn raise_memory_fault(&self) -> bool {
        const FIRST_GPU: u64 = 3;
        // SAFETY: this is the signature of `mock_memory_fault` in `queues.c`.
        let report = unsafe { self.get_symbol::<extern "C" fn(u64, u64) -> bool>("memory_fault") };
        report(FIRST_GPU, 0)
    }
}

/// Opens an AMD GPU, whatever other GPUs the machine has.
pub fn try_open_gpu(ordinal: usize) -> Result<Device, String> {
    let found = probe();
    let is_selected = |gpu: &DeviceInfo| (gpu.backend, gpu.ordinal) == (BackendKind::Hsa, ordinal);
    let selected = found.indexed().find(|(_, gpu)| is_selected(gpu));
    match selected {
        Some((index, _)) => Device::open(Selector::Index(index)).map_err(|error| error.to_string()),
        None => {
            let mut reasons = found.unavailable.into_iter();
            Err(reasons
                .find(|reason| reason.backend == BackendKind::Hsa)
                .unwrap()
                .reason)
        }
    }
}

pub fn open_gpu(ordinal: usize) -> Device {
    try_open_gpu(ordinal).unwrap()
}

/// Asserts that `result` is an error, and returns its message.
#[track_caller]
pub fn expect_error<T>(result: gpudev::Result<T>) -> String {
    result.err().expect("expected an error").to_string()
}

/// Runs `body` in a forked child, which must neither panic nor hang, and returns its result.
pub fn run_in_fork(body: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child exits with `_exit`, and the process's other threads hold no locks.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(TIMEOUT.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).map_or(2, i32::from));
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert!(
        libc::WIFEXITED(status) && libc::WEXITSTATUS(status) < 2,
        "status {status:#x}"
    );
    libc::WEXITSTATUS(status) == 1
}
