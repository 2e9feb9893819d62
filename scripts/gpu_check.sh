#!/usr/bin/env bash
# Checks the library on a CUDA machine with no network: scripts/gpu_check.sh [PART...]
#
# The parts are kernels, suite, sharded, sanitizer, benchmarks and large, and by default all run.
# Each stops before eight minutes. The Python in use must have the library's dependencies, Triton,
# scikit-build-core, pybind11, CMake, pytest, pytest-xdist and hypothesis. What needs any other
# package is skipped without it, and nothing is installed. Logs go to $LOGS, or to build/gpu-check.
# DEVICE=cpu rehearses each part on a few tests, without a GPU.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo "$PWD/.venv/bin/python" || echo python3)}
device=${DEVICE:-cuda}
logs=$(realpath -m "${LOGS:-build/gpu-check}")
work=$PWD/build/gpu-check-package
parts=${*:-kernels suite sharded sanitizer benchmarks large}
for part in $parts; do
  [[ $part =~ ^(kernels|suite|sharded|sanitizer|benchmarks|large)$ ]] || { echo "No part is called $part."; exit 2; }
done
mkdir -p "$logs"
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH}
summary=() failed=0 deadline=470

# step NAME COMMAND...
step() {
  local name=$1 start=$SECONDS result=ok
  shift
  # An interrupted pytest still prints what it has.
  timeout --signal INT --kill-after 5 $((deadline > SECONDS ? deadline - SECONDS : 1)) "$@" \
    >"$logs/$name.log" 2>&1
  case $? in
    0) ;;
    124 | 137) result="TIMED OUT" ;;
    *) result=FAILED ;;
  esac
  [ "$result" = ok ] || { failed=1; echo "--- $name"; tail -n 40 "$logs/$name.log"; }
  summary+=("$(printf '%-11s %-9s %4d s  %s' "$name" "$result" $((SECONDS - start)) \
    "$(grep -E '[0-9]+ (passed|failed|skipped)' "$logs/$name.log" | tail -n 1)")")
}

finish() {
  printf '\n'
  printf '%s\n' "${summary[@]}"
  exit $failed
}

step device "$python" -c "import torch; print(torch.ones(1, device='$device'))"
[ $failed = 0 ] || finish
# The next part, or the next try at one, compiles nothing unless the kernels have changed.
sources=$(cat CMakeLists.txt csrc/*.* csrc/kernels/* <("$python" -VV) | cksum)
if ! grep -sqx "$sources" "$work/built"; then
  rm -rf "$work"
  step build "$python" -m pip install --no-index --no-deps --no-build-isolation --target "$work" .
  [ $failed = 0 ] || finish
  echo "$sources" >"$work/built"
fi
rm -rf "$work"/{tests,benchmarks,examples}
find "$work/gengap_fast" -name '*.py' -delete
cp -r gengap_fast tests benchmarks examples conftest.py pyproject.toml "$work"
cd "$work" || exit

pytest=("$python" -m pytest -q --tb=short -rfEs --skip-missing)
# Several processes share out Triton's compiling, and the tests' oracles on the CPU.
shared=(env OMP_NUM_THREADS=1 "${pytest[@]}" -n "$(($(nproc) < 12 ? $(nproc) : 12))" --dist loadgroup)
kernels=(tests/kernels/test_kernels.py -k triton)
suite=(tests -m "not pretrained" --device "$device")
# The allocator's large blocks would hide an access just past a tensor.
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1)
benchmarks=(benchmarks --ignore benchmarks/test_large.py)
if [ "$device" = cpu ]; then
  kernels=(tests/kernels/test_kernels.py -k "triton and across")
  suite+=(-m "not slow" --device standin --share 50)
  sanitizer=(env)
  benchmarks=("benchmarks/test_workloads.py::test_gram[CNN]")
fi

for part in $parts; do
  case $part in
    kernels)
      step doctor "$python" -m gengap_fast doctor --full
      cat "$logs/doctor.log"
      step kernels "${shared[@]}" "${kernels[@]}"
      ;;
    suite) step suite "${shared[@]}" "${suite[@]}" ;;
    sharded)
      # With one GPU, one rank still runs NCCL. The model must be in the Hugging Face cache.
      ranks=$("$python" -c "import torch; print(min(2, torch.cuda.device_count()) or 2)")
      probe="import peft, transformers; transformers.AutoConfig.from_pretrained('openai-community/gpt2')"
      if "$python" -c "$probe" 2>/dev/null; then
        step sharded "$python" -m torch.distributed.run --standalone --local-addr localhost \
          --nproc-per-node "$ranks" -m examples.sharded --check
      else
        summary+=("sharded     skipped, as it needs peft and a cached GPT-2")
      fi
      ;;
    sanitizer) step sanitizer "${sanitizer[@]}" "${pytest[@]}" "${kernels[@]}" ;;
    benchmarks | large)
      chosen=("${benchmarks[@]}")
      [ $part = large ] && chosen=(benchmarks/test_large.py --with-slow)
      step $part "${pytest[@]}" "${chosen[@]}" --benchmark --device "$device" \
        --results="$logs/$part.json"
      sed -n '/== benchmarks ==/,$p' "$logs/$part.log"
      ;;
  esac
  deadline=$((SECONDS + 470))
done
finish
