import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import (
    class_sensitivity,
    fit_curvature,
    influence_scores,
    mean_influence,
    self_influence,
    top_influences,
)
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.capture.capture import Capture
from tests import zoo
from tests.oracles import assert_close, class_means, dense_ggn, dense_scores, flat_gradients

CURVATURES = {
    "identity": {"kind": "identity"},
    "kfac": {"kind": "kfac"},
    "ekfac": {"kind": "ekfac"},
    "dense": {"kind": "hessian"},
    "iterative": {"kind": "ggn", "solver": "iterative"},
}


def assert_reductions_agree(model, train, test, tolerance=1e-8, **options):
    scores = influence_scores(model, train, test, **options)
    assert_close(mean_influence(model, train, test, **options), scores.mean(1), tolerance)
    own = influence_scores(model, train, train, **options).diagonal()
    assert_close(self_influence(model, train, **options), own, tolerance)
    return scores


@pytest.mark.parametrize("sizes", [(23, 5), (6, 17)])
@pytest.mark.parametrize("name", CURVATURES)
def test_every_reduction_of_the_scores_over_many_tiles(name, sizes):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 3)).double()
    train, test = (zoo.labelled(n, 2) for n in sizes)
    options = {"curvature": fit_curvature(model, train, **CURVATURES[name]), "damping": 2.0}
    scores = influence_scores(model, train, test, **options)
    options["max_memory"] = 20_000
    assert_close(assert_reductions_agree(model, train, test, **options), scores, 1e-9)
    for k, largest in [(4, True), (sizes[0], False)]:
        top = top_influences(model, train, test, k, largest=largest, **options)
        values, indices = scores.T.topk(k, largest=largest)
        assert torch.equal(top.indices, indices)
        assert_close(top.scores, values, 1e-9)
    result = class_sensitivity(model, train, test, **options)
    assert_close(result.matrix, class_means(scores.abs(), train[1], test[1]), 1e-9)


def _pooled(*layers):
    return zoo.Net(lambda net, x: net.layers(x).mean(1), layers=nn.Sequential(*layers))


def _looked_up(net, x):
    return net.b(net.a((2 * x).long() % 9).mean(1))


