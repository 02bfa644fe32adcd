#!/usr/bin/env bash
# The committed PTX matches the Rust source, and ptxas assembles it.
set -euo pipefail
scripts/build-kernels --check
