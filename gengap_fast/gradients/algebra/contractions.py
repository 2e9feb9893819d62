"""Sums, squares and squared norms of per-example gradients, which need no pairs of examples."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.tensors import norms
from gengap_fast.gradients.algebra.cancellation import cancels
from gengap_fast.gradients.algebra.matrices import product
from gengap_fast.gradients.algebra.products import STORE_COST, Products
from gengap_fast.gradients.algebra.terms import (
    FactoredGradient,
    Gradients,
    Lookup,
    add_rows,
    are_one_matrix,
)

# With no cheaper way, squared norms are read off the diagonals of tiles of this many examples.
_TOGETHER_ON_A_CPU, _TOGETHER_ON_A_GPU = 16, 128
_CACHED_BYTES, _FORMED_BYTES = 1 << 20, 8 << 20


def as_one(gradients: Gradients, scale: float) -> Gradients:
    """`scale` · Σ_i g_i, kept factored by treating the examples as positions of one example."""
    total = Gradients(1)
    for name, term in gradients.outer.items():
        # The first axis of positions counts an example's rows, and no window slides along it.
        inputs, slopes = (
            t.movedim(3, 1).flatten(0, 1).movedim(0, 2)[None] for t in (term.inputs, term.gradients)
        )
        total.outer[name] = replace(term, inputs=inputs, gradients=slopes * scale)
    for name, lookup in gradients.lookups.items():
        slopes = lookup.gradients.flatten(0, 1)[None] * scale
        total.lookups[name] = Lookup(lookup.indices.reshape(1, -1), slopes, lookup.rows)
    for name, rows in gradients.dense.items():
        total.dense[name] = (rows.sum(0, keepdim=True, dtype=torch.float64) * scale).to(rows.dtype)
    return total


def add_sums(sums: Mapping[str, Tensor], gradients: Gradients) -> None:
    """sums[name] += Σ_i g_i. They are flat, in each parameter's own order."""
    total = as_one(gradients, 1)
    for name, term in total.outer.items():
        sums[name].add_(term.formed()[0])
        if term.bias:
            sums[term.bias].add_(term.bias_gradients().flatten())
    for name, lookup in total.lookups.items():
        _, used, totals = lookup.by_example_and_row()
        sums[name].view(lookup.matrix_shape)[used] += totals
    for name, rows in total.dense.items():
        sums[name].add_(rows[0])


