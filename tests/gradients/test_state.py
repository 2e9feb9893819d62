import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gengap_fast import (
    Monitor,
    class_sensitivity,
    fit_curvature,
    gradient_gram,
    kernelized_similarity,
)
from gengap_fast.gradients.engine import context
from gengap_fast.gradients.losses.objectives import Scalar
from tests import zoo
from tests.oracles import assert_close, loop_gradients, loop_gram


class Restless(nn.Module):
    """Changes all that it can on each call, and fails on a chosen one."""

    def __init__(self, failure):
        super().__init__()
        self.net, self.table = zoo.cnn(), nn.Embedding(3, 3, max_norm=0.1)
        self.register_buffer("added", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.failure, self.calls = failure, 0

    def forward(self, x):
        self.calls += 1
        if self.failure and self.calls == 4:
            raise self.failure
        self.added += torch.rand(()) + random.random() + np.random.rand()
        self.replaced = self.replaced + 1
        self.table(torch.arange(3, device=x.device))
        self.net[4].weight.data = self.net[4].weight.data.clamp(-0.1, 0.1)
        self.net[8].weight.data[0].clamp_(-0.1, 0.1)
        with torch.no_grad():
            self.table.weight[0] = 5
        return self.net(x.mul_(2))


def snapshot(model, x):
    tensors = [*model.parameters(), *model.buffers(), x]
    return (
        [(id(t), t.tolist(), t.requires_grad, list(t._backward_hooks or ())) for t in tensors],
        [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()],
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (np.random.get_state()[2], torch.is_grad_enabled(), torch.get_float32_matmul_precision()),
    )


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize(
    "metric",
    [
        gradient_gram,
        kernelized_similarity,
        fit_curvature,
        lambda model, data, **options: class_sensitivity(model, data, data, **options),
    ],
)
def test_nothing_is_changed(metric, failure):
    model, (x, y) = Restless(failure), zoo.labelled(6, 2, 8, 8)
    model.net[0].weight.requires_grad_(False)
    model.net[4].eval()
    model.net[8].weight.grad = torch.ones_like(model.net[8].weight)
    model.net[8].bias.register_hook(lambda gradient: pytest.fail("a hook ran"))
    before = snapshot(model, x)
    with pytest.raises(failure) if failure else contextlib.nullcontext():
        metric(model, (x, y), params="net.*", batch_size=2)
    assert snapshot(model, x) == before


@contextlib.contextmanager
def reduced_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "block",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), reduced_precision],
)
def test_the_callers_modes_do_not_leak_in(block):
    model, (x, y) = zoo.cnn(), zoo.labelled(6, 2, 8, 8)
    expected = class_sensitivity(model, (x, y), (x, y)).matrix
    with block():
        data = x.clone(), y.clone()
        gram = gradient_gram(model, data)
        sensitivity = class_sensitivity(model, data, data)
    assert_close(gram, loop_gram(model, x, y), 1e-5)
    assert torch.equal(sensitivity.matrix, expected)


def test_a_modules_own_train_method_is_obeyed_and_undone():
    class Merging(nn.Linear):
        temperature = 1

        def train(self, mode=True):
            self.temperature = 1 if mode else 3
            self.weight.data += -0.1 if mode else 0.1
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) / self.cache.setdefault(self.training, self.temperature)

    model, (x, y) = Merging(4, 3).double().train(), zoo.labelled(5, 4)
    model.cache = {}
    before = snapshot(model, x)
    assert_close(gradient_gram(model, (x, y)), loop_gram(model, x, y), 1e-12)
    assert (snapshot(model, x), model.temperature, model.cache) == (before, 1, {})


@pytest.mark.host_only("moving the model makes new tensors")
def test_a_model_made_in_inference_mode_is_refused():
    with torch.inference_mode():
        model = zoo.mlp()
    with pytest.raises(ValueError, match="inference_mode"):
        gradient_gram(model, zoo.labelled(3, 6))


