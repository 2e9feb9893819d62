"""of=, normalize=, n_train= and scores by layer."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import (
    build_index,
    class_sensitivity,
    fit_curvature,
    influence_scores,
    mean_influence,
    report,
    self_influence,
    token_influence,
    top_influences,
)
from tests import stored, zoo
from tests.metrics.test_influence import CURVATURES, MODELS
from tests.oracles import assert_close, class_means, dense_ggn, flat_gradients, margin


def problem():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3)).double()
    return model, zoo.labelled(14, 3), zoo.labelled(5, 3)


def cosines(left, inverse, right):
    own = [(side @ inverse * side).sum(1).sqrt() for side in (left, right)]
    return left @ inverse @ right.T / own[0].outer(own[1])


def assert_all_calls_give(expected, model, train, test, tolerance=1e-8, **options):
    assert_close(influence_scores(model, train, test, **options), expected, tolerance)
    assert_close(mean_influence(model, train, test, **options), expected.mean(1), tolerance)
    top, (values, indices) = top_influences(model, train, test, 3, **options), expected.T.topk(3)
    assert torch.equal(top.indices, indices)
    assert_close(top.scores, values, tolerance)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("of", "scalar"),
    [
        ("loss", F.cross_entropy),
        ("margin", margin),
        (1, lambda output, _: output[0, 1]),
        (lambda output, _: output.square().sum(1), lambda output, _: output.square().sum()),
    ],
)
def test_against_a_dense_inverse(of, scalar, normalize):
    model, train, test = problem()
    left, right = flat_gradients(model, train), flat_gradients(model, test, scalar)
    inverse = torch.linalg.inv(dense_ggn(model, train) + 0.3 * torch.eye(left.shape[1]).double())
    expected = cosines(left, inverse, right) if normalize else left @ inverse @ right.T / 50
    options = {"damping": 0.3, "of": of, "n_train": 50}
    options["curvature"] = fit_curvature(model, train, kind="ggn")
    assert_all_calls_give(expected, model, train, test, normalize=normalize, **options)
    if not normalize:
        result = class_sensitivity(model, train, test, **options)
        assert_close(result.signed, class_means(expected, train[1], test[1]), 1e-8)
        assert result.n_train == 50


def normalized_by_hand(model, train, test, **options):
    own = [self_influence(model, side, n_train=30, **options).sqrt() for side in (train, test)]
    return influence_scores(model, train, test, n_train=30, **options) / own[0].outer(own[1])


@pytest.mark.parametrize("name", CURVATURES)
def test_normalized_scores_under_each_curvature_over_many_tiles(name):
    model, train, test = problem()
    options = {"curvature": fit_curvature(model, train, **CURVATURES[name]), "damping": 9.0}
    expected = normalized_by_hand(model, train, test, **options)
    assert_all_calls_give(expected, model, train, test, normalize=True, max_memory=4e4, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:No layer has Kronecker factors")
def test_normalized_scores_of_awkward_models(name):
    build, shape = MODELS[name]
    model, train, test = build().double(), zoo.labelled(19, *shape), zoo.labelled(4, *shape)
    expected = normalized_by_hand(model, train, test, curvature=fit_curvature(model, train))
    assert_close(influence_scores(model, train, test, normalize=True), expected, 1e-8)


def test_a_confident_example_has_a_cosine_and_a_zero_gradient_has_none():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2)
    data = torch.tensor([[150.0, 0], [0, 0], [1, 1]]), torch.tensor([0, 0, 1])
    found = influence_scores(model, data, data, curvature="identity", normalize=True)
    assert_close(found, [[1, 0, -(0.5**0.5)], [0, 0, 0], [-(0.5**0.5), 0, 1]], 1e-6)


def test_an_indefinite_curvature_has_no_cosines():
    with pytest.raises(ValueError, match="negative"):
        influence_scores(*stored.problem(), curvature="hessian", damping=0.01, normalize=True)


def test_a_question_needs_no_label_and_a_part_of_train_keeps_its_scores():
    model, train, test = problem()
    options = {"curvature": fit_curvature(model, train), "of": 2}
    part = train[0][3:7], train[1][3:7]
    found = influence_scores(model, part, test[0], n_train=14, **options)
    assert_close(found, influence_scores(model, train, test, **options)[3:7], 1e-10)


CALLS = {
    "scores": influence_scores,
    "top": lambda *a, **k: top_influences(*a, 1, **k).scores,
    "mean": mean_influence,
    "self": lambda model, train, _, **k: self_influence(model, train, **k),
    "tokens": token_influence,
    "classes": lambda *a, **k: class_sensitivity(*a, **{"curvature": "ekfac"} | k).matrix,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_part_of_train_needs_both_a_fitted_curvature_and_n_train(name):
    model, train, test = problem()
    part, curvature = [x[:13] for x in train], fit_curvature(model, train)
    call = functools.partial(CALLS[name], model, part, test)
    with pytest.raises(ValueError, match=r"13 examples.*fitted on 14.*n_train=14"):
        call(curvature=curvature)
    with pytest.raises(ValueError, match=r"only a part.*curvature=fit_curvature"):
        call(n_train=14)
    assert_close(
        14 * call(curvature=curvature, n_train=14), 13 * call(curvature=curvature, n_train=13), 1e-9
    )
    assert torch.equal(call(n_train=13), call())
    assert_close(call(curvature=fit_curvature(model, part)), call(), 1e-9)
    identity = fit_curvature(model, train, kind="identity")
    assert_close(13 * call(curvature=identity), 14 * call(curvature="identity", n_train=14), 1e-9)


def test_an_index_may_be_smaller_than_its_curvatures_fit_and_a_report_may_not(tmp_path):
    model, train, test = problem()
    part, options = [x[:9] for x in train], {"curvature": fit_curvature(model, train)}
    found = build_index(model, part, tmp_path, **options).top(test, 2, train=part)
    assert_close(
        found.scores, top_influences(model, part, test, 2, n_train=9, **options).scores, 1e-9
    )
    with pytest.raises(ValueError, match="Pass the whole training set"):
        report(model, part, test, path=tmp_path / "report.html", **options)


@pytest.mark.parametrize("kind", ["identity", "kfac", "ekfac"])
def test_the_scores_of_each_layer_are_those_of_its_own_fit_and_add_up(kind):
    model, train, test = problem()
    curvature, total = fit_curvature(model, train, kind=kind), 0
    for layer in ("0.*", "1.weight", "1.bias", "3.*"):
        found = influence_scores(model, train, test, curvature=curvature, params=layer)
        alone = influence_scores(model, train, test, curvature=kind, params=layer)
        assert_close(found, alone, 1e-9)
        total += found
    assert_close(total, influence_scores(model, train, test, curvature=curvature), 1e-10)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("fit", "options", "error", "message"),
    [
        ({}, {"params": "0.weight"}, ValueError, "'0.weight' and '0.bias' are one block"),
        ({"params": "0.*"}, {"params": "*"}, ValueError, "chooses others"),
        ({"kind": "ggn"}, {"params": "0.*"}, ValueError, "is one block"),
        ({}, {"params": "0.*", "loss": nn.MultiMarginLoss()}, ValueError, "another loss"),
        ({}, {"n_train": 13}, ValueError, "n_train is 13, and train has 14"),
        ({}, {"n_train": 20.5}, TypeError, "n_train"),
        ({}, {"normalize": "yes"}, TypeError, "True or False"),
        ({}, {"of": "trace"}, ValueError, "of is 'trace'"),
    ],
)
def test_mistakes(fit, options, error, message):
    model, train, test = problem()
    curvature = fit_curvature(model, train, **fit)
    with pytest.raises(error, match=message):
        influence_scores(model, train, test, curvature=curvature, **options)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"normalize": True}),
        ({"curvature": "identity"}, {"curvature": "identity", "n_train": 99}),
        ({"of": 0}, {"of": 1}),
        ({"of": lambda output, _: output[:, 0]}, {"of": lambda output, _: output[:, 1]}),
    ],
)
def test_a_resume_folder_belongs_to_its_keywords(first, second, tmp_path):
    arguments = problem()
    scores = influence_scores(*arguments, resume_dir=tmp_path, **first)
    assert torch.equal(influence_scores(*arguments, resume_dir=tmp_path, **first), scores)
    with pytest.raises(ValueError, match="was left by a call with"):
        influence_scores(*arguments, resume_dir=tmp_path, **second)
