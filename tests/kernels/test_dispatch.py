import subprocess
import sys
import types

import pytest
import torch

from gengap_fast import active_backend, layer_angle_distance, use_backend
from gengap_fast.kernels import cpu, dispatch, reference, selfcheck

GPU = torch.device("cuda", 0)


@pytest.fixture
def backends(monkeypatch):
    """The loaded back ends, for a test to replace. What was decided about them is forgotten."""
    loaded = {"reference": reference, "cpu": cpu}
    monkeypatch.setattr(dispatch, "load_backend", loaded.__getitem__)
    caches = dispatch._automatic, dispatch._gpu_fault, dispatch._suits_gpu
    for cache in caches:
        cache.cache_clear()
    yield loaded
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def flawed_gpu(backends, monkeypatch):
    """A GPU on which one kernel is off as plain TF32 is, and another does not compile."""

    def imprecise(out, left, right):
        reference.dense_gram(out, left * 1.0003, right)

    def uncompilable(*args):
        raise RuntimeError("at 3:4\nptxas fatal")

    backends["triton"] = types.SimpleNamespace(
        INTERPRETED=False,
        factored_gram=reference.factored_gram,
        dense_gram=imprecise,
        pair_scores=uncompilable,
    )
    check = selfcheck.find_fault
    monkeypatch.setattr(selfcheck, "find_fault", lambda b, k, _, t: check(b, k, "cpu", t))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return backends["triton"]


def test_auto_is_compiled_on_a_cpu_and_the_reference_on_other_devices():
    assert dispatch.backend_for("dense_gram", torch.device("cpu"), torch.float32) is cpu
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


@pytest.mark.parametrize(
    ("kernel", "cause"), [("dense_gram", "off by 3.0e-04"), ("pair_scores", "ptxas fatal")]
)
def test_a_kernel_that_fails_on_first_use_gives_way(flawed_gpu, kernel, cause):
    with pytest.warns(UserWarning, match=f"{kernel}.*{cause}") as caught:
        chosen = [dispatch.backend_for(kernel, GPU, torch.float32) for _ in range(2)]
    assert (chosen, len(caught)) == ([reference] * 2, 1)
    assert dispatch.backend_for("factored_gram", GPU, torch.float32) is flawed_gpu
    with use_backend("triton"), pytest.raises(ValueError, match=cause):
        dispatch.backend_for(kernel, GPU, torch.float32)


def test_the_table_of_slow_kernels_binds_auto_alone(flawed_gpu, monkeypatch):
    monkeypatch.setitem(dispatch._SLOWER_THAN_REFERENCE, (9, 0), {"factored_gram"})
    assert dispatch.backend_for("factored_gram", GPU, torch.float32) is reference
    with use_backend("triton"):
        assert dispatch.backend_for("factored_gram", GPU, torch.float32) is flawed_gpu


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import gengap_fast;"
        "gengap_fast.gradient_gram(torch.nn.Linear(2, 2), (torch.ones(2, 2), torch.arange(2)));"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gengap_fast" in loaded
    assert not {"triton", "matplotlib", "sklearn", "scipy", "transformers"} & set(loaded)
