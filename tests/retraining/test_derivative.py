"""training_influence against finite differences of retraining."""

import functools
import random

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import gengap_fast as gf
from examples import datasets
from gengap_fast.retraining import influence
from gengap_fast.retraining.taped import TapedRun
from tests import zoo
from tests.curvature.test_language_models import tiny_gpt2
from tests.oracles import assert_close
from tests.retraining.loops import (
    OPTIMIZERS,
    RECIPE,
    SCHEDULERS,
    plain_run,
    plain_values,
    problem,
    with_a_wrapped_step,
)

SGD = {"optimizer": OPTIMIZERS["momentum"], **RECIPE}
ADAM = {"optimizer": OPTIMIZERS["adamw"], "scheduler": SCHEDULERS["one cycle"], **RECIPE}


def differences(values, count, step=1e-5):
    """`values` is a function of `keep`."""
    nudges = step * torch.eye(count, dtype=torch.float64)
    return (values(1 - nudges) - values(1 + nudges)) / (2 * step)


def by_retraining(model, train, test, count, step=1e-5, **recipe):
    return differences(
        lambda keep: gf.retrain(model, train, test, keep, control=False, **recipe).values,
        count,
        step,
    )


@pytest.mark.host_only("the plain loop draws its dropout masks on the CPU")
@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [*((name, None) for name in OPTIMIZERS), ("nesterov", "step"), ("adam", "one cycle")],
)
def test_against_finite_differences_of_a_plain_loop(optimizer, scheduler):
    arguments = model, train, test = problem()
    recipe = {"optimizer": OPTIMIZERS[optimizer], "scheduler": SCHEDULERS[scheduler], **RECIPE}
    result = gf.training_influence(*arguments, **recipe)
    expected = differences(lambda keep: plain_values(*arguments, keep, **recipe), 11)
    assert_close(result.scores, expected, 1e-6)
    assert_close(
        result.model(test[0]), plain_run(model, train, torch.ones(11), **recipe)(test[0]), 1e-10
    )


def _recurrent():
    parts = {"a": nn.LSTM(2, 3, batch_first=True), "b": nn.Linear(3, 3)}
    return zoo.Net(lambda net, x: net.b(net.a(x)[0][:, -1]), **parts)


def _shared_norm():
    parts = {
        "a": nn.Conv1d(2, 2, 2),
        "norm": nn.BatchNorm1d(2, momentum=None),
        "b": nn.Linear(2, 3),
    }
    return zoo.Net(lambda net, x: net.b(net.norm(net.a(net.norm(x)).tanh()).mean(2)), **parts)


def _stopping(net, x):
    hidden = net.a(x)
    with torch.no_grad():
        scale = hidden.norm(dim=1, keepdim=True)
    net.logged = hidden.detach().cpu().numpy().mean()
    return net.b(hidden / scale + (hidden.sin() - hidden).detach())


def _tied_padding(net, x):
    ids = (x > 0).long() * 2
    return net.table(ids).sum(1).tanh() @ net.table.weight.T


def _padded_table():
    model = zoo.Net(_tied_padding, table=nn.Embedding(3, 2, padding_idx=-1))
    nn.init.normal_(model.table.weight)
    return model


MODELS = {
    "a padding row that the head shares": (_padded_table, (4,)),
    "detach and no_grad": (lambda: zoo.Net(_stopping, a=nn.Linear(2, 3), b=nn.Linear(3, 3)), (2,)),
    "data": (
        lambda: zoo.Net(
            lambda net, x: net.a(x) / net.a(x).data.norm(dim=1, keepdim=True), a=nn.Linear(2, 3)
        ),
        (2,),
    ),
    "a write to what is detached": (
        lambda: zoo.Net(lambda net, x: net.a(x) * net.a(x).detach().abs_(), a=nn.Linear(2, 3)),
        (2,),
    ),
    "weight norm and hardsigmoid": (
        lambda: nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)), nn.Hardsigmoid()
        ),
        (2,),
    ),
    "lstm": (_recurrent, (3, 2)),
    "one batch norm, used twice": (_shared_norm, (2, 4)),
    "cnn": (zoo.cnn, (2, 8, 8)),
    "experts": zoo.AWKWARD["experts"][:2],
}


