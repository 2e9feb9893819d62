"""Tensors in, tensors out. Each function runs on the active back end; `reference` defines it."""

from collections.abc import Sequence

from torch import Tensor

from gengap_fast.kernels.dispatch import run
from gengap_fast.kernels.operands import Factor

__all__ = [
    "Factor",
    "dense_gram",
    "example_gradients",
    "factored_gram",
    "layer_moments",
    "pair_scores",
    "sign_scores",
    "sketch_gradients",
    "squared_gradients",
]


def layer_moments(
    a: Sequence[Tensor],
    b: Sequence[Tensor] | None = None,
    scales: Sequence[tuple[float, float]] | None = None,
) -> Tensor:
    by_dtype = {tensor.dtype: tensor for tensor in (*a, *(b or ()))}
    moments: Tensor = run("layer_moments", by_dtype.values(), a, b, scales)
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
    factors = left_a, left_s, right_a, right_s
    run("factored_gram", [left_a.values], out, *factors, bias=bias, upper=upper)


def example_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    run("example_gradients", [out], out, a, s)


def squared_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    run("squared_gradients", [a.values], out, a, s)


def dense_gram(
    out: Tensor, left: Tensor, right: Tensor, *, column_axes: int = 1, upper: bool = False
) -> None:
    run("dense_gram", [left], out, left, right, column_axes=column_axes, upper=upper)


def pair_scores(
    out: Tensor, left_a: Tensor, left_s: Tensor, right_a: Tensor, right_s: Tensor, weights: Tensor
) -> None:
    run("pair_scores", [weights], out, left_a, left_s, right_a, right_s, weights)


def sketch_gradients(out: Tensor, a: Factor, s: Factor, scales: Tensor, first: int) -> None:
    run("sketch_gradients", [out], out, a, s, scales, first)


def sign_scores(out: Tensor, codes: Tensor, levels: Tensor) -> None:
    run("sign_scores", [out], out, codes, levels)
