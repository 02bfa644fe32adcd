//! Loads the benchmarked packet functions, each written in Rust and in CUDA C++.

use anyhow::Result;
use gpudev::{Device, Function, Verdict, kernel};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    Rust,
    CudaCpp,
}

impl Language {
    pub const ALL: [Self; 2] = [Self::Rust, Self::CudaCpp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rust => "Rust",
            Self::CudaCpp => "CUDA C++",
        }
    }
}

/// One packet function, compiled for the CPU device and from both languages for a GPU.
#[derive(Clone, Copy)]
pub struct Program {
    host_function: fn(&mut kernel::Packet) -> Verdict,
    rust_ptx: &'static str,
    cuda_ptx: &'static str,
}

impl Program {
    #[allow(unsafe_code)]
    pub fn load(&self, device: &Device, language: Language) -> Result<Function> {
        // SAFETY: each function accesses only its packet, its headroom and its published state.
        Ok(unsafe {
            match language {
                Language::Rust => Function::new(device, self.host_function, self.rust_ptx),
                Language::CudaCpp => Function::from_ptx(device, self.cuda_ptx),
            }
        }?)
    }
}

macro_rules! define_programs {
    ($($constant:ident = $name:ident;)*) => {$(
        pub const $constant: Program = Program {
            host_function: super::rust::$name::$name,
            rust_ptx: include_str!(concat!("rust/", stringify!($name), ".ptx")),
            cuda_ptx: include_str!(concat!("cuda/", stringify!($name), ".ptx")),
        };
    )*};
}

define_programs! {
    COUNT_FLOW = count_flow;
    ENCRYPT_CHACHA20 = encrypt_chacha20;
    MATCH_DESTINATION = match_destination;
    PUSH_VLAN = push_vlan;
    REPORT_DESTINATION = report_destination;
    REWRITE_HEADERS = rewrite_headers;
    SCAN_DFA = scan_dfa;
}
