import random

import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from gengap_fast import build_index, fit_curvature, gradient_gram, influence_scores, load_index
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


def test_an_index_gives_questions_the_draws_of_other_calls(tmp_path):
    model, whole = torch.nn.Linear(6, 3).double(), noise(12)
    train = Subset(whole, range(8))
    build_index(model, train, tmp_path, curvature="identity")
    index = load_index(tmp_path, model)
    for test in (Subset(whole, [9, 10]), noise(2)):
        expected = influence_scores(model, train, test, curvature="identity")
        assert torch.corrcoef(torch.stack([index.scores(test), expected]).flatten(1))[0, 1] > 0.98
        assert_close(index.top(test, 1, train=train).scores[:, 0], expected.amax(0), 1e-9)


def test_a_subset_by_keys():
    model, (x, y) = zoo.mlp().double(), zoo.labelled(2, 6)
    named = Subset({"a": (x[0], y[0]), "b": (x[1], y[1])}, ["a", "b"])
    assert_close(gradient_gram(model, named), gradient_gram(model, (x, y)), 1e-12)
