"""What `Monitor(every=1)` adds to a training step."""

import random

import pytest
import torch
import torch.nn.functional as F

from benchmarks import plain_torch, workloads
from benchmarks.report import Ratio, Share
from benchmarks.timing import Timing, timed
from gengap_fast import Monitor


def deep():
    layers = (layer for _ in range(300) for layer in (torch.nn.Linear(32, 32), torch.nn.Tanh()))
    model = workloads.Chain(*layers)
    for linear in list(model.children())[::2]:
        torch.nn.init.orthogonal_(linear.weight)  # or the gradients would vanish
    return model, (32,)


@pytest.mark.parametrize(
    ("name", "build", "batch", "reference", "rounds"),
    [
        ("CNN", workloads.cnn, 128, None, 50),
        ("CNN, reference", workloads.cnn, 128, "start", 50),
        ("300 small layers", deep, 32, None, 100),
        ("ResNet-18", workloads.small_image_resnet18, 32, None, 5),
    ],
    ids=["M-cnn", "M-cnn-reference", "M-deep", "M-resnet"],
)
def test_monitor(board, name, build, batch, reference, rounds):
    model, (x, y) = workloads.classifier_with_data(build, [batch], board.device)
    model.train()
    # Two optimizers on one model, so that both kinds of step use the same memory.
    bare, watched = (torch.optim.SGD(model.parameters(), 0.01, momentum=0.9) for _ in range(2))
    monitor = Monitor(model, watched, reference=reference)

    def backward():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()

    def plain_step():
        plain_torch.zeta(model).item()
        bare.step()

    backward()
    expected = plain_torch.zeta(model).item()
    watched.step()
    bare.step()
    assert monitor.history["zeta"].item() == pytest.approx(expected, rel=1e-3)

    # The passes vary by more than the monitor costs, so the optimizer's step is timed apart.
    steps = {"bare": bare.step, "watched": watched.step, "plain": plain_step}
    passes, updates = ({label: [] for label in steps} for _ in range(2))
    order = random.Random(0)
    for _ in range(rounds):
        for label in order.sample(list(steps), len(steps)):
            updates[label].append(timed(steps[label], board.device)[0])
            # The passes that follow, in case the monitor has pushed something out of the cache.
            passes[label].append(timed(backward, board.device)[0])

    def whole(label):
        return Timing([a + b for a, b in zip(passes[label], updates[label], strict=True)])

    def added(label):
        return Timing([a - b for a, b in zip(updates[label], updates["bare"], strict=True)])

    step = whole("bare")
    cells = {
        "step": step,
        "monitor/step": Share(added("watched").median / step.median),
        "plain torch/step": Share(added("plain").median / step.median),
        "with/without": Ratio(whole("watched").median / step.median),
    }
    board.add("Monitor", name, cells)
