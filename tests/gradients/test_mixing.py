"""Rare effects of one example on another, in calls too large to check whole."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import gradient_gram, self_influence
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.mixing.flow import Mixing
from gengap_fast.gradients.checks import verification
from gengap_fast.gradients.engine.context import Options, run_call
from gengap_fast.gradients.losses.objectives import Scalar
from tests import zoo
from tests.gradients import test_real_models as real
from tests.oracles import assert_close, loop_gram


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(verification, "_ALLOWANCE", 0)


def filled(statistic):
    return lambda x: torch.where(x == 0, statistic(x), x)


def assigned(x):
    x[x == 0] = x.median()
    return x


def by_key(x):
    """Examples that lack their first rating share a key, and are added up."""
    keys = (x[:, 0] == 0).long()
    totals = x.new_zeros(2, 6).index_add(0, keys, x)
    return torch.where(keys[:, None] > 0, totals[keys], x)


# Most ratings are 3, so any part of a batch has the statistics of the whole.
RARE = {
    "median": filled(lambda x: x.median(0).values),
    "mode of integers": filled(lambda x: x.long().mode(0).values.to(x)),
    "largest integer": filled(lambda x: x.long().amax(0)),
    "quantile": filled(lambda x: x.quantile(0.5, 0, keepdim=True)),
    "transposed": filled(lambda x: x.T.median(-1).values),
    "transposed and copied": filled(lambda x: x.T.reshape(2, 3, -1).median(2).values.flatten()),
    "sorted": filled(lambda x: x.sort(0).values[len(x) // 2]),
    "running maximum": filled(lambda x: x.clamp_max(3).cummax(0).values),
    "rolled": filled(lambda x: x.clamp_max(3).roll(1, 0)),
    "first example": filled(lambda x: x[:1].clamp_max(3)),
    "picked by a statistic": filled(lambda x: x.clamp_max(3).gather(0, x.argmax(0).expand_as(x))),
    "of those present": filled(lambda x: x[x != 0].median() if x.all() or len(x) > 1 else 1.0),
    "item": filled(lambda x: x[:, 0].median().item()),
    "list": filled(lambda x: sorted(x[:, 0].tolist())[len(x) // 2]),
    "NumPy": filled(lambda x: float(np.median(x[:, 0].cpu().numpy()))),
    "unknown function": filled(lambda x: x.clamp_max(3).flipud()),
    "assigned": assigned,
    "shared key": by_key,
}


def with_first(step):
    return zoo.Net(lambda net, x: net.a(step(x)), a=nn.Linear(6, 3)).double()


@pytest.mark.parametrize("name", RARE)
def test_a_rare_effect_is_refused_and_the_way_out_works(name):
    model, (x, y) = with_first(RARE[name]), zoo.labelled(96, 6)
    x = 3 + (x > 1.5).double()
    x[53, :4] = 0
    if name == "shared key":
        x[60, :4] = 0
    with pytest.raises(ValueError, match=r"Examples interact.* example (53|60) .*batch_size=1"):
        self_influence(model, (x, y), curvature="identity", batch_size=24)
    x, y = x[50:55], y[50:55]
    assert_close(gradient_gram(model, (x, y), batch_size=1), loop_gram(model, x.clone(), y), 1e-12)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_rare_effect_in_torchscript():
    model, (x, y) = (
        with_first(torch.jit.trace(RARE["median"], torch.ones(3, 6))),
        zoo.labelled(96, 6),
    )
    x = 3 + (x > 1.5).double()
    x[53, :4] = 0
    with pytest.raises(ValueError, match="Examples interact"):
        self_influence(model, (x, y), curvature="identity", batch_size=24)


def test_a_statistic_that_changes_nothing_is_not_refused():
    model, data = with_first(RARE["median"]), zoo.labelled(12, 6)
    assert_close(gradient_gram(model, data), loop_gram(model, *data), 1e-12)


def mixing_of(model, data):
    def work(context):
        capture = Capture(context.runner, context.parameters, context.attempts.lessons)
        return capture.trace(context.read(data, "data").first(6), Scalar("loss", None))

    return run_call(model, Options(), work).recorder.flow.mixing


def checked_for_nan(x):
    assert not x.isnan().any()
    return x.mean(1)


# Every axis is as long as the batch.
APART = {
    "median of each": lambda x: x.median(1).values,
    "time first": lambda x: x.transpose(0, 1).cumsum(0).flip(0).softmax(0).sum(0),
    "flattened time first": lambda x: x.transpose(0, 1).reshape(36, 6).view(6, -1, 6).amax(0),
    "last position": lambda x: x[torch.arange(len(x), device=x.device), x[..., 0].argmax(1)],
    "pair": lambda x: torch.sub(*torch.cat([x[:, 0], x[:, 1]]).tanh().chunk(2)),
    "stacked": lambda x: torch.stack(x.unbind(1)).std(0),
    "einsum": lambda x: torch.einsum("btd,bsd->tb", x, x).T,
    "normalized": lambda x: F.normalize(x @ x.mT, dim=-1).norm(dim=1),
    "assertion": checked_for_nan,
}


@pytest.mark.parametrize("name", APART)
def test_work_within_each_example_adds_no_checks(name):
    assert mixing_of(with_first(APART[name]), zoo.labelled(6, 6, 6)) == Mixing.NONE


@pytest.mark.parametrize("name", ["GPT-2", "LoRA", "T5", "BERT, classes"])
def test_transformers_add_no_checks(name):
    build, labels = real.TEXT_MODELS[name]
    assert mixing_of(build(), real.padded_text(6, 6, labels)) == Mixing.NONE


@pytest.mark.parametrize("name", ["experts", "routed tokens"])
def test_routed_examples_do_not_each_run_alone(name):
    build, shape, _ = zoo.AWKWARD[name]
    assert mixing_of(build(), zoo.labelled(6, *shape)) == Mixing.ROUTING
