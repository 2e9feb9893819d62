"""Tensors in, tensors out. Each function runs on the active back end; `reference` defines it."""

from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from gengap_fast.kernels import reference
from gengap_fast.kernels.dispatch import backend_for
from gengap_fast.kernels.operands import Factor

__all__ = [
    "Factor",
    "dense_gram",
    "example_gradients",
    "factored_gram",
    "layer_moments",
    "pair_scores",
]


def _backend(kernel: str, operand: Tensor) -> ModuleType:
    return backend_for(kernel, operand.device, operand.dtype)


def layer_moments(
    a: Sequence[Tensor],
    b: Sequence[Tensor] | None = None,
    scales: Sequence[tuple[float, float]] | None = None,
) -> Tensor:
    dtypes = {tensor.dtype for tensor in (*a, *(b or ()))}
    backends = {backend_for("layer_moments", a[0].device, dtype) for dtype in dtypes}
    backend = backends.pop() if len(backends) == 1 else reference
    moments: Tensor = backend.layer_moments(a, b, scales)
    return moments


def factored_gram(
    out: Tensor,
    left_a: Factor,
    left_s: Factor,
    right_a: Factor,
    right_s: Factor,
    *,
    bias: bool = False,
    upper: bool = False,
) -> None:
    backend = _backend("factored_gram", left_a.values)
    backend.factored_gram(out, left_a, left_s, right_a, right_s, bias=bias, upper=upper)


def example_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    _backend("example_gradients", out).example_gradients(out, a, s)


def dense_gram(
    out: Tensor, left: Tensor, right: Tensor, *, column_axes: int = 1, upper: bool = False
) -> None:
    _backend("dense_gram", left).dense_gram(out, left, right, column_axes=column_axes, upper=upper)


def pair_scores(
    out: Tensor, left_a: Tensor, left_s: Tensor, right_a: Tensor, right_s: Tensor, weights: Tensor
) -> None:
    _backend("pair_scores", weights).pair_scores(out, left_a, left_s, right_a, right_s, weights)
