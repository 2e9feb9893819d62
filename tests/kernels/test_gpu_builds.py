import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gengap_fast.kernels import Factor, selfcheck
from gengap_fast.kernels.operands import LaunchError
from tests.oracles import assert_close

pytest.importorskip("triton")

ON_FLOAT_TILES = sorted({*selfcheck.KERNELS} - {"layer_moments", "sketch_gradients", "sign_scores"})
MATRIX_KERNELS = {f"{name}_kernel" for name in ON_FLOAT_TILES}


def compiled(capability, what):
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", str(capability), what]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    return json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    )


@pytest.mark.slow
def test_five_models_compile_few_kernels_and_only_those_that_were_checked():
    builds = compiled(90, "models")
    assert len(builds) <= 20
    unchecked = {build["kernel"] for build in builds if build["for"] == "a model"}
    assert not unchecked


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.slow
def test_every_kernel_compiles(capability):
    builds = compiled(capability, "checks")
    for dtype in ("torch.float32", "torch.float64"):
        built = {(b["kernel"], b["aligned"]) for b in builds if b["for"] == dtype}
        forms = {(k, x) for k in (*MATRIX_KERNELS, "chunk_moments_kernel") for x in (0, 1)}
        assert built >= forms - {("squared_gradients_kernel", 1)}
        assert ("sketch_gradients_kernel", None) in built
    assert {b["aligned"] for b in builds if b["kernel"] == "sign_scores_kernel"} == {0, 1}
    wide = {b["for"] for b in builds if b["kernel"] == "chunk_moments_kernel" and b["wide_loads"]}
    assert len(wide) == 4
    for build in builds:
        assert build["target"] == f"sm_{capability}"
        is_scan = build["kernel"] == "sign_scores_kernel"
        multiplies = build["kernel"] in MATRIX_KERNELS or is_scan
        # Triton uses no tensor cores before sm_80.
        assert build["tensor_cores"] == (multiplies and capability >= 80)
        assert build["wide_loads"] or not build["aligned"]
        is_split = build["kernel"] in MATRIX_KERNELS and build["for"] == "torch.float32"
        assert build["warpgroup"] == ((is_split or is_scan) and capability == 90)
        # For sm_75, ptxas spills a few registers where that brings a kernel down to 128.
        assert build["stack_bytes"] <= (128 if capability == 75 else 0), f"{build} spills registers"
        assert not build["atomics"]
        # What every GPU offers without asking.
        assert build["shared_bytes"] <= 48 * 1024


@pytest.mark.parametrize("kernel", ON_FLOAT_TILES)
def test_the_small_triton_tiles_of_sm_80_give_the_reference_results(monkeypatch, kernel):
    from gengap_fast.kernels import triton as backend

    monkeypatch.setattr("gengap_fast.kernels.triton.launch._generation", lambda device: 8)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert selfcheck.find_fault(backend, kernel, device, torch.float32) is None


@pytest.mark.parametrize("spoilt", [None, "a", "s"])
def test_bfloat16_values_take_one_tf32_product_and_others_three(monkeypatch, spoilt):
    from gengap_fast.kernels import triton as backend
    from gengap_fast.kernels.triton import factored, launch

    device, seen = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []
    if launch.INTERPRETED:
        monkeypatch.setattr(launch, "_generation", lambda device: 9)
        whole = factored.tile_product
        monkeypatch.setattr(factored, "tile_product", lambda *a: seen.append(1) or whole(*a))
    values = {k: torch.randn(5, 9, 32).bfloat16().float().to(device) for k in "as"}
    if spoilt:
        values[spoilt][-1, -1, -1] = 1000.3
    out = torch.zeros(5, 5, dtype=torch.float64, device=device)
    backend.factored_gram(out, *[*map(Factor, values.values())] * 2)
    rows = (values["a"].double().mT @ values["s"].double()).flatten(1)
    assert_close(out, rows @ rows.T, 1e-6)
    assert bool(seen) == (launch.INTERPRETED and spoilt is not None)


def test_the_triton_scan_of_sm_75_is_exact_in_floats(monkeypatch):
    from gengap_fast.kernels import triton as backend

    monkeypatch.setattr("gengap_fast.kernels.triton.launch._generation", lambda device: 7)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert selfcheck.find_fault(backend, "sign_scores", device, torch.float64) is None


def test_a_long_sum_is_split_among_programs(monkeypatch):
    from gengap_fast.kernels import triton as backend

    grids, ones = [], Factor(torch.ones(1, 1, 27).expand(1, 10_000_000, 27))
    monkeypatch.setattr(
        "gengap_fast.kernels.triton.launch.launch", lambda _, grid, *a, **k: grids.append(grid)
    )
    backend.example_gradients(torch.empty(1, 27, 27), ones, ones)
    assert grids == [(1, 8)]


def test_a_kernel_that_cannot_be_launched_says_so():
    from gengap_fast.kernels.triton import launch

    with pytest.raises(LaunchError, match="KeyError"):
        launch.launch({}, (1,), torch.ones(1))
