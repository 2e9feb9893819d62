"""Finds which example owns each row of a layer, by experiment and never from shapes.

A second backward pass weights each example's scalar by its own ±2^k. That is exact in floating
point, so a row that belongs to one example comes back as that multiple of the first pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.tensors import row_peaks


class Layout(NamedTuple):
    """The rows are `[outer, examples, inner]`. Batch-first has outer 1, time-first has inner 1."""

    outer: int
    inner: int

    def by_example(self, rows: Tensor) -> Tensor:
        """`[examples, outer · inner, *one row]`."""
        return torch.unflatten(rows, 0, (self.outer, -1, self.inner)).transpose(0, 1).flatten(1, 2)


class Finding(NamedTuple):
    layout: Layout | None  # None if rows are shared, or lie in no regular order
    certain: bool  # False if rows with no gradient leave it open for other data


def find_layouts(
    count: int, gradients: Sequence[Tensor], backward: Callable[[Tensor], Sequence[Tensor]]
) -> list[Finding]:
    """`gradients` are by row, for weights of 1. `backward` gives them for other weights."""
    candidates = [_possible_layouts(len(rows), count) for rows in gradients]
    peaks = [row_peaks(rows) for rows in gradients]
    narrow = any(rows.dtype == torch.float16 for rows in gradients)
    for weights in _distinguishing_weights(count, 4 if narrow else 32):
        for index, weighted in enumerate(backward(weights)):
            candidates[index] = [
                layout
                for layout in candidates[index]
                if _explains(layout, gradients[index], peaks[index], weighted, weights)
            ]
    return [
        Finding(next(iter(layouts), None), len(layouts) == 1 and bool(peak.max() > _floor(peak)))
        for layouts, peak in zip(candidates, peaks, strict=True)
    ]


def _possible_layouts(rows: int, count: int) -> list[Layout]:
    share, remainder = divmod(rows, count)
    outers = [] if remainder else [outer for outer in range(1, share + 1) if share % outer == 0]
    return [Layout(outer, share // outer) for outer in outers]


def _distinguishing_weights(count: int, exponents: int) -> Iterator[Tensor]:
    """Weights for as many passes as it takes for any two examples to differ in one of them."""
    digits, base = torch.arange(count, device="cpu"), 2 * exponents
    while digits[-1] > 0:
        digit = digits % base
        yield (1 - 2 * (digit % 2)) * 2 ** (digit // 2)
        digits = digits // base


def _floor(values: Tensor) -> float:
    """Below this, underflow breaks the scaling. Float64 models may compute partly in float32."""
    return 4e-6 if values.dtype == torch.float16 else 1e-30


def _explains(
    layout: Layout, plain: Tensor, peak: Tensor, weighted: Tensor, weights: Tensor
) -> bool:
    by_row = weights.to(plain).repeat_interleave(layout.inner).repeat(layout.outer)
    errors = row_peaks(
        torch.addcdiv(plain, weighted, by_row.view(-1, *[1] * (plain.ndim - 1)), value=-1)
    )
    # Not zero, as a GPU's backward pass may sum in any order.
    tolerance = max(1e-4, 8 * torch.finfo(plain.dtype).eps)
    # NaN passes here, to be reported with its example.
    return not (errors > tolerance * peak + _floor(plain)).any()
