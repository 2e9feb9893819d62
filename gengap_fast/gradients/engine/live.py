"""The gradients of a data set, in batches and panels that fit in memory.

A batch is what the model runs at once. A panel is the batches whose gradients are held together,
and a tile is the pairs of two panels. The budget gives a quarter to a batch, a sixth to each
panel, an eighth to gradients that are formed a block at a time, and a sixteenth to the tile. The
rest is for the data, for joining a panel's batches, and for what the allocator holds on to.
Gradients that are kept from a fit take an eighth, and then no batch of theirs runs.
"""

import functools
import math
import operator
from collections import ChainMap, Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from gengap_fast.common.memory import size_text
from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import Gradients, compacted, concatenated
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.checks.padding import blaming_padding
from gengap_fast.gradients.checks.preflight import Plan
from gengap_fast.gradients.checks.verification import Sample
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.kept import KeptGradients
from gengap_fast.gradients.engine.signing import require_same_on_ranks
from gengap_fast.gradients.losses.objectives import Objective, predicted_for, scalars_of
from gengap_fast.gradients.model.runner import Prediction

# On a CPU, larger batches cost page faults, and smaller ones slow the model's own kernels.
_CPU_BATCH_BYTES = 128 << 20
_LEAST_CPU_BATCH, _LARGEST_CPU_BATCH = 16, 2048
# Fused attention on CUDA stops at 65,535 sequences, and an example may be several.
_LARGEST_GPU_BATCH = 4096
# Larger panels gain nothing.
_LARGEST_PANEL = 4096
# Bytes for each pair in a tile: its float64 value, and the copies made in reducing it.
BYTES_A_PAIR = 24

Prepare = Callable[[Gradients], Gradients]
# Batches, each with a gradient for each of the objective's components.
Pass = Iterator[tuple[Batch, Iterator[Gradients]]]


