"""What retraining and its derivative cost, in runs of a plain loop."""

import copy
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from benchmarks.report import Bytes, Passes
from benchmarks.timing import interleaved, with_peak_memory
from benchmarks.workloads import Chain
from gengap_fast.retraining import influence
from gengap_fast.retraining.batched import BatchedRuns

SIZE, BATCH, EPOCHS = 2000, 100, 15
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.03, momentum=0.9),
    "Adam": functools.partial(torch.optim.Adam, lr=1e-3, eps=1e-4),
}


def problem(device, activation=nn.GELU):
    torch.manual_seed(0)
    hidden = nn.Linear(196, 128), activation(), nn.Linear(128, 64), activation()
    labels = torch.arange(SIZE + 10, device=device) % 10
    x = 0.2 * torch.randn(10, 196, device=device)[labels] + torch.randn(len(labels), 196).to(device)
    model = Chain(*hidden, nn.Linear(64, 10)).to(device)
    return model, (x[:SIZE], labels[:SIZE]), (x[SIZE:], labels[SIZE:])


def plain_run(model, train, optimizer):
    model, (x, y) = copy.deepcopy(model), train
    optimizer = optimizer(model.parameters())
    for _ in range(EPOCHS):
        for rows in torch.randperm(SIZE, device=x.device).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()


def unchecked(call):
    """`call` without its finite difference, or the run that goes alone beside the others."""

    def together(course, weights, repeat, advance):
        (runs := BatchedRuns(course, weights)).take(course.steps(repeat=repeat))
        return runs

    def without():
        with (
            mock.patch.object(influence.DerivativeCheck, "require"),
            mock.patch.object(sys.modules[gf.retrain.__module__], "trained_together", together),
        ):
            return call()

    return without


@pytest.mark.usefixtures("slow")
@pytest.mark.parametrize(
    ("name", "activation"), [("SGD", nn.GELU), ("Adam", nn.GELU), ("SGD", nn.ReLU)]
)
def test_costs(board, name, activation):
    model, train, test = problem(board.device, activation)
    recipe = {"optimizer": OPTIMIZERS[name], "epochs": EPOCHS, "batch_size": BATCH}
    recipe["progress"], keep = False, torch.rand(40, SIZE) > 0.02
    one = functools.partial(gf.training_influence, model, train, [x[:1] for x in test], **recipe)
    runs = functools.partial(gf.retrain, model, train, test, keep, **recipe)
    calls = {
        "a plain run": lambda: plain_run(model, train, OPTIMIZERS[name]),
        "1 question": one,
        "1, unchecked": unchecked(one),
        "10 questions": lambda: gf.training_influence(model, train, test, **recipe),
        "retrain, 40 runs": runs,
        "40, no control": functools.partial(runs, control=False),
        "40, nor a check": unchecked(functools.partial(runs, control=False)),
    }
    timings = interleaved(calls, 3, board.device)
    unit = timings.pop("a plain run")
    cells = {call: Passes(timing.median / unit.median) for call, timing in timings.items()}
    board.add(
        "Retraining, in plain runs",
        f"{name}, {activation.__name__}",
        {"a plain run": unit, **cells},
    )


@pytest.mark.usefixtures("slow")
def test_memory_does_not_follow_the_steps(board):
    model, train, test = problem(board.device)
    limit, question = 128 << 20, [side[:1] for side in test]
    options = {"optimizer": OPTIMIZERS["SGD"], "batch_size": BATCH, "max_memory": limit}
    call = functools.partial(gf.training_influence, model, train, question, **options)
    call(epochs=1)
    for epochs in EPOCHS, 10 * EPOCHS:
        own = functools.partial(call, epochs=epochs, progress=False)
        memory, _ = with_peak_memory(own, board.device)
        assert memory is None or memory < limit
        name = f"{epochs * SIZE // BATCH:,} steps"
        board.add("training_influence in 128 MiB", name, {"memory": Bytes.of(memory)})
