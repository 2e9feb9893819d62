"""Puts a model and torch into the state that gradient metrics need, and back again."""

import contextlib
import random
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def evaluating(model: nn.Module, parameters: Collection[nn.Parameter]) -> Iterator[None]:
    """Eval mode, gradients on, full precision. All is restored, also after an error."""
    modules = list(model.modules())
    devices = {parameter.device for parameter in parameters}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        _keep_random_state(stack, devices)
        for device_type in {device.type for device in devices}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
            _use_full_precision(stack, device_type, modules)
        # Loading dynamo takes seconds, and no model is compiled without it.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        for module in modules:
            # Not .eval(), which some modules override to change their weights.
            if getattr(module, "training", False):
                _set(stack, module, "training", False)
            _keep_tensors(stack, module)
        for parameter in parameters:
            if not parameter.requires_grad:
                _set(stack, parameter, "requires_grad", True)
            # A hook would change the gradient on the fallback alone.
            if hooks := parameter._backward_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def _set(stack: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _keep_random_state(stack: contextlib.ExitStack, devices: set[torch.device]) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        if device.type != "cpu":
            accelerator = torch.get_device_module(device)
            stack.callback(accelerator.set_rng_state, accelerator.get_rng_state(device), device)


def _use_full_precision(
    stack: contextlib.ExitStack, device_type: str, modules: list[nn.Module]
) -> None:
    backends: Any = torch.backends
    if device_type == "cuda":
        settings = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        # cuDNN's recurrent layers have no backward pass in eval mode.
        if any(isinstance(module, nn.RNNBase) for module in modules):
            _set(stack, backends.cudnn, "enabled", False)
    else:
        settings = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    for setting in settings:
        if setting.fp32_precision in ("tf32", "bf16"):
            _set(stack, setting, "fp32_precision", "ieee")


def _keep_tensors(stack: contextlib.ExitStack, module: nn.Module) -> None:
    """Some modules write to their buffers, or even their weights, in eval mode."""
    buffers = dict(module._buffers.items())
    tensors = [b for b in buffers.values() if b is not None and b.layout == torch.strided]
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        tensors.append(module.weight.detach())
    if buffers or tensors:
        stack.callback(_restore, module, buffers, [(t, t.detach().clone()) for t in tensors])


def _restore(
    module: nn.Module, buffers: dict[str, Tensor | None], copies: list[tuple[Tensor, Tensor]]
) -> None:
    for name, buffer in buffers.items():
        if module._buffers[name] is not buffer:
            module._buffers[name] = buffer
    for tensor, copy in copies:
        if tensor.shape != copy.shape:
            tensor.data = copy
        elif not torch.equal(tensor, copy):
            tensor.data.copy_(copy)
