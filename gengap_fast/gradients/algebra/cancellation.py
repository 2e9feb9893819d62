"""Notices gradients that are small differences of large terms, as a siamese pair's are.

A product by pairs of positions squares that cancellation, and a formed gradient does not. Both
norms are estimated from a few random directions on each side, which costs little.
"""

from torch import Tensor

from gengap_fast.common.tensors import random_directions
from gengap_fast.gradients.algebra.terms import FactoredGradient, Lookup

_DIRECTIONS = 8
# Σ_t ‖term_t‖² over ‖Σ_t term_t‖², which is what the product's rounding is multiplied by.
_MOST_MAGNIFICATION = 100


def cancels(term: FactoredGradient | Lookup, block_bytes: int) -> bool:
    """Whether any example's terms cancel so much that a factored product would be inaccurate."""

    def directions(size: int, seed: int) -> Tensor:
        return random_directions(size, _DIRECTIONS, term.gradients, seed)

    if isinstance(term, Lookup):
        rows, width = term.matrix_shape
        return _cancels(directions(rows, 0)[term.indices], term.gradients @ directions(width, 1))
    if term.positions == 1:
        return False
    groups, q, p = term.shape
    left, right = directions(p + 1, 0), directions(q, 1)
    step = max(1, block_bytes // (groups * term.positions * (p + q) * left.element_size()))
    parts = (term.part(slice(first, first + step)) for first in range(0, len(term.inputs), step))
    ones = left[p] if term.bias else 0
    return any(
        _cancels(part.a.matrices() @ left[:p] + ones, part.s.matrices() @ right) for part in parts
    )


def _cancels(left: Tensor, right: Tensor) -> bool:
    """Tests for cancellation on projected factors, each `[n, positions, directions]`."""
    left, right = left.double(), right.double()
    apart = (left.square().sum(2) * right.square().sum(2)).sum(1)
    return bool((apart > _MOST_MAGNIFICATION * (left.mT @ right).square().sum((1, 2))).any())
