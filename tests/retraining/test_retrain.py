import copy

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
import transformers
from scipy import stats
from torch import nn, optim

import gengap_fast as gf
from gengap_fast.retraining.batched import BatchedRuns
from gengap_fast.retraining.weighted import WeightedRun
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

SGD = {"optimizer": OPTIMIZERS["momentum"], **RECIPE}
same_masks = pytest.mark.host_only("the plain loop draws its dropout masks on the CPU")


@pytest.fixture
def finished(monkeypatch):
    """The kind of each run that takes all its steps."""
    kinds, take = [], WeightedRun.take

    def noting(run, *arguments):
        take(run, *arguments)
        kinds.append(type(run))

    monkeypatch.setattr(WeightedRun, "take", noting)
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
    assert_close(gf.retrain(*arguments, keep, **recipe).values, expected, 1e-10)
    assert_close(gf.retrain(*arguments, keep[:1], **recipe).values, expected[:1], 1e-12)
    assert finished == [BatchedRuns, WeightedRun]


def _branching(net, x):
    """Only after the first step."""
    net.calls += net.training
    x = net.a(x)
    return net.b(x.tanh() if net.calls > 1 and x.sum() > 0 else x)


def _clipped(parameters):
    optimizer = optim.SGD(parameters := list(parameters), 0.3)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(parameters, 0.1) is None or None
    )
    return optimizer


@same_masks
@pytest.mark.parametrize(
    "case", ["branch", "clipping", "wrapped", "adagrad", "cumulative statistics"]
)
def test_runs_that_cannot_be_batched_go_one_by_one(case, finished):
    model, train, test = problem(None if case == "cumulative statistics" else 0.1)
    if case == "branch":
        model = zoo.Net(_branching, a=nn.Linear(3, 3), b=nn.Linear(3, 3), calls=0).double()
    others = {"clipping": _clipped, "wrapped": with_a_wrapped_step, "adagrad": optim.Adagrad}
    optimizer = others.get(case, SGD["optimizer"])
    keep, recipe = torch.rand(2, 11) > 0.3, SGD | {"optimizer": optimizer}
    expected = plain_values(model, train, test, keep, **recipe)
    assert_close(gf.retrain(model, train, test, keep, **recipe).values, expected, 1e-12)
    assert finished == [WeightedRun] * 2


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
    assert len(finished) == 5
    gf.retrain(*arguments, keep, repeats=2, **options)
    assert len(finished) == 9
    for other in (
        {"optimizer": lambda p: optim.Adagrad(p, 0.02)},
        {"scheduler": lambda o: optim.lr_scheduler.LambdaLR(o, lambda epoch: 1 - (epoch > 1) / 2)},
        {"optimizer": lambda p: optim.Adagrad(p[::-1])},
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
