#!/usr/bin/env bash
# Cross-compiles the kernels for aarch64 and runs their tests under emulation, on x86-64 Debian 12.
# Needs `scripts/setup.sh dev`, and Debian's g++-aarch64-linux-gnu, mmdebstrap and qemu-user.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
work=$PWD/build/aarch64
root=$work/root

if [ ! -e "$work/installed" ]; then
  rm -rf "$work"
  mkdir -p "$work"
  mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=python3,libpython3-dev,libstdc++6 bookworm "$root"
  # Later wheels of torch for aarch64 bring gigabytes of CUDA, and the kernels do not link to torch.
  "$python" -m pip install --quiet --no-compile --target "$work/packages" --only-binary :all: \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --no-deps torch==2.10.0
  "$python" -m pip install --quiet --no-compile --target "$work/packages" --only-binary :all: \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    filelock fsspec hypothesis jinja2 networkx numpy psutil pytest safetensors sympy tqdm \
    typing-extensions
  touch "$work/installed"
fi

# For CMake and the tests. It names itself as the executable, so that subprocesses are emulated too.
cat >"$work/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr"
exec qemu-aarch64 -L "$root" -0 "$work/python" "$root/usr/bin/python3.11" "\$@"
END
chmod +x "$work/python"
cmake -S . -B "$work/build" --log-level WARNING -DCMAKE_BUILD_TYPE=Release -DSKBUILD_STATE=wheel \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$work/python" -DPython_INCLUDE_DIR="$root/usr/include/python3.11" \
  -DPYBIND11_USE_CROSSCOMPILING=OFF -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" >/dev/null
cmake --build "$work/build" >/dev/null

# NEON's fused multiply-add, on four floats at once.
count=$(aarch64-linux-gnu-objdump -d "$work"/build/_native*.so | grep -c 'fmla.*\.4s')
echo "The kernels hold $count NEON multiply-adds."

rm -rf "$work/copy"
mkdir "$work/copy"
cp -r gengap_fast tests conftest.py pyproject.toml "$work/copy"
cp "$work"/build/_native*.so "$work/copy/gengap_fast/kernels"
cd "$work/copy"
PYTHONPATH=$work/packages GENGAP_BACKEND=cpu OMP_WAIT_POLICY=passive "$work/python" -m pytest --quiet \
  tests/kernels/test_cpu_shapes.py tests/kernels/test_bindings.py "$@"
