"""Puts a model and torch into the state that gradient metrics need, and back again."""

import contextlib
import random
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


@contextlib.contextmanager
def evaluating(model: nn.Module, parameters: Collection[nn.Parameter]) -> Iterator[None]:
    """Eval mode, gradients on, full precision. All is restored, also after an error."""
    modules = list(model.modules())
    devices = {parameter.device for parameter in parameters}
    with contextlib.ExitStack() as stack:
        use_plain_torch(stack, modules, devices)
        for device_type in {device.type for device in devices}:
            _use_full_precision(stack, device_type, modules)
        _keep_model(stack, model, modules)
        if any(getattr(module, "training", False) for module in modules):
            model.eval()
        for parameter in parameters:
            parameter.requires_grad = True
            # A hook would change the gradient on the fallback alone.
            if hooks := parameter._backward_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        for module in modules:
            if isinstance(module, nn.TransformerEncoder):
                _hide_interception_if_frozen(stack, module)
        yield


def use_plain_torch(
    stack: contextlib.ExitStack, modules: list[nn.Module], devices: set[torch.device]
) -> None:
    """Gradients on, autocast and compiling off, and the random state kept, until `stack` ends."""
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    _keep_random_state(stack, devices)
    for device_type in {device.type for device in devices}:
        stack.enter_context(torch.autocast(device_type, enabled=False))
    for module in modules:
        # For mixed precision, accelerate turns autocast on inside the model's forward.
        if "_original_forward" in vars(module):
            _set(stack, module, "forward", module._original_forward)
    # Loading dynamo takes seconds, and no model is compiled without it.
    if "torch._dynamo" in sys.modules:
        stack.enter_context(torch.compiler.set_stance("force_eager"))


def _set(stack: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def keep_entries(stack: contextlib.ExitStack, entries: dict[Any, Any]) -> None:
    stack.callback(entries.update, dict(entries))
    stack.callback(entries.clear)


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


def _keep_model(stack: contextlib.ExitStack, model: nn.Module, modules: list[nn.Module]) -> None:
    """Flags and buffers, and what a module may change out of the sight of `WriteGuard`."""
    copied: list[Tensor] = []
    for module in modules:
        if hasattr(module, "training"):
            stack.callback(setattr, module, "training", module.training)
        if buffers := dict(module._buffers.items()):
            stack.callback(restore_buffers, module, buffers)
            copied += [b for b in buffers.values() if b is not None and b.layout == torch.strided]
        # Its own train() may set anything, start a cache, or merge an adapter into its weight.
        overrides_train = type(module).train is not nn.Module.train
        if overrides_train:
            stack.callback(vars(module).update, dict(vars(module)))
            for name, value in vars(module).items():
                if type(value) is dict and name not in MODULE_ATTRIBUTES:
                    keep_entries(stack, value)
        if overrides_train or getattr(module, "max_norm", None) is not None:
            copied += module.parameters(recurse=False)
    kept = [(p, p.data, p.requires_grad) for p in model.parameters()]
    stack.callback(_restore_values, [(tensor, tensor.detach().clone()) for tensor in copied])
    stack.callback(_restore_parameters, kept)


def restore_buffers(module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    for name, buffer in buffers.items():
        if module._buffers[name] is not buffer:
            module._buffers[name] = buffer


def _restore_parameters(kept: list[tuple[nn.Parameter, Tensor, bool]]) -> None:
    for parameter, data, requires_grad in kept:
        parameter.requires_grad = requires_grad
        if parameter.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
            parameter.data = data


def _restore_values(copies: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, copy in copies:
        if tensor.shape != copy.shape:
            tensor.data = copy
        elif not torch.equal(tensor, copy):
            tensor.data.copy_(copy)


def _hide_interception_if_frozen(stack: contextlib.ExitStack, encoder: nn.Module) -> None:
    """A frozen TransformerEncoder zeroes its padded positions, unless it sees interception."""
    if any(parameter.requires_grad for parameter in encoder.parameters()):
        return
    hidden = stack.enter_context(contextlib.ExitStack())

    def hide(*_: Any) -> None:
        hidden.enter_context(torch._C.DisableTorchFunction())

    stack.enter_context(encoder.register_forward_pre_hook(hide))
    stack.enter_context(encoder.register_forward_hook(lambda *_: hidden.close(), always_call=True))


def seed_all(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)
