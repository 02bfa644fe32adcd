#!/usr/bin/env bash
# Lints and type-checks the Python scripts.
set -euo pipefail
venv=${GPUDEV_TOOLS:-$HOME/.cache/gpudev-tools}/python
if [[ ! -x $venv/bin/mypy ]]; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install -q ruff mypy matplotlib
fi
mapfile -t scripts < <(git ls-files '*.py')
"$venv/bin/ruff" check --no-cache "${scripts[@]}"
"$venv/bin/ruff" format --no-cache --check "${scripts[@]}"
"$venv/bin/mypy" --strict --cache-dir /dev/null "${scripts[@]}"
