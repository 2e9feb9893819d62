import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import Monitor, bounds, feature_calibration, monitored_bound
from tests import zoo
from tests.bounds import chains


def trained(activation=nn.ReLU, momentum=0.0, **options):
    model = nn.Sequential(nn.Linear(4, 5, bias=False), activation(), nn.Linear(5, 3, bias=False))
    (x, y), ratios = zoo.labelled(200, 4), []
    optimizer = torch.optim.SGD(model.double().parameters(), lr=0.01, momentum=momentum)
    monitor = Monitor(model, optimizer, **options)
    for rows in torch.randint(200, (30, 10)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows].double()), y[rows]).backward()
        ratios.append([(w.grad.norm() / w.norm()).item() for w in model.parameters()])
        optimizer.step()
    return model, monitor, (x.double(), y), ratios


@pytest.mark.parametrize("activation", [nn.ReLU, chains.Square])
def test_a_monitored_run_gives_theorems_5_and_6(activation):
    model, monitor, (x, y), ratios = trained(activation, tau=7.0)
    alpha, radius = 0.8, x.norm(dim=1).max().item()
    c = alpha * radius
    taus, logits = (
        ((2 * c, c), alpha * c**2) if activation is chains.Square else ((1, 1), alpha * c)
    )
    largest = math.log2(1 + 2 * math.exp(math.sqrt(2) * logits))
    moves = [0.01 * (taus[0] * a + taus[1] * b) for a, b in ratios]
    scale = 2 * math.sqrt(2) / math.log(2) * radius * alpha**2
    epsilon = min(scale * sum(moves[t0:]) + largest * 10 * t0 / 200 for t0 in range(1, 21))
    loss = F.cross_entropy(chains.normalized(model, alpha)(x), y).item() / math.log(2)
    expected = loss + math.sqrt((2 * largest**2 + 12 * 200 * largest * epsilon) / (200 * 0.1))
    found = monitored_bound(monitor, (x, y), batch_size=10, alpha=alpha, delta=0.1)
    assert (found.value, len(found.unmet)) == (pytest.approx(expected, rel=1e-9), 1)


def test_momentum_is_an_unmet_assumption():
    _, monitor, data, _ = trained(momentum=0.9)
    assert "has momentum" in monitored_bound(monitor, data, batch_size=10).unmet[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 2}, "gaps, at 15 of 30 steps"),
        ({"every": 100}, "gaps, at 1 of 30 steps"),
        ({"layers": "0.*"}, "left out '2.weight'"),
        ({"activation": nn.GELU}, "not a homogeneous"),
    ],
)
def test_a_record_that_cannot_give_the_bound_is_refused(options, message):
    _, monitor, data, _ = trained(**options)
    with pytest.raises(ValueError, match=message):
        monitored_bound(monitor, data, batch_size=10)


def test_bounds_and_calibration_serve_as_probes(tmp_path):
    x, y = zoo.labelled(20, 4)
    probes = {
        "vc": lambda model: bounds.vc_bound(model, (x, y)),
        "shares": lambda model: feature_calibration(None, y, model(x.double()).argmax(1)),
    }
    logged = {}
    _, monitor, _, _ = trained(probes=probes, log=lambda values, step: logged.update(values))
    assert {"vc/value", "vc/train_error", "shares/tv"} <= logged.keys()
    torch.save(monitor.state_dict(), tmp_path / "state.pt")
    _, other, _, _ = trained(probes=probes)
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for name in probes:
        assert (
            other.probe_history[name][0][1].to_dict() == monitor.probe_history[name][0][1].to_dict()
        )


def test_changes_that_the_monitor_did_not_see_are_refused():
    model, monitor, data, _ = trained(layers="0.*")
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="left out"):
        monitored_bound(monitor, data, batch_size=10)
    model, monitor, data, _ = trained()
    model[0].weight.data *= 1.1
    with pytest.raises(ValueError, match="changed since the monitor's last step"):
        monitored_bound(monitor, data, batch_size=10)