@dataclass
class LiveGradients:
    """A data set's gradients, computed on demand and passed through `prepare` batch by batch."""

    context: CallContext
    examples: Examples
    objective: Objective
    plan: Plan
    prepare: Prepare
    batch_size: int
    panel_size: int
    crossed: bool  # whether tiles have every pair of components, or the sum over equal ones
    kept: KeptGradients | None = None  # filled as it rides on another objective's pass
    ride: Callable[[], object] | None = None  # makes that pass, if it has not been made
    wants_factors: bool = False  # even where they take far more memory than a gradient

    def each(self, label: str | None = None, rider: "LiveGradients | None" = None) -> Pass:
        """A pass over this rank's batches, in any order. `rider` reuses the forward passes."""
        return self.of(self.context.share(self.examples, self.batch_size, label), rider)

    def of(self, batches: Iterable[Batch], rider: "LiveGradients | None" = None) -> Pass:
        """A pass over `batches`. It forks the plan, so earlier passes cannot change its bits."""
        kept, batches = self.kept, self.padded(batches, rider)
        if kept and self.ride and kept.is_whole and not kept.examples:
            self.ride()
        if kept and kept.examples:
            return ((batch, map(self.prepare, [kept.of(batch.rows)])) for batch in batches)
        capture, riding = self._capture(), (rider, rider._capture()) if rider else None
        return ((batch, self._components(capture, batch, riding)) for batch in batches)

    def padded(
        self, batches: Iterable[Batch], rider: "LiveGradients | None" = None
    ) -> Iterable[Batch]:
        """`batches` in their order, with short ones joined where padding changes nothing."""
        # Kronecker factors take in all of an image's patches, and so would count the padding's.
        sizes = (term.gradients.shape[4:] for term in self.plan.sample.outer.values())
        if self.batch_size == 1 or (
            self.wants_factors and any(len(own) - own.count(1) > 1 for own in sizes)
        ):
            return batches
        own, other = (self.context.padding(x.examples, x.objective) for x in (self, rider or self))
        if own is None or other is None or own.padding != other.padding:
            return batches
        return own.padding.merged(batches, self.batch_size, self.batch_size * self.plan.data_bytes)

    def panel(self, span: range, advance: Advance) -> list[Gradients]:
        """The gradients of the examples in `span`, with one entry for each component."""
        parts, sizes = defaultdict(list), Counter[tuple[int, str]]()
        for batch, components in self.of(self.examples.batches(self.batch_size, span)):
            own = Counter[tuple[int, str]]()
            for number, gradients in enumerate(components):
                parts[number].append(gradients)
                for name, tensor in gradients.tensors():
                    own[number, name] += tensor.nbytes // gradients.count
            # Joining pads every example to the largest.
            size, lessons = (sizes := sizes | own).total(), self.context.attempts.lessons
            lessons.require_within(self.context.budget / 3, "held", size * len(span), len(span))
            advance(len(batch))
        self.context.attempts.at_once = len(span)
        return [concatenated(batches) for batches in parts.values()]

    def all_fallback(self, label: str | None = None) -> dict[str, str]:
        """Runs over all the data, to find the parameters that take the slow loop, and why."""
        capture = self._capture()
        for batch in self.context.share(self.examples, self.batch_size, label):
            deque(self._components(capture, batch), maxlen=0)
        return dict(ChainMap(*self.context.ranks.gather(capture.fallback)))

    def predictions(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Prediction]]:
        """Forward passes whose outputs are checked."""
        return map(functools.partial(self._predicted, self.plan.capture.fork(math.inf)), batches)

    def verified(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields `batches` after checking outputs, for a caller that runs the model itself."""
        return map(operator.itemgetter(0), self.predictions(batches))

    def _predicted(self, capture: Capture, batch: Batch) -> tuple[Batch, Prediction]:
        with blaming_padding(batch, capture.lessons):
            verifier, trace = self.context.verifier, capture.trace(batch, self.objective)
            if sample := verifier.choose(trace, None):
                alone = [[position] for position in sample.differentiated]
                verifier.check_outputs(trace, [*alone, *sample.groups])
            self._check_padding(trace, sample)
        return batch, trace.prediction

    def predict(self, batch: Batch) -> Prediction:
        return predicted_for(self.context.runner, self.objective, batch)

    def scalars(self, prediction: Prediction, batch: Batch) -> Tensor:
        return scalars_of(self.objective, prediction, batch)

    def _capture(self) -> Capture:
        capture = self.plan.capture.fork(self.context.budget // 3)
        capture.wants_factors = self.wants_factors
        return capture

    def _components(
        self, capture: Capture, batch: Batch, riding: "tuple[LiveGradients, Capture] | None" = None
    ) -> Iterator[Gradients]:
        self.context.tidy()
        self.context.attempts.at_once = len(batch)
        with blaming_padding(batch, capture.lessons):
            verifier, trace = self.context.verifier, capture.trace(batch, self.objective)
            if sample := verifier.choose(trace, type(self.objective)):
                verifier.check_outputs(trace, sample.groups)
            self._check_padding(trace, sample)
            if riding and (kept := riding[0].kept) and kept.is_whole:
                kept.add(batch.rows, compacted(*riding[0]._checked(riding[1], trace, sample)))
            yield from map(self.prepare, self._checked(capture, trace, sample))

    def _check_padding(self, trace: Trace, sample: Sample | None) -> None:
        if trace.batch.unpadded and (check := self.context.padding(self.examples, self.objective)):
            check.run(trace, sample)

    def _checked(
        self, capture: Capture, trace: Trace, sample: Sample | None
    ) -> Iterator[Gradients]:
        verifier, found = self.context.verifier, capture.gradients(trace, self.objective)
        for number, (component, gradients) in enumerate(found, 1):
            if sample and number.bit_count() == 1:
                verifier.check_gradients(trace, sample, component, gradients, capture.fallback)
            noted = self.context.noted.get((self.examples.identity, self.objective.key))
            if noted is not None and trace.scalars is not None:
                noted.append((trace.batch.rows, trace.scalars))
            yield gradients


def live_gradients(
    context: CallContext,
    examples: Examples,
    objective: Objective,
    prepare: Prepare = compacted,
    width: int = 1,
    crossed: bool = False,
) -> LiveGradients:
    """Sizes batches and panels by what one example takes. A panel holds `width` components."""
    plan, budget = context.plan(examples, objective), context.budget
    prepared, least = prepare(plan.sample.part(slice(None))), context.attempts.lessons.least_bytes
    held = width * max(1, prepared.example_bytes)
    passing = plan.pass_bytes + held
    if (needed := passing + 2 * held) > budget:
        raise Refusal(
            f"One example needs about {size_text(needed)}, and max_memory allows "
            f"{size_text(budget)}. Raise max_memory, or choose fewer params."
        )
    # A batch is read, joined, and copied for the model.
    passing += 3 * plan.data_bytes
    passing, held = max(passing, least.get("passing", 0)), max(held, least.get("held", 0))
    fitting = preferred = 1 if plan.one_at_a_time else budget // 4 // passing
    if context.device.type == "cpu":
        preferred = min(_CPU_BATCH_BYTES // passing, _LARGEST_CPU_BATCH)
    else:
        fitting = min(fitting, _LARGEST_GPU_BATCH)
    size = min(fitting, context.options.batch_size or max(preferred, _LEAST_CPU_BATCH))
    widest_tile = math.isqrt(budget // 16 // BYTES_A_PAIR) // (width if crossed else 1)
    panel = min(budget // 6 // held, widest_tile, _LARGEST_PANEL)
    if halvings := context.attempts.lessons.halvings:
        size, panel = (min(count, len(examples.whole)) >> halvings for count in (size, panel))
    size, panel = 1 if context.attempts.lessons.length_axis else max(1, size), max(1, panel)
    if context.ranks.size > 1:
        sizes, panels = zip(*context.ranks.gather((size, panel)), strict=True)
        size, panel = min(sizes), min(panels)
        require_same_on_ranks(context, examples, objective)
    return LiveGradients(context, examples, objective, plan, prepare, size, panel, crossed)
