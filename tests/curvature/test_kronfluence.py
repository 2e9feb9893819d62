import pytest
import torch
from torch import nn

from benchmarks.influence_peers import kronfluence_scores
from gengap_fast import fit_curvature, influence_scores
from tests import zoo
from tests.oracles import assert_close


def cnn():
    first = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(4, 6, 3, stride=1, bias=False), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(24, 3))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.filterwarnings("ignore::FutureWarning:kronfluence")
@pytest.mark.parametrize(("fisher", "damping"), [("empirical", 1e-3), ("sampled", None)])
@pytest.mark.parametrize(("build", "shape"), [(zoo.mlp, (6,)), (cnn, (2, 8, 8))])
def test_ekfac_equals_kronfluence(build, shape, fisher, damping):
    model = build().double()
    train, test = ((torch.randn(n, *shape).double(), torch.arange(n) % 3) for n in (60, 7))
    expected = kronfluence_scores(
        model, train, test, empirical=fisher == "empirical", damping=damping, batch_sizes=(16, 4)
    )
    curvature = fit_curvature(model, train, fisher=fisher)
    result = influence_scores(model, train, test, curvature=curvature, damping=damping)
    assert_close(result, expected, 1e-9)
