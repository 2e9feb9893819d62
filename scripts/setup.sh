#!/usr/bin/env bash
# Installs the checkout into .venv, with the given extras, and compiles the kernels.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
# Editable, because a command run in the checkout imports the source folder. The build folder is
# kept, so only what has changed is compiled again. Most of the installed Python is never imported,
# and compiling it would take minutes.
.venv/bin/python -m pip install --quiet --no-compile --editable ".${1:+[$1]}" \
  --config-settings build-dir=build/editable
