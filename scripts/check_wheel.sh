#!/usr/bin/env bash
# Runs the demo from the wheel, outside the checkout and with no compiler. Needs
# `scripts/setup.sh dev` and `scripts/build_for_checks.sh`.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
work=$(mktemp -d)
trap 'command -p rm -rf "$work"' EXIT

cp -r build/dist/repaired "$work/dist"

# A new environment that borrows torch and the rest from .venv. A folder named in a .pth file has
# its own .pth files ignored, so the editable install stays out of sight.
"$python" -m venv --without-pip "$work/env"
packages='import sysconfig; print(sysconfig.get_path("platlib"))'
"$python" -c "$packages" >"$("$work/env/bin/python" -c "$packages")/borrowed.pth"
cd "$work"
export PATH=$work/env/bin
env/bin/python -m pip install --quiet --no-deps --ignore-installed dist/*.whl

# A back end that is asked for by name raises if it is missing.
export GENGAP_BACKEND=cpu
env/bin/python - <<'PY'
import sys
from pathlib import Path

import gengap_fast
from gengap_fast import layer_angle_distance

package = Path(gengap_fast.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
from gengap_fast.kernels import _native

assert not hasattr(_native, "fma_probe") and "avx512_shapes" not in _native.instruction_sets()
PY
env/bin/gengap demo --out pictures
