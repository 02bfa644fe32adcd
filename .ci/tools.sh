#!/usr/bin/env bash
# Installs what the checks need, and exports where it is. Each file in .ci/packages lists
# Debian packages, one a line.

install_tools() {
    local packages tools=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}
    mapfile -t packages < <(sort -u .ci/packages/*)
    if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
    fi

    # NVIDIA's compiler and headers, which need no GPU.
    export CUDA_HOME=$tools/nv/nvidia/cu13
    if [[ ! -x $CUDA_HOME/bin/ptxas ]]; then
        python3 -m pip install -q --target "$tools/nv" \
            nvidia-{cuda-nvcc,nvvm,cuda-crt,cuda-runtime,cuda-nvrtc}=='13.0.*'
    fi

    # The source of `core`, to build it for the GPU.
    export RUST_SRC=$tools/rustsrc/lib/rustlib/src/rust
    if [[ ! -d $RUST_SRC ]]; then
        micromamba create -q -y -p "$tools/rustsrc" -c conda-forge --no-deps \
            "rust-src=$(rustc --version | cut -d' ' -f2)"
    fi
}
