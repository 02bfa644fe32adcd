#!/usr/bin/env bash
# The fuzz targets, which are outside the workspace, are formatted, compile and link.
set -euo pipefail
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/fuzz
cargo fmt --manifest-path fuzz/Cargo.toml --check
cargo build --quiet --locked --manifest-path fuzz/Cargo.toml --bins
