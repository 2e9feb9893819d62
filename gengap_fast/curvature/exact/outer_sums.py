"""Σ ggᵀ over a batch's examples and over several gradients of each, as one dense matrix.

A linear layer's gradient on one row is s·aᵀ, and only s differs between an example's gradients. So
those are summed first, and the large product runs over the examples alone.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.matrices import product
from gengap_fast.gradients.algebra.terms import Gradients

# With fewer gradients of an example, the saving does not pay for both triangles of a block.
_FEWEST = 3


class _Part(NamedTuple):
    """Some parameters' gradients, each s·aᵀ, in float64."""

    places: Tensor  # [q, p]: their rows in the matrix
    s: Tensor  # [n, gradients, q]
    a: Tensor  # [n, p]


def add_outer_sums(
    matrix: Tensor,
    components: Iterator[Gradients],
    parameters: Mapping[str, Tensor],
    scratch_bytes: int,
) -> None:
    """Adds to the upper triangle of `matrix`."""
    sizes = [parameter.numel() for parameter in parameters.values()]
    rows = torch.arange(len(matrix), device=matrix.device).split(sizes)
    places = dict(zip(parameters, rows, strict=True))
    for first in components:
        most = scratch_bytes // max(1, 3 * first.count * first.example_bytes)
        group = [first, *itertools.islice(components, max(0, most - 1))]
        parts = _parts(group, places) if len(group) >= _FEWEST else []
        if any(part.a.shape[1] > 1 for part in parts):
            for x, y in itertools.combinations_with_replacement(parts, 2):
                _add_block(matrix, x, y, scratch_bytes)
            continue
        for gradients in group:
            columns = _formed(gradients, places).T
            kernels.dense_gram(matrix, columns, columns, upper=True)


def _parts(group: Sequence[Gradients], places: Mapping[str, Tensor]) -> list[_Part]:
    """The layers with one row, and all the rest as one part."""
    parts, rest = [], dict(places)
    for name, term in group[0].outer.items():
        terms = [one.outer[name] for one in group if name in one.outer and name not in one.lookups]
        if len(terms) < len(group) or not term.is_linear:
            continue
        # Tied or routed layers may not have the same inputs in each gradient.
        if all(t.positions == 1 and t.matches(term) and t.inputs.equal(term.inputs) for t in terms):
            own, a = term.as_matrices(rest.pop(name))[0], term.inputs[:, 0, :, 0].double()
            if term.bias:
                own = torch.cat([own, rest.pop(term.bias)[:, None]], 1)
                a = torch.cat([a, a.new_ones(len(a), 1)], 1)
            s = torch.stack([t.gradients[:, 0, :, 0] for t in terms], 1)
            parts.append(_Part(own, s.double(), a))
    if rest:
        s = torch.stack([_formed(gradients, rest) for gradients in group], 1)
        parts.append(_Part(torch.cat([*rest.values()])[:, None], s, s.new_ones(len(s), 1)))
    return parts


def _add_block(matrix: Tensor, x: _Part, y: _Part, scratch_bytes: int) -> None:
    (q, p), (r, u) = x.places.shape, y.places.shape
    block = matrix.new_zeros(q, r, p * u)
    if p * u == 1:
        kernels.dense_gram(block[..., 0], x.s.flatten(0, 1).T, y.s.flatten(0, 1).T)
    else:
        # With itself, a part's products are symmetric in the two outputs.
        i, j = torch.triu_indices(q, r, 0 if x is y else -q, device=matrix.device)
        sums, step = block[i, j], max(1, scratch_bytes // (8 * (2 * q * r + p * u)))
        for sides in zip(*(side.split(step) for side in (x.s, y.s, x.a, y.a)), strict=True):
            slopes = product(sides[0].mT, sides[1]).flatten(1).index_select(1, i * r + j)
            inputs = sides[2][..., None] * sides[3][:, None]
            kernels.dense_gram(sums, slopes.T, inputs.flatten(1).T)
        block[i, j] = sums
        if x is y:
            block[j, i] = sums
    block = block.view(q, r, p, u).transpose(1, 2).reshape(q * p, r * u)
    rows, columns = x.places.flatten(), y.places.flatten()
    matrix[rows[:, None], columns] += block
    if x is not y:
        matrix[columns[:, None], rows] += block.T


def _formed(gradients: Gradients, places: Mapping[str, Tensor]) -> Tensor:
    zero = next(iter(places.values())).new_zeros((), dtype=torch.float64)
    found = ((gradients.formed(name), len(own)) for name, own in places.items())
    return torch.cat(
        [zero.expand(gradients.count, size) if x is None else x.double() for x, size in found], 1
    )
