#!/usr/bin/env bash
# The image reader against fresh output of nvcc and clang.
set -euo pipefail
PATH=$CUDA_HOME/bin:$PATH cargo test --test image_toolchains -- --ignored
