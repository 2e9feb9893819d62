import copy
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from scipy import stats
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gengap_fast as gf
from gengap_fast.retraining import batched, runs
from tests import zoo
from tests.oracles import assert_close
from tests.retraining.loops import (
    OPTIMIZERS,
    RECIPE,
    SCHEDULERS,
    plain_values,
    problem,
    with_a_wrapped_step,
)

SGD = {"optimizer": OPTIMIZERS["momentum"], "control": False, **RECIPE}
same_masks = pytest.mark.host_only("the plain loop draws its dropout masks on the CPU")


@pytest.fixture
def finished(monkeypatch):
    """For each run that is measured, whether it trained "together" with others or "alone"."""
    kinds, outcome = [], runs.outcome

    def noting(model, values):
        is_view = any(type(p) is not nn.Parameter for p in model.parameters())
        kinds.append("together" if is_view else "alone")
        return outcome(model, values)

    monkeypatch.setattr(sys.modules["gengap_fast.retraining.retrain"], "outcome", noting)
    return kinds


@same_masks
@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [*((name, None) for name in OPTIMIZERS), ("momentum", "one cycle"), ("adamw", "step")],
)
def test_one_run_and_many_at_once_equal_a_plain_loop(optimizer, scheduler, finished):
    arguments, keep = problem(), torch.rand(3, 11).round(decimals=1)
    recipe = {"optimizer": OPTIMIZERS[optimizer], "scheduler": SCHEDULERS[scheduler], **RECIPE}
    expected = plain_values(*arguments, keep, **recipe)
    assert_close(gf.retrain(*arguments, keep, control=False, **recipe).values, expected, 1e-10)
    assert_close(
        gf.retrain(*arguments, keep[:1], control=False, **recipe).values, expected[:1], 1e-12
    )
    assert finished == ["together"] * 3 + ["alone"]


def _branching(net, x):
    """Only after the first step."""
    net.calls += net.training
    x = net.a(x)
    return net.b(x.tanh() if net.calls > 1 and x.sum() > 0 else x)


def _rescaling(net, x):
    net.calls += net.training
    if net.training and net.calls > 7:
        net.scale = (net.scale + net.a(x).detach().std()) / 2
    return net.a(x) / net.scale


def _clip_all(optimizer, *_):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)


def _clipped(parameters):
    optimizer = optim.SGD(parameters := list(parameters), 0.3)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(parameters, 0.1) is None or None
    )
    return optimizer


@same_masks
@pytest.mark.parametrize(
    "case",
    [
        "branch",
        "clipping",
        "wrapped",
        "adagrad",
        "cumulative statistics",
        "late buffer",
        "global hook",
    ],
)
def test_runs_that_cannot_be_batched_go_one_by_one(case, finished, request):
    model, train, test = problem(None if case == "cumulative statistics" else 0.1)
    if case == "branch":
        model = zoo.Net(_branching, a=nn.Linear(3, 3), b=nn.Linear(3, 3), calls=0).double()
    if case == "late buffer":
        model = zoo.Net(_rescaling, a=nn.Linear(3, 3), calls=0)
        model.register_buffer("scale", torch.ones(()))
        model.double()
    if case == "global hook":
        request.addfinalizer(register_optimizer_step_pre_hook(_clip_all).remove)
    others = {"clipping": _clipped, "wrapped": with_a_wrapped_step, "adagrad": optim.Adagrad}
    optimizer = others.get(case, SGD["optimizer"])
    keep, recipe = torch.rand(3, 11) > 0.3, SGD | {"optimizer": optimizer}
    expected = plain_values(model, train, test, keep, **recipe)
    assert_close(gf.retrain(model, train, test, keep, **recipe).values, expected, 1e-12)
    assert finished == ["alone"] * 3


