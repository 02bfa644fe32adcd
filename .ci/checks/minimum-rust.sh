#!/usr/bin/env bash
# The workspace builds on the minimum Rust that Cargo.toml states, with the committed Cargo.lock.
set -euo pipefail
version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
toolchain=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}/rust-$version
if [[ ! -x $toolchain/bin/cargo ]]; then
    micromamba create -q -y -p "$toolchain" -c conda-forge --no-deps \
        "rust=$version" "rust-std-x86_64-unknown-linux-gnu=$version"
fi
export PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/rust-$version
rustc --version | grep -F "rustc $version."
cargo build --quiet --locked --workspace --all-features --config profile.dev.opt-level=0
