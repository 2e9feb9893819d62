"""Keeps runs with slightly other weights on one run's side of every kink, such as ReLU's.

A gradient jumps at a kink. A finite difference would count those jumps, and a derivative does not.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PIECEWISE_LINEAR = frozenset(
    [F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_, F.relu6, F.hardtanh, F.leaky_relu]
)
_POOLS = {F.max_pool1d: 1, F.max_pool2d: 2, F.max_pool3d: 3}  # with their numbers of axes

Piece = Callable[[Tensor], Tensor]


class Kinks(TorchFunctionMode):
    """Notes the linear piece that each call is on, or repeats those of the pass that was noted."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[tuple[torch.Size, Piece]] = []
        self._next: int | None = None

    def note(self) -> None:
        self.pieces, self._next = [], None

    def repeat(self) -> None:
        self._next = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_kinked = func in _PIECEWISE_LINEAR or func in _POOLS
        if not (is_kinked and args and args[0].requires_grad and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        x, *rest = args
        if self._next is None:
            self.pieces.append((x.shape, _piece(func, x.detach(), rest, kwargs)))
            return func(*args, **kwargs)
        self._next += 1
        if self._next > len(self.pieces) or self.pieces[self._next - 1][0] != x.shape:
            return func(*args, **kwargs)
        found = self.pieces[self._next - 1][1](x)
        return x.copy_(found) if kwargs.get("inplace") or func.__name__.endswith("_") else found


def _piece(func: Any, point: Tensor, args: list[Any], kwargs: dict[str, Any]) -> Piece:
    if axes := _POOLS.get(func):
        _, places = func(point, *args, **{**kwargs, "return_indices": True})
        return lambda x: x.flatten(-axes).gather(-1, places.flatten(-axes)).view(places.shape)
    values = func(point.requires_grad_().clone(), *args, **kwargs)
    (slopes,) = torch.autograd.grad(values.sum(), point)
    offsets = torch.addcmul(values.detach(), slopes, point.detach(), value=-1)
    return lambda x: torch.addcmul(offsets, x, slopes)