@same_masks
def test_repeats_another_scalar_and_a_loss_of_ones_own():
    (model, (x, _), test), keep = problem(), torch.rand(2, 11) > 0.3
    train, before = (x, x.sin()), copy.deepcopy(model.state_dict())
    result = gf.retrain(
        model, train, test[0], keep.numpy(), of=1, loss=F.mse_loss, repeats=2, **SGD
    )
    own = {"scalar": lambda output, _: output[:, 1], "loss": lambda o, y: (o - y).square().mean(1)}
    runs = [plain_values(model, train, test, keep, **own, **SGD | {"seed": k}) for k in (5, 6)]
    assert_close(result.values, sum(runs) / 2, 1e-10)
    assert torch.equal(result.keep, keep)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_finished_runs_are_kept(tmp_path, finished):
    arguments, keep = problem(), torch.rand(4, 11)
    options = SGD | {"optimizer": optim.Adagrad, "resume_dir": tmp_path}
    expected = gf.retrain(*arguments, keep, **options).values
    (tmp_path / "tile-2-3-0-1.safetensors").unlink()
    assert torch.equal(gf.retrain(*arguments, keep, **options).values, expected)
    # One stored run is taken again each time, as a check.
    assert len(finished) == 4 + 2
    gf.retrain(*arguments, keep, repeats=2, **options)
    assert len(finished) == 6 + 5
    for other in (
        {"optimizer": lambda p: optim.Adagrad(p, 0.02)},
        {"optimizer": lambda p: optim.Adagrad(p, 0.01, eps=1e-5)},
        {"optimizer": _clipped},
        {"scheduler": lambda o: optim.lr_scheduler.StepLR(o, 2)},
        {"stay_in_eval": "3"},
        {"clip": 0.1},
        {"epochs": 4},
        {"of": "margin"},
    ):
        with pytest.raises(ValueError, match="other settings"):
            gf.retrain(*arguments, keep, **options | other)
    with pytest.raises(ValueError, match="keep"):
        gf.retrain(*arguments, keep.flip(0), **options)
    arguments[0][3].p = 0.5
    with pytest.raises(ValueError, match="modules' settings"):
        gf.retrain(*arguments, keep, **options)


@pytest.mark.parametrize(
    ("keep", "options", "error", "message"),
    [
        (torch.ones(11), {}, ValueError, r"must be \[runs, 11\]"),
        (torch.ones(11, 2), {}, ValueError, r"must be \[runs, 11\]"),
        (torch.ones(1, 11) / 0, {}, ValueError, "finite"),
        ([["a"] * 11], {}, TypeError, "booleans or numbers"),
        (torch.ones(1, 11), {"repeats": 0}, ValueError, "repeats"),
        (torch.ones(1, 11), {"repeats": 10_001}, ValueError, "at most 10,000"),
        (torch.ones(1, 11), {"epochs": 1_000_001}, ValueError, "at most 1,000,000"),
        # At the limits, the call goes on to its next fault.
        (torch.ones(1, 3), {"repeats": 10_000, "epochs": 1_000_000}, ValueError, "keep has"),
        (torch.ones(1, 11), {"optimizer": None}, TypeError, "fit=, or .* 'optimizer'"),
        (torch.ones(1, 11), {"clip": 0}, ValueError, "clip"),
        (torch.ones(1, 11), {"scheduler_step": "step"}, ValueError, "'batch', 'epoch'"),
        (torch.ones(1, 11), {"stay_in_eval": "trunk"}, ValueError, "matches nothing"),
        (
            torch.ones(1, 11),
            {"forward": lambda m, x: m(x + torch.rand_like(x))},
            ValueError,
            "random",
        ),
        (torch.ones(1, 11), {"of": lambda o, y: o[:, 0] * torch.rand(())}, ValueError, "random"),
        (torch.ones(1, 11), {"batch_size": 0}, ValueError, "batch_size"),
        (torch.ones(1, 11), {"batch_size": 5}, ValueError, "batch of one example"),
        (
            torch.ones(1, 11),
            {"loss": lambda o, y: (o @ o.T).logsumexp(1).mean()},
            ValueError,
            "couples",
        ),
        (torch.full((2, 11), 1e308, dtype=torch.float64), {}, ValueError, "diverged"),
    ],
)
def test_mistakes(keep, options, error, message):
    with pytest.raises(error, match=message):
        gf.retrain(*problem(), keep, **SGD | options)


def test_the_lds_is_scipys_and_its_interval_covers_more_runs():
    scores, keep = torch.randn(30, 6).double(), torch.rand(2000, 30) > 0.5
    predicted = (1 - keep.double()) @ scores
    values = (predicted + 2 * torch.randn_like(predicted)).round()
    values[:, 5] = 7
    results = [gf.Retraining(keep[runs], values[runs]) for runs in torch.arange(400).split(40)]
    found = [result.lds(scores) for result in results]

    def spearman(runs):
        return sum(stats.spearmanr(values[:runs, z], predicted[:runs, z])[0] for z in range(5)) / 5

    assert_close(found[0].value, spearman(40), 1e-12)
    assert sum(bool(low < spearman(2000) < high) for low, high in (x.interval for x in found)) >= 8
    assert results[0].lds(torch.zeros(30, 6)).value == 0
    assert "95% interval" in repr(found[0])
    assert "[40, 6] values" in repr(results[0])
    assert len(results[0].plot().lines) == 40
    assert len(results[0].plot(scores=scores).lines[0].get_xdata()) == 240
    plt.close("all")
    with pytest.raises(ValueError, match=r"must be \[n_train, n_test\]"):
        results[0].lds(scores.T)
    with pytest.raises(ValueError, match="needs 3 runs"):
        gf.Retraining(keep[:2], values[:2]).lds(scores)


