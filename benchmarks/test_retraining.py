"""What retraining and its derivative cost, in runs of a plain loop."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from benchmarks.report import Bytes, Passes
from benchmarks.timing import interleaved, with_peak_memory
from benchmarks.workloads import Chain

SIZE, BATCH, EPOCHS = 2000, 100, 15
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.03, momentum=0.9),
    "Adam": functools.partial(torch.optim.Adam, lr=1e-3, eps=1e-4),
}


def problem(device):
    torch.manual_seed(0)
    hidden = nn.Linear(196, 128), nn.GELU(), nn.Linear(128, 64), nn.GELU()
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


@pytest.mark.usefixtures("slow")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_costs(board, name):
    model, train, test = problem(board.device)
    recipe = {"optimizer": OPTIMIZERS[name], "epochs": EPOCHS, "batch_size": BATCH}
    recipe["progress"], keep = False, torch.rand(40, SIZE) > 0.02
    calls = {
        "a plain run": lambda: plain_run(model, train, OPTIMIZERS[name]),
        "1 question": lambda: gf.training_influence(model, train, [x[:1] for x in test], **recipe),
        "10 questions": lambda: gf.training_influence(model, train, test, **recipe),
        "retrain, 40 runs": lambda: gf.retrain(model, train, test, keep, **recipe),
    }
    # Each checks the other, by a central difference along a random direction.
    nudge = 0.01 * torch.randn(SIZE, dtype=torch.float64)
    less, more = gf.retrain(model, train, test, [1 - nudge, 1 + nudge], **recipe).values
    predicted = nudge @ calls["10 questions"]().scores
    assert ((less - more) / 2 - predicted).norm() <= 0.02 * predicted.norm()
    timings = interleaved(calls, 3, board.device)
    unit = timings.pop("a plain run")
    cells = {call: Passes(timing.median / unit.median) for call, timing in timings.items()}
    board.add("Retraining, in plain runs", name, {"a plain run": unit, **cells})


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
