"""What a group of gradients gives with no pairs: sums, squares, and products with one vector."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients, Lookup, add_rows
from gengap_fast.kernels import Factor

# Where there is no cheaper way, own products are the diagonals of tiles this small.
_TOGETHER_ON_A_CPU, _TOGETHER_ON_A_GPU = 16, 128
_LARGEST_BLOCK = 64 << 20


def add_sums(sums: Mapping[str, Tensor], gradients: Gradients) -> None:
    """sums[name] += Σ_i g_i. They are flat, in each parameter's own order."""
    for name, term in gradients.outer.items():
        # With the examples as one more axis of positions, one product sums over them.
        a, s = (
            Factor(f.values.transpose(0, 1), f.position_axes + 1, f.feature_axes)
            for f in (term.a, term.s)
        )
        total = term.inputs.new_empty(term.shape)
        kernels.example_gradients(total.mT, a, s)
        sums[name].add_((total.mT if term.transposed else total).flatten())
        if term.bias:
            sums[term.bias].add_(term.bias_gradients().sum(0, dtype=torch.float64).flatten())
    for name, lookup in gradients.lookups.items():
        as_one = Lookup(
            lookup.indices.reshape(1, -1), lookup.gradients.flatten(0, 1)[None], lookup.rows
        )
        used, totals = as_one.by_row()
        sums[name].view(lookup.matrix_shape)[used] += totals
    for name, rows in gradients.dense.items():
        sums[name].add_(rows.sum(0, dtype=torch.float64))


def add_squares(sums: Mapping[str, Tensor], gradients: Gradients, scratch_bytes: int) -> None:
    """sums[name] += Σ_i g_i², elementwise. Each parameter must have one term, with no bias."""
    for name, term in gradients.outer.items():
        if term.positions == 1:
            a, s = (_by_group(factor, gradients.count).square() for factor in (term.a, term.s))
            sums[name].add_(s.mT @ a)
            continue
        for part in _parts(term, math.prod(term.shape), scratch_bytes):
            sums[name].add_(part.weight_gradients().square_().sum(0))
    for name, lookup in gradients.lookups.items():
        used, totals = lookup.by_row()
        add_rows(sums[name].view(lookup.matrix_shape), used, totals.square_().to(sums[name].dtype))
    for name, rows in gradients.dense.items():
        sums[name].view(-1).add_(rows.square().sum(0))


def products_with(gradients: Gradients, vector: Mapping[str, Tensor], scratch_bytes: int) -> Tensor:
    """Each g_i · vector, in float64. The vector's parts are flat, and absent ones are zero."""
    parts = []
    for name, term in gradients.outer.items():
        if name in vector:
            groups, q, p = term.shape
            matrix = vector[name]
            matrix = matrix.view(groups, p, q) if term.transposed else matrix.view(groups, q, p).mT
            by_part = []
            for part in _parts(term, groups * term.positions * (p + 2 * q), scratch_bytes):
                count = len(part.inputs)
                products = (_by_group(part.a, count) @ matrix).mul_(_by_group(part.s, count))
                by_part.append(_sums(products.unflatten(1, (count, -1)).transpose(0, 1)))
            parts.append(torch.cat(by_part))
        if term.bias and term.bias in vector:
            parts.append(_sums(term.bias_gradients().flatten(1) * vector[term.bias]))
    for name, lookup in gradients.lookups.items():
        if name in vector:
            rows = vector[name].view(lookup.matrix_shape)[lookup.indices]
            parts.append(_sums(rows.mul_(lookup.gradients)))
    parts += [
        _sums(rows * vector[name]) for name, rows in gradients.dense.items() if name in vector
    ]
    return sum(parts, _zeros(gradients))


def own_products(gradients: Gradients, weights: Mapping[str, Tensor], scratch_bytes: int) -> Tensor:
    """Each g_i · D · g_i, in float64. `weights` holds D, as for `Products`."""
    totals: Tensor = _zeros(gradients)
    rest = Gradients(gradients.count, lookups=gradients.lookups)
    for name, rows in gradients.dense.items():
        weighted = rows * weights[name].flatten() if name in weights else rows
        totals += _sums(weighted * rows)
    for name, term in gradients.outer.items():
        if term.positions > 1 or name in gradients.lookups:
            rest.outer[name] = term
            continue
        a, s = (_by_group(factor, gradients.count) for factor in (term.a, term.s))
        if name in weights:
            totals += _sums((s.square() @ weights[name]).mul_(a).mul_(a).transpose(0, 1))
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


def _by_group(factor: Factor, count: int) -> Tensor:
    """`[groups, examples × positions, features]`."""
    return torch.unflatten(factor.matrices(), 0, (count, -1)).transpose(0, 1).flatten(1, 2)


def _parts(term: FactoredGradient, elements: int, scratch_bytes: int) -> Iterator[FactoredGradient]:
    """Runs of examples, each of which needs `elements` of scratch."""
    step = max(1, min(scratch_bytes, _LARGEST_BLOCK) // (elements * term.inputs.element_size()))
    return (term.part(slice(first, first + step)) for first in range(0, len(term.inputs), step))


def _sums(values: Tensor) -> Tensor:
    """Under each index of the first axis. torch's own sum is pairwise, so it does not drift."""
    return values.sum(tuple(range(1, values.ndim))).double()


def _zeros(gradients: Gradients) -> Tensor:
    tensors = gradients.tensors()
    device = tensors[0][1].device if tensors else None
    return torch.zeros(gradients.count, dtype=torch.float64, device=device)
