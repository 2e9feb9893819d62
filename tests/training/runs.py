"""Small training runs, and what a monitor should record of them."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gengap_fast import class_sensitivity, kernelized_similarity
from tests import zoo


def matrices(model):
    return [p for p in model.parameters() if p.ndim >= 2]


def float64_norm(tensor):
    return (
        0.0 if tensor is None else tensor.detach().double().to_dense().square().sum().sqrt().item()
    )


def float64_zeta(weights):
    return sum(float64_norm(w.grad) / float64_norm(w) for w in weights)


class Witness(torch.optim.Optimizer):
    """Plain SGD that notes ζ of the very gradient that it steps on, and then destroys it."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})
        self.zetas = []

    def step(self, closure=None):
        loss = closure and closure()
        stepped = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        self.zetas.append(float64_zeta(p for _, p in stepped if p.ndim >= 2))
        with torch.no_grad():
            for group, parameter in stepped:
                parameter -= group["lr"] * parameter.grad
                parameter.grad.zero_()
        return loss


def batch(step, shape=(6,), size=8):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(size, *shape, generator=generator)
    return x, torch.randint(zoo.CLASSES, (size,), generator=generator)


def loss_at(model, step, shape=(6,)):
    x, y = batch(step, shape)
    weight = next(model.parameters())
    return F.cross_entropy(model(x.to(weight.device, weight.dtype)), y.to(weight.device))


def train(model, optimizer, steps, shape=(6,)):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_at(model, step, shape).backward()
        optimizer.step()


def seed_everything():
    torch.manual_seed(1)
    np.random.seed(1)
    random.seed(1)


def assert_zetas(monitor, expected, tolerance=1e-12):
    assert len(expected) > 0
    assert monitor.history["zeta"].tolist() == pytest.approx(list(expected), rel=tolerance)


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, check_device=False)


def weights_of(model):
    return copy.deepcopy(model.state_dict())


def careless_probe(data):
    """Does all that could derail a run."""

    def probe(model):
        model.train()
        model.zero_grad()
        noise = torch.rand(()) + np.random.rand() + random.random()
        loss = F.cross_entropy(model(data[0] + noise), data[1])
        loss.backward()
        for parameter in model.parameters():
            parameter.data.add_(1)
            parameter.requires_grad = False
        model.eval()
        return loss

    return probe


def all_probes(data):
    return {
        "careless": careless_probe(data),
        "s_ker": lambda model: kernelized_similarity(model, data),
        "classes": lambda model: class_sensitivity(model, data, data),
    }


def read_events(folder):
    """{tag: {step: value}} from the TensorBoard files under a folder."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for path in sorted(folder.rglob("events.out.*")):
        events = EventAccumulator(str(path)).Reload()
        for tag in events.Tags()["scalars"]:
            found.setdefault(tag, {}).update({e.step: e.value for e in events.Scalars(tag)})
    return found


def run_on_two_ranks(module, folder):
    """Runs a module of the tests in two processes, and gives what each saved."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    subprocess.run(
        [*command, "-m", module, folder], cwd=root, env=environment, check=True, timeout=240
    )
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
