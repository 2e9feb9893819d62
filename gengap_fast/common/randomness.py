"""The global random generators of torch, NumPy and Python, which users' code draws from."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch

Result = TypeVar("Result")


@contextlib.contextmanager
def keeping_random_state(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in (device for device in devices if device.type != "cpu"):
            _keep_device_state(stack, device)
        yield


def _keep_device_state(stack: contextlib.ExitStack, device: torch.device) -> None:
    runtime = torch.get_device_module(device)
    if device.type != "cuda":
        stack.callback(runtime.set_rng_state, runtime.get_rng_state(device), device)
        return
    # Setting a state makes cuDNN seed its recurrent layers' dropout anew. Swapping one does not.
    generator = runtime.default_generators[device.index]
    stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
    generator.graphsafe_set_state(generator.clone_state())


def seed_all(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if device is not None and device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def drawing_from(seed: int, work: Callable[[], Result]) -> tuple[Result, bool]:
    """Seeds the generators and runs `work`. Returns its result, and whether it drew from them."""

    def next_draws() -> tuple[float, ...]:
        return float(torch.rand((), device="cpu")), np.random.random(), random.random()

    seed_all(seed)
    untouched = next_draws()
    seed_all(seed)
    return work(), next_draws() != untouched
