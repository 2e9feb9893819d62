"""The Gram matrix from other libraries, each in the fastest way that we found for it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def gram_peers(model, x, y):
    """By name. Each sets up its own copy of the model when first called, so that is not timed."""
    makers = {"nngeometry": _nngeometry, "ASDL": _asdl, "Opacus": _opacus, "TorchJD": _torchjd}
    return {name: _set_up_once(make, model, x, y) for name, make in makers.items()}


def _set_up_once(make, model, x, y):
    calls = []

    def run():
        if not calls:
            own = copy.deepcopy(model)
            # Their backward hooks refuse an output that is changed in place.
            for module in own.modules():
                if isinstance(module, nn.ReLU):
                    module.inplace = False
            calls.append(make(own, x.clone(), y))
        return calls[0]().detach()

    return run


class _FixedNorm(nn.Module):
    """Batch norm in eval mode, for the libraries that refuse its class or its buffers."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias
        self.statistics = norm.running_mean, norm.running_var

    def forward(self, x):
        return F.batch_norm(x, *self.statistics, self.weight, self.bias)


class _Copy(nn.Module):
    """For a skip connection to add to in place, which the output of a hooked module forbids."""

    def forward(self, x):
        return x.clone()


def _with_fixed_norms(model):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, nn.Sequential(_FixedNorm(module), _Copy()))
    return model


def _nngeometry(model, x, y):
    from nngeometry import GramMatrix

    def losses(inputs, labels):
        return F.cross_entropy(model(inputs), labels, reduction="none")

    return lambda: GramMatrix(model, (x, y), function=losses).to_torch().view(len(x), len(x))


def _asdl(model, x, y):
    from asdl.core import extend
    from asdl.operations import OP_GRAM_DIRECT, OP_GRAM_HADAMARD
    from asdl.utils import skip_param_grad

    forms = OP_GRAM_DIRECT, (nn.Linear, OP_GRAM_HADAMARD)

    def run():
        model.kernel = x.new_zeros(len(x), len(x))
        with extend(model, *forms), skip_param_grad(model):
            loss = F.cross_entropy(model(x.requires_grad_()), y, reduction="sum")
            torch.autograd.grad(loss, x)
        return model.kernel

    return run


def _opacus(model, x, y):
    from opacus import GradSampleModule

    # Its hooks run in train mode only.
    sampled = GradSampleModule(_with_fixed_norms(model), loss_reduction="sum").train()

    def run():
        F.cross_entropy(sampled(x), y, reduction="sum").backward()
        rows = [p.grad_sample.flatten(1) for p in model.parameters()]
        sampled.zero_grad(set_to_none=True)
        return sum(g @ g.T for g in rows)

    return run


def _torchjd(model, x, y):
    from torchjd.autogram import Engine

    engine = Engine(_with_fixed_norms(model), batch_dim=0)
    return lambda: engine.compute_gramian(F.cross_entropy(model(x), y, reduction="none"))
