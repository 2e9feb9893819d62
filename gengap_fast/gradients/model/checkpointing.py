"""Keeps the activation checkpointing of transformers on in eval mode, where its layers skip it."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn


def keep_checkpointing(stack: contextlib.ExitStack, modules: list[nn.Module]) -> None:
    """Checkpoints the layers until `stack` ends. Training flags stay off, to avoid dropout."""
    kind = getattr(
        sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ()
    )
    layers: list[Any] = [module for module in modules if isinstance(module, kind)]
    layers = [layer for layer in layers if layer.gradient_checkpointing and not layer.training]
    for layer in layers:
        checkpoint = layer._gradient_checkpointing_func
        is_torchs = getattr(checkpoint, "func", checkpoint) is torch.utils.checkpoint.checkpoint
        if is_torchs or "use_reentrant" in getattr(checkpoint, "keywords", ()):
            # The reentrant kind hides parameters from autograd.grad.
            checkpoint = functools.partial(checkpoint, use_reentrant=False)
        stack.callback(_restore_forward, layer, vars(layer).get("forward"))
        layer.forward = functools.partial(_checkpointed, checkpoint, layer.forward)
    for module in modules if layers else ():
        if getattr(config := vars(module).get("config"), "use_cache", False):
            stack.callback(setattr, config, "use_cache", True)
            config.use_cache = False  # type: ignore[union-attr]


def _checkpointed(
    checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    # A layer that runs again would write its keys and values to a cache twice.
    has_cache = any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))
    if has_cache or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args)


def _restore_forward(layer: nn.Module, own: Callable[..., Any] | None) -> None:
    del layer.forward
    if own is not None:
        layer.forward = own
