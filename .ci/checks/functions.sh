#!/usr/bin/env bash
# Packet functions link with the serve loop, and the committed PTX of those in CUDA C++ is current.
# With --update, rewrites that PTX.
set -euo pipefail
PATH=$CUDA_HOME/bin:$PATH
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

link() { # the function's PTX, then what it calls
    local symbol text objects=()
    symbol=$(grep -om1 'gpudev_\(thread\|warp\)_function_v[0-9]*' "$1")
    sed "s/gpudev_linked_function/$symbol/" src/ring/ptx/serve.ptx >"$scratch/serve.ptx"
    for text in "$scratch/serve.ptx" "$@"; do
        objects+=("$scratch/${#objects[@]}.o")
        ptxas --compile-only -arch=sm_90 "$text" -o "${objects[-1]}"
    done
    nvlink --warning-as-error -arch=sm_90 "${objects[@]}" -o "$scratch/linked.cubin"
}

for source in cli/src/bench/{user_swap,functions/cuda/*}.cu tests/compute/probe.cu; do
    nvcc -ptx -rdc=true -arch=sm_75 -Werror all-warnings -Ikernel/include "$source" -o - |
        grep -v -e '^//' -e '^\s*$' >"$scratch/new.ptx"
    if [[ ${1:-} == --update ]]; then
        cp "$scratch/new.ptx" "${source%.cu}.ptx"
    fi
    cmp "$scratch/new.ptx" "${source%.cu}.ptx"
    link "${source%.cu}.ptx"
done

link src/ring/ptx/checksum.ptx
link src/ring/ptx/capture_checksum.ptx
link src/batch/ptx/gather.ptx
sed 's/gpudev_thread_function_v1/gpudev_linked_function_sequence/' tests/compute/probe.ptx >"$scratch/sequence.ptx"
link src/batch/ptx/gather_by.ptx "$scratch/sequence.ptx"

# PTX that the release compiled, for version 1 of the ABI.
for released in tests/common/{scripted,sum_bytes}.ptx tests/compute/probe.ptx; do
    git show "4a9f7ce:$released" >"$scratch/released.ptx"
    link "$scratch/released.ptx"
done

# The swaps fit the serve loop's 64-register variant on every architecture.
sed 's/gpudev_linked_function/gpudev_thread_function_v1/' src/ring/ptx/serve.ptx |
    sed '/^\.visible \.entry/,/^)/s/^)/)\n.maxnreg 64/' >"$scratch/limited.ptx"
grep -q maxnreg "$scratch/limited.ptx"
for architecture in sm_{75,80,86,90,100,120}; do
    ptxas --compile-only "-arch=$architecture" "$scratch/limited.ptx" -o "$scratch/limited.o"
    for function in swap counted_swap; do
        ptxas --compile-only "-arch=$architecture" "src/ring/ptx/$function.ptx" -o "$scratch/function.o"
        nvlink "-arch=$architecture" "$scratch"/{limited,function}.o -o "$scratch/linked.cubin"
    done
done

# The header's classes lie in memory as the Rust structs do.
cargo test -q -p gpudev-kernel --lib header_layout