@pytest.mark.parametrize("name", MODELS)
def test_other_models(name):
    build, shape = MODELS[name]
    model, train, test = build().double(), zoo.labelled(6, *shape), zoo.labelled(2, *shape)
    recipe = {"optimizer": OPTIMIZERS["momentum"], "epochs": 2, "batch_size": 3, "of": "margin"}
    result = gf.training_influence(model, train, test, **recipe)
    assert_close(result.scores, by_retraining(model, train, test, 6, 1e-6, **recipe), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_language_model_on_texts_of_two_lengths(is_checkpointed):
    model, rows = tiny_gpt2(), [torch.randint(4, (3 + k % 2,)) for k in range(5)]
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    data = [{"input_ids": ids, "labels": ids} for ids in rows]
    recipe = {"optimizer": lambda p: optim.SGD(p, 0.02), "epochs": 2, "batch_size": 3}
    result = gf.training_influence(model, data, data[:2], **recipe)
    # The model computes its loss in float32.
    assert_close(result.scores, by_retraining(model, data, data[:2], 5, 3e-2, **recipe), 2e-3)


@pytest.mark.parametrize(
    ("shares", "most_steps"),
    [
        ((9, 1, 3), 9),
        ((9, 1, 1), 9),
        ((2, 9, 3), 16),
        ((1, 3, 3), 25),
        ((1, 1, 3), 45),
        ((4, 2, 2), 30),
    ],
)
def test_any_number_of_checkpoints_gives_the_same(shares, most_steps, monkeypatch):
    expected, steps, step = gf.training_influence(*problem(), **ADAM), [], TapedRun.step
    monkeypatch.setattr(influence, "_shares", lambda course: influence._Shares(*shares))
    monkeypatch.setattr(influence, "_try_first_steps", lambda course: None)
    monkeypatch.setattr(TapedRun, "step", lambda *a: steps.append(step(*a)))
    result = gf.training_influence(*problem(), **ADAM)
    assert_close(result.scores, expected.scores, 1e-12)
    torch.testing.assert_close(
        result.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    assert len(steps) <= most_steps


def test_groups_ascend_and_are_means(tmp_path):
    each = gf.training_influence(*problem(), **SGD)
    options = {"test_groups": ["b", "a", "b"], "resume_dir": tmp_path, **SGD}
    for _ in ("computed", "read back"):
        result = gf.training_influence(*problem(), **options)
        assert_close(
            result.scores, torch.stack([each.scores[:, 1], each.scores[:, ::2].mean(1)], 1), 1e-12
        )
        torch.testing.assert_close(
            result.model.state_dict(), each.model.state_dict(), rtol=0, atol=0
        )
    assert not result.model.training
    assert list(result.to_dict()) == ["scores"]
    assert "[11, 2]" in repr(result)
    assert len(result.plot().get_legend().get_texts()) == 2
    plt.close("all")


def test_it_has_the_sign_and_scale_of_influence_at_an_optimum():
    model, (x, y) = nn.Linear(3, 3).double(), zoo.labelled(12, 3)
    recipe = {
        "optimizer": lambda p: optim.SGD(p, 0.8, weight_decay=0.2),
        "epochs": 100,
        "batch_size": 12,
    }
    result = gf.training_influence(model, (x, y), (x[:2], y[:2]), **recipe)
    expected = gf.influence_scores(
        result.model, (x, y), (x[:2], y[:2]), curvature="hessian", damping=0.2
    )
    assert_close(result.scores, expected, 1e-5)


def _with(function, **parts):
    return zoo.Net(function, a=nn.Linear(3, 3), **parts).double()


def _counting(net, x):
    net.calls += net.training
    return net.a(x) * (1 + (net.calls > 5) * net.calls / 100)


def _clamping(net, x):
    net.a.weight.data.clamp_(-0.1, 0.1)
    return net.a(x)


def _listed():
    model = _with(lambda net, x: F.linear(x, *net.held))
    model.held = list(model.a.parameters())
    return model


def _hooked():
    model = _with(lambda net, x: net.a(x))
    model.a.bias.register_hook(torch.sign)
    return model


def _scaling_its_gradient(net, x):
    if (output := net.a(x)).requires_grad and net.training:
        output.register_hook(lambda gradient: gradient / 10)
    return output


def _by_frequency(net, x):
    return F.embedding((x > 0).long(), net.a.weight, scale_grad_by_freq=True).sum(1)


def _checkpointed(net, x):
    return checkpoint(lambda x: net.a(x).tanh(), x, use_reentrant=False)


def _late(net, x):
    """Only once the first steps have been tried."""
    net.calls.add_(int(net.training))
    scale = net.a.bias.norm()
    return net.a(x) * (scale.item() if net.calls > 5 else scale)


def _with_a_counter():
    model = _with(_late)
    model.register_buffer("calls", torch.tensor(0))
    return model


DISAGREES = "disagrees with a finite difference"
_OWN = random.Random(0)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: problem()[0], {"optimizer": optim.RMSprop}, "is RMSprop"),
        (lambda: problem()[0], {"max_memory": 20_000}, "one step needs"),
        (lambda: problem()[0].bfloat16(), {}, "too coarse"),
        (
            lambda: _with(lambda net, x: net.a(x + net.training * _OWN.random())),
            {},
            "does not replay",
        ),
        (lambda: _with(_counting, calls=0), {"max_memory": 200_000}, "does not replay"),
        (
            lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
            {},
            DISAGREES,
        ),
        (lambda: _with(_clamping), {}, DISAGREES),
        pytest.param(
            _listed,
            {},
            DISAGREES,
            marks=pytest.mark.host_only("moving the model leaves its list behind"),
        ),
        (_with_a_counter, {}, DISAGREES),
        (lambda: _with_a_counter().float(), {}, DISAGREES),
        (_hooked, {}, DISAGREES),
        (lambda: problem()[0], {"optimizer": with_a_wrapped_step}, DISAGREES),
        pytest.param(
            lambda: _with(_scaling_its_gradient),
            {},
            DISAGREES,
            marks=pytest.mark.real_device("an error in a backward pass ends the stand-in"),
        ),
        (lambda: _with(_by_frequency), {}, DISAGREES),
        (lambda: _with(_checkpointed), {}, "activation checkpointing"),
        (
            lambda: _with(lambda net, x: net.a(3 * net.a(x).sin()).sin()),
            {"optimizer": lambda p: optim.SGD(p, 2), "epochs": 15},
            "blows up",
        ),
    ],
)
def test_what_is_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        gf.training_influence(build(), *problem()[1:], **SGD | options)


