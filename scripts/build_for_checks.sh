#!/usr/bin/env bash
# Builds what check_sanitizers.sh and check_wheel.sh test. Needs GCC and CMake, but not torch, so it
# can run while setup.sh installs that.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/build/tools/bin/python

"${PYTHON:-python3}" -m venv build/tools
"$python" -m pip install --quiet auditwheel build patchelf 'pybind11>=2.12'

cmake -S . -B build/sanitized --log-level WARNING -DGENGAP_SANITIZE=ON -DCMAKE_CXX_COMPILER=g++ \
  -DCMAKE_BUILD_TYPE=Debug -DPython_EXECUTABLE="$python" \
  -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" >/dev/null
cmake --build build/sanitized >/dev/null

# The wheel comes from the source distribution.
rm -rf build/dist
"$python" -m build --outdir build/dist . >build/dist.log 2>&1 || { cat build/dist.log; exit 1; }
# As cibuildwheel does. It fails if the module needs a library that not every Linux has.
PATH=$PWD/build/tools/bin:$PATH auditwheel repair --wheel-dir build/dist/repaired build/dist/*.whl \
  >>build/dist.log 2>&1 || { cat build/dist.log; exit 1; }