WRITES = {
    "max_norm": lambda net, x: F.embedding(
        torch.arange(3, device=x.device), net.table, max_norm=0.1
    ),
    "max_norm of a bag": lambda net, x: F.embedding_bag(
        torch.arange(3, device=x.device)[None], net.table, max_norm=0.1
    ),
    "inplace": lambda net, x: F.hardtanh(net.table.data, -0.1, 0.1, True),
    "foreach": lambda net, x: torch._foreach_clamp_max_([net.table.data], 0.1),
    "an operator": lambda net, x: torch.ops.aten.clamp_.default(net.table.data, 0.0),
    "out": lambda net, x: torch.abs(net.table.data, out=net.table.data),
    "init": lambda net, x: nn.init.constant_(net.table, 1),
    "NumPy": lambda net, x: net.table.detach().numpy().fill(0),
    "statistics": lambda net, x: F.batch_norm(
        torch.eye(3).to(x), *net.table.data[:2], training=True
    ),
    "a new parameter": lambda net, x: setattr(net, "table", nn.Parameter(torch.ones(3, 3), False)),
    "backward": lambda net, x: net.a(x).sum().backward(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("caller", ["metric", "probe"])
@pytest.mark.host_only("NumPy shares only the CPU's memory", "NumPy")
def test_writes_in_forward_are_undone_on_frozen_weights_too(write, caller):
    model = zoo.Net(lambda net, x: [WRITES[write](net, x), net.a(x)][1], a=nn.Linear(4, 3))
    model.table, (x, y) = (
        nn.Parameter(torch.randn(3, 3), False),
        (torch.randn(5, 4), torch.arange(5) % 3),
    )
    model.a.bias.grad = torch.ones(3)
    before = snapshot(model, x)
    if caller == "metric":
        gradient_gram(model, (x, y))
    else:
        optimizer = torch.optim.SGD(model.a.parameters(), 0.1)
        assert Monitor(model, optimizer, probes={"run": lambda model: model(x)}).probe()
    assert snapshot(model, x) == before


@pytest.mark.host_only("the threads would move one model at once")
def test_calls_on_several_threads_take_turns():
    model, data = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)), zoo.labelled(9, 4)
    model[0].requires_grad_(False)

    def slowly():
        time.sleep(0.02)
        yield data

    choices = ["*", None] * 3
    expected = [gradient_gram(model, data, params=params) for params in choices]
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda params: gradient_gram(model, slowly(), params=params), choices)
        assert all(map(torch.equal, found, expected))
    assert (model.training, model[0].weight.requires_grad) == (True, False)


def test_float64_passes_leave_the_default_dtype_alone(monkeypatch):
    def run(net, x):
        hidden = torch.zeros(len(x), 3)
        hidden[:] = net.a(x)
        return hidden

    monkeypatch.setattr(torch, "set_default_dtype", lambda _: pytest.fail("it was set"))
    model, data = zoo.Net(run, a=nn.Linear(4, 3)), zoo.labelled(5, 4)
    found = kernelized_similarity(model, data, lr=1e-6)
    assert_close(found, kernelized_similarity(model.a, data, lr=1e-6), 1e-7)


def test_each_data_set_and_objective_is_planned_once(monkeypatch, tmp_path):
    planned, preflight = [], context.preflight

    def spy(capture, examples, objective, *rest):
        planned.append(
            (examples.source, "Scalar" if isinstance(objective, Scalar) else "ModelFisher")
        )
        return preflight(capture, examples, objective, *rest)

    monkeypatch.setattr(context, "preflight", spy)
    data = zoo.labelled(9, 6)
    class_sensitivity(zoo.mlp(), data, data, curvature="ekfac", per_class=2, resume_dir=tmp_path)
    assert sorted(planned) == [("test", "Scalar"), ("train", "ModelFisher"), ("train", "Scalar")]


def test_a_parameter_that_forward_replaces_is_refused_and_put_back():
    def replace(layer, _):
        layer.weight = nn.Parameter(layer.weight.data.clamp(-1, 1))

    model = nn.Linear(4, 3)
    weight = model.weight
    model.register_forward_pre_hook(replace)
    with pytest.raises(ValueError, match="new parameter in the place of 'weight'"):
        gradient_gram(model, (torch.randn(5, 4), torch.arange(5) % 3))
    assert model.weight is weight


@pytest.mark.host_only("torch.Tensor() is on the CPU")
def test_real_steps_stay_in_float64_in_a_tensor_of_the_default_dtype():
    def forward(model, x):
        hidden = torch.Tensor(len(x), 5)
        hidden[:] = model[0](x).tanh()
        return model[1](hidden)

    model, data = (
        nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)),
        (torch.randn(6, 4), torch.arange(6) % 3),
    )
    limit = kernelized_similarity(model, data, forward=forward)
    assert_close(kernelized_similarity(model, data, forward=forward, lr=1e-7), limit, 1e-5)


def _hooked(net, x):
    (hidden := net.a(x)).register_hook(lambda gradient: None)
    return net.b(hidden)


def _with_an_inner_step(net, x):
    (slopes,) = torch.autograd.grad((hidden := net.a(x)).square().sum(), hidden)
    return net.b(hidden - 0.1 * slopes)


@pytest.mark.parametrize(
    "function",
    [_hooked, _with_an_inner_step, lambda n, x: n.b(n.a(x) * (1 + n.a.weight.requires_grad))],
    ids=["a hook", "an inner step", "a branch on the flag"],
)
def test_a_model_that_needs_the_graph_of_unchosen_parameters_keeps_it(function):
    model, data = (
        zoo.Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 3)).double(),
        zoo.labelled(9, 4),
    )
    rows = loop_gradients(model, *data)["b.weight"]
    assert_close(gradient_gram(model, data, params="b.weight"), rows @ rows.T, 1e-11)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_reentrant_checkpoint_after_an_unchosen_layer_is_refused(is_frozen):
    layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 3)}
    model = zoo.Net(lambda n, x: n.c(checkpoint(n.b, n.a(x), use_reentrant=True)), **layers)
    model.a.requires_grad_(not is_frozen)
    with pytest.raises(ValueError, match="reentrant"):
        gradient_gram(model, zoo.labelled(9, 4), params=["b.*", "c.*"])
