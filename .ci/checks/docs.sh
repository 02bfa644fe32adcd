#!/usr/bin/env bash
# The Rust, C and CUDA C++ code in docs/ compiles.
set -euo pipefail
python3 .ci/docs/compile.py docs/*.md