def test_two_groups_and_a_warm_up_of_transformers_are_as_in_a_usual_loop():
    def in_groups(parameters):
        groups = ([p for p in parameters if p.ndim == ndim] for ndim in (1, 2))
        return optim.SGD([{"params": group} for group in groups], 0.5)

    def warm_up(optimizer):
        return transformers.get_linear_schedule_with_warmup(optimizer, 1, 3)

    def by_batch(optimizer):
        return optim.lr_scheduler.CyclicLR(
            optimizer, 0, 0.5, step_size_up=1, step_size_down=2, cycle_momentum=False
        )

    arguments, recipe = (*problem(), torch.ones(1, 11)), {"epochs": 1, "batch_size": 4}
    found = gf.retrain(*arguments, optimizer=in_groups, scheduler=warm_up, **recipe)
    expected = gf.retrain(*arguments, optimizer=optim.SGD, scheduler=by_batch, **recipe)
    assert_close(found.values, expected.values, 1e-12)


@pytest.mark.parametrize("is_inplace", [False, True])
def test_masks_drawn_outside_vmap_are_those_of_one_run(is_inplace):
    x, dropout = torch.randn(3, 5, 4), nn.Dropout(0.4, is_inplace)

    def masked(own):
        with batched.PlainMasks():
            return dropout(own.clone())

    torch.manual_seed(1)
    found = torch.vmap(masked, randomness="same")(x)
    torch.manual_seed(1)
    assert_close(found, x * dropout(torch.ones(5, 4)), 1e-6)


@same_masks
def test_noise_and_standard_errors():
    arguments, keep = problem(), torch.rand(3, 11) > 0.3
    result = gf.retrain(*arguments, keep, repeats=3, **SGD | {"control": True})
    signs = [np.random.default_rng([5, 4, k]).choice([-1, 1], 11) for k in (1, 2, 3)]
    rows = torch.cat([keep, torch.ones(1, 11), 1 + 1e-3 * torch.tensor(np.array(signs)).double()])
    plain = torch.stack([plain_values(*arguments, rows, **SGD | {"seed": k}) for k in (5, 6, 7)])
    assert_close(result.stderr, plain[:, :3].std(0) / 3**0.5, 1e-9)
    assert_close(result.noise, (plain.mean(0)[4:] - plain.mean(0)[3]).square().mean(0).sqrt(), 1e-8)
    assert "differences stand clear" in repr(result)
    assert "standard error" in repr(result)
    assert list(result.to_dict()) == ["keep", "values", "stderr", "noise"]
    single = gf.retrain(*arguments, keep, **SGD)
    assert single.noise is None
    assert single.stderr.shape == (3, 3)
    assert single.stderr.isnan().all()


@pytest.mark.parametrize(("size", "is_clear"), [(1e-4, False), (0.1, True)])
def test_a_result_says_whether_it_is_noise(size, is_clear):
    keep, scores = 1 - size * torch.rand(4, 11).double(), torch.randn(11, 3)
    options = SGD | {"control": True}
    result, one = (gf.retrain(*problem(), own, **options) for own in (keep, keep[:1]))
    legends = [
        result.plot(scores=own).get_legend().get_title().get_text() for own in (None, scores)
    ]
    for text in (repr(result), repr(one), repr(result.lds(scores)), *legends):
        assert ("do not stand clear" in text) != is_clear
    plt.close("all")


@same_masks
@pytest.mark.parametrize(
    "of", [lambda o, y: o.argmax(1) == y, lambda o, y: o.cpu().numpy().argmax(1) == y.cpu().numpy()]
)
def test_a_value_needs_no_gradient(of):
    arguments, keep = problem(), torch.rand(3, 11) > 0.3
    expected = plain_values(*arguments, keep, lambda o, y: (o.argmax(1) == y).double(), **SGD)
    assert torch.equal(gf.retrain(*arguments, keep, of=of, **SGD).values, expected)


def test_a_refused_call_leaves_its_folder_free(tmp_path):
    options, keep = SGD | {"resume_dir": tmp_path}, torch.ones(1, 11)
    with pytest.raises(ValueError, match="batch of one example"):
        gf.retrain(*problem(), keep, **options | {"batch_size": 5})
    assert gf.retrain(*problem(), keep, **options).values.isfinite().all()
