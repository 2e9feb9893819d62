"""A layer's block of a Kronecker-factored curvature, and gradients expressed in its bases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.curvature.kronecker.bases import Basis
from gengap_fast.gradients.algebra.contractions import add_squares
from gengap_fast.gradients.algebra.matrices import product
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients
from gengap_fast.storage.records import Record

_PAST_A, _PAST_S = " outside the basis of A", " outside the basis of S"


class Weights(NamedTuple):
    """1 / (eigenvalue + damping), for each part of a block. A number serves all of its part."""

    inside: Tensor  # [groups, rank of S, rank of A]
    past_a: Tensor | float  # outside A's basis: [groups, rank of S], and one more outside both
    past_s: Tensor | float  # outside S's basis alone: [groups, rank of A]


class _Matrices(NamedTuple):
    """Each example's gradient of a block: Σ_t s_t · a_tᵀ, or with no `s`, the matrix `a` itself."""

    a: Tensor  # [n, groups, positions or outputs, inputs]
    s: Tensor | None = None  # [n, groups, positions, outputs]

    def on_inputs(self, linear: Callable[[Tensor], Tensor]) -> "_Matrices":
        return _Matrices(linear(self.a), self.s)

    def on_outputs(self, linear: Callable[[Tensor], Tensor]) -> "_Matrices":
        if self.s is None:
            return _Matrices(linear(self.a.mT).mT)
        return _Matrices(self.a, linear(self.s))

    def formed(self) -> Tensor:
        if self.s is None:
            return self.a
        matrices = product(self.s.flatten(0, 1).mT, self.a.flatten(0, 1))
        return torch.unflatten(matrices, 0, self.a.shape[:2])

    def named(self, name: str) -> Gradients:
        if self.s is None:
            return Gradients(len(self.a), dense={name: self.a.flatten(1)})
        return Gradients(len(self.a), {name: FactoredGradient(self.a.mT, self.s.mT)})


