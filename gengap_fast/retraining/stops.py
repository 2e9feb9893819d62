"""Values that a model holds constant for its gradient still move when the run does.

So `detach`, `no_grad` and an embedding's padding must stop the gradient that trains, and not the
derivative of the run. `differences.py` catches what changes that gradient in any other way.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.exact.twice import PLAIN_FORMS
from gengap_fast.data.trees import map_tensors, tensors_in
from gengap_fast.gradients.capture.footprint import saving_hooks
from gengap_fast.gradients.model.protection import writes

_DETACHING = frozenset([Tensor.detach, torch.detach, Tensor.data.__get__])  # type: ignore[attr-defined]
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
            if func in _DETACHING:
                return _stopped(args[0])
            if func in _LEAVING:
                return func(args[0].detach(), *args[1:], **kwargs)
        elif _would_have_gradient(func, args, kwargs):
            with torch.enable_grad():
                return map_tensors(_stopped, func(*args, **kwargs))
        return func(*args, **kwargs)


def _require_no_checkpoint() -> None:
    """Refuses activation checkpointing, which would recompute from a later step's weights."""
    if getattr(saving_hooks(), "__module__", None) == "torch.utils.checkpoint":
        raise Refusal(
            "The model uses activation checkpointing, so the run cannot be differentiated. Turn "
            "that off, or use retrain."
        )


def _embedded(ids: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor:
    """`F.embedding`, whose padding row is constant only for the gradient that trains.

    That row still moves if a head shares the table, or under weight decay.
    """
    rows = F.embedding(ids, table, **options)
    if padding_idx is None:
        return rows
    return rows.where((ids != padding_idx % len(table))[..., None], _stopped(rows))


def _would_have_gradient(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    # Inside a custom autograd function, forward mode is off too.
    if not torch._C._is_fwd_grad_enabled() or writes(func) or kwargs.get("out") is not None:
        return False
    return any(map(_has_gradient, tensors_in([*args, *kwargs.values()])))


def _has_gradient(values: Tensor) -> bool:
    if torch._C._functorch.is_batchedtensor(values):
        raise RuntimeError("vmap hides the graph, so a loss that stops its gradient needs a loop.")
    return values.requires_grad


def _stopped(values: Tensor) -> Tensor:
    if not _has_gradient(values):
        return values
    stopped: Tensor = _Stop.apply(values)
    return stopped
