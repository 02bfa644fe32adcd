#!/usr/bin/env bash
# Runs the C ABI on mock GPUs that would give registered host memory a second address: CUDA as
# under WSL2, and HSA.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch"/{cuda,hsa}

cargo build -q -p gpudev-ffi
cp "${CARGO_TARGET_DIR:-target}/debug/libgpudev.so" "$scratch/libgpudev.so.0"
compile=(cc -pthread -Wall -Wextra -Werror)
"${compile[@]}" -shared -fPIC -Wl,-Bsymbolic tests/cuda/mock/*.c -o "$scratch/cuda/libcuda.so.1"
"${compile[@]}" -shared -fPIC tests/hsa/mock/*.c -o "$scratch/hsa/libhsa-runtime64.so.1"
"${compile[@]}" -Iffi/include ffi/tests/mock/host_address.c "$scratch/libgpudev.so.0" \
    -o "$scratch/host_address"

export GPUDEV_TEST_DEVICE=0
env -u CUDA_VISIBLE_DEVICES MOCK_91=0 LD_LIBRARY_PATH="$scratch:$scratch/cuda" "$scratch/host_address"
CUDA_VISIBLE_DEVICES='' LD_LIBRARY_PATH=$scratch:$scratch/hsa "$scratch/host_address"
