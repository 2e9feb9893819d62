#!/usr/bin/env bash
# Runs some quick tests on the lowest versions that pyproject.toml allows. Arguments go to pytest, so
# `tests` runs the whole quick tier. --install only installs.
set -euo pipefail
cd "$(dirname "$0")/.."
env=build/lowest

# Whatever uses another library's private names, or behaviour that differs between its versions.
tests=(
  # transformers, peft, Lightning, accelerate, pandas and torch's loaders
  tests/{data,ecosystems,integrations}
  # autograd's nodes, function modes, torch.compile and torch's global settings
  tests/gradients/test_{adapted_models,capture,chains,compiled,expansions,losses,real_models,state}.py
  tests/{bounds/test_networks,curvature/test_exact,devices/test_settings}.py
  # the insides of optimizers, schedulers and vmap
  tests/{experiments/test_recipes,retraining/test_derivative,training/test_{loops,state}}.py
  # FSDP2, tensor subclasses, and the hooks that follow a loader
  tests/{sharding/test_lazy,tracking/test_trainers}.py
  # the formats of torch.save and safetensors
  tests/weights
  # Triton's language, NumPy, SciPy and Matplotlib, and one example of each public call
  tests/{kernels/test_gpu_builds,metrics/test_distributional,reporting/test_plots,test_docs}.py
)
# pytest would pass over a path that is gone.
ls "${tests[@]}" >/dev/null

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
OMP_NUM_THREADS=1 $env/bin/python -m pytest --numprocesses 2 --dist loadgroup -m "not slow" \
  --override-ini "testpaths=${tests[*]}" "$@"
