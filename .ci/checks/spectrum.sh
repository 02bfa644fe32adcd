#!/usr/bin/env bash
# The cuFFT example compiles. Running it takes a GPU.
set -euo pipefail
cufft=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}/cufft
if [[ ! -d $cufft ]]; then
    python3 -m pip install -q --no-deps --target "$cufft" 'nvidia-cufft==12.0.*'
fi
c++ -std=c++17 -Wall -Wextra -pedantic -Werror -fsyntax-only -Iffi/include \
    -isystem "$CUDA_HOME/include" -isystem "$cufft/nvidia/cu13/include" examples/c/spectrum.cpp
