import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gengap_fast import class_sensitivity, fit_curvature
from tests import zoo
from tests.oracles import (
    assert_close,
    class_means,
    exact_roots,
    gram_of,
    kronecker_scores,
    loop_gradients,
)


def identity_scores(model, train, test):
    return gram_of(loop_gradients(model, *train), loop_gradients(model, *test)) / len(train[1])


def assert_fields(result, scores, train_labels, test_labels):
    sizes = scores.abs()
    assert_close(result.matrix, class_means(sizes, train_labels, test_labels), 1e-9)
    assert_close(result.signed, class_means(scores, train_labels, test_labels), 1e-9)
    assert_close(result.sup_beta, sizes.max(), 1e-9)
    assert_close(result.sup_mean_beta, sizes.mean(1).max(), 1e-9)
    assert_close(result.ratio, sizes.max() / sizes.mean(1).max(), 1e-9)
    assert result.train_classes.tolist() == train_labels.unique().tolist()
    assert result.test_classes.tolist() == test_labels.unique().tolist()
    assert (result.n_train, result.suprema_are_underestimates) == (len(scores), False)
    assert torch.equal(result.stderr, torch.zeros_like(result.matrix))


@pytest.mark.parametrize("kind", ["identity", "ekfac"])
def test_every_field(device, kind):
    model, train, test = zoo.cnn().double(), zoo.labelled(20, 2, 8, 8), zoo.labelled(8, 2, 8, 8)
    if kind == "identity":
        scores = identity_scores(model, train, test)
    else:
        scores = kronecker_scores(model, train, test, exact_roots(F.cross_entropy), damping=0.1)
    curvature = fit_curvature(model.to(device), train, kind=kind, fisher="exact")
    result = class_sensitivity(model, train, test, curvature=curvature, damping=0.1)
    assert_fields(result, scores, train[1], test[1])


@pytest.mark.slow
def test_resnet18_matches_the_loop_parameter_by_parameter():
    from torchvision.models import resnet18

    model = zoo.with_statistics(resnet18(num_classes=3)).double()
    train, test = zoo.labelled(4, 3, 32, 32), zoo.labelled(3, 3, 32, 32)
    left, right = loop_gradients(model, *train), loop_gradients(model, *test)
    for name in left:
        result = class_sensitivity(model, train, test, curvature="identity", params=name)
        assert_fields(result, left[name] @ right[name].T / 4, train[1], test[1])
    # With damping far above every eigenvalue, EK-FAC is the identity over the damping.
    damped = class_sensitivity(model, train, test, curvature="ekfac", damping=1e14)
    assert_close(
        1e14 * damped.signed, class_means(gram_of(left, right) / 4, train[1], test[1]), 1e-9
    )


@pytest.mark.parametrize("sizes", [(40, 9), (9, 40)])
def test_tiles_loaders_and_classes_that_are_missing(sizes):
    model = nn.Linear(4, 9).double()
    train = torch.randn(sizes[0], 4), torch.tensor([8, 0, 5])[torch.arange(sizes[0]) % 3]
    test = torch.randn(sizes[1], 4), torch.tensor([5, 2])[torch.arange(sizes[1]) % 2]
    loaders = (DataLoader(TensorDataset(*data), 4, shuffle=True) for data in (train, test))
    result = class_sensitivity(model, *loaders, curvature="identity", max_memory=4000)
    assert_fields(result, identity_scores(model, train, test), train[1], test[1])


@pytest.mark.parametrize("n_train", [9, 10])
def test_a_part_of_the_training_set_does_not_give_the_whole_supremum(n_train):
    data = zoo.labelled(9, 6)
    result = class_sensitivity(zoo.mlp(), data, data, curvature="identity", n_train=n_train)
    assert result.suprema_are_underestimates == ("from a sample" in repr(result)) == (n_train > 9)


def test_groups_may_be_text():
    model, data = zoo.mlp(), zoo.labelled(9, 6)
    by_class = class_sensitivity(model, data, data)
    names = ["shirt", "coat", "bag"] * 3
    result = class_sensitivity(model, data, data, train_groups=names)
    assert result.train_classes == ("bag", "coat", "shirt")
    assert torch.equal(result.matrix, by_class.matrix.flip(0))
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (stored["test_classes"], stored["n_train"]) == ([0, 1, 2], 9)
    assert stored["matrix"] == result.matrix.tolist()
    assert f"{result.matrix[2, 0]:.2e}" in repr(result).splitlines()[4]


@pytest.mark.slow
def test_per_class_is_unbiased_and_its_standard_error_is_the_real_spread():
    model = nn.Linear(4, 3).double()
    train, test = zoo.labelled(90, 4), zoo.labelled(45, 4)
    options = {"curvature": fit_curvature(model, train), "progress": False}
    whole = class_sensitivity(model, train, test, **options)
    runs = [
        class_sensitivity(model, train, test, per_class=8, seed=s, **options) for s in range(300)
    ]
    matrices, errors = (torch.stack([getattr(r, k) for r in runs]) for k in ("matrix", "stderr"))
    assert ((matrices.mean(0) - whole.matrix).abs() < 4 * matrices.std(0) / math.sqrt(300)).all()
    assert_close(errors.square().mean(0).sqrt(), matrices.std(0), 0.1)
    assert all(run.n_train == 90 and run.sup_beta <= whole.sup_beta * (1 + 1e-12) for run in runs)
    assert runs[0].suprema_are_underestimates
    assert "underestimates" in repr(runs[0])

    everything = class_sensitivity(model, train, test, per_class=30, **options)
    assert torch.equal(everything.matrix, whole.matrix)
    assert not everything.suprema_are_underestimates


def test_per_class_weights_test_classes_by_their_true_sizes():
    model, train = nn.Linear(4, 3).double(), zoo.labelled(2, 4)
    which = torch.tensor([0] * 10 + [1] * 2)
    test = torch.randn(2, 4)[which], which
    whole, sampled = (
        class_sensitivity(model, train, test, curvature="identity", per_class=k) for k in (None, 2)
    )
    assert_close(sampled.sup_mean_beta, whole.sup_mean_beta, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curvature": "newton"}, "curvature is 'newton'.*'ekfac'"),
        ({"damping": -1}, "damping"),
        ({"damping": math.nan}, "damping"),
        ({"per_class": 0}, "per_class must be at least 2"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"train_groups": [0, 1]}, r"train_groups has shape \(2,\), and train has 3"),
        ({"test_groups": [0.5, 1, 2]}, "test_groups must be all integers or all text"),
        ({"test_groups": ["a", math.nan, "b"]}, "none missing"),
        ({"test": (torch.randn(3, 6), torch.rand(3, 3)), "loss": nn.MSELoss()}, "test_groups="),
        ({"test": (torch.randn(3, 6), torch.tensor([0, 5, 1]))}, "label 5 of example 1 of test"),
        ({"test": (torch.full((1, 6), math.nan), torch.tensor([0]))}, "example 0 of test"),
        ({"train": []}, "train is empty"),
    ],
)
def test_bad_arguments(options, message):
    data = zoo.labelled(3, 6)
    with pytest.raises((ValueError, TypeError), match=message):
        class_sensitivity(zoo.mlp(), **{"train": data, "test": data, **options})


def test_too_many_groups_are_refused_at_once():
    count = 10**6
    data = torch.ones(1, 6).expand(count, 6), torch.arange(count)
    with pytest.raises(ValueError, match=r"TiB.*fewer groups"):
        class_sensitivity(zoo.mlp(), data, data)
