#!/usr/bin/env bash
# The cudarc feature, with NVRTC present.
set -euo pipefail
LD_LIBRARY_PATH=$CUDA_HOME/lib cargo test -p gpudev --features cudarc --lib --test cudarc
