"""EK-FAC: the Fisher's exact diagonal in the eigenbasis of each layer's Kronecker factors."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gengap_fast.curvature.base import Inverse
from gengap_fast.curvature.kronecker import Block, KroneckerMoments
from gengap_fast.gradients.batches import Batch, Examples
from gengap_fast.gradients.job import Advance, Job
from gengap_fast.gradients.objectives import Objective
from gengap_fast.gradients.terms import Gradients, Outer
from gengap_fast.gradients.tiling import Stream

_DAMPING_SHARE = 0.1
_LEAST_DAMPING = 1e-12


@dataclass(frozen=True)
class Ekfac:
    blocks: Sequence[Block]
    others: Sequence[str]  # parameters that are blocks of their own, with the diagonal Fisher
    eigenvalues: Mapping[str, Tensor]  # float64 [groups, q, rank]; [1, 1, elements] for the others
    dtype: torch.dtype

    @property
    def diagonal(self) -> tuple[str, ...]:
        wide = [b.weight for b in self.blocks if b.a_basis is None or b.s_basis is None]
        return (*wide, *self.others)

    def inverse(self, damping: float | None) -> Inverse:
        widths = {block.weight: block.width for block in self.blocks}
        weights, outside_weights = {}, {}
        for name, values in self.eigenvalues.items():
            _, q, rank = values.shape
            width = widths.get(name, rank)
            if damping is None:
                mean = values.sum((1, 2), keepdim=True) / max(1, q * width)
                shift = (_DAMPING_SHARE * mean).clamp_min(_LEAST_DAMPING)
            else:
                shift = values.new_tensor(damping)
                if damping == 0:
                    _require_invertible(name, values, rank < width)
            weights[name] = (values + shift).reciprocal_().to(self.dtype)
            if rank < width:
                outside_weights[name] = 1 / float(shift)
        return Inverse(
            functools.partial(_rotated, self.blocks, self.others, outside_weights), weights
        )


def _require_invertible(name: str, eigenvalues: Tensor, is_thin: bool) -> None:
    if is_thin or (eigenvalues.numel() and eigenvalues.min() <= 1e-10 * eigenvalues.max()):
        raise ValueError(f"The curvature of {name!r} is singular, so damping must be above 0.")


def _rotated(
    blocks: Sequence[Block],
    others: Sequence[str],
    outside_weights: Mapping[str, float],
    gradients: Gradients,
) -> Gradients:
    rotated = Gradients(gradients.count)
    for block in blocks:
        block.rotate(gradients, rotated, outside_weights.get(block.weight))
    for name in others:
        if (formed := gradients.formed(name)) is not None:
            rotated.dense[name] = formed
    return rotated


def fit_ekfac(job: Job, examples: Examples, fisher: Objective) -> Ekfac:
    """Two passes over the data: one for the bases, and one for the eigenvalues in them."""
    parameters = job.capture.parameters
    with job.progress_bar("Fitting EK-FAC", 3 * len(examples)) as advance:
        moments = _gather_moments(job, examples, fisher, advance)
        blocks = []
        for name in (name for name in parameters if name in moments):
            blocks.append(moments[name].block(name, job.dtype))
            advance(len(examples) / len(moments))
        in_blocks = {name for block in blocks for name in (block.weight, block.bias)}
        others = [name for name in parameters if name not in in_blocks]

        shapes = {block.weight: block.rotated_shape for block in blocks}
        shapes |= {name: (1, 1, parameters[name].numel()) for name in others}
        sums = {
            name: torch.zeros(shape, dtype=torch.float64, device=job.device)
            for name, shape in shapes.items()
        }
        stream = Stream(job, examples, fisher, functools.partial(_rotated, blocks, others, {}))
        for _, _, gradients in stream.batches(advance):
            for name, term in gradients.outer.items():
                _add_squares(sums[name], term, job.scratch_bytes)
            for name, rows in gradients.dense.items():
                sums[name] += rows.square().sum(0).view(shapes[name])
    for name, total in sums.items():
        if not total.isfinite().all():
            raise ValueError(
                f"The squared gradients of {name!r} overflow {job.dtype}. "
                "Check the scale of the data, or use model.double()."
            )
        total /= len(examples)
    return Ekfac(blocks, others, sums, job.dtype)


def _gather_moments(
    job: Job, examples: Examples, fisher: Objective, advance: Advance
) -> dict[str, KroneckerMoments]:
    """For the weights that come factored, in one way, on every batch.

    An expert that only some examples reach looks regular in a batch of one. Its absence from other
    batches keeps the blocks the same at any batch size.
    """
    moments: dict[str, KroneckerMoments] = {}
    irregular: set[str | None] = set()
    stream = Stream(job, examples, fisher, lambda gradients: gradients)
    for step, (batch, column, gradients) in enumerate(stream.batches(advance)):
        layers = {name: term for name, term in gradients.outer.items() if term.is_layer}
        irregular.update(gradients.dense, gradients.lookups, gradients.outer.keys() - layers.keys())
        irregular.update(moments.keys() ^ layers.keys() if step else ())
        for name, term in layers.items():
            if name not in moments:
                moments[name] = KroneckerMoments(term)
            if moments[name].fits(term):
                moments[name].add(term, column == 0, _unpadded_positions(batch))
            else:
                irregular.update((name, term.bias))
    irregular.discard(None)
    return {name: own for name, own in moments.items() if irregular.isdisjoint((name, own.bias))}


def _unpadded_positions(batch: Batch) -> Tensor | None:
    mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, dict) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _add_squares(sums: Tensor, term: Outer, scratch_bytes: int) -> None:
    """sums += Σ_i G_i², elementwise."""
    if term.positions == 1:
        a, s = (tensor[..., 0].transpose(0, 1).square() for tensor in (term.inputs, term.gradients))
        sums += s.mT @ a
        return
    step = max(
        1, min(scratch_bytes, 64 << 20) // (math.prod(term.shape) * term.inputs.element_size())
    )
    for first in range(0, len(term.inputs), step):
        sums += term.part(slice(first, first + step)).weight_gradients().square_().sum(0)
