"""Bounds over a million steps, a million predictions, and what a pair of twin runs costs."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.report import Ratio
from benchmarks.timing import interleaved, timed
from gengap_fast import agreement, bounds, distributional_gap, feature_calibration, twin_runs

MILLION = 10**6


def _note_times(board, title, functions):
    for function in functions.values():
        function()
    for name, timing in interleaved(functions, 3, torch.device("cpu")).items():
        board.add(title, name, {"time": timing})


def test_a_million_steps(board):
    zetas, lrs = torch.rand(MILLION, dtype=torch.float64), (1 / np.arange(1, MILLION + 1)).tolist()
    sizes = {"alpha": 1, "lipschitz": 2, "n": MILLION, "batch_size": 1, "lrs": lrs}
    network = {"zetas": zetas, "radius": 1, "depth": 6, "max_loss": 4, **sizes}
    functions = {
        "Theorem 1": lambda: bounds.convex_stability(init_norm=100, **sizes),
        "Theorem 4": lambda: bounds.smooth_stability(c=2, smoothness=1, **network),
        "Theorem 5": lambda: bounds.nonsmooth_stability(**network),
    }
    assert all(0 < function().value < np.inf for function in functions.values())
    _note_times(board, "A million steps", functions)


def test_a_million_predictions(board):
    features, labels, predictions = (torch.randint(k, (MILLION,)) for k in (100, 10, 10))
    text = [[f"class {v}" for v in column.tolist()] for column in (features, labels, predictions)]
    assert feature_calibration(*text).tv.isclose(
        feature_calibration(features, labels, predictions).tv
    )
    functions = {
        "calibration, tensors": lambda: feature_calibration(features, labels, predictions),
        "calibration, lists of text": lambda: feature_calibration(*text),
        "agreement": lambda: agreement(predictions, labels, labels),
        "gap": lambda: distributional_gap((labels, predictions), (labels, labels)),
    }
    _note_times(board, "A million predictions", functions)


def test_a_twin_pair(board, slow):
    width, epochs = 128, 40
    torch.manual_seed(0)
    blocks = ([nn.Linear(p, width), nn.BatchNorm1d(width), nn.ReLU()] for p in (196, *[width] * 4))
    model = nn.Sequential(*sum(blocks, []), nn.Linear(width, 10)).to(board.device)  # noqa: RUF017
    x, y = torch.randn(12_000, 196).to(board.device), torch.randint(10, (12_000,)).to(board.device)
    train, held_out = (x[:10_000], y[:10_000]), (x[10_000:], y[10_000:])

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    def single():
        trained = copy.deepcopy(model)
        optimizer = sgd(trained.parameters())
        for _ in range(epochs):
            trained.train()
            for rows in torch.randint(10_000, (10, 1000)):
                optimizer.zero_grad()
                F.cross_entropy(trained(x[rows]), y[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                F.cross_entropy(trained.eval()(held_out[0]), held_out[1]).item()

    def pair():
        options = {"optimizer": sgd, "epochs": epochs, "batch_size": 1000, "progress": False}
        return twin_runs(model, train, held_out, **options)

    assert pair().bound is not None
    # A round lasts long enough for the machine's speed to drift, so each pair is held against the
    # plain runs on either side of it.
    singles, pairs = [timed(single, board.device)[0]], []
    for _ in range(9):
        pairs.append(timed(pair, board.device)[0])
        singles.append(timed(single, board.device)[0])
    low, ratio, high = np.percentile(
        2 * np.array(pairs) / np.add(singles[:-1], singles[1:]), [25, 50, 75]
    )
    cells = {"pair/run": Ratio(ratio), "lower quartile": Ratio(low), "upper quartile": Ratio(high)}
    board.add("Twin runs", f"width {width}, {epochs} epochs", cells)
