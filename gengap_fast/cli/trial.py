"""`gengap doctor --full`: the three main calls on a device, beside the reference kernels."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gengap_fast.common.randomness import keeping_random_state, seed_all
from gengap_fast.common.results import table
from gengap_fast.kernels.dispatch import active_backend, use_backend
from gengap_fast.metrics.distance import layer_angle_distance
from gengap_fast.metrics.gram import gradient_gram
from gengap_fast.metrics.sensitivity import class_sensitivity

_ROUNDS = 3


class _Subject(NamedTuple):
    model: nn.Module
    data: tuple[Tensor, Tensor]
    weights: Tensor  # of two networks, each with several layers

    def to(self, device: torch.device | str, dtype: torch.dtype) -> "_Subject":
        data = self.data[0].to(device, dtype), self.data[1].to(device)
        return _Subject(
            copy.deepcopy(self.model).to(device, dtype), data, self.weights.to(device, dtype)
        )


# The calls to try, each with the relative error that float32 rounding can explain.
_CALLS: dict[str, tuple[Callable[[_Subject], object], float]] = {
    "layer_angle_distance": (lambda s: layer_angle_distance(*map(list, s.weights)), 1e-6),
    "gradient_gram": (lambda s: gradient_gram(s.model, s.data, progress=False), 1e-5),
    "class_sensitivity": (
        lambda s: class_sensitivity(s.model, s.data, s.data, progress=False).signed,
        1e-3,
    ),
}


def run_trial(device: torch.device) -> list[str]:
    """Prints a table, and returns what went wrong."""
    subject = _subject()
    placed, exact = subject.to(device, torch.float32), subject.to("cpu", torch.float64)
    # "auto" leaves most of a GPU's products to the reference, so Triton is also tried alone.
    backends = ["reference", "auto", *["triton"] * (active_backend(device) == "triton")]
    rows, faults = [["call", "back end", "error", "time", "speed"]], []
    for name, (call, tolerance) in _CALLS.items():
        with use_backend("reference"):
            expected = torch.as_tensor(call(exact), dtype=torch.float64)
        times = []
        for backend in backends:
            try:
                with use_backend(backend):
                    found, seconds = _timed(call, placed)
            except Exception as error:  # Whatever it is, it belongs in the report.
                rows.append([name, backend, "FAILED", "", ""])
                faults.append(f"{name} ({backend}, {device}): {type(error).__name__}: {error}")
                continue
            times.append(seconds)
            gap = float(found.dist(expected) / expected.norm())
            rows.append(
                [
                    name,
                    backend,
                    f"{gap:.0e}",
                    f"{1e3 * seconds:.1f} ms",
                    f"{times[0] / seconds:.2f}x",
                ]
            )
            if not gap <= tolerance:
                faults.append(f"{name} ({backend}, {device}) is off by more than {tolerance:.0e}.")
    print(f"\nWhole calls in float32 on {device}, against float64 on the CPU:\n{table(rows)}")
    return faults


def _subject() -> _Subject:
    """A test model with data. The model is smooth, as rounding can take a ReLU across its kink."""
    with keeping_random_state():
        seed_all(0)
        first = nn.Conv2d(3, 16, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2)
        second = nn.Conv2d(16, 32, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten()
        model = nn.Sequential(*first, *second, nn.Linear(512, 128), nn.Tanh(), nn.Linear(128, 10))
        data = torch.randn(640, 3, 16, 16), torch.arange(640) % 10
        return _Subject(model, data, torch.randn(2, 16, 1024, 512))


def _timed(call: Callable[[_Subject], object], subject: _Subject) -> tuple[Tensor, float]:
    """The call's result and its median time, after a first round that compiles and warms up.

    Copying the result to the CPU waits for the device.
    """
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        found = torch.as_tensor(call(subject), dtype=torch.float64).cpu()
        times.append(time.perf_counter() - start)
    return found, statistics.median(times[1:])
