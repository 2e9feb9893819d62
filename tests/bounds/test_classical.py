import copy
import math

import pytest
import torch
from scipy.stats import norm
from torch import nn

from gengap_fast import bounds
from tests import zoo
from tests.bounds.chains import Square


def cnn():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3)).double()


def dense_norm(layer, shape):
    units = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    matrix = layer(units) - layer(torch.zeros_like(units[:1]))
    return torch.linalg.svdvals(matrix.flatten(1))[0].item()


def test_the_vc_dimension_and_its_bound():
    model, (x, y) = cnn(), zoo.labelled(50, 2, 6, 6)
    units = 48 + 2 * 3
    expected = 2 + (2 * 57 + 147) * math.log2(8 * math.e * units * math.log2(4 * math.e * units))
    found = bounds.vc_dimension(model, x)
    assert (found.value, found.vacuous) == (pytest.approx(expected), True)
    error = (model(x.double()).argmax(1) != y).double().mean().item()
    capacity = 4000 * math.sqrt(2 * math.log2(6 * 2 * 6) ** 3 * (54 + 144) / 50)
    found = bounds.vc_bound(model, (x, y), delta=0.1)
    assert found.value == pytest.approx(error + capacity + math.sqrt(math.log(10) / 50), rel=1e-12)


@pytest.mark.parametrize("side", [5, 14])
@pytest.mark.parametrize(
    "options", [{}, {"padding": 1}, {"stride": 2, "padding": 2}, {"dilation": 2, "groups": 2}]
)
def test_the_norm_of_a_convolution_is_that_of_its_dense_matrix(options, side):
    layer = nn.Conv2d(2, 4, 3, **options).double()
    model = nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    found = bounds.spectral_margin_bound(model, zoo.labelled(4, 2, side, side), margin=1)
    expected = dense_norm(layer, (2, side, side))
    assert found.terms["operator_norm 0.weight"] == pytest.approx(expected, rel=1e-9)


def test_the_spectral_margin_bound(tmp_path):
    start, model, (x, y) = cnn(), cnn(), zoo.labelled(50, 2, 6, 6)
    torch.save(start.state_dict(), tmp_path / "start.pt")
    logits = model(x.double()).tolist()
    margins = [z[c] - max(z[:c] + z[c + 1 :]) for z, c in zip(logits, y.tolist(), strict=True)]
    norms = {0: dense_norm(model[0], (2, 6, 6)), 3: dense_norm(model[3], (48,))}
    moves = sum(
        (model[k].weight - start[k].weight).norm().item() ** 2 / v**2 for k, v in norms.items()
    )
    radius = x.double().flatten(1).norm(dim=1).max().item()
    constant = 84 * radius * (3 * 3**0.5 + 3**0.5) + math.sqrt(math.log(4 * 36 * 2))
    inside = constant**2 * (norms[0] * norms[3]) ** 2 * moves + math.log(50 / 0.05)
    expected = sum(m <= 0.1 for m in margins) / 50 + math.sqrt(inside / (0.1**2 * 50))
    for weights in (start, tmp_path / "start.pt"):
        found = bounds.spectral_margin_bound(model, (x, y), margin=0.1, start=weights)
        assert found.value == pytest.approx(expected, rel=1e-10)
    with pytest.raises(ValueError, match="no default margin"):
        bounds.spectral_margin_bound(model, (x, y))


def test_pac_bayes_against_the_gaussian_tail():
    model, start = (nn.Linear(1, 1, bias=False) for _ in range(2))
    model.weight.data.fill_(1)
    start.weight.data.fill_(0.25)
    x = torch.tensor([[1.0], [-1.0]]).repeat(100, 1)
    found = bounds.pac_bayes_bound(model, (x, (x > 0).long()), start=start, sigma=1, samples=2000)
    assert found.terms["noisy_error"] == pytest.approx(norm.cdf(-1), abs=0.025)
    capacity = math.sqrt((0.75**2 / 2 + math.log(200 / 0.025)) / 398)
    expected = found.terms["noisy_error"] + capacity + math.sqrt(math.log(40) / 4000)
    assert (found.value, model.weight.item()) == (pytest.approx(expected), 1)


def test_choosing_sigma_is_paid_for():
    model, data = zoo.mlp(), zoo.labelled(30, 6)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = bounds.pac_bayes_bound(model, data, sigma=[0.1, 1, 3], samples=10, delta=0.3)
    alone = (
        bounds.pac_bayes_bound(model, data, sigma=s, samples=10, delta=0.1) for s in (0.1, 1, 3)
    )
    assert found.value == pytest.approx(min(map(float, alone)))
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "function", [bounds.vc_dimension, bounds.vc_bound, bounds.spectral_margin_bound]
)
@pytest.mark.parametrize(
    ("activation", "message"), [(Square, "piecewise-linear"), (nn.Tanh, "tanh")]
)
def test_an_architecture_that_is_not_covered_is_refused(function, activation, message):
    with pytest.raises(ValueError, match=message):
        function(nn.Sequential(nn.Linear(4, 4), activation(), nn.Linear(4, 3)), zoo.labelled(5, 4))


@pytest.mark.parametrize("function", [bounds.pac_bayes_bound, bounds.spectral_margin_bound])
def test_a_start_that_moved_with_the_model_gives_no_guarantee(function):
    model, data = nn.Linear(4, 3), zoo.labelled(9, 4)
    options = {"samples": 1} if function is bounds.pac_bayes_bound else {"margin": 1}
    for start in (model, model.state_dict()):
        with pytest.raises(ValueError, match="model's own tensor"):
            function(model, data, start=start, **options)
    assert (
        "must not depend" in function(model, data, start=copy.deepcopy(model), **options).unmet[-1]
    )


def test_pac_bayes_reads_probabilities_and_names_learned_buffers():
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sigmoid()), torch.tensor([[1.0], [-1]])
    model.register_buffer("prototypes", torch.zeros(2))
    start = copy.deepcopy(model)
    model[0].weight.data.fill_(5)
    model.prototypes += 1
    found = bounds.pac_bayes_bound(model, (x, (x > 0).long()), start=start, sigma=0.1, samples=5)
    assert (found.terms["noisy_error"], "'prototypes'" in found.unmet[0]) == (0, True)
