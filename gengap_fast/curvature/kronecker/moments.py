"""The two Kronecker factors of a layer, and their eigenvectors."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.memory import require_room
from gengap_fast.common.tensors import random_directions
from gengap_fast.curvature.kronecker import spectra
from gengap_fast.curvature.kronecker.patches import add_products
from gengap_fast.curvature.kronecker.positions import Masks, is_sequence, rows_at
from gengap_fast.gradients.algebra.terms import FactoredGradient, Form
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.kernels import Factor
from gengap_fast.storage.records import Tensors

# A wider side, such as a vocabulary, takes the identity for its basis.
WIDEST_FACTOR = 8192
# Under a limit on the rank, a wider side is sketched, and never formed.
WIDEST_EXACT = 4096
# Up to this many rows for each feature, their span is cheaper to diagonalize than the whole side.
_THIN_SHARE = 0.75
# Compute capabilities that run float64 at half their float32 speed. Other cards take 32 or 64 times
# as long.
_FAST_IN_FLOAT64 = frozenset([(7, 0), (8, 0), (9, 0), (10, 0)])


def factor_dtype(device: torch.device, own: torch.dtype, damping: float | None) -> torch.dtype:
    """The dtype of the factors' products.

    Float32 is enough for the default damping, but may not be for a far smaller one.
    """
    is_fast = device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) in _FAST_IN_FLOAT64
    )
    return torch.float64 if is_fast or damping is not None else own


class Detail(NamedTuple):
    dtype: torch.dtype  # of the factors' products
    rank: int | None  # the most eigenvectors that a side keeps

    def sums_shape(self, size: int) -> tuple[int, ...]:
        """The shape of what is summed for a side with `size` features.

        That is its matrix, its diagonal, or its sketch with the diagonal as a last column.
        """
        if self.rank is None:
            return (size,) if size > WIDEST_FACTOR else (size, size)
        directions = 2 * self.rank + 64
        return size, directions + 1 if max(WIDEST_EXACT, 2 * directions) < size else size


class SecondMoment:
    """Σ xxᵀ over the rows x of some factors, for each group. x may end in a 1.

    Blocks of products are made in the rows' dtype and added in float64.

    The rows themselves are kept while they are well fewer than their features. Their span then
    holds all that is not zero, and is far cheaper to diagonalize and to store.
    """

    def __init__(
        self, groups: int, features: int, ones: bool, detail: Detail, device: torch.device
    ) -> None:
        self._groups, self._features, self._ones, self._device = groups, features, ones, device
        self._size, self._detail = features + ones, detail
        self._shape = detail.sums_shape(self._size)
        self._is_wide = len(self._shape) == 1
        self._is_sketched = self._shape[-1] < self._size
        self._most_rows = int(_THIN_SHARE * self._shape[-1])
        self._rows: list[Tensor] | None = [] if groups == 1 and not self._is_wide else None
        self._sums: Tensor | None = None
        self.count = 0

    def add(self, factor: Factor) -> None:
        """Adds the rows of `factor`, whose example axes are `[n, groups]`."""
        examples, positions, _ = factor.shape
        if not examples:
            return
        self.count += examples // self._groups * positions
        if self._rows is None or sum(map(len, self._rows)) + examples * positions > self._most_rows:
            self._accumulate(self._as_sums(), factor)
        else:
            self._rows.append(factor.matrices().flatten(0, 1).clone())

    def absorb(self, other: "SecondMoment") -> None:
        count = self.count + other.count
        if other._sums is not None:
            self._as_sums().add_(other._sums)
        for rows in other._rows or ():
            self.add(Factor(rows[:, None, None]))
        self.count = count

    def join(self, ranks: Ranks) -> None:
        """Merges in the rows or sums that the other ranks have gathered."""
        if ranks.size == 1:
            return
        held = math.inf if self._rows is None else sum(map(len, self._rows))
        self.count, held = map(sum, zip(*ranks.gather((self.count, held)), strict=True))
        if self._rows is None or held > self._most_rows:
            ranks.sum_(self._as_sums())
        else:
            by_rank = ranks.gather([rows.cpu() for rows in self._rows])
            self._rows = [rows.to(self._device) for own in by_rank for rows in own]

    def eigen(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """`[groups, rank]` eigenvalues, and `[groups, size, rank]` eigenvectors or the identity.

        Under a limit on the rank, one more eigenvalue is the mean of those that are left out.
        """
        if self._is_wide:
            return self._as_sums(), None
        if self._rows is not None:
            rows = F.pad(
                torch.cat([self._none(), *self._rows]).double(), (0, self._ones), value=1.0
            )
            rows = rows[rows.any(1)]
            # A row of zeros stands in for none, as a basis must not be empty.
            rows = rows if len(rows) else rows.new_zeros(1, self._size)
            values, vectors = (found[None] for found in spectra.of_rows(rows, dtype))
            trace = values.sum(1)
        elif self._is_sketched:
            values, vectors = spectra.of_sketch(self._as_sums()[..., :-1], self._directions)
            trace = self._as_sums()[..., -1].sum(1)
        else:
            values, vectors = torch.linalg.eigh(self._as_sums(), UPLO="U")
            trace = values.clamp_min_(0).sum(1)
        if (rank := self._detail.rank) is None or min(rank, values.shape[1]) == self._size:
            return values, vectors
        values, vectors = values[:, -rank:], vectors[..., -rank:]
        rest = (trace - values.sum(1)).clamp_min(0) / (self._size - values.shape[1])
        return torch.cat([values, rest[:, None]], 1), vectors

    def _none(self) -> Tensor:
        return torch.zeros(0, self._features, dtype=self._detail.dtype, device=self._device)

    @functools.cached_property
    def _directions(self) -> Tensor:
        return random_directions(self._size, self._shape[1] - 1, self._none())

    def _as_sums(self) -> Tensor:
        if self._sums is None:
            shape = self._groups, *self._shape
            advice = "Choose fewer layers with params=, or fewer eigenvectors with rank=."
            require_room("A Kronecker factor", 4 * 8 * math.prod(shape), self._device, advice)
            self._sums = torch.zeros(shape, dtype=torch.float64, device=self._device)
            kept, self._rows = self._rows, None
            for rows in filter(len, kept or ()):
                self._accumulate(self._sums, Factor(rows[:, None, None]))
        return self._sums

    def _accumulate(self, sums: Tensor, factor: Factor) -> None:
        values = factor.values.transpose(0, 1)  # [groups, *rows, *features]
        row_axes, p = factor.position_axes + 1, self._features
        over_rows, count = tuple(range(1, row_axes + 1)), values.shape[1 : row_axes + 1].numel()
        if self._is_wide:
            sums[:, :p] += (
                torch.linalg.vector_norm(values, dim=over_rows, dtype=sums.dtype)
                .flatten(1)
                .square()
            )
            sums[:, p:] += count
            return
        by_group = Factor(values, row_axes, factor.feature_axes)
        if self._is_sketched:
            rows = F.pad(by_group.matrices(), (0, self._ones), value=1.0)
            sums[..., :-1] += rows.mT @ (rows @ self._directions)
            sums[..., -1] += rows.square_().sum(1)
            return
        if self._groups == 1:
            add_products(sums[0, :p, :p], values[0], row_axes)
        else:
            products = values.new_empty(self._groups, p, p)
            kernels.example_gradients(products, by_group, by_group)
            sums[:, :p, :p] += products
        if self._ones:
            # As a product with ones, since torch is slow to sum a view of overlapping patches.
            ones = values.new_ones(()).expand(*values.shape[: row_axes + 1], 1)
            totals = values.new_empty(self._groups, p, 1)
            kernels.example_gradients(totals, by_group, Factor(ones, row_axes))
            sums[:, :p, p:] += totals
            sums[:, p, p] += count


class LayerMoments:
    """The second moments of one layer's inputs, a, and of the gradients at its output, s."""

    def __init__(self, form: Form, device: torch.device, detail: Detail) -> None:
        self.form, self._dtype = form, detail.dtype
        groups, q, p = form.shape
        # Each side's second moment is of the rows that count only if no example is a sequence.
        self._a, self._idle_a = (
            SecondMoment(groups, p, bool(form.bias), detail, device) for _ in range(2)
        )
        self._s, self._idle_s = (SecondMoment(groups, q, False, detail, device) for _ in range(2))
        # For each member of a stack, how many of its rows are only zero placeholders.
        self._blanks = np.zeros((groups, 1), np.int64)
        self._is_sequence = False
        self.is_selective = False  # whether A leaves out some examples or positions
        self.skips_zeros = False  # whether S leaves out some positions, as their input is zero

    def add_inputs(self, term: FactoredGradient, masks: Masks) -> None:
        """Adds a layer's inputs, but not at positions that add nothing to its gradient.

        Those are a sequence's padding: a mask after the layer leaves no gradient there, and one
        before it no input. An example with one position always counts, unless others show that the
        layer takes sequences.
        """
        is_live = masks.has_input & masks.is_clear
        self._a.add(rows := rows_at(term, "a", is_live, self._dtype))
        if term.is_stack:
            self._blanks += rows.shape[0] // len(self._blanks) * rows.shape[1]
            self._blanks -= is_live.sum((0, 2))[:, None]
            return
        self._is_sequence |= is_sequence(term)
        is_idle = ~is_live & (masks.has_gradient | (not term.has_filler))
        self.is_selective |= term.has_filler or (self._is_sequence and bool(is_idle.any()))
        if not self._is_sequence and is_idle.any():
            self._idle_a.add(rows_at(term, "a", is_idle, self._dtype))

    def add_gradients(self, term: FactoredGradient, masks: Masks) -> None:
        self._s.add(rows_at(term, "s", masks.has_gradient & masks.has_input, self._dtype))
        left_out = masks.has_gradient & ~masks.has_input
        if self._is_sequence or term.is_stack:
            self.skips_zeros |= bool(left_out.any())
        elif left_out.any():
            self._idle_s.add(rows_at(term, "s", left_out, self._dtype))

    def join(self, ranks: Ranks, peers: Ranks) -> None:
        """Takes in what all `ranks` have found, and the sums of the `peers` that also have some."""
        idle = self._idle_a.count > 0, self._idle_s.count > 0
        flags = ranks.gather((self._is_sequence, self.is_selective, self.skips_zeros, *idle))
        is_long, self.is_selective, self.skips_zeros, *has_idle = map(any, zip(*flags, strict=True))
        self.is_selective |= is_long and has_idle[0]
        self.skips_zeros |= is_long and has_idle[1]
        if not is_long:
            self._a.absorb(self._idle_a)
            self._s.absorb(self._idle_s)
        del self._idle_a, self._idle_s
        self._a.join(peers)
        self._s.join(peers)
        self._blanks = np.sum(ranks.gather(self._blanks), 0)

    def eigen(self, examples: int, dtype: torch.dtype) -> Tensors:
        """The bases, and two spectra whose outer product is K-FAC's."""
        (a_spectrum, a_basis), (s_spectrum, s_basis) = self._a.eigen(dtype), self._s.eigen(dtype)
        # A and S are means over the rows, and T is the rows over the examples.
        counts = torch.from_numpy(self._a.count - self._blanks).clamp_min(1)
        found = {"a_spectrum": a_spectrum / counts.to(a_spectrum)}
        found["s_spectrum"] = s_spectrum / examples
        for name, basis in (("a_basis", a_basis), ("s_basis", s_basis)):
            if basis is not None:
                found[name] = _with_steady_signs(basis).to(dtype).contiguous()
        return found


def _with_steady_signs(basis: Tensor) -> Tensor:
    """Fixes each eigenvector's sign: rounding could flip it, and change an index's stored bits."""
    sides = random_directions(basis.shape[1], 1, basis).T @ basis
    return basis.mul_(torch.ones_like(sides).copysign_(sides))
