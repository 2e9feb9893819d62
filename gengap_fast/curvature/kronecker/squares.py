"""The Fisher's mean squared gradients: in a block's bases, or as they are for other parameters.

The bases are known only after a first pass. A second is saved if its gradients fit in memory.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from gengap_fast.curvature.kronecker.blocks import Block
from gengap_fast.curvature.kronecker.layers import sorted_out
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.algebra.contractions import add_squares
from gengap_fast.gradients.algebra.terms import Gradients, compacted
from gengap_fast.gradients.engine.kept import KeptGradients
from gengap_fast.gradients.engine.live import LiveGradients, Pass
from gengap_fast.storage.records import Tensors

# Kept gradients may take 1/4 of the memory budget, as a fit holds no panels.
_KEPT_SHARE = 4


class MeanSquares:
    def __init__(
        self, live: LiveGradients, has_lead: bool, of_blocks: bool, has_rest: bool
    ) -> None:
        self._live, self._has_lead, self._has_rest = live, has_lead, has_rest
        self._of_blocks, self._context, sample = of_blocks, live.context, live.plan.sample
        # These parameters are squared in the first pass. An embedding table is never a block, and
        # one that is also the output head has the largest gradients of all.
        self._early = set(sample.lookups) if of_blocks else sorted_out(sample)[1]
        self._sums: Tensors = {}
        self._kept: KeptGradients | None = None

    def watching(self, first_pass: Pass) -> Pass:
        """Yields `first_pass` unchanged, summing squares and keeping gradients that fit."""
        if self._of_blocks:
            sample = compacted(self._live.plan.sample.without(self._early))
            count = len(self._live.examples) // self._context.ranks.size
            self._kept = KeptGradients.if_room(sample, count, self._context.budget // _KEPT_SHARE)
        self._sums = self._zeros([], [k for k in self._context.parameters if k in self._early])
        for batch, components in first_pass:
            watched = self._watched(batch, components)
            yield batch, watched
            deque(watched, maxlen=0)

    def of(self, blocks: Sequence[Block], others: Sequence[str]) -> Tensors:
        context, sums = self._context, {k: self._sums[k] for k in others if k in self._sums}
        pending = [name for name in others if name not in sums]
        is_kept = bool(self._kept and self._kept.is_whole) and self._early.isdisjoint(
            name for block in blocks for name in block.names
        )
        if any(context.ranks.gather(bool(blocks or pending) and not is_kept)):
            parts = self._second_pass()
        else:
            parts = self._kept.emptied() if self._kept else iter(())
        self._kept = None
        sums |= self._zeros(blocks, pending)
        for gradients in parts:
            add_squares(sums, gradients.only(pending))
            for block in blocks:
                block.add_squares(sums[block.weight], gradients, context.scratch_bytes)
        names = *(block.weight for block in blocks), *others
        return {name: context.mean_(sums[name], self._live.examples) for name in names}

    def _watched(self, batch: Batch, components: Iterator[Gradients]) -> Iterator[Gradients]:
        for number, gradients in enumerate(components):
            if number >= self._has_lead:
                add_squares(self._sums, compacted(gradients.only(self._sums)))
                if self._kept and self._kept.is_whole:
                    self._kept.add(batch.rows, compacted(gradients.without(self._early)))
            yield gradients

    def _second_pass(self) -> Iterator[Gradients]:
        for _, components in self._live.each("Eigenvalues"):
            for number, gradients in enumerate(components):
                if number >= self._has_lead:
                    yield compacted(gradients)

    def _zeros(self, blocks: Sequence[Block], others: Sequence[str]) -> Tensors:
        shapes = {name: (1, 1, self._context.parameters[name].numel()) for name in others}
        for block in blocks:
            q, p = (side.rank + (self._has_rest and side.is_partial) for side in (block.s, block.a))
            shapes[block.weight] = block.groups, q, p
        device = self._context.device
        return {
            k: torch.zeros(shape, dtype=torch.float64, device=device) for k, shape in shapes.items()
        }
