"""Inner products of embeddings' gradients, which are never formed at the table's full size."""

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.terms import FactoredGradient, Lookup, add_rows

# Costs, in multiply-adds of the dense kernel, of a product of gathered elements and of a write.
GATHERED_COST, _SCATTERED_COST = 200, 100


def add_lookups(
    out: Tensor, x: Lookup, y: Lookup, weights: Tensor | None, upper: bool, block_bytes: int
) -> None:
    """Adds the inner products of two groups of embedding gradients to `out`.

    Only positions with equal indices contribute. A table row that many examples use is formed for
    all of them.
    """
    (left, left_order), (right, right_order) = (
        side.indices.flatten().sort(stable=True) for side in (x, y)
    )
    firsts = torch.searchsorted(right, left)
    partners = torch.searchsorted(right, left, right=True) - firsts
    alike = torch.searchsorted(left, left, right=True) - torch.searchsorted(left, left)
    is_common = GATHERED_COST * alike * partners > out.numel() + _SCATTERED_COST * sum(out.shape)
    _add_rows_formed(out, x, y, left[is_common].unique(), weights, upper, block_bytes)

    ends = partners.masked_fill_(is_common, 0).cumsum(0)
    count, step = int(ends[-1]), max(1, block_bytes // (32 * x.matrix_shape[1] + 64))
    sums = out.new_zeros(out.numel() if count else 0)
    for first in range(0, count, step):
        pairs = torch.arange(first, min(first + step, count), device=out.device)
        own = torch.searchsorted(ends, pairs, right=True)
        i, t = _places(left_order[own], x)
        j, u = _places(right_order[firsts[own] + ends[own] - 1 - pairs], y)
        # In float64, as the positions of one example may cancel.
        products = x.gradients[i, t].double().mul_(y.gradients[j, u])
        if weights is not None:
            products *= weights.view(x.matrix_shape)[left[own]]
        add_rows(sums, i * out.shape[1] + j, products.sum(1))
    if count:
        out += sums.view(out.shape)


def _places(cells: Tensor, lookup: Lookup) -> tuple[Tensor, Tensor]:
    """Converts flat offsets into `lookup.indices` to (examples, positions)."""
    return cells // lookup.indices.shape[1], cells % lookup.indices.shape[1]


def _add_rows_formed(
    out: Tensor,
    x: Lookup,
    y: Lookup,
    used: Tensor,
    weights: Tensor | None,
    upper: bool,
    block_bytes: int,
) -> None:
    sides = [x] if upper and weights is None else [x, y]
    row_bytes = sum(side.gradients[:, 0].nbytes for side in sides)
    for rows in used.split(max(1, block_bytes // row_bytes)) if len(used) else ():
        blocks = [side.rows_of(rows) for side in sides]
        if weights is not None:
            blocks[1].mul_(weights.view(x.matrix_shape)[rows].flatten())
        kernels.dense_gram(out, blocks[0], blocks[-1], upper=upper)


def weighted(x: Lookup, weights: Tensor | None) -> Lookup:
    """`x` multiplied elementwise by `weights`, which has one value per table element."""
    if weights is None:
        return x
    return Lookup(x.indices, x.gradients * weights.view(x.matrix_shape)[x.indices], x.rows)


def add_lookup_and_dense(out: Tensor, x: Lookup, y: Tensor, block_bytes: int) -> None:
    """Adds the products of `x` with formed gradients `[m, elements]`, reading only used rows."""
    tables = torch.unflatten(y, 1, x.matrix_shape)
    step = max(1, block_bytes // (len(y) * x.gradients[0].nbytes))
    for first in range(0, len(out), step):
        part = slice(first, first + step)
        products = tables[:, x.indices[part]].mul_(x.gradients[part])
        out[part] += products.sum(3).sum(2, dtype=torch.float64).T


def add_lookup_and_outer(out: Tensor, x: Lookup, y: FactoredGradient, block_bytes: int) -> None:
    """The cross terms of an embedding and a head that share their weight."""
    by_row, by_column = y.by_row_and_column
    # out[i, j] += Σ_t Σ_u (s_it · vectors_ju) · coefficients_ju[index_it]
    coefficients, vectors = by_row[:, 0].mT, by_column[:, 0].mT
    count, positions, _ = vectors.shape
    columns = vectors.flatten(0, 1).T
    pair_bytes = 2 * x.indices.shape[1] * positions * count * vectors.element_size()
    step = max(1, block_bytes // pair_bytes)
    for first in range(0, len(out), step):
        part = slice(first, first + step)
        products = x.gradients[part] @ columns
        chosen = coefficients.index_select(2, x.indices[part].flatten())
        products *= chosen.permute(2, 0, 1).reshape(products.shape)
        out[part] += products.sum(1).view(-1, count, positions).sum(2, dtype=torch.float64)
