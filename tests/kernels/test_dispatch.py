import subprocess
import sys
import types

import pytest
import torch

from gengap_fast import active_backend, layer_angle_distance, use_backend
from gengap_fast.kernels import Factor, cpu, dispatch, gpu_choice, reference, selfcheck
from gengap_fast.kernels.operands import LaunchError

GPU = torch.device("cuda", 0)


@pytest.fixture
def backends(monkeypatch):
    """The loaded back ends, for a test to replace. What was decided about them is forgotten."""
    loaded = {"reference": reference, "cpu": cpu}
    monkeypatch.setattr(dispatch, "load_backend", loaded.__getitem__)
    monkeypatch.setattr(dispatch, "_gpu_faults", {})
    dispatch._automatic.cache_clear()
    yield loaded
    dispatch._automatic.cache_clear()


@pytest.fixture
def flawed_gpu(backends, monkeypatch):
    """A GPU on which one kernel is off as plain TF32 is, and another does not compile."""

    def imprecise(out, left, right):
        reference.dense_gram(out, left * 1.0003, right)

    def uncompilable(*args):
        raise RuntimeError("at 3:4\nptxas fatal")

    def unless_large(out, *factors, **options):
        if len(out) > 50:
            raise LaunchError("out of resources")
        backends["triton"].calls += 1
        reference.factored_gram(out, *factors, **options)

    backends["triton"] = types.SimpleNamespace(
        INTERPRETED=False,
        calls=0,
        factored_gram=unless_large,
        dense_gram=imprecise,
        pair_scores=uncompilable,
    )
    check = selfcheck.find_fault
    monkeypatch.setattr(selfcheck, "find_fault", lambda b, k, _, t: check(b, k, "cpu", t))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return backends["triton"]


def test_auto_is_compiled_on_a_cpu_and_the_reference_on_other_devices():
    assert active_backend("cpu") == "cpu"
    assert active_backend("mps") == "reference"


def test_blocks_nest_and_end_after_an_error():
    with use_backend("reference"):
        with pytest.raises(KeyError), use_backend("cpu"):
            raise KeyError(active_backend("cpu"))
        assert active_backend("cpu") == "reference"
    assert active_backend("cpu") == "cpu"


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.setenv("GENGAP_BACKEND", "reference")
    assert active_backend("cpu") == "reference"
    with use_backend("auto"):
        assert active_backend("cpu") == "cpu"
    monkeypatch.setenv("GENGAP_BACKEND", "cuda")
    with pytest.raises(ValueError, match="GENGAP_BACKEND is 'cuda'"):
        active_backend("cpu")


def test_a_named_back_end_raises_if_it_cannot_run(backends, monkeypatch):
    with pytest.raises(ValueError, match="'gpu'"), use_backend("gpu"):
        pass
    with use_backend("cpu"), pytest.raises(ValueError, match="needs tensors on cpu"):
        active_backend("cuda")
    backends["triton"] = ImportError("No module named 'triton'")
    with pytest.raises(ValueError, match="CUDA build"), use_backend("triton"):
        pass
    backends["triton"] = types.SimpleNamespace(INTERPRETED=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"), use_backend("triton"):
        pass


def test_a_missing_compiled_module_warns_once(backends):
    backends["cpu"] = ImportError("no _native")
    with pytest.warns(UserWarning, match="pip install -e") as caught:
        distances = [layer_angle_distance(torch.ones(2), -torch.ones(2)) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert distances == pytest.approx([2, 2])


def on_gpu(kernel, *shapes, count=4):
    """Runs it on ones as if they were a GPU's, and gives the first cell of the result."""
    operands = [torch.ones(shape) for shape in shapes]
    operands = list(map(Factor, operands)) if kernel == "factored_gram" else operands
    out, like = (
        torch.zeros(count, count).double(),
        types.SimpleNamespace(device=GPU, dtype=torch.float32),
    )
    dispatch.run(kernel, [like], out, *operands)
    return float(out[0, 0])


@pytest.mark.parametrize(
    ("kernel", "shapes", "cause"),
    [
        ("dense_gram", [(4, 6)] * 2, "off by 3.0e-04"),
        ("pair_scores", [(4, 2), (4, 3)] * 2 + [(3, 2)], "ptxas fatal"),
    ],
)
def test_a_kernel_that_fails_on_first_use_gives_way(flawed_gpu, monkeypatch, kernel, shapes, cause):
    monkeypatch.setitem(gpu_choice.MEASURED_FASTER, (9, 0), {kernel})
    with pytest.warns(UserWarning, match=f"{kernel}.*{cause}") as caught:
        results = [on_gpu(kernel, *shapes) for _ in range(2)]
    assert (results, len(caught)) == ([6, 6], 1)
    with use_backend("triton"), pytest.raises(ValueError, match=cause):
        on_gpu(kernel, *shapes)


def test_a_variant_that_fails_later_gives_way_too(flawed_gpu):
    assert on_gpu("factored_gram", *[(4, 1, 3)] * 4) == 9
    with pytest.warns(UserWarning, match="out of resources") as caught:
        results = [on_gpu("factored_gram", *[(60, 1, 3)] * 4, count=60) for _ in range(2)]
    assert (results, len(caught)) == ([9, 9], 1)


def test_auto_leaves_wide_products_to_cublas(flawed_gpu, monkeypatch):
    def is_tritons(width):
        before = flawed_gpu.calls
        assert on_gpu("factored_gram", *[(4, 1, width)] * 4) == width**2
        return flawed_gpu.calls > before

    assert (is_tritons(16), is_tritons(512)) == (True, False)
    with use_backend("triton"):
        assert is_tritons(512)
    monkeypatch.setitem(gpu_choice.MEASURED_FASTER, (9, 0), {"factored_gram"})
    assert is_tritons(512)


@pytest.mark.parametrize(
    ("channels", "size", "dtype", "expected"),
    [
        (16, 3, torch.float32, True),
        (256, 3, torch.float32, False),
        (16, 1, torch.float32, False),
        (16, 3, torch.float64, False),
    ],
)
def test_only_thin_convolutions_are_formed_by_triton(flawed_gpu, channels, size, dtype, expected):
    a = Factor(torch.ones(2, 3, 20).unfold(2, size, 1).transpose(1, 2), 1, 2)
    operands = torch.ones(2, 3 * size, channels), a, Factor(torch.ones(2, 21 - size, channels))
    like = types.SimpleNamespace(device=GPU, dtype=dtype)
    assert gpu_choice.suits_triton("example_gradients", like, operands) == expected


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import gengap_fast;"
        "gengap_fast.gradient_gram(torch.nn.Linear(2, 2), (torch.ones(2, 2), torch.arange(2)));"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gengap_fast" in loaded
    assert not {"triton", "matplotlib", "sklearn", "scipy", "transformers"} & set(loaded)
