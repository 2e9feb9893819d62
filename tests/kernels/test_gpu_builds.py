import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gengap_fast.kernels import selfcheck

pytest.importorskip("triton")

MATRIX_KERNELS = {
    f"{name}_kernel" for name in ("factored_gram", "example_gradients", "dense_gram", "pair_scores")
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_every_kernel_compiles(capability):
    script = Path(__file__).with_name("compile_for_gpu.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, script, str(capability)], env=environment)
    builds = json.loads(printed)

    for dtype in ("torch.float32", "torch.float64"):
        built = {build["kernel"] for build in builds if build["dtype"] == dtype}
        assert built == MATRIX_KERNELS | {"chunk_moments_kernel", "layer_totals_kernel"}
    wide = {b["dtype"] for b in builds if b["kernel"] == "chunk_moments_kernel" and b["wide_loads"]}
    assert len(wide) == 4
    for build in builds:
        assert build["target"] == f"sm_{capability}"
        assert build["tensor_cores"] == (build["kernel"] in MATRIX_KERNELS)
        assert build["wide_loads"] or build["kernel"] not in MATRIX_KERNELS
        is_split = build["kernel"] in MATRIX_KERNELS and build["dtype"] == "torch.float32"
        assert build["warpgroup"] == (is_split and capability == 90)
        assert not build["stack_bytes"], f"{build} spills registers"
        assert not build["atomics"]
        # What every GPU offers without asking.
        assert build["shared_bytes"] <= 48 * 1024


@pytest.mark.parametrize("kernel", sorted(set(selfcheck.KERNELS) - {"layer_moments"}))
def test_the_small_triton_tiles_of_sm_80_give_the_reference_results(monkeypatch, kernel):
    from gengap_fast.kernels import triton as backend

    monkeypatch.setattr("gengap_fast.kernels.triton.launch._generation", lambda device: 8)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert selfcheck.find_fault(backend, kernel, device, torch.float32) is None
