"""Models that torch has really compiled: a call runs them eagerly, and leaves them compiled."""

import copy

import pytest
import torch
import torch.nn.functional as F

import gengap_fast as gf
from tests import zoo
from tests.compiling import CountingBackend
from tests.oracles import assert_close, exact_roots, kronecker_scores, loop_gram


def wrapped(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    # torch compiles no call of its own modules in place.
    model = zoo.Net(lambda net, x: net.layers(x), layers=model)
    model.compile(backend=backend)
    return model


def one_layer(model, backend):
    model[2] = torch.compile(model[2], backend=backend)
    return model


def its_forward(model, backend):
    model = zoo.Net(lambda net, x: net.layers(x), layers=model)
    model.forward = torch.compile(model.forward, backend=backend)
    return model


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("compiled", [wrapped, in_place, one_layer, its_forward])
def test_a_call_is_exact_and_the_model_keeps_its_graph(compiled):
    plain, backend = zoo.mlp().double(), CountingBackend()
    train, test = zoo.labelled(9, 6), zoo.labelled(3, 6)
    model, x = compiled(copy.deepcopy(plain), backend), train[0].double()
    assert torch.equal(model(x), plain(x))
    assert (backend.graphs, backend.runs) == (1, 1)

    assert_close(gf.gradient_gram(model, train), loop_gram(plain, *train), 1e-12)
    curvature = gf.fit_curvature(model, train, fisher="exact")
    expected = kronecker_scores(plain, train, test, exact_roots(F.cross_entropy))
    assert_close(gf.influence_scores(model, train, test, curvature=curvature), expected, 1e-9)
    assert (backend.graphs, backend.runs) == (1, 1)

    assert torch.equal(model(x), plain(x))
    assert (backend.graphs, backend.runs) == (1, 2)


def test_a_compiled_loss_and_forward():
    model, backend, (x, y) = zoo.mlp().double(), CountingBackend(), zoo.labelled(5, 6)
    forward = torch.compile(lambda net, x: net(x).tanh(), backend=backend)
    loss = torch.compile(lambda out, y: F.cross_entropy(2 * out, y), backend=backend)
    loss(forward(model, x.double()), y)
    assert (backend.graphs, backend.runs) == (2, 2)
    expected = loop_gram(model, x, y, scalar=lambda out, y: F.cross_entropy(2 * out.tanh(), y))
    assert_close(gf.gradient_gram(model, (x, y), loss=loss, forward=forward), expected, 1e-12)
    assert (backend.graphs, backend.runs) == (2, 2)


@pytest.mark.parametrize("compiled", [wrapped, in_place, one_layer])
def test_a_copy_trains_as_the_plain_model_does(compiled):
    plain, backend, data = zoo.mlp(), CountingBackend(), zoo.labelled(6, 6)
    model = compiled(copy.deepcopy(plain), backend)
    model(data[0])
    assert backend.graphs == 1
    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 3}
    found, expected = (
        gf.retrain(start, data, data, 1 - torch.eye(6)[:2], **recipe) for start in (model, plain)
    )
    assert_close(found.values, expected.values, 1e-6)
    assert torch.equal(model(data[0]), plain(data[0]))
