//! Builds a mock of NVIDIA's libraries, and makes a child process load it instead of the real ones.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

const SOURCES: [(&str, &str); 5] = [
    ("mock.h", include_str!("mock.h")),
    ("state.c", include_str!("state.c")),
    ("memory.c", include_str!("memory.c")),
    ("compute.c", include_str!("compute.c")),
    ("maps.c", include_str!("maps.c")),
];

pub const CUDA: &str = "libcuda.so.1";
pub const GDRCOPY: &str = "libgdrapi.so.2";
pub const VULKAN: &str = "libvulkan.so.1";

/// The configuration of the mock. The default is one H100 with Vulkan.
#[derive(Clone, Debug)]
pub struct MockDriver {
    pub libraries: Vec<&'static str>,
    /// Version-script patterns for the symbols that the libraries do not export.
    pub hidden_symbols: Vec<&'static str>,
    pub environment: BTreeMap<String, String>,
}

impl MockDriver {
    pub fn new() -> Self {
        Self {
            libraries: vec![CUDA, VULKAN],
            hidden_symbols: Vec::new(),
            environment: BTreeMap::new(),
        }
    }

    /// Sets a device attribute by its number, or one of the settings that the C files read.
    pub fn with_setting(mut self, setting: impl std::fmt::Display, value: i64) -> Self {
        self.environment
            .insert(format!("MOCK_{setting}"), value.to_string());
        self
    }

    /// Builds the mock and makes `command` load it. The libraries exist until the result is
    /// dropped.
    pub fn install(&self, command: &mut Command) -> TempDir {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = |name| directory.path().join(name);
        for (name, text) in SOURCES {
            fs::write(path(name), text).unwrap();
        }
        let hidden_symbols: String = self
            .hidden_symbols
            .iter()
            .map(|name| format!("{name};"))
            .collect();
        fs::write(
            path("exports"),
            format!("{{ local: none; {hidden_symbols} }};"),
        )
        .unwrap();
        let built = Command::new("cc")
            .current_dir(&directory)
            .args([
                "-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror",
            ])
            .args([
                "-Wl,-Bsymbolic,--version-script=exports,-z,nodelete",
                "-o",
                "mock.so",
            ])
            .args(SOURCES[1..].iter().map(|(name, _)| name))
            .status();
        assert!(built.unwrap().success());
        for library in [CUDA, GDRCOPY, VULKAN] {
            if self.libraries.contains(&library) {
                // One file under every name is loaded once, so the libraries share their state.
                symlink("mock.so", path(library)).unwrap();
            } else {
                // An empty file stops the loader from finding the host's real library.
                fs::write(path(library), "").unwrap();
            }
        }
        command
            .env("LD_LIBRARY_PATH", directory.path())
            .env_remove("CUDA_VISIBLE_DEVICES")
            .envs(&self.environment);
        directory
    }
}
