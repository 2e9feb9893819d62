"""Gradient noise against a float64 loop, and sharpness against a dense matrix."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gengap_fast as gf
from tests import zoo
from tests.oracles import assert_close, dense_ggn, dense_hessian, loop_gradients


def trained(model, data, steps=30):
    optimizer = torch.optim.Adam(model.eval().parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
    return model


def check_noise(model, data, found, **options):
    rows, count = loop_gradients(model, *data, **options), len(data[1])
    grams = torch.stack([rows[name] @ rows[name].T for name in found.names])
    squares = grams.diagonal(0, 1, 2).mean(1)
    signals = (grams.sum((1, 2)) - count * squares) / (count * (count - 1))
    assert found.names == list(rows)
    both = torch.stack([found.layer_signal, found.layer_noise]).cpu()
    assert (
        (both - torch.stack([signals, squares - signals])).abs() <= 1e-4 * squares + 1e-12
    ).all()
    signal, noise = float(signals.sum()), float((squares - signals).sum())
    expected = signal, noise, noise / signal if signal > 0 else math.inf, signal / (signal + noise)
    numbers = found.signal, found.noise, found.scale, found.coherence
    assert [*map(float, numbers)] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("batch_size", [None, 1, 7])
@pytest.mark.parametrize(("build", "shape"), [(zoo.mlp, [6]), (zoo.cnn, [2, 8, 8])])
def test_noise_of_trained_models(build, shape, batch_size):
    data = zoo.labelled(24, *shape)
    data = data[0], data[1] % 2
    model = trained(build(), zoo.labelled(24, *shape))
    check_noise(model, data, gf.gradient_noise(model, data, batch_size=batch_size))


@pytest.mark.parametrize("name", zoo.AWKWARD)
@pytest.mark.filterwarnings("ignore:.*loop")
def test_noise_of_awkward_models(name):
    build, shape, _ = zoo.AWKWARD[name]
    model, data = build().eval(), zoo.labelled(7, *shape)
    found = gf.gradient_noise(model, data)
    check_noise(model, data, found, forward=lambda model, x: model(x).view(1, -1))


@pytest.mark.parametrize("length", [1, 3, 40])
def test_noise_of_a_tied_head_by_pairs_of_positions_and_formed(length):
    def run(net, ids):
        return F.linear(net.table(ids).tanh(), net.table.weight).mT

    model, data = zoo.Net(run, table=nn.Embedding(11, 8)), tuple(torch.randint(11, (2, 9, length)))
    check_noise(model, data, gf.gradient_noise(model, data, loss=F.cross_entropy))


def test_noise_at_its_ends():
    model, (x, y) = nn.Linear(2, 1, bias=False), (torch.ones(2, 2), torch.tensor([[1.0], [-1.0]]))
    nn.init.zeros_(model.weight)
    opposed, equal = (gf.gradient_noise(model, (x, t), loss=F.mse_loss) for t in (y, y.abs()))
    assert [opposed.signal.item(), opposed.scale.item()] == pytest.approx([-8, math.inf])
    assert [equal.scale.item(), equal.coherence.item()] == pytest.approx([0, 1], abs=1e-6)
    assert len(opposed.plot().patches) == 2
    with pytest.raises(ValueError, match="one example"):
        gf.gradient_noise(model, (x[:1], y[:1]), loss=F.mse_loss)


@pytest.mark.parametrize(("kind", "dense"), [("hessian", dense_hessian), ("ggn", dense_ggn)])
@pytest.mark.parametrize(("build", "shape"), [(zoo.mlp, [6]), (zoo.cnn, [2, 8, 8])])
def test_sharpness_is_that_of_the_dense_matrix(build, shape, kind, dense):
    model = trained(build(), data := zoo.labelled(10, *shape), 8)
    values, vectors = torch.linalg.eigh(dense(model, data))
    for k, seed in (1, 0), (1, 1), (5, 0):
        found = gf.sharpness(model, data, k=k, kind=kind, seed=seed, batch_size=4)
        assert found.eigenvalues.tolist() == pytest.approx(values.flip(0)[:k].tolist(), rel=1e-3)
        parts = vectors[:, -1].split([p.numel() for p in model.parameters()])
        assert_close(found.shares, torch.stack([part.square().sum() for part in parts]), 2e-2)
    assert torch.equal(gf.sharpness(model, data, k=5, kind=kind, batch_size=4).shares, found.shares)
    assert [bar.get_width() for bar in found.plot().patches] == found.shares.tolist()


def _checkpointed(net, x):
    return checkpoint(lambda x: net.second(net.first(x).tanh()), x, use_reentrant=False)


@pytest.mark.parametrize("frozen", ["", "first.weight", "second.weight", "first.", "second."])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        (1, {"stride": 2, "padding": 1, "groups": 2}),
        (2, {"dilation": (2, 1), "padding": 1, "padding_mode": "reflect", "bias": False}),
        (2, {"padding": "same"}),
        (3, {"stride": (1, 2, 3)}),
    ],
)
def test_sharpness_through_convolutions(axes, options, frozen):
    def run(net, x):
        y = _checkpointed(net, x) if axes == 1 else net.second(net.first(x).tanh())
        return y.flatten(2).sin().mean(2)

    layer = getattr(nn, f"Conv{axes}d")
    model = zoo.Net(run, first=layer(2, 2, 1), second=layer(2, 4, 3, **options)).double()
    x, y = torch.randn(3, 2, *[5] * axes).double(), torch.arange(3)
    chosen = {k: p for k, p in model.named_parameters() if not (frozen and k.startswith(frozen))}
    loss = F.cross_entropy(model(x), y)
    slopes = torch.autograd.grad(loss, [*chosen.values()], create_graph=True)
    rows = (
        torch.autograd.grad(slope, [*chosen.values()], retain_graph=True)
        for slope in torch.cat([part.flatten() for part in slopes])
    )
    dense = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in chosen)
    found = gf.sharpness(model, (x, y), k=2).eigenvalues.tolist()
    assert found == pytest.approx(torch.linalg.eigvalsh(dense).flip(0)[:2].tolist(), rel=1e-3)


@pytest.mark.parametrize("width", [9, 10, 11, 40])
def test_a_repeated_eigenvalue_counts_each_time(width):
    """Each of three outputs has the same matrix. Up to 4 · (k + 4) parameters, it is formed."""
    x = torch.randn(50, width) * torch.arange(1, width + 1)
    model, data = nn.Linear(width, 3, bias=False), (x, torch.randn(50, 3))
    expected = torch.linalg.eigvalsh(2 / 3 * x.T @ x / 50).flip(0).repeat_interleave(3)[:4]
    found = gf.sharpness(model, data, k=4, loss=F.mse_loss)
    assert found.eigenvalues.tolist() == pytest.approx(expected.tolist(), rel=1e-3)


def test_the_largest_is_not_the_largest_in_size():
    scales = torch.linspace(-9, 2, 60)
    model = zoo.Net(lambda net, x: x * net.w**2 / 2, w=nn.Parameter(torch.ones(60)))
    found = gf.sharpness(model, (scales[None], torch.zeros(1)), loss=lambda y, _: y.sum())
    assert found.eigenvalues.item() == pytest.approx(2, rel=1e-3)


def test_flat_directions():
    model, data = nn.Linear(60, 1, bias=False), (torch.randn(2, 60), torch.randn(2, 1))
    assert gf.sharpness(model, data, loss=F.l1_loss).eigenvalues.tolist() == [0]
    found = gf.sharpness(model, data, k=4, loss=F.mse_loss).eigenvalues.tolist()
    expected = torch.linalg.eigvalsh(data[0] @ data[0].T).flip(0).tolist()
    assert found == pytest.approx([*expected, 0, 0], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k"),
        ({"k": 999}, "only 157"),
        ({"kind": "ekfac"}, "kind"),
        ({"seed": -1}, "seed"),
    ],
)
def test_sharpness_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        gf.sharpness(zoo.mlp(), zoo.labelled(4, 6), **options)
