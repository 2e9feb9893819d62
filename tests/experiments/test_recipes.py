"""What twin runs and the randomization test share."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler

from gengap_fast import bounds, randomization_test, twin_runs
from tests import zoo

CALLS = {
    "twins": lambda *given, **options: twin_runs(*given, swaps=[(0, 1)], **options),
    "randomization": lambda *given, **options: randomization_test(
        *given, rates=[0], rademacher_draws=0, **options
    ),
}
RECIPE = {"optimizer": lambda p: SGD(p, 0.1), "epochs": 3, "batch_size": 5}
SCHEDULES = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.5, epochs=3, steps_per_epoch=4),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    "after a warm-up": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CyclicLR(o, 0.01, 0.1, 3)], [2]
    ),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_cyclic_schedules_step_after_each_batch(call, schedule):
    rates = {}

    def watched(optimizer):
        optimizer.register_step_pre_hook(
            lambda o, *_: rates.setdefault(o, []).append(o.param_groups[0]["lr"])
        )
        return SCHEDULES[schedule](optimizer)

    scheduler = watched(optimizer := SGD(nn.Linear(1, 1).parameters(), 0.1))
    for _ in range(12):
        optimizer.step()
        scheduler.step()
    expected, data = rates.pop(optimizer), (torch.zeros(20, 4), torch.arange(20) % 3)
    CALLS[call](nn.Linear(4, 3), data, data, scheduler=watched, **RECIPE)
    assert max(rates.values(), key=len) == expected
    assert all(own == expected[-len(own) :] for own in rates.values())


def test_a_cycle_that_was_counted_in_epochs_is_refused():
    data, options = zoo.labelled(20, 4), {"scheduler": lambda o: lr_scheduler.OneCycleLR(o, 1, 3)}
    with pytest.raises(ValueError, match="steps_per_epoch"):
        twin_runs(nn.Linear(4, 3), data, data, **options, **RECIPE)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_example_that_is_not_finite_is_named(call, value):
    x, y = sound = zoo.labelled(20, 4)
    broken = x.index_fill(0, torch.tensor(7), value), y
    for sides, name in (((broken, sound), "train"), ((sound, broken), "(test|held_out)")):
        with pytest.raises(ValueError, match=f"not finite for example 7 of {name}"):
            CALLS[call](nn.Linear(4, 3), *sides, **RECIPE)
    options = {"forward": lambda model, x: model(x.nan_to_num(0, 0, 0)), **RECIPE}
    model, filled = nn.Linear(4, 3), (broken[0].nan_to_num(0, 0, 0), y)
    found, expected = (CALLS[call](model, d, d, **options).to_dict() for d in (broken, filled))
    assert found == expected


def test_a_billion_epochs_mean_until_fitted():
    data = torch.eye(8), torch.arange(8) % 2
    options = {"optimizer": lambda p: SGD(p, 2), "epochs": 10**9, "batch_size": 8}
    found = randomization_test(nn.Linear(8, 2), data, data, **options)
    assert found.curve.shape == (3, found.epochs_to_fit.max())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_trains_as_the_model_that_it_came_from():
    model, data = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), zoo.labelled(20, 4)
    model[0].bias.requires_grad = False
    options = {**RECIPE, "optimizer": lambda p: SGD(p, 0.1, momentum=0.9), "pairs": 2}
    eager, scripted = (
        twin_runs(m, data, data, **options) for m in (model, torch.jit.script(model))
    )
    assert eager.euclidean.count_nonzero()
    for name in ("euclidean", "distance", "zeta"):
        torch.testing.assert_close(getattr(scripted, name), getattr(eager, name), rtol=1e-4, atol=0)
    assert "TorchScript" in scripted.reason


def test_names_cannot_steer_a_terminal():
    data, name = zoo.labelled(20, 4), "a\x1b[2J"
    model = nn.Sequential(OrderedDict({name: nn.Linear(4, 3)}))
    shown = [bounds.spectral_margin_bound(model, data, margin=1)]
    shown.append(twin_runs(model.append(nn.Tanh()).append(nn.Linear(3, 3)), data, data, **RECIPE))
    assert "a\\x1b[2J" in repr(shown[0])
    assert "\x1b" not in repr(shown)
