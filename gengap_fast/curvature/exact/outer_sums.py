"""Σ ggᵀ over a batch's examples and over several gradients of each, as one dense matrix.

A linear layer's gradient on one row is s·aᵀ, and only s differs between an example's gradients. So
those are summed first, and the large product runs over the examples alone.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.matrices import product
from gengap_fast.gradients.algebra.terms import Gradients

# With fewer gradients of an example, the saving does not pay for both triangles of a block.
_FEWEST, _STRIPS = 3, 4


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
        layers = {k: term for k, term in first.outer.items() if _is_one_row(first, k)}
        # The rest is formed in float64, and then stacked.
        formed = len(matrix) - sum(math.prod(term.shape) for term in layers.values())
        most = scratch_bytes // (first.count * (3 * first.example_bytes + 16 * formed) + 1)
        group = [first, *itertools.islice(components, max(0, most - 1) if layers else 0)]
        if len(group) >= _FEWEST:
            for x, y in itertools.combinations_with_replacement(_parts(group, places), 2):
                _add_block(matrix, x, y, scratch_bytes)
            continue
        for gradients in group:
            columns = _formed(gradients, places).T
            kernels.dense_gram(matrix, columns, columns, upper=True)


def _is_one_row(gradients: Gradients, name: str) -> bool:
    term = None if name in gradients.lookups else gradients.outer.get(name)
    return term is not None and term.is_linear and term.positions == 1


def _parts(group: Sequence[Gradients], places: Mapping[str, Tensor]) -> list[_Part]:
    """The layers with one row, and all the rest as one part."""
    parts, rest = [], dict(places)
    for name, term in group[0].outer.items():
        terms = [one.outer[name] for one in group if _is_one_row(one, name)]
        # Routed layers may not have the same inputs in each gradient.
        if sum(t.matches(term) and t.inputs.equal(term.inputs) for t in terms) == len(group):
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
    """Adds the products of two parts to both triangles, for a strip of x's outputs at a time."""
    (q, p), (r, u) = x.places.shape, y.places.shape
    step = max(1, min(scratch_bytes // (32 * r * p * u), -(-q // _STRIPS) if x is y else q))
    for first in range(0, q, step):
        # With itself, a part is symmetric.
        ours, theirs = slice(first, first + step), slice(first if x is y else 0, None)
        left, right = x.s[..., ours], y.s[..., theirs]
        block = matrix.new_zeros(left.shape[2], right.shape[2], p * u)
        if p * u == 1:
            kernels.dense_gram(block[..., 0], left.flatten(0, 1).T, right.flatten(0, 1).T)
        else:
            most = max(1, scratch_bytes // (8 * (block.shape[:2].numel() + p * u)))
            for s, t, a, b in zip(*(v.split(most) for v in (left, right, x.a, y.a)), strict=True):
                sides = product(s.mT, t), a[..., None] * b[:, None]
                kernels.dense_gram(block.flatten(0, 1), *(side.flatten(1).T for side in sides))
        rows, columns = x.places[ours].flatten(), y.places[theirs].flatten()
        block = block.unflatten(2, (p, u)).transpose(1, 2).reshape(len(rows), -1)
        matrix[rows[:, None], columns] += block
        beyond = slice(len(rows) if x is y else 0, None)
        matrix[columns[beyond, None], rows] += block[:, beyond].T


def _formed(gradients: Gradients, places: Mapping[str, Tensor]) -> Tensor:
    zero = next(iter(places.values())).new_zeros((), dtype=torch.float64)
    found = ((gradients.formed(name), len(own)) for name, own in places.items())
    return torch.cat(
        [zero.expand(gradients.count, size) if x is None else x.double() for x, size in found], 1
    )