MODELS = {name: (build, shape) for name, (build, shape, _) in zoo.AWKWARD.items()} | {
    "cnn": (zoo.cnn, (2, 8, 8)),
    "groups": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 6, 2, stride=2, groups=2), nn.Conv2d(6, 3, 2, groups=3), nn.Flatten()
        ),
        (4, 4, 4),
    ),
    "thin": (lambda: nn.Sequential(nn.Linear(70, 5), nn.Linear(5, 3)), (70,)),
    "thin, over positions": (lambda: _pooled(nn.Linear(130, 6), nn.Linear(6, 3)), (2, 130)),
    "embedding": (lambda: zoo.Net(_looked_up, a=nn.Embedding(9, 4), b=nn.Linear(4, 3)), (3,)),
    "stored transposed": (
        lambda: zoo.Net(lambda n, x: (x @ n.w).mean(1), w=nn.Parameter(torch.randn(9, 3))),
        (2, 9),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["identity", "ekfac"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:No layer has Kronecker factors")
def test_means_and_own_scores_need_no_pairs(name, kind):
    build, shape = MODELS[name]
    model, train, test = build().double(), zoo.labelled(19, *shape), zoo.labelled(4, *shape)
    assert_reductions_agree(model, train, test, curvature=fit_curvature(model, train, kind=kind))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_on_each_back_end(device, dtype, tolerance):
    model, train, test = zoo.cnn().to(device, dtype), *(zoo.labelled(n, 2, 8, 8) for n in (7, 3))
    options = {"curvature": fit_curvature(model, train)}
    scores = assert_reductions_agree(model, train, test, tolerance, **options)
    top = top_influences(model, train, test, 2, **options)
    assert (top.scores.dtype, top.indices.device.type) == (dtype, device)
    assert torch.equal(top.scores, scores.T.topk(2).values)


def test_mean_influence_takes_each_gradient_once_and_scores_no_pair(monkeypatch):
    model, train, test = zoo.mlp(), zoo.labelled(300, 6), zoo.labelled(200, 6)
    curvature, seen = fit_curvature(model, train), []
    trace = Capture.trace
    monkeypatch.setattr(Capture, "trace", lambda c, b, of: seen.append(len(b)) or trace(c, b, of))
    add, pairs = Products.add, []
    monkeypatch.setattr(Products, "add", lambda *a: pairs.append(a[1].numel()) or add(*a))
    mean_influence(model, train, test, curvature=curvature, max_memory=200_000)
    assert sum(pairs) == 300
    assert 500 < sum(seen) < 600


def test_of_equal_scores_the_first_example_comes_first():
    model, data = nn.Linear(2, 2, bias=False), (torch.zeros(40, 2), torch.zeros(40).long())
    data[0][[3, 30, 31]] = 1
    for limit in (None, 3000):
        top = top_influences(model, data, data, 5, curvature="identity", max_memory=limit)
        assert top.indices[30].tolist() == [3, 30, 31, 0, 1]
        assert top.indices[0].tolist() == [0, 1, 2, 3, 4]


def test_top_influences_as_text_and_json():
    data = zoo.labelled(20, 6)
    top = top_influences(zoo.mlp(), data, data, 7)
    assert json.loads(json.dumps(top.to_dict()))["indices"] == top.indices.tolist()
    assert f"{top.indices[1, 0]} ({top.scores[1, 0]:.2e})" in repr(top).splitlines()[2]


@pytest.mark.parametrize("name", CURVATURES)
def test_queries_leave_nothing_behind(name):
    model, data = nn.Linear(3, 3), zoo.labelled(8, 3)
    curvature, state = fit_curvature(model, data, **CURVATURES[name]), torch.get_rng_state()
    first, other, again = (
        influence_scores(model, data, data, curvature=curvature, damping=d) for d in (1, 0.1, 1)
    )
    assert torch.equal(first, again)
    assert torch.equal(first, other) == (name == "identity")
    with torch.inference_mode():
        assert torch.equal(
            influence_scores(model, data, data, curvature=curvature, damping=1), first
        )
    assert (model.training, model.weight.grad, first.requires_grad) == (True, None, False)
    assert torch.equal(torch.get_rng_state(), state)

    by_name = influence_scores(model, data, data, curvature=curvature.kind)
    F.cross_entropy(model(data[0]), data[1]).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    with pytest.raises(ValueError, match=r"have changed.*'weight', 'bias'"):
        influence_scores(model, data, data, curvature=curvature)
    assert not torch.allclose(
        influence_scores(model, data, data, curvature=curvature.kind), by_name
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_reduced_losses_on_outputs_of_several_axes(reduction, batch_size):
    model, loss = nn.Conv2d(2, 3, 2).double(), nn.CrossEntropyLoss(reduction=reduction)
    data = torch.randn(6, 2, 3, 4), torch.randint(3, (6, 2, 3))
    rows = flat_gradients(model, data, loss)
    result = influence_scores(model, data, data, curvature="ggn", loss=loss, batch_size=batch_size)
    assert_close(result, dense_scores(dense_ggn(model, data, loss), rows, rows), 1e-9)


def test_self_influence_finds_mislabelled_digits(capsys):
    from examples import mislabelled

    found = mislabelled.main([])
    assert found > 0.8
    assert f"{found:.0%}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be at least 1"),
        ({"k": 4}, "k is 4, and train has 3"),
        ({"k": 1.0}, "k must be an integer"),
        ({"largest": "no"}, "largest must be True or False"),
        ({"damping": True}, "damping must be"),
        ({"curvature": "fitted.safetensors"}, "load_curvature"),
        ({"distributed": True}, "torchrun"),
        ({"resume_dir": 3}, "resume_dir must be a path"),
    ],
)
def test_bad_arguments(options, message):
    data = zoo.labelled(3, 6)
    with pytest.raises((ValueError, TypeError), match=message):
        top_influences(zoo.mlp(), data, data, **{"k": 1, **options})


def test_a_matrix_too_large_is_refused_at_once():
    data = torch.ones(1, 6).expand(10**6, 6), torch.zeros(1).long().expand(10**6)
    with pytest.raises(ValueError, match=r"3\.6 TiB.*top_influences"):
        influence_scores(zoo.mlp(), data, data)
