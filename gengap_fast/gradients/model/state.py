"""Puts a model and torch into the state that gradient metrics need, and back again."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from gengap_fast.common.randomness import keeping_random_state
from gengap_fast.ecosystems.transformers import keep_checkpointing, turn_cache_off
from gengap_fast.ecosystems.wrappers import turn_autocast_off
from gengap_fast.gradients.model.precision import full_precision
from gengap_fast.gradients.model.protection import TURN, WriteGuard, hide_hooks, protected


@contextlib.contextmanager
def evaluating(model: nn.Module, parameters: Collection[nn.Parameter]) -> Iterator[WriteGuard]:
    """Eval mode, gradients on, full precision. All is restored, also after an error."""
    modules = list(model.modules())
    devices = {parameter.device for parameter in parameters}
    with TURN, contextlib.ExitStack() as stack:
        use_plain_torch(stack, modules, devices)
        use_full_precision(stack, modules, devices)
        guard = stack.enter_context(protected(model))
        if any(getattr(module, "training", False) for module in modules):
            with guard:
                model.eval()
        turn_cache_off(stack, modules)
        keep_checkpointing(stack, modules)
        # This kind of checkpoint fails in a second backward pass.
        hide_hooks(stack, modules, "torch.distributed._composable.checkpoint_activation")
        for parameter in parameters:
            parameter.requires_grad = True
            # Gradient hooks are removed, as they would affect the fallback but not the fast rules.
            if hooks := parameter._backward_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        for module in modules:
            if isinstance(module, nn.TransformerEncoder):
                _hide_interception_if_frozen(stack, module)
        yield guard


def use_plain_torch(
    stack: contextlib.ExitStack, modules: list[nn.Module], devices: set[torch.device]
) -> None:
    """Gradients on, autocast and compiling off, and the random state kept, until `stack` ends."""
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(keeping_random_state(devices))
    for device_type in {device.type for device in devices}:
        # Inside this, a model's own autocast would keep its casts of weights that have moved since.
        stack.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
    turn_autocast_off(stack, modules)
    # Loading dynamo takes seconds, and no model is compiled without it.
    if "torch._dynamo" in sys.modules:
        stack.enter_context(torch.compiler.set_stance("force_eager"))


def use_full_precision(
    stack: contextlib.ExitStack, modules: list[nn.Module], devices: set[torch.device]
) -> None:
    """TF32 off, and cuDNN's kernels fixed, until `stack` ends."""
    for device_type in {device.type for device in devices}:
        stack.enter_context(full_precision(device_type))
        if device_type != "cpu":
            _settle_cudnn(stack, modules)


def _set(stack: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _settle_cudnn(stack: contextlib.ExitStack, modules: list[nn.Module]) -> None:
    # Timing would choose other kernels in another run, and so other bits.
    _set(stack, torch.backends.cudnn, "benchmark", False)
    _set(stack, torch.backends.cudnn, "deterministic", True)
    # cuDNN's recurrent layers have no backward pass in eval mode.
    if any(map(_is_recurrent, modules)):
        _set(stack, torch.backends.cudnn, "enabled", False)


def _is_recurrent(module: nn.Module) -> bool:
    """Whether `module` is recurrent. Scripted and traced layers are known by a weight's name."""
    return "weight_hh_l0" in module._parameters or isinstance(module, nn.RNNBase)


def _hide_interception_if_frozen(stack: contextlib.ExitStack, encoder: nn.Module) -> None:
    """Turns interception off inside a frozen TransformerEncoder, so its output is unchanged.

    It zeroes its padded positions, but not if it sees interception.
    """
    if any(parameter.requires_grad for parameter in encoder.parameters()):
        return
    hidden = stack.enter_context(contextlib.ExitStack())

    def hide(*_: Any) -> None:
        hidden.enter_context(torch._C.DisableTorchFunction())

    stack.enter_context(encoder.register_forward_pre_hook(hide))
    stack.enter_context(encoder.register_forward_hook(lambda *_: hidden.close(), always_call=True))
