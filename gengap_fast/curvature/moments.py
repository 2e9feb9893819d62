"""The two Kronecker factors of a layer, and their eigenvectors."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.memory import require_room
from gengap_fast.common.tensors import row_peaks
from gengap_fast.gradients.algebra.terms import FactoredGradient, Form
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.kernels import Factor
from gengap_fast.storage.records import Tensors

# A wider side, such as a vocabulary, takes the identity for its basis.
WIDEST_FACTOR = 8192
# At half their float32 speed. Other cards take 32 or 64 times as long.
_FAST_IN_FLOAT64 = frozenset([(7, 0), (8, 0), (9, 0), (10, 0)])
# As a share of the largest of an example's positions.
_ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-13}


def factor_dtype(device: torch.device, own: torch.dtype, damping: float | None) -> torch.dtype:
    """For the products. Float32 serves the default damping, but may not a far smaller one."""
    is_fast = device.type == "cpu" or (
        device.type == "cuda" and torch.cuda.get_device_capability(device) in _FAST_IN_FLOAT64
    )
    return torch.float64 if is_fast or damping is not None else own


def factor_bytes(weight: Tensor) -> int:
    """About what the sums take, if it is a layer's."""
    sides = (len(weight), weight[0].numel() + 1) if weight.ndim > 1 and len(weight) else ()
    return sum(8 * side**2 for side in sides if side <= WIDEST_FACTOR)


