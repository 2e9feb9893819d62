"""The gradients of a data set, in batches and panels that fit in memory.

A batch is what the model runs at once. A panel is the batches whose gradients are held together,
and a tile is the pairs of two panels. The budget gives a quarter to a batch, a sixth to each
panel, an eighth to gradients that are formed a block at a time, and a sixteenth to the tile. The
rest is for joining a panel's batches, and for what the allocator holds on to.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gengap_fast.common.memory import size_text
from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import Batch, Examples, require_finite
from gengap_fast.gradients.algebra.terms import Gradients, compacted, concatenated
from gengap_fast.gradients.checks.preflight import preflight
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.storage.fingerprints import are_same_values

# On a CPU, larger batches cost page faults, and smaller ones slow the model's own kernels.
_CPU_BATCH_BYTES = 128 << 20
_LEAST_CPU_BATCH, _LARGEST_CPU_BATCH = 16, 2048
# Larger panels gain nothing.
_LARGEST_PANEL = 4096
# A tile's float64 cell, and the copies that reducing it takes.
_BYTES_A_PAIR = 24
# How many examples show that all ranks differentiate the same function.
_COMPARED = 16

Prepare = Callable[[Gradients], Gradients]


class LiveGradients:
    """The gradients of one data set, passed through `prepare` a batch at a time.

    A panel holds `width` components of the objective. Tiles have every pair of them if `crossed`,
    and else the sum over equal ones.
    """

    def __init__(
        self,
        context: CallContext,
        examples: Examples,
        objective: Objective,
        prepare: Prepare = compacted,
        width: int = 1,
        crossed: bool = False,
    ) -> None:
        self.examples, self.crossed = examples, crossed
        self._context, self._objective, self._prepare = context, objective, prepare
        self._width = width
        self._plan()
        if context.ranks.size > 1:
            self._agree_with_ranks()

    def batches(
        self, advance: Advance, span: range | None = None
    ) -> Iterator[tuple[Batch, int, Gradients]]:
        """Each batch with each component of the objective, by number. Advances by 1 an example.

        With no `span`, it is this rank's share of the whole data set.
        """
        ranks = self._context.ranks if span is None else Ranks()
        for batch in ranks.share(self.examples.batches(self.batch_size, span, ranks.size)):
            for component, gradients in enumerate(self.components(batch)):
                yield batch, component, gradients
            advance(len(batch))

    def components(self, batch: Batch) -> Iterator[Gradients]:
        capture, verifier = self._context.capture, self._context.verifier
        trace = capture.trace(batch, self._objective)
        if sample := verifier.choose(trace, type(self._objective)):
            verifier.check_outputs(trace, sample.groups)
        for number, (component, gradients) in enumerate(
            capture.gradients(trace, self._objective), 1
        ):
            if sample and number.bit_count() == 1:
                verifier.check_gradients(trace, sample, component, gradients, capture.fallback)
            yield self._prepare(gradients)

    def verify_outputs(self) -> None:
        """For a caller that runs the model on these batches itself, and captures nothing."""
        capture, verifier = self._context.capture, self._context.verifier
        for batch in self.examples.batches(self.batch_size):
            trace = capture.trace(batch, self._objective)
            if sample := verifier.choose(trace, None):
                alone = [[position] for position in sample.differentiated]
                verifier.check_outputs(trace, [*alone, *sample.groups])

    def panel(self, span: range, advance: Advance) -> list[Gradients]:
        """One entry for each component."""
        parts = defaultdict(list)
        for _, component, gradients in self.batches(advance, span):
            parts[component].append(gradients)
        return [concatenated(batches) for batches in parts.values()]

    def predict(self, batch: Batch) -> Prediction:
        """A plain forward pass, which records nothing."""
        runner = self._context.capture.runner
        return runner.predict(batch, self._objective.offers_labels and runner.takes_labels(batch))

    def scalars(self, prediction: Prediction, batch: Batch) -> Tensor:
        """The objective's first component."""
        return next(iter(self._objective.components(prediction, batch)))(prediction, slice(None))

    def _plan(self) -> None:
        """Sizes batches and panels by what one example takes."""
        context = self._context
        sample = preflight(
            context.capture, self.examples, self._objective, context.batch_size, context.budget // 4
        )
        self.outputs, prepared = sample.outputs, self._prepare(sample.gradients)
        component_bytes = sum(tensor.nbytes for _, tensor in prepared.tensors()) // prepared.count
        held = self._width * max(1, component_bytes)
        passing = sample.pass_bytes + self._objective.example_bytes + held
        if (needed := passing + 2 * held) > context.budget:
            raise ValueError(
                f"One example needs about {size_text(needed)}, and max_memory allows "
                f"{size_text(context.budget)}. Raise max_memory, or choose fewer params."
            )
        fitting = preferred = context.budget // 4 // passing
        if context.device.type == "cpu":
            preferred = min(_CPU_BATCH_BYTES // passing, _LARGEST_CPU_BATCH)
        self.batch_size = max(
            1, min(fitting, context.batch_size or max(preferred, _LEAST_CPU_BATCH))
        )
        if sample.one_at_a_time:
            self.batch_size = 1
        widest_tile = math.isqrt(context.budget // 16 // _BYTES_A_PAIR)
        widest_tile //= self._width if self.crossed else 1
        self.panel_size = max(1, min(context.budget // 6 // held, widest_tile, _LARGEST_PANEL))

    def _sampled_scalars(self) -> Tensor:
        """Those of the same few examples each time, in float64 on the CPU."""
        batches = self.examples.sample(_COMPARED).batches(self.batch_size)
        values = []
        for batch in batches:
            values.append(self.scalars(self.predict(batch), batch).detach())
            require_finite([("loss or output", values[-1])], "{}", batch)
        return torch.cat(values).to("cpu", torch.float64)

    def _agree_with_ranks(self) -> None:
        own = self.batch_size, self.panel_size, self._sampled_scalars()
        batch_sizes, panel_sizes, scalars = zip(*self._context.ranks.gather(own), strict=True)
        self.batch_size, self.panel_size = min(batch_sizes), min(panel_sizes)
        dtype = self._context.capture.runner.model_dtype
        for rank, other in enumerate(scalars):
            if not are_same_values(scalars[0], other, dtype):
                raise ValueError(
                    "With distributed=True, every rank must pass the same loss, forward and of. "
                    f"They give other values on rank {rank} than on rank 0."
                )
