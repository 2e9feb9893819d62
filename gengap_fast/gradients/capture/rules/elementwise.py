"""A bare parameter that is broadcast: added, multiplied in, chosen by a mask or expanded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall


@dataclass
class BroadcastCall(LayerCall):
    """A call that broadcasts a weight. Each copy of the weight in the output is a row."""

    weight: Tensor
    shape: Sequence[int]  # of the output
    # The output's derivative in the weight: a constant, or a function of (input, weight).
    slope: float | Callable[[Tensor, Tensor], Tensor] = 1

    @property
    def _row_axes(self) -> list[int]:
        sizes = (*[1] * (len(self.shape) - self.weight.ndim), *self.weight.shape)
        return [axis for axis, size in enumerate(sizes) if size == 1]

    @property
    def row_shape(self) -> Sequence[int]:
        return [self.shape[axis] for axis in self._row_axes]

    def by_row(self, tensor: Tensor) -> Tensor:
        axes = self._row_axes
        moved = tensor.expand(self.shape).movedim(axes, list(range(len(axes))))
        return moved.reshape(-1, self.weight.numel())

    def terms(self, inputs: Any, gradients: Tensor) -> tuple[Tensor, None]:
        if not callable(self.slope):
            return gradients.sum(1).mul_(self.slope), None
        values = self.weight.detach().flatten().to(gradients)
        return (gradients * self.slope(inputs, values)).sum(1), None


def _shape(*arguments: Any) -> Sequence[int]:
    shapes = (getattr(argument, "shape", ()) for argument in arguments)
    return tuple(torch.broadcast_shapes(*shapes))


def add(is_weight: IsWeight, input: Any, other: Any, *, alpha: float = 1) -> LayerCall:
    weight, slope = (other, alpha) if is_weight(other) else (input, 1)
    return BroadcastCall(None, weight, None, _shape(input, other), slope)


def subtract(is_weight: IsWeight, input: Any, other: Any, *, alpha: float = 1) -> LayerCall:
    return add(is_weight, input, other, alpha=-alpha)


def multiply(is_weight: IsWeight, input: Any, other: Any) -> LayerCall | None:
    factor, weight = (input, other) if is_weight(other) else (other, input)
    if not isinstance(factor, Tensor):
        return None
    return BroadcastCall(factor, weight, None, _shape(input, other), lambda x, _: x)


def divide(
    is_weight: IsWeight, input: Any, other: Any, *, rounding_mode: str | None = None
) -> LayerCall | None:
    if rounding_mode or not (isinstance(input, Tensor) and is_weight(other)):
        return None
    return BroadcastCall(input, other, None, _shape(input, other), lambda x, w: -(x / w) / w)


def where(is_weight: IsWeight, condition: Tensor, input: Any, other: Any) -> LayerCall:
    """The rule for `torch.where`, as when a mask selects from a table of relative positions."""
    weight, chosen = (input, condition) if is_weight(input) else (other, ~condition)
    return BroadcastCall(chosen, weight, None, _shape(condition, input, other), lambda x, _: x)


def masked_fill(is_weight: IsWeight, input: Tensor, mask: Tensor, value: Any) -> LayerCall:
    return where(is_weight, mask, value, input)


def expand(is_weight: IsWeight, input: Tensor, *sizes: Any, size: Any = None) -> LayerCall:
    wanted = _sizes(sizes, size)
    own = (*[1] * (len(wanted) - input.ndim), *input.shape)
    shape = [have if want == -1 else want for have, want in zip(own, wanted, strict=True)]
    return BroadcastCall(None, input, None, shape)


def expand_as(is_weight: IsWeight, input: Tensor, other: Tensor) -> LayerCall:
    return BroadcastCall(None, input, None, other.shape)


def repeat(
    is_weight: IsWeight, input: Tensor, *counts: Any, repeats: Any = None
) -> LayerCall | None:
    wanted = _sizes(counts, repeats)
    own = (*[1] * (len(wanted) - input.ndim), *input.shape)
    if any(1 not in pair for pair in zip(own, wanted, strict=True)):
        return None
    return BroadcastCall(None, input, None, [a * b for a, b in zip(own, wanted, strict=True)])


def _sizes(positional: Sequence[Any], named: Any) -> list[int]:
    if named is None:
        named = positional[0] if isinstance(positional[0], Sequence) else positional
    return list(map(int, named))
