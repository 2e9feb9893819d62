"""Problems with closed forms, and ways to see which way a call takes."""

import contextlib
from unittest import mock

import torch
from torch import nn
from torch.utils.data import Dataset

from tests.oracles import dense_scores


def around(*limits):
    return [size for limit in limits for size in (limit, limit + 1)]


def regression(width, *counts):
    """A linear model and data sets for it. Under the squared loss, its gradients are `rows`."""
    sets = [(torch.randn(n, width).double(), torch.randn(n, 1).double()) for n in counts]
    return nn.Linear(width, 1, bias=False).double(), *sets


def rows(model, data):
    return 2 * (model(data[0]) - data[1]).detach() * data[0]


def exact_scores(model, train, test, damping=None):
    hessian = 2 * train[0].T @ train[0] / len(train[0])
    return dense_scores(hessian, rows(model, train), rows(model, test), damping)


class Passes:
    """A `forward` that keeps the inputs of each pass."""

    def __init__(self):
        self.inputs = []

    def __call__(self, model, x):
        self.inputs.append(x)
        return model(x)

    @property
    def sizes(self):
        return [len(x) for x in self.inputs]


class Drifting(Dataset):
    """One example has noise from a generator of its own, so it differs at each read."""

    def __init__(self, count, width, place):
        self.count, self.width, self.place, self.read = count, width, place, set()
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.add(index)
        noise = torch.rand(self.width, generator=self.generator)
        return torch.ones(self.width) + noise * (index == self.place), index % 2


@contextlib.contextmanager
def watching(owner, name, note):
    """Gives a list of `note(*args, **kwargs)` for each call of a function, which runs as ever."""
    function, notes = getattr(owner, name), []

    def watched(*args, **kwargs):
        notes.append(note(*args, **kwargs))
        return function(*args, **kwargs)

    with mock.patch.object(owner, name, watched):
        yield notes
