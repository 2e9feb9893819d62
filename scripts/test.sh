#!/usr/bin/env bash
# Sets everything up and runs the quick tier of tests. Arguments go to pytest, so `-m slow` runs the
# other tier and `-m ""` both.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh test
# Two processes of one thread each, as spare OpenMP threads would spin against the other process.
# The kernels' tests ask for more threads themselves.
OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses 2 --dist loadgroup -m "not slow" "$@"
