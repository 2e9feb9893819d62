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
from gengap_fast.gradients.engine.placement import Take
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
        self._blocks: dict[str, Block] = {}
        self._watched_names: list[str] = []
        self._kept: KeptGradients | None = None

    def watching(self, first_pass: Pass) -> Pass:
        """Yields `first_pass` unchanged, summing squares and keeping gradients that fit."""
        if self._of_blocks:
            sample = compacted(self._live.plan.sample.without(self._early))
            count = len(self._live.examples) // self._context.ranks.size
            self._kept = KeptGradients.if_room(sample, count, self._context.budget // _KEPT_SHARE)
        self._watched_names = [name for name in self._context.parameters if name in self._early]
        self._sums = self._zeros([], self._watched_names)
        with self._context.placement.collecting(self._take) as send:
            for batch, components in first_pass:
                watched = self._watched(batch, components, send)
                yield batch, watched
                deque(watched, maxlen=0)

    def of(self, blocks: Sequence[Block], others: Sequence[str]) -> Tensors:
        """The means of those that are held here."""
        context, self._blocks = self._context, {block.weight: block for block in blocks}
        self._sums = {name: self._sums[name] for name in others if name in self._sums}
        pending = [name for name in others if name not in self._watched_names]
        is_kept = bool(self._kept and self._kept.is_whole) and self._early.isdisjoint(
            name for block in blocks for name in block.names
        )
        if any(context.ranks.gather(bool(blocks or pending) and not is_kept)):
            parts = self._second_pass()
        else:
            parts = self._kept.emptied() if self._kept else iter(())
        self._kept = None
        self._sums |= self._zeros(blocks, pending)
        with context.placement.collecting(self._take) as send:
            for gradients in parts:
                send(
                    gradients.by_name(pending) | {b.weight: b.unrotated(gradients) for b in blocks}
                )
        count, peers = len(self._live.examples), context.placement.peers
        return {name: peers.sum_(sums).div_(count) for name, sums in self._sums.items()}

    def _take(self, parts: dict[str, Gradients]) -> None:
        for name, gradients in parts.items():
            if block := self._blocks.get(name):
                block.add_squares(self._sums[name], gradients, self._context.scratch_bytes)
            else:
                add_squares(self._sums, compacted(gradients))

    def _watched(
        self, batch: Batch, components: Iterator[Gradients], send: Take
    ) -> Iterator[Gradients]:
        for number, gradients in enumerate(components):
            if number >= self._has_lead:
                send(gradients.by_name(self._watched_names))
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
        placement = self._context.placement
        return {
            name: torch.zeros(shape, dtype=torch.float64, device=placement.device_of(name))
            for name, shape in shapes.items()
            if placement.holds(name)
        }
