"""How far an operation between two layers can stretch a vector. Running it cannot show that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gengap_fast.networks.layers import FunctionCall, is_idle_dropout

_NEVER_STRETCH = frozenset(
    """
    relu abs neg clamp clamp_min clip threshold amax amin view view_as reshape reshape_as flatten
    unflatten squeeze unsqueeze permute transpose t T mT movedim contiguous clone to float double
    type_as flip roll pixel_shuffle pixel_unshuffle
    """.split()  # noqa: SIM905
)
# Linear, with no entries of opposite sign.
_AVERAGING = frozenset(
    """
    mean sum pad getitem narrow repeat expand avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d
    """.split()  # noqa: SIM905
)


class Growth(NamedTuple):
    """‖σ(x)‖ ≤ gain · ‖x‖^degree. Within a norm of c, its slope is degree · gain · c^(degree−1)."""

    gain: float = 1.0
    degree: int = 1

    def then(self, other: "Growth") -> "Growth":
        return Growth(other.gain * self.gain**other.degree, self.degree * other.degree)


def growth_of(call: FunctionCall, operands: Sequence[Tensor], result: Tensor) -> Growth | None:
    """The `Growth` of a call, or None if unknown.

    `operands` are the arguments that come from the previous layer's output.
    """
    name, inputs = call.name, operands[0]
    if name == "mul" and len(operands) == 2 and operands[1] is inputs:
        return Growth(degree=2)
    if len(operands) > 1 or (call.argument(0, "input") is not inputs and name != "mul"):
        return None
    if name in _NEVER_STRETCH or is_idle_dropout(call):
        return Growth()
    if name == "square":
        return Growth(degree=2)
    if name in ("pow", "ipow"):
        exponent = float(call.argument(1, "exponent"))
        return Growth(degree=int(exponent)) if exponent >= 1 and exponent.is_integer() else None
    if name == "leaky_relu":
        return Growth(max(1.0, abs(call.argument(1, "negative_slope", 0.01))))
    if name in ("max", "min") and isinstance(call.argument(1, "dim"), int):
        return Growth()
    if name.startswith("max_pool"):
        return Growth(math.sqrt(_most_windows(call, int(name[8]))))
    if name.startswith("adaptive_max_pool"):
        sizes = zip(inputs.shape, result.shape, strict=True)
        overlaps = (1 if old % new == 0 else math.ceil(new / old) + 1 for old, new in sizes)
        return Growth(math.sqrt(math.prod(overlaps)))
    if name in _AVERAGING or (name in ("mul", "div") and result.shape == inputs.shape):
        return Growth(max(1.0, _schur_bound(call, inputs)))
    return None


def _most_windows(call: FunctionCall, axes: int) -> int:
    """How many of a pooling's windows one element can lie in."""

    def by_axis(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (axes // len(values))

    sizes = by_axis(call.argument(1, "kernel_size"))
    strides = by_axis(call.argument(2, "stride") or sizes)
    dilations = by_axis(call.argument(4, "dilation", 1))
    return math.prod(
        min(size, math.ceil((dilation * (size - 1) + 1) / stride))
        for size, stride, dilation in zip(sizes, strides, dilations, strict=True)
    )


def _schur_bound(call: FunctionCall, inputs: Tensor) -> float:
    """A matrix's norm is at most the geometric mean of its largest row sum and column sum."""
    ones = torch.ones_like(inputs, requires_grad=True)
    args = (ones.clone() if value is inputs else value for value in call.args)
    kwargs = {key: ones.clone() if value is inputs else value for key, value in call.kwargs.items()}
    rows = call.function(*args, **kwargs)
    (columns,) = torch.autograd.grad(rows.sum(), ones)
    return math.sqrt(float(rows.detach().abs().max() * columns.abs().max()))
