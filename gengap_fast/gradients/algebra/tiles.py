"""Computes a tile of inner products between two lists of gradients, one entry per component."""

import itertools

import torch
from torch import Tensor

from gengap_fast.common.progress import Advance
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients


def summed_products(
    device: torch.device,
    products: Products,
    left: list[Gradients],
    right: list[Gradients],
    advance: Advance,
) -> Tensor:
    """The `[rows, columns]` inner products, summed over matching components."""
    values = torch.zeros(left[0].count, right[0].count, dtype=torch.float64, device=device)
    for x, y in zip(left, right, strict=True):
        products.add(values, x, y, lambda share: advance(share / len(left)))
    return _mirrored(values) if left[0] is right[0] else values


def crossed_products(
    device: torch.device,
    products: Products,
    left: list[Gradients],
    right: list[Gradients],
    advance: Advance,
) -> Tensor:
    """The `[rows, columns, width, width]` inner products for every pair of components."""
    width = len(left)
    shape = left[0].count, right[0].count, width, width
    values = torch.empty(shape, dtype=torch.float64, device=device)
    for c, d in itertools.product(range(width), repeat=2):
        if left is right and d < c:
            values[:, :, c, d] = values[:, :, d, c].T
        else:
            values[:, :, c, d] = summed_products(
                device, products, [left[c]], [right[d]], lambda share: None
            )
        advance(1 / width**2)
    return values


def _mirrored(values: Tensor, step: int = 256) -> Tensor:
    """Copies the upper triangle onto the lower, in strips that stay in the cache."""
    for first in range(0, len(values), step):
        strip, rest = slice(first, first + step), slice(first + step, None)
        corner = values[strip, strip]
        corner.copy_(corner.triu() + corner.triu(1).T)
        values[rest, strip] = values[strip, rest].T
    return values
