"""Runs the library's calls on a device, while a test and its oracle stay on the CPU.

Each public call gets its models moved there, and in every other test its data too. Afterwards the
models are put back with whatever the call did to their values, and the result comes to the CPU.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import os
import zlib

import torch
from torch import nn

import gengap_fast

_DATA = {"data", "other", "train", "test", "held_out", "primary", "auxiliary"}
_state = {"is_on": False}


def install(device):
    """Before the tests import the calls."""
    for module in (gengap_fast, gengap_fast.bounds):
        for name in module.__all__:
            if inspect.isfunction(call := getattr(module, name)):
                setattr(module, name, _placed(call, device))


@contextlib.contextmanager
def switched(is_on):
    before, _state["is_on"] = _state["is_on"], is_on
    try:
        yield
    finally:
        _state["is_on"] = before


def _placed(call, device):
    @functools.wraps(call)
    def on_device(*args, **kwargs):
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
        if not _state["is_on"] or not given:
            return call(*args, **kwargs)
        bound = inspect.signature(call).bind(*args, **kwargs)
        if zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode()) % 2:
            moved = {}
            for name in _DATA & bound.arguments.keys():
                value = bound.arguments[name]
                bound.arguments[name] = moved.setdefault(id(value), _moved(value, device))
        with switched(False), _lent(given, device):
            return _moved(call(*bound.args, **bound.kwargs), "cpu")

    return on_device


def _moved(value, device):
    if type(value) is torch.Tensor and value.layout == torch.strided:
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(_moved(item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and type(value).__name__ in gengap_fast.__all__:
        vars(value := copy.copy(value)).update(_moved(vars(value), device))
    return value


@contextlib.contextmanager
def _lent(models, device):
    """Not by `model.to`, which a graph that the test still holds would not survive."""
    twins, places = {}, []
    for module in dict.fromkeys(module for model in models for module in model.modules()):
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, own in list(holder.items()):
                if type(own) in (torch.Tensor, nn.Parameter) and own.is_cpu:
                    if id(own) not in twins:
                        twins[id(own)] = own, _twin(own, device)
                    holder[name] = twins[id(own)][1]
                    places.append((holder, name, own))
    try:
        yield
    finally:
        for holder, name, own in places:
            if name in holder and holder[name] is twins[id(own)][1]:
                holder[name] = own
            elif isinstance(holder.get(name), torch.Tensor):
                holder[name] = holder[name].cpu()  # as a pruned weight, which each pass makes anew
        for own, twin in twins.values():
            if not own.is_inference() and not torch.equal(own, values := twin.detach().cpu()):
                own.data.copy_(values)
            if isinstance(own, nn.Parameter):
                assert (own.requires_grad, own.grad is None) == (
                    twin.requires_grad,
                    twin.grad is None,
                )


def _twin(own, device):
    with torch.inference_mode(False), torch.enable_grad():
        twin = own.detach().to(device)
        if isinstance(own, nn.Parameter):
            twin = nn.Parameter(twin, own.requires_grad)
            twin.grad = None if own.grad is None else own.grad.to(device)
            for hook in (own._backward_hooks or {}).values():
                twin.register_hook(hook)
    return twin
