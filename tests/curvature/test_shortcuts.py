"""The shorter ways to a curvature's sums, against the long ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from gengap_fast import kernels
from gengap_fast.curvature.exact.derivatives import SecondDerivatives
from gengap_fast.curvature.kronecker.layers import _Gatherer
from gengap_fast.curvature.kronecker.patches import add_products
from gengap_fast.gradients.algebra.terms import FactoredGradient, Window
from tests import zoo
from tests.limits.problems import watching
from tests.oracles import assert_close, dense_ggn, dense_scores, flat_gradients


@pytest.mark.parametrize(
    ("count", "channels", "size", "window", "is_shared"),
    [
        (16, 15, (10, 10), (Window(3), Window(3)), True),
        (15, 15, (10, 10), (Window(3), Window(3)), False),
        (16, 14, (10, 10), (Window(3), Window(3)), False),
        (64, 16, (8, 6), (Window(3), Window(3)), True),
        (64, 16, (7, 6), (Window(3), Window(3)), False),
        (64, 26, (20,), (Window(5),), True),
        (64, 16, (13, 9), (Window(4), Window(2, 2, 3)), True),
        (64, 16, (13, 9), (Window(3, 2), Window(3)), False),
        (64, 16, (13, 9), (Window(3, 1, 2), Window(3)), False),
    ],
)
def test_the_products_of_overlapping_patches(count, channels, size, window, is_shared):
    spans = (w.dilation * (w.size - 1) + 1 for w in window)
    places = [(n - span) // w.stride + 1 for n, span, w in zip(size, spans, window, strict=True)]
    inputs = torch.randn(count, 1, channels, 1, *size, dtype=torch.float64)
    factor = FactoredGradient(inputs, torch.empty(count, 1, 1, 1, *places), (Window(), *window)).a
    rows = factor.matrices().flatten(0, 1)
    sums = rows.new_ones(rows.shape[1], rows.shape[1])
    with watching(kernels, "dense_gram", lambda *_, **__: 1) as products:
        add_products(sums, factor.values[:, 0], factor.position_axes + 1)
    assert_close(sums.triu(), (rows.T @ rows + 1).triu(), 1e-13)
    assert (len(products) > 1) == is_shared


def mixed(classes):
    def run(net, x):
        hidden = net.norm(net.rows(x).tanh().mean(1)) @ net.turned
        return net.head(net.twice(net.twice(hidden).tanh()))

    layers = {"rows": nn.Linear(3, 4), "norm": nn.LayerNorm(4), "twice": nn.Linear(5, 5)}
    layers |= {"head": nn.Linear(5, classes), "turned": nn.Parameter(torch.randn(4, 5))}
    return zoo.Net(run, **layers, unused=nn.Linear(2, 2)).double()


@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("max_memory", [None, "200kB"])
def test_a_dense_ggn_that_sums_over_classes_first(classes, max_memory):
    model, data = mixed(classes), (torch.randn(40, 2, 3).double(), torch.arange(40) % classes)
    rows = flat_gradients(model, data)
    found = gf.influence_scores(
        model, data, data, curvature="ggn", damping=0.1, max_memory=max_memory
    )
    assert_close(found, dense_scores(dense_ggn(model, data), rows, rows, 0.1), 1e-9)


@pytest.mark.parametrize(("max_memory", "are_kept"), [("1GiB", True), ("100kB", False)])
def test_an_iterative_solve_keeps_the_graphs_that_fit(max_memory, are_kept):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)).double()
    data = torch.randn(90, 2, 3).double(), torch.arange(90) % 3
    test, options = (data[0][:1], data[1][:1]), {"batch_size": 60, "max_memory": max_memory}
    curvature = gf.fit_curvature(model, data, kind="ggn", solver="iterative", **options)
    with watching(SecondDerivatives, "graph", lambda _, batch: len(batch)) as sizes:
        found = gf.influence_scores(model, data, test, curvature=curvature, damping=0.1, **options)
    rows = flat_gradients(model, data)
    assert_close(found, dense_scores(dense_ggn(model, data), rows, rows[:1], 0.1), 1e-6)
    assert (sum(sizes) == 90) == are_kept


def experts():
    def run(net, x):
        out = torch.zeros_like(x)
        for expert, mask in ((net.a, x[..., 0] > 0), (net.b, x[..., 0] <= 0)):
            out[mask] = expert(x[mask])
        return net.head(out.tanh().mean(1))

    model = zoo.Net(run, a=nn.Linear(4, 4), b=nn.Linear(4, 4), head=nn.Linear(4, 3))
    return model, (torch.randn(24, 5, 4).double(), torch.arange(24) % 3)


def graphs():
    from torch_geometric.data import Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    def run(net, graph):
        return net.head(global_mean_pool(net.conv(graph.x, graph.edge_index).tanh(), graph.batch))

    data = [
        Data(torch.randn(n, 4).double(), torch.randint(n, (2, 2 * n)), y=torch.tensor([n % 3]))
        for n in range(2, 26)
    ]
    return zoo.Net(run, conv=GCNConv(4, 5), head=nn.Linear(5, 3)), data


@pytest.mark.parametrize("build", [experts, graphs])
@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_routed_rows_are_fitted_in_batches(build, kind):
    model, data = build()
    options = {"curvature": kind, "loss": F.cross_entropy}
    alone = gf.influence_scores(model.double(), data, data, batch_size=1, **options)
    with watching(_Gatherer, "_add_alone", lambda *_: 1) as singles:
        assert_close(gf.influence_scores(model, data, data, **options), alone, 1e-8)
    assert len(singles) <= 1
