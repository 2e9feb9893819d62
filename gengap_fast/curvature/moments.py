"""The two Kronecker factors of each layer, gathered in one pass, and their eigenvectors."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.memory import require_room
from gengap_fast.common.progress import Advance
from gengap_fast.common.records import Tensors
from gengap_fast.gradients.batches import Batch, Examples
from gengap_fast.gradients.classes import IGNORED_LABEL, is_labels
from gengap_fast.gradients.job import Job
from gengap_fast.gradients.objectives import Objective
from gengap_fast.gradients.streams import Stream
from gengap_fast.gradients.team import Team
from gengap_fast.gradients.terms import Form, Outer
from gengap_fast.kernels import Factor

# A wider side, such as a vocabulary, takes the identity for its basis.
WIDEST_FACTOR = 8192


class SecondMoment:
    """Σ xxᵀ in float64 over the rows x of some factors, for each group. x may end in a 1.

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

    def add(self, factor: Factor, may_be_thin: bool = True) -> None:
        """`factor` is float64, and its example axes are `[n, groups]`."""
        examples, positions, _ = factor.shape
        self.count += examples // self._groups * positions
        if self._rows is not None and may_be_thin and self.count <= self._size // 2:
            self._rows.append(factor.matrices().flatten(0, 1).clone())
        else:
            self._accumulate(self._as_sums(), factor)

    def join(self, team: Team) -> None:
        """Takes in what the other ranks have gathered."""
        counts, thin = zip(*team.gather((self.count, self._rows is not None)), strict=True)
        self.count = sum(counts)
        if self._rows is not None and all(thin) and self.count <= self._size // 2:
            by_rank = team.gather([rows.cpu() for rows in self._rows])
            self._rows = [rows.to(self._device) for own in by_rank for rows in own]
        else:
            team.sum_(self._as_sums())

    def eigen(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """`[groups, rank]` eigenvalues, and `[groups, size, rank]` eigenvectors or the identity.

        The eigenvectors are orthonormal to the rounding of `dtype`.
        """
        if self._rows:
            rows = F.pad(torch.cat(self._rows), (0, self._ones), value=1.0)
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
            sums[:, :p] += torch.linalg.vector_norm(values, dim=over_rows).flatten(1).square()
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

    def __init__(self, form: Form, device: torch.device) -> None:
        self.form = form
        groups, q, p = form.shape
        self._a = SecondMoment(groups, p, form.bias is not None, True, device)
        self._s = SecondMoment(groups, q, False, False, device)

    def add(self, term: Outer, with_inputs: bool, masks: list[Tensor]) -> None:
        """Each mask is false at padding, and applies to a linear layer over as many positions."""
        masks = [m.to(term.inputs.device) for m in masks if m.shape[1:] == term.gradients.shape[3:]]
        if masks:
            # A row with a gradient is no padding. A decoder may be as long as its encoder's mask.
            kept = torch.stack(masks).all(0) | term.gradients.flatten(1, 2).any(1)
            inputs, gradients = (
                tensor.movedim(3, 1)[kept][..., None] for tensor in (term.inputs, term.gradients)
            )
            term = replace(term, inputs=inputs, gradients=gradients)
        if with_inputs:
            self._a.add(replace(term, inputs=term.inputs.double()).a, may_be_thin=not masks)
        self._s.add(replace(term, gradients=term.gradients.double()).s)

    def join(self, team: Team) -> None:
        self._a.join(team)
        self._s.join(team)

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


def gather_moments(
    job: Job, examples: Examples, fisher: Objective, advance: Advance
) -> dict[str, LayerMoments]:
    """For the weights that come factored, in one way, on every batch, in the model's order.

    An expert that only some examples reach looks regular in a batch of one. Its absence from other
    batches keeps the blocks the same at any batch size.
    """
    moments: dict[str, LayerMoments] = {}
    irregular: set[str | None] = set()
    is_first = True
    stream = Stream(job, examples, fisher, lambda gradients: gradients)
    for batch, column, gradients in stream.batches(advance):
        layers = {name: term for name, term in gradients.outer.items() if term.is_layer}
        irregular.update(gradients.dense, gradients.lookups, gradients.outer.keys() - layers.keys())
        irregular.update(() if is_first else moments.keys() ^ layers.keys())
        is_first, masks = False, _padding_masks(job, batch)
        for name, term in layers.items():
            if name not in moments:
                moments[name] = LayerMoments(term.form, job.device)
            if moments[name].form == term.form:
                moments[name].add(term, column == 0, masks)
            else:
                irregular.update((name, term.bias))

    own = None if is_first else ({name: m.form for name, m in moments.items()}, irregular)
    forms, found = zip(*filter(None, job.team.gather(own)), strict=True)
    irregular = set().union(*found) - {None}
    regular = {}
    for name in job.capture.parameters:
        form = forms[0].get(name)
        is_everywhere = form is not None and all(other.get(name) == form for other in forms)
        if is_everywhere and irregular.isdisjoint((name, form.bias)):
            regular[name] = moments.get(name) or LayerMoments(form, job.device)
            regular[name].join(job.team)
    return regular


def _padding_masks(job: Job, batch: Batch) -> list[Tensor]:
    """The attention masks, and the positions up to the last label."""
    masks = [
        mask != 0
        for name, mask in job.capture.predictor.named_inputs(batch).items()
        if str(name).endswith("attention_mask") and isinstance(mask, Tensor) and mask.ndim == 2
    ]
    if is_labels(batch.targets) and batch.targets.ndim == 2:
        masks.append((batch.targets != IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0)
    return masks
