#!/usr/bin/env bash
# Rebuilds the images in this directory, so that `cargo test` needs no GPU compiler.
set -euo pipefail
cd "$(dirname "$0")"
PATH=$CUDA_HOME/bin:$PATH
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

nvcc -ptx -arch=sm_75 kernels.cu -o sm_75.ptx
ptxas -arch=sm_90a sm_75.ptx -o sm_90a.cubin
nvcc -fatbin -Xfatbin=-compress-all --compress-mode=speed kernels.cu -o lz4.fatbin \
    -gencode 'arch=compute_80,code=[sm_80,compute_80]'
nvcc -fatbin -Xfatbin=-compress-all --compress-mode=size kernels.cu -o zstd.fatbin \
    -gencode arch=compute_90,code=sm_90 -gencode arch=compute_90a,code=sm_90a \
    -gencode arch=compute_100f,code=sm_100f -gencode 'arch=compute_120,code=[sm_120,compute_120]'

build_code_object() { # compiler, version, target, output, source
    "$1" -x cl -cl-std=CL2.0 -O2 -target amdgcn-amd-amdhsa -nogpulib -mcode-object-version="$2" \
        -mcpu="$3" -c "${5:-kernels.cl}" -o "$scratch/kernels.o"
    ld.lld-19 -shared "$scratch/kernels.o" -o "$4"
}
build_code_object clang-15 3 gfx90a:xnack- v3.co
build_code_object clang-19 4 gfx942:sramecc+:xnack- v4.co
build_code_object clang-19 5 gfx942 v5.co
build_code_object clang-19 6 gfx11-generic v6.co
build_code_object clang-19 5 gfx942 compute.co compute.cl
chmod -x ./*.co

amd=hipv4-amdgcn-amd-amdhsa-
clang-offload-bundler-19 --type=o --compress --output=zstd.hipfb \
    --targets="host-x86_64-unknown-linux-gnu,$amd-gfx942:sramecc+:xnack-,$amd-gfx11-generic" \
    --input=/dev/null --input=v4.co --input=v6.co
