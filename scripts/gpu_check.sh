#!/usr/bin/env bash
# Builds, tests and benchmarks on a CUDA machine, with no network, in under ten minutes.
#
# The Python in use must have torch, Triton, scikit-build-core, pybind11, CMake, and the packages
# of the "test" extra. Nothing is installed into it. Logs go to the folder given as the first
# argument, or to build/gpu-check. DEVICE=cpu rehearses the script without a GPU, with
# longer limits and one benchmark.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
device=${DEVICE:-cuda}
logs=$(realpath -m "${1:-build/gpu-check}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$logs"
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH}
summary=()
failed=0
patience=1 benchmarks=(benchmarks)
[ "$device" = cpu ] && patience=10 benchmarks=("benchmarks/test_workloads.py::test_gram[B]")

# step NAME SECONDS COMMAND...
step() {
  local name=$1 limit=$(($2 * patience)) start=$SECONDS result=ok
  shift 2
  # An interrupted pytest still prints what it has.
  timeout --signal INT --kill-after 4 "$limit" "$@" >"$logs/$name.log" 2>&1
  case $? in
    0) ;;
    124 | 137) result="TIMED OUT" ;;
    *) result=FAILED ;;
  esac
  [ "$result" = ok ] || { failed=1; echo "--- $name"; tail -n 40 "$logs/$name.log"; }
  summary+=("$(printf '%-11s %-9s %4d s  %s' "$name" "$result" $((SECONDS - start)) \
    "$(grep -E '[0-9]+ (passed|failed)' "$logs/$name.log" | tail -n 1)")")
}

# A first import from a cold disk can take a minute.
step device 120 "$python" -c "import torch; print(torch.ones(1, device='$device'))"
[ $failed = 0 ] && step build 70 "$python" -m pip install --no-index --no-deps --no-build-isolation \
  --target "$work" .
if [ $failed = 0 ]; then
  # From here on, outside the checkout, whose source folder has no compiled module.
  cp -r tests benchmarks examples docs README.md pyproject.toml "$work"
  cd "$work" || exit
  step doctor 55 "$python" -m gengap_fast doctor
  # Most of a test's time is Triton compiling, which several processes can share out.
  workers=()
  "$python" -c "import xdist" 2>/dev/null && workers=(-n "$(($(nproc) < 12 ? $(nproc) : 12))" --dist loadgroup)
  tests=("$python" -m pytest -q --tb=short "${workers[@]}" tests)
  OMP_NUM_THREADS=1 step triton 180 "${tests[@]}" -k triton -m "not pretrained"
  OMP_NUM_THREADS=1 step quick 120 "${tests[@]}" -k "not triton" -m "not slow"
  # The benchmarks get all the time that is left.
  step benchmarks $((SECONDS < 525 ? 585 - SECONDS : 60)) "$python" -m pytest -q --tb=short \
    "${benchmarks[@]}" --benchmark --device "$device"
  sed -n '/^kernel /,$p' "$logs/doctor.log"
  sed -n '/== benchmarks ==/,$p' "$logs/benchmarks.log"
fi
echo
printf '%s\n' "${summary[@]}"
exit $failed
