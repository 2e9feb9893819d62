import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from gengap_fast import corrupt_labels, randomization_test, twin_runs

LABELS = torch.arange(90_000) % 3


def confusion(new):
    return (3 * LABELS + new).bincount(minlength=9).view(3, 3) / 30_000


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rate": 0}, np.eye(3)),
        ({"rate": 0.3}, 0.7 * np.eye(3) + 0.1),
        ({"rate": 1}, np.full((3, 3), 1 / 3)),
        ({"rate": 0.3, "source": 0, "target": 2}, [[0.7, 0, 0.3], [0, 1, 0], [0, 0, 1]]),
        ({"rate": 0.3, "source": 1}, [[1, 0, 0], [0.1, 0.8, 0.1], [0, 0, 1]]),
        ({"rate": 0.5, "target": 0}, [[1, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5]]),
        ({"rate": (matrix := [[0, 0.2, 0.8], [0, 1, 0], [0.5, 0.5, 0]])}, matrix),
    ],
)
def test_noise_has_its_confusion_matrix(options, expected):
    found, expected = confusion(corrupt_labels(LABELS, **options)).numpy(), np.array(expected)
    assert found == pytest.approx(expected, abs=0.01)
    assert ((found == 0) == (expected == 0)).all()


def test_noise_is_seeded_nested_and_leaves_its_input():
    labels = torch.tensor([[3, 7, -100, 7]] * 200, dtype=torch.int16)
    before = labels.clone()
    low, high, other = (
        corrupt_labels(labels, r, seed=s) for r, s in ((0.2, 0), (0.6, 0), (0.2, 1))
    )
    assert (low.dtype, low.unique().tolist()) == (torch.int16, [-100, 3, 7])
    assert torch.equal(labels, before)
    assert torch.equal(low == -100, labels == -100)
    assert torch.equal(high[low != labels], low[low != labels])
    assert not torch.equal(low, other)
    forms = [1, 0, 2] * 9, np.array([1, 0, 2] * 9), pd.Series([1, 0, 2] * 9)
    assert len({tuple(corrupt_labels(form, 0.5).tolist()) for form in forms}) == 1
    assert corrupt_labels([0] * 99, 1, classes=3).unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1], {"rate": -0.1}, "rate must be"),
        ([0, 1], {"rate": 30}, "from 0 to 1"),
        ([0, 1], {"rate": 0.1, "source": 2}, "source is 2"),
        ([0, 1], {"rate": [[0.5, 0.4], [0, 1]]}, "Row 0"),
        ([0, 2], {"rate": np.eye(2)}, "one is 2"),
        ([0, 1], {"rate": np.eye(2), "target": 1}, "leave out"),
        ([0.5, 1], {"rate": 0.1}, "whole numbers"),
        (np.eye(3), {"rate": 0.1}, "one-hot"),
        (["a"], {"rate": 0.1}, "For text"),
    ],
)
def test_bad_noise_is_refused(labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        corrupt_labels(labels, **options)


def blobs(count):
    y = torch.arange(count) % 2
    return torch.randn(count, 12) + 3 * (2 * y[:, None] - 1) * (torch.arange(12) % 2 - 0.5), y


def run(model, train, **options):
    defaults = {"optimizer": lambda p: torch.optim.Adam(p, lr=0.02), "epochs": 60, "batch_size": 30}
    return randomization_test(model, train, blobs(1000), **defaults | options)


def test_a_wide_network_fits_anything_and_generalizes_only_from_structure():
    model = nn.Sequential(nn.Linear(12, 100), nn.ReLU(), nn.Linear(100, 2))
    before = model[0].weight.clone()
    found = run(model, blobs(60), rates=[0, 1], pixels=["shuffled", "random", "gaussian"])
    assert found.cases[1:3] == ("label noise 1", "shuffled pixels")
    assert (found.train_error.tolist(), found.rademacher) == ([0] * 5, 1)
    assert found.epochs_to_fit[0] < found.epochs_to_fit[1]
    assert found.curve.isfinite().sum(1).tolist() == found.epochs_to_fit.tolist()
    assert found.test_error.tolist() == pytest.approx([0, 0.5, 0, 0.5, 0.5], abs=0.15)
    assert torch.equal(model[0].weight, before)


def test_a_constant_classifier_has_the_rademacher_complexity_of_a_coin():
    model, train = nn.Linear(12, 1), (torch.zeros(100, 12), torch.arange(100) % 2)
    options = {"optimizer": lambda p: torch.optim.SGD(p, lr=4), "epochs": 3, "batch_size": 100}
    found = run(model, train, rates=[0], rademacher_draws=100, **options)
    assert found.rademacher.item() == pytest.approx(math.sqrt(2 / math.pi / 100), abs=0.02)
    assert "not fitted" in repr(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rates": [-1]}, "rate must be"),
        ({"pixels": "blurred"}, "pixels is 'blurred'"),
        ({"batch_size": 61}, "more than the n=60"),
    ],
)
def test_a_bad_test_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        run(nn.Linear(12, 2), blobs(60), **options)


def test_noise_does_not_line_up_with_what_the_same_seed_made():
    labels = np.random.default_rng(0).choice(3, 9000, p=[0.3, 0.3, 0.4])
    changed = corrupt_labels(labels, 0.3).numpy() != labels
    assert [changed[labels == k].mean() for k in range(3)] == pytest.approx([0.2] * 3, abs=0.03)
    there = corrupt_labels(LABELS, 0.3, source=0, target=1)
    back = corrupt_labels(there, 0.3, source=1, target=0)
    assert confusion(back)[0, 1].item() == pytest.approx(0.3 * 0.7, abs=0.01)


@pytest.mark.parametrize(
    ("end", "loss", "dtype"),
    [
        (nn.Identity, nn.BCEWithLogitsLoss(), torch.float32),
        (nn.Sigmoid, nn.BCELoss(), torch.float32),
        (nn.Sigmoid, lambda p, y: (p - y).square().mean(), torch.int64),
    ],
)
def test_one_output_may_be_a_logit_or_a_probability(end, loss, dtype):
    model, (x, y) = nn.Sequential(nn.Linear(12, 1), end(), nn.Flatten(0)), blobs(60)
    data = x, y.to(dtype)
    options = {"optimizer": lambda p: torch.optim.SGD(p, lr=0.5), "epochs": 5, "batch_size": 10}
    assert randomization_test(model, data, data, rates=[0], loss=loss, **options).test_error == 0
    found = twin_runs(model, data, data, loss=loss, **options)
    assert (found.held_out_error[0, -1], found.bound is None) == (0, end is nn.Sigmoid)
