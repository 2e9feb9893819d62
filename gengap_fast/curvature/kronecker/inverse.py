"""The damped inverse of a fitted Kronecker curvature."""

import functools
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.base import Inverse, Pairs, default_damping
from gengap_fast.curvature.kronecker.blocks import Block, Weights, blocks_of
from gengap_fast.curvature.kronecker.costs import one_sided
from gengap_fast.gradients.algebra.terms import Gradients, compacted
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.tiling import Solver
from gengap_fast.storage.records import Record

# Up to here, float32 factors move the scores by less than about 0.1%.
_MOST_COARSE_CONDITION = 1e5


class Kronecker:
    def __init__(self, record: Record, context: CallContext) -> None:
        self._placement, dtype = context.placement, context.dtype
        record = self._placement.placed(record)
        self._blocks = {block.weight: block for block in blocks_of(record)}
        self._others = record.fields["others"]
        # float64 [groups, rank of S, rank of A], and [1, 1, elements] for the others. Under a limit
        # on the rank, a last row and column serve what is outside the bases. Else that is zero.
        self._eigenvalues = {
            name: record.tensors[f"eigenvalues/{name}"] for name in (*self._blocks, *self._others)
        }
        self._dtype, self._is_coarse = dtype, record.fields.get("float32 factors", False)
        self._has_rest = record.fields.get("rank") is not None
        self._scale = record.fields.get("scale", 1)  # from held-out data, at the default damping

    def inverse(self, damping: float | None) -> Inverse:
        found = self._placement.beside(functools.partial(self._weights, damping), self._eigenvalues)
        weights = {name: own for name, (own, _) in found.items()}
        condition = max([1.0, *(own for _, own in found.values())])
        if self._is_coarse and condition > _MOST_COARSE_CONDITION:
            raise Refusal(
                "This curvature's factors were multiplied in float32, as its GPU is slow in "
                f"float64, and their rounding would show at damping={damping}. Raise damping, fit "
                "it on model.double(), or pass its kind as curvature=, so that the call fits it in "
                "float64."
            )
        return self._arranged(weights, condition, None)

    @property
    def prepared_sizes(self) -> dict[str, int]:
        """The number of elements in each part of a gradient, as `inverse` prepares it."""
        sizes = {name: self._eigenvalues[name].numel() for name in self._others}
        return sizes | {k: n for b in self._blocks.values() for k, n in b.rotated_sizes.items()}

    def _weights(self, damping: float | None, name: str, values: Tensor) -> tuple[Weights, float]:
        """With the condition number, if the damping is below its default."""
        block, scale = self._blocks.get(name), self._scale if damping is None else 1
        shift, condition = default_damping(self._mean(values, block)), 1.0
        has_zeros = bool(block and (block.a.is_partial or block.s.is_partial))
        has_zeros &= not self._has_rest
        if damping is not None:
            if damping == 0:
                _require_invertible(name, values, has_zeros)
            if values.numel() and damping < shift.max():
                least = 0 if has_zeros else float(values.min())
                condition = float(values.max()) / (least + damping)
            shift = values.new_tensor(damping)
        table = torch.empty_like(values, dtype=self._dtype)
        torch.add(values, shift, out=table).reciprocal_()
        if scale != 1:
            table *= scale
        if block and self._has_rest:
            q, p = block.s.rank, block.a.rank
            return Weights(
                table[:, :q, :p].contiguous(), table[..., -1], table[:, -1, :p]
            ), condition
        outside = scale / float(shift) if has_zeros else 0.0
        return Weights(table, outside, outside), condition

    def _mean(self, values: Tensor, block: Block | None) -> Tensor:
        """Each group's mean eigenvalue."""
        if block is None:
            return values.sum((1, 2), keepdim=True) / max(1, values.numel())
        for axis, basis in ((2, block.a), (1, block.s)):
            inside, rest = values.tensor_split([basis.rank], axis)
            values = inside.sum(axis, keepdim=True)
            values += (basis.size - basis.rank) * rest.sum(axis, keepdim=True)
        return values / (block.s.size * block.a.size)

    def _arranged(
        self, weights: Mapping[str, Weights], condition: float, pairs: Pairs | None
    ) -> Inverse:
        blocks = list(self._blocks.values())
        alone = one_sided(blocks, pairs, self._dtype.itemsize) if pairs else set()
        solve = functools.partial(self._solved, weights, alone)
        return Inverse(
            functools.partial(self._prepared, weights, alone),
            {name: own.inside for name, own in weights.items() if name not in alone},
            Solver(solve, pairs.few) if pairs and alone else None,
            condition,
            functools.partial(self._applied, weights),
            functools.partial(self._arranged, weights, condition),
        )

    def _prepared(
        self, weights: Mapping[str, Weights], alone: Collection[str], gradients: Gradients
    ) -> Gradients:
        prepared = compacted(gradients).only(self._others)
        for name, block in self._blocks.items():
            prepared.update(
                block.unrotated(gradients)
                if name in alone
                else block.rotated(gradients, weights[name])
            )
        return prepared

    def _solved(
        self,
        weights: Mapping[str, Weights],
        alone: Collection[str],
        context: CallContext,
        gradients: Gradients,
    ) -> Gradients:
        blocks = [block for name, block in self._blocks.items() if name in alone]
        solved = gradients.without({name for block in blocks for name in block.names})
        for block in blocks:
            solved.update(block.preconditioned(gradients, weights[block.weight]))
        return solved

    def _applied(
        self, weights: Mapping[str, Weights], context: CallContext, gradients: Gradients
    ) -> Gradients:
        applied = Gradients(gradients.count)
        for name in self._others:
            if (formed := gradients.formed(name)) is not None:
                applied.dense[name] = formed * weights[name].inside.flatten()
        for name, block in self._blocks.items():
            applied.update(block.preconditioned(gradients, weights[name]))
        return applied


def _require_invertible(name: str, eigenvalues: Tensor, has_zeros: bool) -> None:
    if has_zeros or (
        eigenvalues.numel() and eigenvalues.min() <= tolerances.INVERTIBLE * eigenvalues.max()
    ):
        raise Refusal(f"The curvature of {name!r} is singular, so damping must be above 0.")
