#!/usr/bin/env bash
# Runs the quick tier on the lowest versions that pyproject.toml allows, as the library uses private
# names of torch, Lightning and transformers. Arguments go to pytest, and --install only installs.
set -euo pipefail
cd "$(dirname "$0")/.."
env=build/lowest

sources=$(cat pyproject.toml CMakeLists.txt csrc/*.* csrc/kernels/* | cksum)
if ! grep -sqx "$sources" $env/installed; then
  "${PYTHON:-python3}" -m venv $env
  $env/bin/python - >$env/floors.txt <<'PY'
import re, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = project["optional-dependencies"]
for line in *project["dependencies"], *extras["lightning"], *extras["transformers"]:
    print(re.sub(r">=([\d.]+).*", r"==\1", line))
# For the tests alone. Later ones need NumPy 2, and do not declare it.
print("pyarrow<22")
PY
  # pip would try ever older test packages for minutes.
  $env/bin/python -m pip install --quiet uv
  $env/bin/uv pip install --quiet --python $env/bin/python --editable ".[test]" -r $env/floors.txt
  echo "$sources" >$env/installed
fi
[ "${1:-}" = --install ] && exit
OMP_NUM_THREADS=1 $env/bin/python -m pytest --numprocesses 2 --dist loadgroup -m "not slow" "$@"
