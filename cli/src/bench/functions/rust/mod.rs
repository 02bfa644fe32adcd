//! The Rust packet functions. `scripts/build-kernels` also compiles each file to PTX.

pub mod count_flow;
pub mod encrypt_chacha20;
pub mod match_destination;
pub mod push_vlan;
pub mod report_destination;
pub mod rewrite_headers;
pub mod scan_dfa;
