"""The normalized loss, its constants, and the inequalities that they stand in."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gengap_fast import bounds, layer_angle_distance, normalized_loss
from tests import zoo
from tests.bounds import chains

ALPHAS = st.sampled_from([0.3, 1.0, 2.5])


def images(count=6):
    x, y = zoo.labelled(count, *chains.SHAPE)
    return x.double(), y


@given(chains.networks(biases=True), ALPHAS)
def test_the_normalized_loss_is_that_of_the_scaled_network(model, alpha):
    x, y = images()
    alphas = [alpha * (1 + layer) for layer in range(len(chains.weights(model)))]
    for given_alpha in (alpha, alphas):
        logits = chains.normalized(model, given_alpha)(x)
        assert logits.argmax(1).equal(model(x).argmax(1))
        found = normalized_loss(model, (x, y), alpha=given_alpha, batch_size=4)
        assert found.item() == pytest.approx(F.cross_entropy(logits, y).item(), rel=1e-10)


@given(chains.networks(biases=False), ALPHAS, st.sampled_from([1e-4, 0.1, 10]), st.booleans())
def test_lemma_1_and_equation_15(f, alpha, step, aligned):
    x, y = images()
    if aligned:
        # Flat filters on a flat image come nearest to the bound.
        x = torch.ones_like(x)
        for part in f:
            if isinstance(part, chains.LAYERS):
                part.weight.data.abs_()
    g = copy.deepcopy(f)
    for name, parameter in g.named_parameters():
        parameter.data += step * torch.randn_like(parameter) * name.endswith("weight")
    c = bounds.network_constants(f, (x, y), alpha=alpha)
    limit = c.lipschitz * c.radius * alpha**c.depth * (c.tau @ chains.layer_distances(f, g))
    first, second = (chains.normalized(model, alpha)(x) for model in (f, g))
    assert (first - second).norm(dim=1).max() * math.sqrt(2) / math.log(2) <= limit * (1 + 1e-9)
    bits = [F.cross_entropy(z, y, reduction="none") / math.log(2) for z in (first, second)]
    assert (bits[0] - bits[1]).abs().max() <= limit
    assert max(bits[0].max(), bits[1].max()) <= c.max_loss
    assert c.train_loss == pytest.approx(bits[0].mean().item(), rel=1e-10)


@given(st.integers(0, 1000), st.floats(1e-6, 1e3), st.floats(1e-3, 1e3))
def test_lemma_2(seed, step, scale):
    v, noise = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(seed)).double()
    w = scale * v + step * noise
    assert layer_angle_distance(v, w) <= (v - w).norm() / min(v.norm(), w.norm()) * (1 + 1e-6)


def test_the_constants_of_a_cnn():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(12, 3)
    )
    x, y = images()
    found = bounds.network_constants(model, (x / x.flatten(1).norm(dim=1).max(), y), alpha=0.5)
    assert (found.layers, found.depth, found.n) == (("0.weight", "4.weight"), 2, 6)
    assert found.radius == pytest.approx(1)
    assert found.lipschitz == pytest.approx(math.sqrt(2) / math.log(2) * 3 * 2)
    assert found.max_loss == pytest.approx(math.log2(1 + 2 * math.exp(math.sqrt(2) * 0.25 * 6)))
    assert found.unmet == ("The theory has no biases, and the layers have some.",)


def two_layers(function, **more):
    return zoo.Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 3), **more)


@pytest.mark.parametrize(
    "first",
    [
        lambda x, w, b: x @ w.T + b,
        lambda x, w, b: b + x.mm(w.t()),
        lambda x, w, b: torch.addmm(b, x, w.transpose(0, 1)),
    ],
)
def test_how_a_model_is_written_does_not_matter(first):
    written = two_layers(
        lambda net, x: F.log_softmax(net.b(first(x, net.a.weight, net.a.bias).relu_()), 1)
    )
    written.a.requires_grad_(False)
    plain, data = nn.Sequential(written.a, nn.ReLU(), written.b), zoo.labelled(5, 4)
    expected = normalized_loss(plain, data, alpha=[2, 3])
    found = normalized_loss(written, data, alpha={"b.weight": 3, "a.weight": 2})
    assert found.item() == pytest.approx(expected.item(), rel=1e-12)
    assert (written.training, written.a.weight.requires_grad) == (True, False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: net.b(F.gelu(net.a(x))), r"\(gelu\) does not scale"),
        (lambda net, x: net.b(F.relu6(net.a(x))), "does not scale"),
        (lambda net, x: net.b(F.layer_norm(net.a(x), [4])), "layer_norm"),
        (lambda net, x: net.b(x + net.a(x).relu()), "skip connection"),
        (lambda net, x: net.b((h := net.a(x)) + net.c(h).relu()), "skip connection"),
        (lambda net, x: net.b(net.norm(net.a(x).relu())), "follow its layer directly"),
        (lambda net, x: net.b(net.a(x).relu()).softmax(1), "forward= to get the logits"),
    ],
)
def test_a_model_that_is_not_homogeneous_is_refused(function, message):
    model = zoo.with_statistics(two_layers(function, c=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)))
    with pytest.raises(ValueError, match=f"not a homogeneous.*{message}"):
        normalized_loss(model, zoo.labelled(5, 4))


def test_a_step_of_unknown_gain_has_a_normalized_loss_and_no_bound():
    model = nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 3)).double()
    x, y = zoo.labelled(5, 4)
    expected = F.cross_entropy(chains.normalized(model, 1)(x.double()), y)
    assert normalized_loss(model, (x, y)).item() == pytest.approx(expected.item())
    with pytest.raises(ValueError, match="does not cover this architecture"):
        bounds.network_constants(model, (x, y))
