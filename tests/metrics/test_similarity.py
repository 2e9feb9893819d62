import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import class_similarity
from tests import zoo
from tests.metrics.test_influence import MODELS
from tests.oracles import assert_close, loop_gram, margin


def means_without_own_pairs(gram, labels):
    members = F.one_hot(labels.unique(return_inverse=True)[1]).double()
    others = 1 - torch.eye(len(gram)).double()
    return members.T @ (gram * others) @ members / (members.T @ others @ members)


@pytest.mark.parametrize(
    ("count", "options"),
    [(11, {}), (100, {}), (100, {"batch_size": 7}), (100, {"max_memory": 9e3})],
)
def test_against_a_loop(count, options):
    model, (x, y) = (
        nn.Sequential(nn.Linear(4, 20), nn.Linear(20, 3)).double(),
        zoo.labelled(count, 4),
    )
    result = class_similarity(model, (x, y), **options)
    expected = means_without_own_pairs(loop_gram(model, x, y, scalar=margin), y)
    assert_close(result.matrix, expected, 1e-10)
    assert result.classes.tolist() == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_awkward_models(name):
    build, shape = MODELS[name]
    model, (x, y), groups = build().double(), zoo.labelled(66, *shape), torch.arange(66) % 2
    result = class_similarity(model, (x, y), of="loss", groups=groups)
    # A model that ends in squeeze() drops the axis of a batch of one.
    gram = loop_gram(model, x, y, scalar=lambda out, y: F.cross_entropy(torch.atleast_2d(out), y))
    assert_close(result.matrix, means_without_own_pairs(gram, groups), 1e-9)


def test_one_large_gradient_does_not_drown_its_class():
    model, x, y = nn.Linear(5, 2), torch.randn(80, 5), torch.arange(80) % 2
    x[0] *= 1e7
    result = class_similarity(model, (x, y))
    expected = means_without_own_pairs(loop_gram(model, x, y, scalar=margin), y)
    torch.testing.assert_close(result.matrix.double(), expected, rtol=1e-4, atol=0)


def test_large_classes_take_one_pass_and_no_pairs(monkeypatch):
    monkeypatch.setattr("gengap_fast.metrics.class_pairs.pair_totals", None)
    groups = ["lone", *["many"] * 99]
    result = class_similarity(nn.Linear(4, 1), torch.rand(100, 4), groups=groups)
    assert result.classes == ("lone", "many")
    assert result.matrix.isnan().tolist() == [[True, False], [False, False]]
    assert result.to_dict()["matrix"][0][0] is None
    assert result.plot().get_title() == "Class similarity"
    assert "many" in repr(result)