class SecondMoment:
    """Σ xxᵀ over the rows x of some factors, for each group. x may end in a 1.

    Blocks of products are made in the rows' dtype and added in float64.

    With `may_be_thin`, rows are kept while they are well fewer than their features. Their span then
    holds all that is not zero, and is far cheaper to diagonalize.
    """

    def __init__(
        self, groups: int, features: int, ones: bool, may_be_thin: bool, device: torch.device
    ) -> None:
        self._groups, self._features, self._ones, self._device = groups, features, ones, device
        self._size = features + ones
        self._is_wide = self._size > WIDEST_FACTOR
        is_thin = may_be_thin and groups == 1 and not self._is_wide
        self._rows: list[Tensor] | None = [] if is_thin else None
        self._sums: Tensor | None = None  # only the diagonal, if it is wide
        self.count = 0

    def add(self, factor: Factor) -> None:
        """The factor's example axes are `[n, groups]`."""
        examples, positions, _ = factor.shape
        if not examples:
            return
        self.count += examples // self._groups * positions
        if self._rows is not None and self.count <= self._size // 2:
            self._rows.append(factor.matrices().flatten(0, 1).clone())
        else:
            self._accumulate(self._as_sums(), factor)

    def absorb(self, other: "SecondMoment") -> None:
        if other._sums is not None:
            self.count += other.count
            self._as_sums().add_(other._sums)
        for rows in other._rows or ():
            self.add(Factor(rows[:, None, None]))

    def join(self, ranks: Ranks) -> None:
        """Takes in what the other ranks have gathered."""
        counts, thin = zip(*ranks.gather((self.count, self._rows is not None)), strict=True)
        self.count = sum(counts)
        if self._rows is not None and all(thin) and self.count <= self._size // 2:
            by_rank = ranks.gather([rows.cpu() for rows in self._rows])
            self._rows = [rows.to(self._device) for own in by_rank for rows in own]
        else:
            ranks.sum_(self._as_sums())

    def eigen(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """`[groups, rank]` eigenvalues, and `[groups, size, rank]` eigenvectors or the identity.

        The eigenvectors are orthonormal to the rounding of `dtype`.
        """
        if self._rows:
            rows = F.pad(torch.cat(self._rows).double(), (0, self._ones), value=1.0)
            values, vectors = _eigen_in_span(rows, dtype)
            return values[None], vectors[None]
        if self._is_wide:
            return self._as_sums(), None
        values, vectors = torch.linalg.eigh(self._as_sums(), UPLO="U")
        return values.clamp_min(0), vectors

    def _as_sums(self) -> Tensor:
        if self._sums is None:
            shape = self._groups, *(self._size,) * (1 if self._is_wide else 2)
            advice = "Choose fewer layers with params=."
            require_room("A Kronecker factor", 4 * 8 * math.prod(shape), self._device, advice)
            self._sums = torch.zeros(shape, dtype=torch.float64, device=self._device)
            kept, self._rows = self._rows, None
            for rows in kept or ():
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
        if self._groups == 1:
            columns = values[0].movedim(tuple(range(row_axes)), tuple(range(-row_axes, 0)))
            kernels.dense_gram(sums[0, :p, :p], columns, columns, column_axes=row_axes, upper=True)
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


def _eigen_in_span(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Those of rowsᵀ·rows that lie in the span of the rows."""
    if dtype != rows.dtype and len(rows):
        # Several times faster than QR, but it loses as many digits as the eigenvalues span.
        gram = rows.new_zeros(len(rows), len(rows))
        kernels.dense_gram(gram, rows, rows, upper=True)
        values, vectors = torch.linalg.eigh(gram, UPLO="U")
        if values[0] * torch.finfo(dtype).eps > 100 * values[-1] * torch.finfo(rows.dtype).eps:
            return values, rows.T @ vectors.mul_(values.rsqrt())
    span, triangle = torch.linalg.qr(rows.T)
    values, vectors = torch.linalg.eigh(triangle @ triangle.T)
    return values.clamp_min(0), span @ vectors


class LayerMoments:
    """Those of one layer's inputs, a, and of the gradients at its output, s."""

    def __init__(self, form: Form, device: torch.device, dtype: torch.dtype) -> None:
        self.form, self._dtype = form, dtype
        groups, q, p = form.shape
        self._a, self._idle = (SecondMoment(groups, p, bool(form.bias), True, device) for _ in "ai")
        self._s = SecondMoment(groups, q, False, False, device)
        self._is_sequence = False
        self.is_selective = False  # whether A leaves out some examples or positions

    def add_inputs(self, term: FactoredGradient) -> None:
        """Positions of a sequence that have no gradient, as padding has none, do not count.

        An example of one position does, unless others show that the layer takes sequences.
        """
        _, rows, *places = term.gradients.shape[2:]
        is_long = sum(size > 1 for size in places) == 1  # a convolution along one axis
        self._is_sequence |= rows > 1 or is_long
        peaks = term.gradients.abs().amax((1, 2))
        # A gradient that is zero by cancellation, as a first query's is, may come out as rounding.
        floors = _ROUNDING[peaks.dtype] * row_peaks(peaks)
        is_live = peaks > floors.view(-1, *[1] * (peaks.ndim - 1))
        if not is_long:
            is_live = is_live.reshape(-1, rows, math.prod(places)).any(2)
        if is_live.all():
            self._a.add(replace(term, inputs=term.inputs.to(self._dtype)).a)
            return
        self._a.add(_inputs_at(term, is_live, self._dtype))
        if self._is_sequence:
            self.is_selective = True
        else:
            self._idle.add(_inputs_at(term, ~is_live, self._dtype))

    def add_gradients(self, term: FactoredGradient) -> None:
        self._s.add(replace(term, gradients=term.gradients.to(self._dtype)).s)

    def join(self, ranks: Ranks) -> None:
        flags = ranks.gather((self._is_sequence, self.is_selective, self._idle.count > 0))
        is_sequence, self.is_selective, has_idle = map(any, zip(*flags, strict=True))
        self.is_selective |= is_sequence and has_idle
        if not is_sequence:
            self._a.absorb(self._idle)
        del self._idle
        self._a.join(ranks)
        self._s.join(ranks)

    def eigen(self, examples: int, dtype: torch.dtype) -> Tensors:
        """The bases, and two spectra whose outer product is K-FAC's."""
        (a_spectrum, a_basis), (s_spectrum, s_basis) = self._a.eigen(dtype), self._s.eigen(dtype)
        # A and S are means over the rows, and T is the rows over the examples.
        found = {"a_spectrum": a_spectrum / max(1, self._a.count)}
        found["s_spectrum"] = s_spectrum / examples
        for name, basis in (("a_basis", a_basis), ("s_basis", s_basis)):
            if basis is not None:
                found[name] = basis.to(dtype).contiguous()
        return found


def _inputs_at(term: FactoredGradient, chosen: Tensor, dtype: torch.dtype) -> Factor:
    """The mask is over the examples and their rows, or all their positions."""
    if chosen.ndim > 2:
        patches = term.a.values.movedim(1, chosen.ndim)[chosen]
        return Factor(patches.flatten(2).to(dtype)[:, :, None])
    inputs, gradients = (
        t.movedim(3, 1)[chosen].unsqueeze(3) for t in (term.inputs, term.gradients)
    )
    return replace(term, inputs=inputs.to(dtype), gradients=gradients).a
