"""Copies of a user's model, to train or to change."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gengap_fast.common.lazy import Lazy
from gengap_fast.common.messages import Refusal
from gengap_fast.ecosystems.wrappers import unwrapped_model
from gengap_fast.gradients.model.graph import nodes_under
from gengap_fast.gradients.model.parameters import require_module
from gengap_fast.gradients.model.protection import TURN
from gengap_fast.weights.shards import is_sharded


def copy_of(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy of the user's own module. `memo` is filled as by `copy.deepcopy`."""
    require_module(model)
    model = unwrapped_model(model)
    if any(isinstance(p, Lazy) or is_sharded(p) for p in model.parameters()):
        raise Refusal(
            "Real steps and training run on a copy of the model, and this one is sharded. Load its "
            "checkpoint into a whole model or, for a similarity, leave lr= out."
        )
    memo = {} if memo is None else memo
    # A computed weight or a kept activation cannot be copied with its graph.
    memo |= {
        id(value): value.detach()
        for module in model.modules()
        for value in tree_leaves(vars(module))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    # TorchScript copies its tensors with clone(), which would tie them to the originals.
    with TURN, torch.inference_mode(False), torch.no_grad():
        copied = copy.deepcopy(model, memo)
    for old, new in zip(model.parameters(), copied.parameters(), strict=True):
        new.requires_grad = old.requires_grad
        memo.setdefault(id(old), new)
        # Gradient hooks are copied, as training may depend on one, such as a gradient mask.
        for hook in (old._backward_hooks or {}).values() if new.requires_grad else ():
            new.register_hook(hook)
    return copied


def require_own_parameters(loss: Tensor, parameters: list[nn.Parameter]) -> None:
    """Raises if a step on `loss` could change no parameter, as when it ran another model."""
    own = set(map(id, parameters))
    leaves = (node.variable for node in nodes_under([loss]) if hasattr(node, "variable"))
    # A run that is differentiated puts plain tensors in the parameters' places.
    if all(isinstance(leaf, nn.Parameter) and id(leaf) not in own for leaf in leaves):
        raise Refusal(
            "The result does not depend on the model's parameters. Check that forward= "
            "runs the model that it is given, that the loss does not skip all labels, and that "
            "neither has torch.no_grad() or .detach()."
        )


def require_independent(output: Tensor, original: nn.Module) -> None:
    """Raises if a copy's `output` still uses the original's parameters, as through a closure."""
    names = {id(parameter): name for name, parameter in original.named_parameters()}
    for node in nodes_under([output]):
        if name := names.get(id(getattr(node, "variable", None))):
            raise Refusal(
                f"This call works on a copy of the model, but {name!r} of the original is still "
                "used, by a lambda or other closure in the model, forward= or loss=. Make it a "
                "method, or use the model that forward= is given."
            )
