#!/usr/bin/env bash
# Runs the C++ kernels' tests under AddressSanitizer and UBSan. Needs `scripts/setup.sh dev` and
# `scripts/build_for_checks.sh`.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python

# Python has neither library, and ASan must find C++'s exceptions when it starts. Python and torch
# never free some memory.
export LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0
export UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=passive PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
"$python" - build/sanitized/_native*.so <<'PY'
import importlib.util
import sys

import pytest

name = "gengap_fast.kernels._native"
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
sys.modules[name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[name])

from gengap_fast.kernels import cpu

assert cpu._native.__file__ == spec.origin
tests = ["tests/kernels/test_cpu_shapes.py", "tests/kernels/test_bindings.py"]
sys.exit(pytest.main(["--quiet", "--capture=sys", *tests]))
PY
