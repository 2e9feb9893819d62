"""Default influence on models that are trained, padded, sorted or hardly damped."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples import datasets
from gengap_fast import fit_curvature, influence_scores, mean_influence, self_influence
from gengap_fast.curvature.likelihoods import Categorical
from tests import zoo
from tests.gradients.odd_models import hooked
from tests.gradients.test_real_models import lora, shaken
from tests.oracles import assert_close, exact_roots, kronecker_scores


@pytest.mark.parametrize(("classes", "outputs"), [(2, 1), (2, 2), (10, 10)])
def test_the_default_agrees_with_the_exact_fisher_on_a_network_that_fits(classes, outputs):
    train, test = ((x.flatten(1), y % classes) for x, y in datasets.digits())
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))
    optimizer = torch.optim.Adam(model.parameters(), 0.03, betas=(0.9, 0.9))
    for _ in range(2000):
        logits = F.pad(model(train[0]), (classes - outputs, 0))
        if (loss := F.cross_entropy(logits, train[1])) <= 1e-4:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss <= 1e-4
    default = influence_scores(model, train, test)
    exact = influence_scores(
        model, train, test, curvature=fit_curvature(model, train, fisher="exact")
    )
    assert 1 / 1.5 < default.norm() / exact.norm() < 1.5
    assert torch.corrcoef(torch.stack([default.flatten(), exact.flatten()]))[0, 1] > 0.97


@pytest.mark.parametrize("margin", [0, 5, 40])
def test_over_all_signs_the_mean_is_the_hessian_however_confident(margin):
    logits = torch.tensor([margin, 0.3, -1, -torch.inf]).expand(16, 4)
    signs = torch.cartesian_prod(*[torch.tensor([-1, 1], dtype=torch.int8)] * 4)
    drawn = (
        Categorical(torch.full((16, 1), 0.5), 1).draw(logits, lambda *_: signs[:, None]).double()
    )
    p = logits[0].double().softmax(0)
    apart = p.outer(p).fill_diagonal_(0)
    expected = 0.5 * (apart.sum(1).diag() - apart)
    scales = expected.diag().sqrt()
    assert ((drawn.T @ drawn / 16 - expected).abs() <= 1e-5 * scales.outer(scales)).all()


def masked_mean(values, ids):
    return (values * (ids != 0)[..., None]).sum(1) / (ids != 0).sum(1, keepdim=True)


def routed(net, ids):
    h = net.table(ids)
    out, first = torch.zeros_like(h), h[..., 0] > h[..., 1]
    out[first], out[~first] = net.a(h[first]), net.c(h[~first])
    return net.b(masked_mean(out.tanh(), ids))


def convolved(net, ids):
    h = net.table(ids) * (ids != 0)[..., None]
    return net.b(masked_mean(net.along(h.mT).mT.tanh(), ids))


def frames(net, ids):
    h = net.over(net.table(ids).view(-1, 1, 2, 2)).flatten(1)
    return net.b(masked_mean(h.view(*ids.shape, 4).tanh(), ids))


PADDED = {
    "pooled": lambda net, ids: net.b(masked_mean(net.a(net.table(ids)).tanh(), ids)),
    "time first": lambda net, ids: net.b(
        masked_mean(net.a(net.table(ids.T)).tanh().transpose(0, 1), ids)
    ),
    "routed": routed,
    "convolved": convolved,
    "frames": frames,
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "fisher"), [("ekfac", "sampled"), ("kfac", "exact")])
@pytest.mark.parametrize("name", PADDED)
def test_padding_that_the_model_masks_itself_changes_nothing(name, kind, fisher):
    layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 3), "c": nn.Linear(4, 4)}
    layers |= {"along": nn.Conv1d(4, 4, 3, padding=1), "over": nn.Conv2d(1, 1, 3, padding=1)}
    model = zoo.Net(PADDED[name], table=nn.Embedding(30, 4), **layers).double()
    ids, y = torch.randint(1, 30, (30, 3)), torch.arange(30) % 3

    def scores(before, after):
        data = F.pad(ids, (before, after)), y
        curvature = fit_curvature(model, data, kind=kind, fisher=fisher)
        return influence_scores(model, data, data, curvature=curvature)

    expected = scores(0, 0)
    for padding in [(0, 1), (4, 0), (1, 7)]:
        assert_close(scores(*padding), expected, 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-6)])
def test_a_first_query_has_no_gradient_whatever_rounding_leaves_there(dtype, tolerance):
    model, ids = shaken(lora()).to(dtype), torch.randint(1, 50, (12, 10))

    def scores(padding):
        data = {
            "input_ids": F.pad(ids, (0, padding)),
            "labels": F.pad(ids, (0, padding), value=-100),
        }
        data["attention_mask"] = (data["input_ids"] != 0).long()
        return influence_scores(model, data, data)

    assert_close(scores(5), scores(0), tolerance)


def in_order(layer, x):
    order = x.flatten(1)[:, 0].argsort()
    return layer(x[order])[order.argsort()]


PATHS = {
    "sorted": in_order,
    "chunked": lambda layer, x: torch.cat([layer(part) for part in x.split(8)]),
    "one by one": lambda layer, x: torch.cat([layer(part) for part in x.split(1)]),
    "on the fallback": lambda layer, x: hooked(layer(x), lambda g: g.clamp(-5, 5)),
}


@pytest.mark.parametrize("batch_size", [None, 1, 7])
@pytest.mark.parametrize("is_convolution", [False, True])
@pytest.mark.parametrize("name", PATHS)
def test_a_layer_is_a_block_whichever_path_captured_it(name, is_convolution, batch_size):
    first, shape = (nn.Conv2d(2, 2, 2), (2, 3, 3)) if is_convolution else (nn.Linear(6, 8), (6,))
    plain = nn.Sequential(first, nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).double()
    model = zoo.Net(lambda net, x: net.layers[1:](PATHS[name](net.layers[0], x)), layers=plain)
    train, test = zoo.labelled(20, *shape), zoo.labelled(5, *shape)
    curvature = fit_curvature(model, train, fisher="exact", batch_size=batch_size)
    assert curvature.diagonal == ()
    expected = kronecker_scores(plain, train, test, exact_roots(F.cross_entropy))
    assert_close(influence_scores(model, train, test, curvature=curvature), expected, 1e-9)
    default = influence_scores(model, train, test, batch_size=batch_size)
    assert_close(default, influence_scores(plain, train, test), 1e-9)


@pytest.mark.parametrize(
    ("dtype", "width", "kind"),
    [
        *itertools.product([torch.float32, torch.bfloat16], [6, 300], ["kfac", "ekfac"]),
        (torch.float32, 6, "ggn"),
    ],
)
def test_a_tiny_damping_is_right_or_refused(dtype, width, kind):
    model = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    train, test = ((x.to(dtype), y) for x, y in (zoo.labelled(n, width) for n in (100, 20)))
    wide, refused = copy.deepcopy(model).double(), []
    for damping in (1e-2, 1e-5, 1e-8, 1e-10, 1e-16):
        options = {"curvature": kind, "damping": damping}
        try:
            scores = influence_scores(model, train, test, **options)
        except ValueError as error:
            refused.append((damping, str(error)))
            continue
        expected = influence_scores(wide, train, test, **options)
        assert_close(scores, expected, 1e-2 if dtype == torch.float32 else 0.2)
    assert refused[0][0] < 1e-2
    assert refused[-1][0] == 1e-16
    assert all("singular to rounding" in message for _, message in refused)
    for call, sides in ((self_influence, [train]), (mean_influence, [train, test])):
        with pytest.raises(ValueError, match="Raise damping"):
            call(model, *sides, curvature=kind, damping=1e-20)


def test_the_damping_of_other_libraries_serves_where_inputs_are_always_zero():
    train, test = ((x.flatten(1), y) for x, y in datasets.digits())
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    wide = copy.deepcopy(model).double()
    assert_close(*(influence_scores(m, train, test, damping=1e-8) for m in (model, wide)), 1e-3)