def add_moments(
    sums: Mapping[str, Tensor], squares: Mapping[str, Tensor], gradients: Gradients, scratch: int
) -> None:
    """As `add_sums`, and squares[name] += Σ_i ‖g_i‖². A gradient that is formed serves both."""

    def add(name: str, rows: Tensor) -> None:
        sums[name].add_(rows.sum(0))
        squares[name].add_(kernels.layer_moments([rows])[0, 0])

    factored = Gradients(gradients.count)
    for name in gradients.names():
        own = gradients.only([name])
        term, lookup = own.outer.get(name), own.lookups.get(name)
        if name in own.dense:
            add(name, own.dense[name])
            continue
        if term and term.positions > 1 and _is_better_formed(term, lookup, scratch):
            room = min(scratch, _FORMED_BYTES) if term.inputs.is_cpu else scratch
            step = max(1, room // (math.prod(term.shape) * term.inputs.element_size()))
            for first in range(0, own.count, step):
                add(name, own.part(slice(first, first + step)).formed(name))  # type: ignore[arg-type]
            continue
        factored.update(own)
        if lookup:
            squares[name].add_(kernels.layer_moments([lookup.by_example_and_row()[2]])[0, 0])
        if term:
            squares[name].add_(_squares_by_position(term, lookup))
    add_sums(sums, factored)


def _is_better_formed(term: FactoredGradient, lookup: Lookup | None, scratch: int) -> bool:
    _, q, p = term.shape
    if lookup and not are_one_matrix([term], [lookup]):
        return True
    # Pairs of positions need a copy of a convolution's patches.
    pairs = term.positions**2 * (p + q) + STORE_COST * term.positions * p * (len(term.windows) > 1)
    return pairs > STORE_COST * p * q or cancels(term, scratch)


def _squares_by_position(term: FactoredGradient, lookup: Lookup | None) -> Tensor:
    """Σ_i ‖g_i‖² of `term`, and twice its product with the `lookup` that it is tied to."""
    if term.positions == 1:
        a, s = (norms(factor.matrices().flatten(0, -2), 1).double() for factor in (term.a, term.s))
        total = (a * s).square().sum()
    else:
        a, s = (factor.matrices() for factor in (term.a, term.s))
        total = ((a @ a.mT).double() * (s @ s.mT)).sum()
    if lookup:
        by_row, by_column = (side[:, 0] for side in term.by_row_and_column)
        picked = by_row[torch.arange(len(by_row), device=a.device)[:, None], lookup.indices]
        total += 2 * (picked.double() * (lookup.gradients @ by_column)).sum()
    return total


def add_squares(sums: Mapping[str, Tensor], gradients: Gradients) -> None:
    """sums[name] += Σ_i g_i², elementwise, in each parameter's own order. No term has a bias."""
    outers = dict(gradients.outer)
    for name, lookup in gradients.lookups.items():
        examples, used, totals = lookup.by_example_and_row()
        if name in outers:
            outers[name], shared = _parted(outers[name], examples, used)
            totals += shared
        add_rows(sums[name].view(lookup.matrix_shape), used, totals.square_().to(sums[name].dtype))
    for name, term in outers.items():
        total = term.as_matrices(sums[name].view(-1))
        if term.positions == 1:
            a, s = (factor.by_group().square() for factor in (term.a, term.s))
            total += product(s.mT, a)
            continue
        for group, out in enumerate(total):
            part = term.part(groups=slice(group, group + 1))
            # Operands are ordered as in `FactoredGradient.form_into`: patches never come second.
            if len(term.windows) == 1 and not term.transposed:
                kernels.squared_gradients(out, part.s, part.a)
            else:
                kernels.squared_gradients(out.T, part.a, part.s)
    for name, rows in gradients.dense.items():
        sums[name].view(-1).add_(rows.square().sum(0))


def _parted(
    term: FactoredGradient, examples: Tensor, rows: Tensor
) -> tuple[FactoredGradient, Tensor]:
    """Splits off the given (example, weight row) pairs of an output layer's gradient.

    Returns the factored gradient without those rows, and the rows multiplied out.
    """
    by_row, by_column = term.by_row_and_column
    # Each example's rows are a run. With zeros to fill the runs up, one product forms them all.
    places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(examples, examples)
    picked = by_row.new_zeros(len(by_row), int(places.max()) + 1, term.positions)
    picked[examples, places] = by_row[examples, 0, rows]
    rest = by_row.clone()
    rest[examples, 0, rows] = 0
    term = replace(term, inputs=rest) if term.transposed else replace(term, gradients=rest)
    return term, (picked @ by_column[:, 0].mT)[examples, places]


def own_products(gradients: Gradients, weights: Mapping[str, Tensor], scratch_bytes: int) -> Tensor:
    """Each g_i · D · g_i, in float64. `weights` holds D, as for `Products`."""
    totals: Tensor = _zeros(gradients)
    rest = Gradients(gradients.count, lookups=gradients.lookups)
    block_bytes = min(_CACHED_BYTES, scratch_bytes) if totals.is_cpu else scratch_bytes
    for name, rows in gradients.dense.items():
        weighted = rows * weights[name].flatten() if name in weights else rows
        totals += _sums(weighted * rows)
    for name, term in gradients.outer.items():
        is_long, is_tied = term.positions > 1, name in gradients.lookups
        step = block_bytes // weights[name].nbytes if name in weights else 0
        if is_tied or (is_long and not step):
            rest.outer[name] = term
            continue
        if is_long:
            for first in range(0, gradients.count, step):
                rows = term.part(slice(first, first + step)).formed()
                totals[first : first + step] += _sums(rows.square_().mul_(weights[name].flatten()))
            continue
        a, s = term.a.by_group(), term.s.by_group()
        if name in weights:
            diagonal = term.as_matrices(weights[name].flatten())
            totals += _sums(product(s.square(), diagonal).mul_(a).mul_(a).transpose(0, 1))
        else:
            a, s = (torch.linalg.vector_norm(x, dim=2, dtype=torch.float64) ** 2 for x in (a, s))
            totals += ((a + (term.bias is not None)) * s).sum(0)
    together = _TOGETHER_ON_A_CPU if totals.is_cpu else _TOGETHER_ON_A_GPU
    products = Products(scratch_bytes, weights)
    for first in range(0, gradients.count, together) if rest.names() else ():
        part = rest.part(slice(first, first + together))
        tile = totals.new_zeros(part.count, part.count)
        products.add(tile, part, part, lambda share: None)
        totals[first : first + together] += tile.diagonal()
    return totals


def _sums(values: Tensor) -> Tensor:
    """Sums over all axes but the first. torch's sum is pairwise, so it does not drift."""
    return values.sum(tuple(range(1, values.ndim))).double()


def _zeros(gradients: Gradients) -> Tensor:
    tensors = gradients.tensors()
    device = tensors[0][1].device if tensors else None
    return torch.zeros(gradients.count, dtype=torch.float64, device=device)
