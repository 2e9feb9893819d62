import contextlib
import gc
import importlib.util
import os
import resource
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["MPLBACKEND"] = "Agg"

from gengap_fast import use_backend
from gengap_fast.kernels import _native, cpu
from tests.devices import placing
from tests.kernels import interpreter

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

ON_A_DEVICE = {
    "curvature",
    "devices",
    "experiments",
    "gradients",
    "index",
    "limits",
    "metrics",
    "retraining",
    "training",
}
HAS_TRITON = importlib.util.find_spec("triton") is not None
TRITON = pytest.param("triton", marks=pytest.mark.skipif(not HAS_TRITON, reason="needs Triton"))


def pytest_addoption(parser):
    parser.addoption("--odd-models", type=int, default=100, help="how many models to generate")


def pytest_configure(config):
    if HAS_TRITON and not torch.cuda.is_available():
        interpreter.hasten()
    if device := config.getoption("--device"):
        if device == "standin":
            importlib.import_module("tests.devices.standin")
        placing.install(device)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of lasting objects, which each garbage collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    device = config.getoption("--device")
    if collection_path.parts[-2:] == ("devices", "on_standin"):
        return device != "standin" or None
    if device and collection_path.parent == Path(__file__).parent:
        return collection_path.name not in ON_A_DEVICE or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Downloads are slow, and so are whole models in Triton's interpreter."""
    kept, left = [], []
    for item in items:
        backend = getattr(item, "callspec", None) and item.callspec.params.get("device")
        is_interpreted = backend == "triton" and not torch.cuda.is_available()
        if item.get_closest_marker("pretrained") or is_interpreted:
            item.add_marker(pytest.mark.slow)
        (kept if _is_wanted(item, config) else left).append(item)
    config.hook.pytest_deselected(items=left)
    items[:] = kept


def _is_wanted(item, config):
    root, folder, *_ = item.path.relative_to(config.rootpath).parts
    if root != "tests" or item.path.parent.name == "on_standin":
        return True
    part, parts = config.getoption("--share")
    if zlib.crc32(item.nodeid.encode()) // 2 % parts != part - 1:
        return False
    if not (device := config.getoption("--device")):
        return True
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    backend = parameters.get("device") or parameters.get("kernel_device") or "reference"
    if backend != "reference" and (backend != "triton" or device == "standin"):
        return False
    for name in ("host_only", "real_device")[: 2 if device == "standin" else 1]:
        for marker in item.iter_markers(name):
            if any(case in item.name for case in marker.args[1:] or [""]):
                return False
    return folder in ON_A_DEVICE


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _on_the_chosen_device(request):
    """A monitor outlives any one call, so its tests make everything on the device."""
    device = request.config.getoption("--device")
    if device and request.path.parent.name == "training":
        with torch.device(device):
            yield
    else:
        with placing.switched(request.path.parent.name != "on_standin"):
            yield


def _on_backend(name):
    with use_backend(name):
        yield "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["reference", "cpu", TRITON])
def device(request, monkeypatch):
    """Runs a test on each back end, and gives the device that it needs."""
    if request.param == "triton" and not torch.cuda.is_available():
        # The interpreter pays by the step, so whole models take long ones. The kernels' own tests
        # keep the steps that a GPU takes.
        monkeypatch.setattr("gengap_fast.kernels.triton.launch.STEP", 512)
        monkeypatch.setattr("gengap_fast.kernels.triton.moments._BLOCK", 1 << 15)
    yield from _on_backend(request.param)


@pytest.fixture(params=["reference", *_native.instruction_sets(), TRITON])
def kernel_device(request, monkeypatch, set_threads):
    """The same, with the C++ back end once for each build that this processor can run."""
    name = request.param
    if name in _native.instruction_sets():
        monkeypatch.setattr(cpu, "instruction_set", lambda: request.param)
        set_threads(2)
        name = "cpu"
    yield from _on_backend(name)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def full_disk():
    """Inside `with full_disk(size)`, writing a file fails once it is that long."""

    @contextlib.contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """accelerate and transformers keep one state for the process, partly in its environment."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
