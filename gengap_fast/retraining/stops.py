"""Values that a model holds constant for its gradient still move when the run does.

So `detach`, `no_grad` and an embedding's padding must stop the gradient that trains, and not the
derivative of the run. What changes that gradient in any other way is refused.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.exact.twice import PLAIN_FORMS
from gengap_fast.data.trees import map_tensors, tensors_in
from gengap_fast.gradients.capture.footprint import saving_hooks
from gengap_fast.gradients.model.graph import operation
from gengap_fast.gradients.model.protection import writes

_DETACHING = frozenset([Tensor.detach, torch.detach])
_LEAVING = frozenset([Tensor.numpy, Tensor.__array__])


class _Stop(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> Tensor | None:
        # Grad mode is on only in the training gradient's backward pass, which keeps its graph.
        return None if torch.is_grad_enabled() else slopes


class FirstOrderStops(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Here and not in a second mode, which would double the cost of each call.
        func, kwargs = PLAIN_FORMS.get(func, func), kwargs or {}
        if torch.is_grad_enabled():
            _require_no_checkpoint()
            if func is F.embedding:
                return _embedded(*args, **kwargs)
            if func is Tensor.register_hook:
                return args[0].register_hook(functools.partial(_only_watching, args[1]))
            if func in _DETACHING:
                return _stopped(args[0])
            if func in _LEAVING:
                return func(args[0].detach(), *args[1:], **kwargs)
        elif _would_have_gradient(func, args, kwargs):
            with torch.enable_grad():
                return map_tensors(_stopped, func(*args, **kwargs))
        if writes(func) and any(map(_is_stopped, tensors_in(args[:1]))):
            fault = "writes in place to a tensor that is detached or made under no_grad"
            raise _refusal(fault, "Compute a new tensor instead")
        return func(*args, **kwargs)


def _require_no_checkpoint() -> None:
    """Refuses activation checkpointing, which would recompute from a later step's weights."""
    if getattr(saving_hooks(), "__module__", None) == "torch.utils.checkpoint":
        raise _refusal("uses activation checkpointing", "Turn that off")


def _embedded(ids: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """`F.embedding`, whose padding row is constant only for the gradient that trains.

    That row still moves if a head shares the table, or under weight decay.
    """
    rows = F.embedding(ids, table, **options)
    if padding_idx is None:
        return rows
    return rows.where((ids != padding_idx % len(table))[..., None], _stopped(rows))


def _only_watching(hook: Callable[[Tensor], Tensor | None], gradient: Tensor) -> None:
    if (result := hook(gradient)) is not None and result is not gradient:
        raise _refusal("has a hook that changes a gradient", "Remove it")


def _refusal(fault: str, way_out: str) -> Refusal:
    return Refusal(
        f"The model {fault}, so the run cannot be differentiated. {way_out}, or use retrain."
    )


def _would_have_gradient(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    # Inside a custom autograd function, forward mode is off too.
    if not torch._C._is_fwd_grad_enabled() or writes(func) or kwargs.get("out") is not None:
        return False
    return any(tensor.requires_grad for tensor in tensors_in([*args, *kwargs.values()]))


def _stopped(values: Tensor) -> Tensor:
    if not values.requires_grad:
        return values
    stopped: Tensor = _Stop.apply(values)
    return stopped


def _is_stopped(values: Tensor) -> bool:
    return operation(values.grad_fn) == _Stop.__name__
