"""Padding that is zeroed before a layer with no bias has a gradient there, and no input."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import fit_curvature, influence_scores
from tests import zoo
from tests.oracles import assert_close, exact_roots, kronecker_scores


def pooled(net, hidden, mask):
    return net.head((hidden.tanh() * mask).sum(1) / mask.sum(1))


def stacked(net, x, mask):
    rows = (x * mask).flatten(0, 1).expand(2, -1, -1)
    return net.head(torch.bmm(rows, net.stack).tanh().sum(0).view(x.shape).sum(1))


MASKED = {
    "summed": lambda net, x, mask: net.head(net.a(x * mask).tanh().sum(1)),
    "before a convolution": lambda net, x, mask: pooled(net, net.mix(net.a(x * mask).mT).mT, mask),
    "pointwise convolution": lambda net, x, mask: net.head(net.point((x * mask).mT).tanh().sum(2)),
    "wide convolution": lambda net, x, mask: net.head(net.wide((x * mask).mT).tanh().sum(2)),
    "recurrent": lambda net, x, mask: pooled(net, net.lstm(net.a(x * mask))[0], mask),
    "stacked": stacked,
}


def masking(name):
    layers = {
        "a": nn.Linear(4, 4, bias=False),
        "mix": nn.Conv1d(4, 4, 3, padding=1),
        "point": nn.Conv1d(4, 4, 1, bias=False),
        "wide": nn.Conv1d(4, 4, 2, padding=2, dilation=2, groups=2, bias=False),
        "lstm": nn.LSTM(4, 4, bias=False, batch_first=True),
        "stack": nn.Parameter(torch.randn(2, 4, 4)),
        "head": nn.Linear(4, 3),
    }
    return zoo.Net(MASKED[name], **layers).double()


@pytest.mark.parametrize(("kind", "fisher"), [("ekfac", "sampled"), ("kfac", "exact")])
@pytest.mark.parametrize("name", MASKED)
def test_padding_on_either_side_changes_no_score(name, kind, fisher):
    model, y = masking(name), torch.arange(12) % 3
    examples = [torch.randn(length, 4).double() for length in [1] * 6 + [3] * 6]

    def scores(before, after):
        data = [
            ((F.pad(x, pad, value=7), F.pad(torch.ones(len(x), 1), pad)), label)
            for x, label in zip(examples, y, strict=True)
            for pad in [(0, 0, before, after)]
        ]
        data = torch.utils.data.DataLoader(data)
        curvature = fit_curvature(model, data, kind=kind, fisher=fisher)
        return influence_scores(model, data, data, curvature=curvature)

    assert_close(scores(2, 3), scores(0, 0), 1e-9)


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_an_example_of_zeros_counts_where_no_layer_takes_sequences(kind):
    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 3)).double()
    train, test = zoo.labelled(20, 4), zoo.labelled(5, 4)
    train[0][::4] = 0
    expected = kronecker_scores(model, train, test, exact_roots(F.cross_entropy), kind=kind)
    curvature = fit_curvature(model, train, kind=kind, fisher="exact")
    assert_close(influence_scores(model, train, test, curvature=curvature), expected, 1e-9)
