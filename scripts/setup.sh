#!/usr/bin/env bash
# Installs the checkout into .venv, with the given extras, and compiles the kernels.
set -euo pipefail
cd "$(dirname "$0")/.."

# pip compiles the kernels afresh each time, so it runs only if something has changed.
sources=$(cat pyproject.toml CMakeLists.txt csrc/*.* csrc/kernels/* | cksum)
grep -sqE "^$sources .*\b${1:-}\b" .venv/installed && exit

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
# Editable, because a command run in the checkout imports the source folder.
.venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}" --config-settings build-dir=build/editable
echo "$sources base,${1:-}" >.venv/installed
