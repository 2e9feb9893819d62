import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn

from gengap_fast import class_sensitivity, fit_curvature, gradient_gram, kernelized_similarity
from tests import zoo
from tests.oracles import assert_close, loop_gram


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
        self.table(torch.arange(3))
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


def test_a_model_made_in_inference_mode_is_refused():
    with torch.inference_mode():
        model = zoo.mlp()
    with pytest.raises(ValueError, match="inference_mode"):
        gradient_gram(model, zoo.labelled(3, 6))
