"""Inner products of embeddings' gradients, which are never formed at the table's full size."""

from collections.abc import Callable

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.cancellation import cancels
from gengap_fast.gradients.algebra.terms import FactoredGradient, Lookup


def add_lookups(
    out: Tensor, x: Lookup, y: Lookup, weights: Tensor | None, upper: bool, block_bytes: int
) -> None:
    """By the table's rows that both sides use, or by pairs of positions, whichever are fewer."""
    used = x.indices.unique()
    used = used[torch.isin(used, y.indices)]
    is_cheaper = weights is None and len(used) > x.indices.shape[1] * y.indices.shape[1]
    if is_cheaper and not any(cancels(side, block_bytes) for side in (x, y)[upper:]):
        _add_by_position(
            out, x, y.gradients, lambda part: part[..., None, None] == y.indices, block_bytes
        )
        return
    sides = [x] if upper and weights is None else [x, y]
    row_bytes = sum(side.gradients[:, 0].nbytes for side in sides)
    for rows in used.split(max(1, block_bytes // row_bytes)) if len(used) else ():
        blocks = [side.rows_of(rows) for side in sides]
        if weights is not None:
            blocks[1].mul_(weights.view(x.matrix_shape)[rows].flatten())
        kernels.dense_gram(out, blocks[0], blocks[-1], upper=upper)


def add_lookup_and_outer(out: Tensor, x: Lookup, y: FactoredGradient, block_bytes: int) -> None:
    """The cross terms of an embedding and a head that share their weight."""
    by_row, by_column = (y.inputs, y.gradients) if y.transposed else (y.gradients, y.inputs)
    coefficients = by_row[:, 0].mT
    _add_by_position(
        out,
        x,
        by_column[:, 0].mT,
        lambda part: coefficients.index_select(2, part.flatten()).permute(2, 0, 1),
        block_bytes,
    )


def _add_by_position(
    out: Tensor,
    x: Lookup,
    vectors: Tensor,
    coefficients: Callable[[Tensor], Tensor],
    block_bytes: int,
) -> None:
    """out[i, j] += Σ_t Σ_u (s_it · vectors_ju) · coefficients(index_it)_ju."""
    count, positions, _ = vectors.shape
    columns = vectors.flatten(0, 1).T
    pair_bytes = 2 * x.indices.shape[1] * positions * count * vectors.element_size()
    step = max(1, block_bytes // pair_bytes)
    for first in range(0, len(out), step):
        part = slice(first, first + step)
        products = x.gradients[part] @ columns
        products *= coefficients(x.indices[part]).reshape(products.shape)
        out[part] += products.sum(1).view(-1, count, positions).sum(2, dtype=torch.float64)
