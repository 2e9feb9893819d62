"""Values that a model holds constant for its gradient still move when the run does.

So `detach` and `no_grad` must stop the gradient that trains, and not the derivative of the run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gengap_fast.data.trees import map_tensors, tensors_in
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
        # Only the gradient that trains is taken with a graph of its own.
        return None if torch.is_grad_enabled() else slopes


class FirstOrderStops(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_grad_enabled():
            if func in _DETACHING:
                return _stopped(args[0])
            if func in _LEAVING:
                return func(args[0].detach(), *args[1:], **kwargs)
        elif _would_have_gradient(func, args, kwargs):
            with torch.enable_grad():
                return map_tensors(_stopped, func(*args, **kwargs))
        if writes(func) and any(map(_is_stopped, tensors_in(args[:1]))):
            raise ValueError(
                "The model writes in place to a tensor that is detached or made under no_grad, so "
                "the run cannot be differentiated. Compute a new tensor instead, or use retrain."
            )
        return func(*args, **kwargs)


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
