"""The eigenbases of a layer's two Kronecker factors, and gradients expressed in them."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.memory import require_room
from gengap_fast.gradients.terms import Gradients, Outer
from gengap_fast.kernels import Factor

# A wider side, such as a vocabulary, takes the identity for its basis.
WIDEST_FACTOR = 8192


class SecondMoment:
    """Σ xxᵀ in float64 over the rows x of some factors, for each group. x may end in a 1.

    With `may_be_thin`, rows are kept while they are well fewer than their features. Their span then
    holds all that is not zero, and is far cheaper to diagonalize.
    """

    def __init__(self, groups: int, features: int, ones: bool, may_be_thin: bool) -> None:
        self._groups, self._features, self._ones = groups, features, ones
        self._size = features + ones
        self._rows: list[Tensor] | None = [] if may_be_thin and groups == 1 else None
        self._sums: Tensor | None = None

    def add(self, factor: Factor, may_be_thin: bool = True) -> None:
        """`factor` is float64, and its example axes are `[n, groups]`."""
        if self._size > WIDEST_FACTOR:
            return
        if self._rows is not None:
            examples, positions, _ = factor.shape
            if may_be_thin and sum(map(len, self._rows)) + examples * positions <= self._size // 2:
                self._rows.append(factor.matrices().flatten(0, 1).clone())
                return
            kept, self._rows = self._rows, None
            for rows in kept:
                self._accumulate(Factor(rows[:, None, None]))
        self._accumulate(factor)

    def _accumulate(self, factor: Factor) -> None:
        # [groups, *rows, *features]
        values, row_axes, p = (
            factor.values.transpose(0, 1),
            factor.position_axes + 1,
            self._features,
        )
        if self._sums is None:
            shape = self._groups, self._size, self._size
            advice = "Choose fewer layers with params=."
            require_room("A Kronecker factor", 4 * 8 * math.prod(shape), values.device, advice)
            self._sums = values.new_zeros(shape)
        if self._groups == 1:
            columns = values[0].movedim(tuple(range(row_axes)), tuple(range(-row_axes, 0)))
            kernels.dense_gram(
                self._sums[0, :p, :p], columns, columns, column_axes=row_axes, upper=True
            )
        else:
            by_group = Factor(values, row_axes, factor.feature_axes)
            products = values.new_empty(self._groups, p, p)
            kernels.example_gradients(products, by_group, by_group)
            self._sums[:, :p, :p] += products
        if self._ones:
            self._sums[:, :p, p] += values.sum(tuple(range(1, row_axes + 1))).flatten(1)
            self._sums[:, p, p] += values.shape[1 : row_axes + 1].numel()

    def basis(self, dtype: torch.dtype) -> Tensor | None:
        """Orthonormal eigenvectors as columns, `[groups, size, rank]`. None is the identity."""
        basis: Tensor
        if self._rows:
            rows = F.pad(torch.cat(self._rows), (0, self._ones), value=1.0)
            span, triangle = torch.linalg.qr(rows.T)
            basis = (span @ torch.linalg.eigh(triangle @ triangle.T).eigenvectors)[None]
        elif self._sums is not None:
            basis = torch.linalg.eigh(self._sums, UPLO="U").eigenvectors
        else:
            return None
        self._rows = self._sums = None
        return basis.to(dtype).contiguous()


class KroneckerMoments:
    """Gathers the covariances of one layer's inputs and of its output's gradients."""

    def __init__(self, first: Outer) -> None:
        self._form, self._shape, self._transposed = first.form, first.shape, first.transposed
        self.bias = first.bias
        groups, q, p = first.shape
        self._a = SecondMoment(groups, p, first.bias is not None, may_be_thin=True)
        self._s = SecondMoment(groups, q, False, may_be_thin=False)

    def fits(self, term: Outer) -> bool:
        return term.form == self._form

    def add(self, term: Outer, with_inputs: bool, unpadded: Tensor | None) -> None:
        """`unpadded` is an attention mask. It applies to a linear layer over those positions."""
        masked = unpadded is not None and unpadded.shape[1:] == term.gradients.shape[3:]
        if unpadded is not None and masked:
            # A row with a gradient is no padding. A decoder may be as long as its encoder's mask.
            kept = unpadded.to(term.gradients.device) | term.gradients.flatten(1, 2).any(1)
            inputs, gradients = (
                tensor.movedim(3, 1)[kept][..., None] for tensor in (term.inputs, term.gradients)
            )
            term = replace(term, inputs=inputs, gradients=gradients)
        if with_inputs:
            self._a.add(replace(term, inputs=term.inputs.double()).a, may_be_thin=not masked)
        self._s.add(replace(term, gradients=term.gradients.double()).s)

    def block(self, weight: str, dtype: torch.dtype) -> "Block":
        bases = self._a.basis(dtype), self._s.basis(dtype)
        return Block(weight, self.bias, self._shape, self._transposed, *bases)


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
            into.outer[self.weight] = Outer(inside.mT, _times(s, self.s_basis).mT)
            if outside_weight is not None:
                outside = self._outside(a, inside).mul_(math.sqrt(outside_weight))
                into.outer[outside_name] = Outer(outside.mT, s.mT)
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

    def _matrices(self, source: Gradients, term: Outer | None) -> Tensor | None:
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
