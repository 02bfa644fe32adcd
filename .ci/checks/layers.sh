#!/usr/bin/env bash
# Imports in src/ point only to lower layers.
set -euo pipefail
python3 .ci/layers.py src