@dataclass(frozen=True)
class Block:
    """A weight with its bias, and the bases in which its curvature is diagonal."""

    weight: str
    bias: str | None
    groups: int
    transposed: bool  # whether the weight is stored as inputs × outputs
    a: Basis  # of the inputs, which end in a 1 if there is a bias
    s: Basis  # of the outputs

    @property
    def names(self) -> list[str]:
        return [self.weight, self.bias] if self.bias else [self.weight]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The weight's shape, as groups × outputs × inputs."""
        return self.groups, self.s.size, self.a.size - (self.bias is not None)

    def own_term(self, source: Gradients) -> FactoredGradient | None:
        """The block's gradient, if it is factored as it was in the fit."""
        term = None if self.weight in source.lookups else source.outer.get(self.weight)
        own = self.shape, self.bias, self.transposed
        return term if term and (term.shape, term.bias, term.transposed) == own else None

    def stays_factored(self, positions: int) -> bool:
        """Whether a rotated gradient with this many positions is smaller factored than formed."""
        q, p = self.s.rank, self.a.rank
        return positions == 1 or positions * (q + p) < q * p

    def unrotated(self, source: Gradients) -> Gradients:
        term = self.own_term(source)
        return Gradients(source.count, {self.weight: term}) if term else source.only(self.names)

    @property
    def rotated_sizes(self) -> dict[str, int]:
        """The number of elements in each part that `rotated` gives."""
        a, s = self.a, self.s
        sizes = {
            self.weight: s.rank * a.rank,
            self.weight + _PAST_A: a.is_partial * s.size * a.size,
            self.weight + _PAST_S: s.is_partial * s.size * a.rank,
        }
        return {name: self.groups * size for name, size in sizes.items() if size}

    def rotated(self, source: Gradients, weights: Weights) -> Gradients:
        """Q_Sᵀ·G·Q_A, and the parts outside the bases, scaled so that products carry a weight."""
        if (whole := self._matrices(source)) is None:
            return Gradients(source.count)
        half = whole.on_inputs(self.a.inside)
        rotated = half.on_outputs(self.s.inside).named(self.weight)
        if self.a.is_partial:
            part = whole.on_inputs(lambda a: self.a.outside(a, half.a))
            part = part.on_outputs(lambda s: self.s.scaled(s, weights.past_a**0.5))
            rotated.update(part.named(self.weight + _PAST_A))
        if self.s.is_partial:
            part = half.on_inputs(lambda a: a * _by_row(weights.past_s) ** 0.5)
            part = part.on_outputs(self.s.outside)
            rotated.update(part.named(self.weight + _PAST_S))
        return rotated

    def preconditioned(self, source: Gradients, weights: Weights) -> Gradients:
        """(H + λI)⁻¹ times the gradients, formed, as gradients of the weight and the bias."""
        if (whole := self._matrices(source)) is None:
            return Gradients(source.count)
        half = whole.on_inputs(self.a.inside)
        inside = _Matrices(half.on_outputs(self.s.inside).formed() * weights.inside)
        total = inside.on_outputs(self.s.back).a
        del inside
        # Project to the outside twice: what rounding leaves inside the span would get the outside's
        # large weight, and be multiplied by the other side's whole gradient.
        if self.s.is_partial:
            part = half.on_inputs(lambda a: a * _by_row(weights.past_s))
            total += part.on_outputs(lambda s: self.s.outside(self.s.outside(s))).formed()
        total = self.a.back(total)
        if self.a.is_partial:
            part = whole.on_inputs(lambda a: self.a.outside(self.a.outside(a, half.a)))
            total += part.on_outputs(lambda s: self.s.scaled(s, weights.past_a)).formed()
        matrices = total[..., : self.shape[2]]
        dense = {self.weight: (matrices.mT if self.transposed else matrices).flatten(1)}
        if self.bias:
            dense[self.bias] = total[..., -1].flatten(1).clone()
        return Gradients(source.count, dense=dense)

    def add_squares(self, sums: Tensor, source: Gradients, scratch_bytes: int) -> None:
        """Adds the squares of the rotated gradients to `sums`.

        If `sums` has an extra row or column, that gets their mean outside the bases.
        """
        if (whole := self._matrices(source)) is None:
            return
        if sums.shape[1:] == (self.s.rank, self.a.rank):
            inside = whole.on_inputs(self.a.inside).on_outputs(self.s.inside)
            add_squares({self.weight: sums}, inside.named(self.weight))
            return
        whole = whole.on_inputs(self.a.split).on_outputs(self.s.split)
        height, width = self.s.rank + self.s.is_partial * self.s.size, whole.a.shape[3]
        step, rows = max(1, scratch_bytes // (8 * self.groups * width)), []
        for first in range(0, height, step):
            part = whole.on_outputs(lambda s: s[..., first : first + step])  # noqa: B023
            squares = sums.new_zeros(self.groups, min(step, height - first), width)
            add_squares({self.weight: squares}, part.named(self.weight))
            rows.append(self.a.pooled(squares))
        sums += self.s.pooled(torch.cat(rows, 1).mT).mT

    def _matrices(self, source: Gradients) -> _Matrices | None:
        """The block's gradients, with the bias's as the last column. None if they are zero."""
        (groups, q, p), term = self.shape, self.own_term(source)
        if term and self.stays_factored(term.positions):
            a, s = (f.matrices().unflatten(0, (source.count, -1)) for f in (term.a, term.s))
            return _Matrices(F.pad(a, (0, 1), value=1.0) if self.bias else a, s)
        weight, bias = source.formed(self.weight), source.formed(self.bias) if self.bias else None
        if weight is None:
            if bias is None:
                return None
            weight = bias.new_zeros(source.count, groups * q * p)
        matrices = weight.reshape(-1, groups, *((p, q) if self.transposed else (q, p)))
        matrices = matrices.mT if self.transposed else matrices
        if bias is not None:
            return _Matrices(torch.cat([matrices, bias.reshape(-1, groups, q, 1)], 3))
        return _Matrices(F.pad(matrices, (0, 1)) if self.bias else matrices)


def blocks_of(record: Record) -> list[Block]:
    blocks = []
    for entry in record.fields["blocks"]:
        name, bias, (groups, q, p) = entry["weight"], entry["bias"], entry["shape"]
        a = Basis(p + (bias is not None), record.tensors.get(f"a_basis/{name}"))
        s = Basis(q, record.tensors.get(f"s_basis/{name}"))
        blocks.append(Block(name, bias, groups, entry["transposed"], a, s))
    return blocks


def _by_row(scales: Tensor | float) -> Tensor | float:
    return scales[:, None] if isinstance(scales, Tensor) else scales
