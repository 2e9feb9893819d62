import random

import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from gengap_fast import fit_curvature, gradient_gram, influence_scores
from tests import zoo
from tests.data.test_forms import Items, Stream
from tests.oracles import assert_close


def noise(count):
    """Examples that are nothing but their draws."""
    return Items(count, lambda k: (torch.randn(6) + random.random(), k % 3))


ROWS = [3, 8, 9]


@pytest.mark.parametrize(
    "part",
    [
        lambda whole: Subset(whole, ROWS),
        lambda whole: Subset(Subset(whole, torch.arange(11, -1, -1)), [8, 3, -10]),
        lambda whole: DataLoader(Subset(whole, ROWS), 2, shuffle=True),
        lambda whole: DataLoader(whole, 2, sampler=SubsetRandomSampler(ROWS)),
    ],
)
def test_a_part_keeps_its_draws(part):
    model, whole, test = zoo.mlp().double(), noise(12), noise(12)
    curvature = fit_curvature(model, whole)
    expected = influence_scores(model, whole, test, curvature=curvature)
    found = influence_scores(model, part(whole), part(test), curvature=curvature, n_train=12)
    assert_close(found, expected[ROWS][:, ROWS], 1e-9)
    # Both sides lie on one data set.
    assert_close(
        gradient_gram(model, whole, part(whole)), gradient_gram(model, whole)[:, ROWS], 1e-9
    )


class Endless(Stream):
    def __iter__(self):
        return ((torch.randn(6), label) for label in self.y)


@pytest.mark.parametrize("build", [noise, lambda n: Endless(None, torch.arange(n) % 3)])
def test_other_data_gets_other_draws(build):
    model = torch.nn.Linear(6, 3).double()
    own, crossed = gradient_gram(model, build(9)), gradient_gram(model, build(9), build(9))
    assert not torch.isclose(own, crossed).any()
