"""A layer's block of a Kronecker-factored curvature, and gradients expressed in its bases."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients


@dataclass(frozen=True)
class Block:
    """A weight with its bias, and the bases Q_A and Q_S in which its curvature is diagonal."""

    weight: str
    bias: str | None
    shape: tuple[int, int, int]  # groups, q, p
    transposed: bool  # whether the weight is stored as p × q
    a_basis: Tensor | None  # [groups, p with the bias, rank]
    s_basis: Tensor | None  # [groups, q, q]

    @property
    def width(self) -> int:
        return self.shape[2] + (self.bias is not None)

    @property
    def rotated_shape(self) -> tuple[int, int, int]:
        return *self.shape[:2], self.width if self.a_basis is None else self.a_basis.shape[2]

    def rotate(self, source: Gradients, into: Gradients, outside_weight: float | None) -> None:
        """Puts Q_Sᵀ·G·Q_A into `into`, factored if that is smaller.

        With `outside_weight`, the part of G outside a thin basis goes in too, scaled so that its
        products carry that weight.
        """
        term = source.outer.get(self.weight)
        own = self.shape, self.bias, self.transposed
        if term and (
            self.weight in source.lookups or (term.shape, term.bias, term.transposed) != own
        ):
            term = None
        _, q, rank = self.rotated_shape
        outside_name = f"{self.weight} outside its basis"

        if term is not None and (term.positions == 1 or term.positions * (q + rank) < q * rank):
            # [n, groups, positions, features]
            a, s = (f.matrices().unflatten(0, (source.count, -1)) for f in (term.a, term.s))
            a = F.pad(a, (0, 1), value=1.0) if self.bias else a
            inside = _times(a, self.a_basis)
            into.outer[self.weight] = FactoredGradient(inside.mT, _times(s, self.s_basis).mT)
            if outside_weight is not None:
                outside = self._outside(a, inside).mul_(math.sqrt(outside_weight))
                into.outer[outside_name] = FactoredGradient(outside.mT, s.mT)
        elif (matrices := self._matrices(source, term)) is not None:
            inside = _times(matrices, self.a_basis)
            rotated = inside if self.s_basis is None else self.s_basis.mT @ inside
            into.dense[self.weight] = rotated.flatten(1)
            if outside_weight is not None:
                outside = self._outside(matrices, inside).mul_(math.sqrt(outside_weight))
                into.dense[outside_name] = outside.flatten(1)

    def _outside(self, values: Tensor, inside: Tensor) -> Tensor:
        assert self.a_basis is not None
        return values - _times(inside, self.a_basis.mT)

    def _matrices(self, source: Gradients, term: FactoredGradient | None) -> Tensor | None:
        """G with the bias's gradient as its last column, `[n, groups, q, width]`."""
        groups, q, p = self.shape
        if term is not None:
            matrices = term.inputs.new_empty(source.count, groups, q, self.width)
            kernels.example_gradients(matrices[..., :p].mT, term.a, term.s)
            if self.bias:
                matrices[..., p] = term.bias_gradients()
            return matrices
        weight, bias = source.formed(self.weight), source.formed(self.bias) if self.bias else None
        present = weight if weight is not None else bias
        if present is None:
            return None
        matrices = present.new_zeros(source.count, groups, q, self.width)
        if weight is not None:
            matrices[..., :p] = (
                weight.view(-1, groups, p, q).mT
                if self.transposed
                else weight.view(-1, groups, q, p)
            )
        if bias is not None:
            matrices[..., p] = bias.view(-1, groups, q)
        return matrices


def _times(values: Tensor, basis: Tensor | None) -> Tensor:
    """`[n, groups, rows, i]` times each group's `[i, j]`, as one large product for each group."""
    if basis is None:
        return values
    count, groups, rows, _ = values.shape
    product = values.transpose(0, 1).flatten(1, 2) @ basis
    return product.view(groups, count, rows, -1).transpose(0, 1)