def test_a_chaotic_run_on_real_data_is_refused():
    (x, y), test = datasets.digits()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 10))
    arguments = model, (x[:300], y[:300]), [side[:3] for side in test]
    call = functools.partial(gf.training_influence, *arguments, epochs=20, batch_size=32)
    assert call(optimizer=lambda p: optim.SGD(p, 0.3)).scores.abs().max() < 1
    with pytest.raises(ValueError, match="blows up"):
        call(optimizer=lambda p: optim.SGD(p, 2))


def test_kinks_and_rounding_are_not_refused():
    (x, y), test = datasets.digits()
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    arguments = nn.Sequential(*layers, nn.Linear(36, 10)), (x[:96], y[:96]), [t[:2] for t in test]
    recipe = {"optimizer": lambda p: optim.AdamW(p, 3e-3), "epochs": 4, "batch_size": 32, "clip": 1}
    narrow = gf.training_influence(*arguments, **recipe).scores
    assert_close(
        narrow, gf.training_influence(arguments[0].double(), *arguments[1:], **recipe).scores, 0.05
    )


def test_a_folder_of_another_recipe_is_refused(tmp_path):
    gf.training_influence(*problem(), resume_dir=tmp_path, **SGD)
    with pytest.raises(ValueError, match="taken again"):
        gf.training_influence(
            *problem(), resume_dir=tmp_path, **SGD | {"optimizer": OPTIMIZERS["sgd"]}
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("together", [1, 32])
def test_a_fault_that_spares_the_first_question(dtype, together, monkeypatch):
    def branches(net, x):
        return torch.where(x[:, :1] > 0, net.a(x), net.b(x) * net.b.bias.norm().item())

    monkeypatch.setattr(influence, "_MOST_QUESTIONS_TOGETHER", together)
    model, (x, y) = _with(branches, b=nn.Linear(3, 3)).to(dtype), problem()[1]
    rows = [int(x[:, 0].argmax()), int(x[:, 0].argmin())]
    with pytest.raises(ValueError, match=DISAGREES):
        gf.training_influence(model, (x, y), (x[rows], y[rows]), **SGD)


@pytest.mark.parametrize("seed", range(3))
def test_a_bias_before_batch_norm_under_adam_is_not_refused(seed):
    (x, y), test = datasets.digits()
    torch.manual_seed(seed)
    layers = nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    arguments = nn.Sequential(*layers), (x[:512], y[:512]), [side[:2] for side in test]
    recipe = {"optimizer": lambda p: optim.AdamW(p, 2e-3), "epochs": 2, "batch_size": 64}
    narrow = gf.training_influence(*arguments, **recipe).scores
    wide = gf.training_influence(arguments[0].double(), *arguments[1:], **recipe).scores
    assert_close(narrow, wide, 0.1)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU()])
def test_the_common_kinks_need_no_float64_run(activation, monkeypatch):
    layers = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), activation, nn.MaxPool2d(2), nn.Flatten()
    model, train = nn.Sequential(*layers, nn.Linear(200, 3)), zoo.labelled(256, 2, 12, 12)
    test = train[0][:2], train[1][:2]
    recipe = {"optimizer": lambda p: optim.SGD(p, 0.05), "epochs": 2, "batch_size": 32}
    with monkeypatch.context() as patch:
        patch.setattr("gengap_fast.retraining.differences.InFloat64", None)
        found = gf.training_influence(model, train, test, **recipe).scores
    assert_close(found, gf.training_influence(model.double(), train, test, **recipe).scores, 1e-2)


def test_questions_together_and_one_by_one_agree(monkeypatch):
    model, train, test = zoo.mlp().double(), zoo.labelled(12, 6), zoo.labelled(3, 6)
    together = gf.training_influence(model, train, test, **SGD).scores
    monkeypatch.setattr("gengap_fast.retraining.reverse._BATCHED_BYTES", 0)
    assert_close(gf.training_influence(model, train, test, **SGD).scores, together, 1e-12)
