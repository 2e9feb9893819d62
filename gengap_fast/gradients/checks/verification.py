"""Checks real batches against plain autograd on examples that run alone.

What is compared is in `output_check.py` and `gradient_check.py`. This chooses when, and on which
examples, by seed and by size and never by the clock, so that a call always makes the same checks.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.capture.lessons import Lessons, Restart
from gengap_fast.gradients.capture.mixing.flow import Mixing
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.checks.gradient_check import GradientCheck
from gengap_fast.gradients.checks.output_check import interaction
from gengap_fast.gradients.losses.objectives import Component
from gengap_fast.gradients.model.graph import has_custom_backward

# A pass's cost is counted in bytes read and written. Checks up to this total are too cheap to skip,
# so a small call has every output checked.
_ALLOWANCE = 16 << 20
_PASS_OVERHEAD = 128 << 10
# How much further the allowance goes for a pass that is likely to mix its examples. Such a pass
# reruns as many examples alone as the allowance covers, and any other pass only a few.
_SUSPECT_DISCOUNT = 8
_LARGEST_PART = 32
_FIRST_INTERVAL, _INTERVAL_GROWTH = 8, 4
# How many examples' gradients one check compares, and how many more a whole call may add if the
# pass has hooks, a custom backward or operations across examples.
_FEW, _MANY = 3, 64


class Sample(NamedTuple):
    """The positions in a batch that are chosen for checking."""

    groups: list[list[int]]  # each runs again as a batch, for its outputs
    differentiated: list[int]  # each runs alone, for its output and its gradient
    spares: list[int]  # for a second opinion on a gradient, where a whole batch is too dear


class Verifier:
    """Decides which batches of one call are checked, and runs the checks."""

    def __init__(
        self, parameters: Mapping[str, Tensor], weight_bytes: int, lessons: Lessons
    ) -> None:
        self._check = GradientCheck(parameters)
        self._lessons, self._pass_cost = lessons, weight_bytes + _PASS_OVERHEAD
        self._allowance, self._extra_gradients = _ALLOWANCE, _MANY
        self._batches, self._next, self._interval = 0, 0, _FIRST_INTERVAL
        self._largest: dict[Hashable, int] = {}  # the largest batch checked, for each structure
        self._compared: set[Hashable] = set()

    def choose(self, trace: Trace, purpose: Hashable) -> Sample | None:
        """Picks the examples of this batch to check, or None if it goes unchecked."""
        batch, recorder, count = trace.batch, trace.recorder, len(trace.batch)
        is_due = self._is_due((recorder.signature, purpose), batch.nbytes())
        first, last = batch.rows[[0, -1]].tolist()
        identity = batch.source, first, last, count
        is_new = count > 1 and identity not in self._compared
        cost = 2 * self._pass_cost + recorder.output_bytes
        is_cheap = cost <= self._allowance
        is_thorough = is_cheap or recorder.flow.mixing > Mixing.NONE
        if not (is_due or (is_new and is_thorough)):
            return None
        self._compared.add(identity)
        self._allowance -= cost if is_cheap else 0
        alone, differentiated = self._take_singles(trace, is_due)
        # No smaller batch will do: half of a batch may well have the median of the whole.
        alone = count if is_new and recorder.flow.mixing == Mixing.POSSIBLE else alone

        order = np.random.default_rng([self._batches, first]).permutation(count).tolist()
        # The last example is checked early, as a capacity limit affects it first.
        order.remove(count - 1)
        order.insert(1, count - 1)
        rest = order[alone:]
        parts = (
            [rest[::2], rest[1::2]] if is_thorough else [rest[: min(-(-count // 4), _LARGEST_PART)]]
        )
        groups = [*([position] for position in order[differentiated:alone]), *filter(None, parts)]
        spares = [] if is_cheap else order[differentiated:][:_FEW]
        return Sample(groups, order[:differentiated], spares)

    def check_outputs(self, trace: Trace, groups: list[list[int]]) -> None:
        if fault := interaction(trace, ((rows, trace.again(rows).output) for rows in groups)):
            self._reject(trace, fault)

    def check_gradients(
        self,
        trace: Trace,
        sample: Sample,
        component: Component,
        gradients: Gradients,
        looped: Collection[str],
    ) -> None:
        verdict = self._check.run(
            trace, component, gradients, sample.differentiated, sample.spares, looped
        )
        if fault := interaction(trace, verdict.outputs):
            self._reject(trace, fault)
        if verdict.differing:
            self._reject(trace, verdict.differing)

    def differing_alone(self, trace: Trace, component: Component, gradients: Gradients) -> set[str]:
        """The parameters whose captured gradient is not autograd's, for a batch of one."""
        return self._check.run(trace, component, gradients, [0], [], ()).differing

    def _reject(self, trace: Trace, fault: Refusal | set[str]) -> NoReturn:
        if trace.is_channels_last:
            self._lessons.keeps_layout = True
        elif isinstance(fault, Refusal):
            raise fault
        else:
            self._lessons.looped |= fault
        raise Restart

    def _is_due(self, structure: Hashable, size: int) -> bool:
        """Whether a check is due: at growing intervals, or for a new structure or larger batch."""
        self._batches += 1
        if is_time := self._batches > self._next:
            self._next += self._interval
            self._interval *= _INTERVAL_GROWTH
        if is_novel := size >= 2 * self._largest.get(structure, 0):
            self._largest[structure] = max(size, 1)
        return is_time or is_novel

    def _take_singles(self, trace: Trace, is_due: bool) -> tuple[int, int]:
        """How many examples run alone, and how many are differentiated. Spends the allowance."""
        recorder, count = trace.recorder, len(trace.batch)
        is_suspect = recorder.flow.mixing > Mixing.NONE
        is_odd = is_suspect or recorder.has_hooks or has_custom_backward(trace.prediction.output)
        each = self._pass_cost + recorder.output_bytes // count
        each //= _SUSPECT_DISCOUNT if is_suspect else 1
        alone = min(count if is_odd else _FEW, count, self._allowance // 2 // each)
        self._allowance -= alone * each
        differentiated = max(1, min(alone, _FEW)) if is_due else 0
        extra = max(0, min(alone - differentiated, self._extra_gradients)) if is_odd else 0
        self._extra_gradients -= extra
        return max(alone, differentiated), differentiated + extra
