"""From a batch to its per-example gradients: record, prove coverage, find owners, fall back."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import sent
from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.data.trees import leaves, tensors_in
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.capture.assembly import Assembly
from gengap_fast.gradients.capture.coverage import Coverage
from gengap_fast.gradients.capture.fallback import looped_gradients
from gengap_fast.gradients.capture.lessons import Lessons
from gengap_fast.gradients.capture.mixing.flow import Flow, Mixing
from gengap_fast.gradients.capture.origins import Origins
from gengap_fast.gradients.capture.ownership import (
    Layout,
    Routing,
    RowOwnership,
    all_hold,
    find_layouts,
)
from gengap_fast.gradients.capture.recorder import Recorder
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.capture.uses import Use
from gengap_fast.gradients.losses.objectives import Component, Objective
from gengap_fast.gradients.model.graph import is_routed_by_shape, prepare_backward
from gengap_fast.gradients.model.runner import ModelRunner

_NO_RULE = "it meets the data in a call of {} that no fast rule covers"
_UNSEEN = "it is used out of sight: in TorchScript, a custom autograd function or the loss"
_SHARED = "what its layer computes or looks up is shared between examples"
_DIFFERS = (
    "its rule differs from autograd on an example alone, as under a hook or a custom backward"
)


def mixes_gradients(fallback: Mapping[str, str]) -> bool:
    """Whether a batch's backward pass may be other than the sum of its examples'."""
    return not {_SHARED, _DIFFERS}.isdisjoint(fallback.values())


class _WrongGuessError(Exception):
    """A call guessed to have per-example rows is shared by the batch, so the model must rerun."""


class Capture:
    """Captures gradients batch after batch, and keeps what it learns about the model."""

    def __init__(
        self, runner: ModelRunner, parameters: Mapping[str, Tensor], lessons: Lessons
    ) -> None:
        self.runner = runner
        self.parameters = parameters
        self.fallback: dict[str, str] = {}  # with the reason
        self.lessons = lessons
        self.channels_last: set[torch.Size] = set()  # the shapes of example that run so
        self.wants_factors = False  # even where they take far more memory than a gradient
        self._shared_sites: set[Hashable] = set()
        self._copy_inputs, self._room = False, math.inf
        self._layouts: dict[Hashable, tuple[set[int], list[RowOwnership]]] = {}
        # For each structure of a pass, the batch sizes at which it has proved batch-first.
        self._batch_first: dict[Hashable, set[int]] = {}

    def fork(self, room: float) -> "Capture":
        """A copy for one pass, which restarts the call if a batch needs over `room` bytes."""
        other = copy.copy(self)
        other.fallback = dict(self.fallback)
        other.fallback.update(dict.fromkeys(self.lessons.looped, _DIFFERS))
        other._shared_sites, other._room = set(self._shared_sites), room
        return other

    def trace(self, batch: Batch, objective: Objective) -> Trace:
        self.fallback.update(dict.fromkeys(self.lessons.looped, _DIFFERS))
        self.runner.length_axis = self.lessons.length_axis
        return self.runner.despite_squeeze(len(batch), lambda: self._trace(batch, objective))

    def _trace(self, batch: Batch, objective: Objective) -> Trace:
        with_labels = objective.offers_labels and self.runner.takes_labels(batch)
        is_channels_last = not self.lessons.keeps_layout and (
            type(batch.inputs) is Tensor and batch.inputs.shape[1:] in self.channels_last
        )
        inputs = self.runner.inputs(batch, with_labels, is_channels_last)
        origins = Origins(self.parameters, set(self.fallback))
        for tensor in (tensors := tensors_in(inputs)):
            origins.mark_as_data(tensor)
        has_rows = len(tensors) <= sum(isinstance(x, Tensor) for x in leaves(inputs))
        flow = Flow(len(batch), tensors, has_rows)
        # Sizes are doubled, as each activation has a gradient of the same size.
        recorder = Recorder(
            origins,
            flow,
            len(batch),
            self._shared_sites,
            self._copy_inputs,
            lambda size: self._reserve(2 * size, batch),
        )
        try:
            with recorder:
                result = self.runner.call(inputs, with_labels, batch)
        except TypeError:
            if not (with_labels and batch.label_key and self.runner.refuses_labels):
                raise
            return self.trace(batch, objective)
        except IndexError as error:
            if not (with_labels and str(error).startswith("Target")):
                raise
            for position in range(len(batch)) if len(batch) > 1 else ():
                self.trace(batch.take([position]), objective)
            raise Refusal(f"A label is out of range in {batch.name(0)}: {error}") from error
        if not recorder.inputs_are_intact():
            self._copy_inputs = True
            return self.trace(batch, objective)
        flow.end([x for x in tree_leaves(result.result) if isinstance(x, Tensor)])
        prediction = self.runner.interpret(result, batch)
        return Trace(
            batch, prediction, recorder, with_labels, self.runner, is_channels_last, self.lessons
        )

    def gradients(
        self, trace: Trace, objective: Objective
    ) -> Iterator[tuple[Component, Gradients]]:
        """Each of the objective's components, with its gradients."""
        done = 0
        while True:
            try:
                for found in self._components(trace, objective, done):
                    done += 1
                    yield found
                return
            except _WrongGuessError:
                trace = self.trace(trace.batch, objective)

    def _components(
        self, trace: Trace, objective: Objective, first: int
    ) -> Iterator[tuple[Component, Gradients]]:
        prepare_backward(trace.prediction.output)
        coverage = Coverage(trace.recorder.uses, self.parameters)
        routings = (trace.batch.layout(), *coverage.walk(trace.prediction.output))
        routings += (None,) * trace.recorder.has_hooks
        for component in itertools.islice(
            objective.components(trace.prediction, trace.batch), first, None
        ):
            scalars = component(trace.prediction, slice(None))
            trace.scalars = scalars.detach()
            require_finite([("loss or output", trace.scalars)], "{}", trace.batch)
            coverage.walk(scalars)
            # A guess that no gradient tests can still make constants look like data, as in DoRA.
            untested = {u.guessed_site for u in trace.recorder.uses if u not in coverage.reached}
            if coverage.missed - self.fallback.keys() and untested - {None}:
                self._shared_sites |= untested - {None}
                raise _WrongGuessError
            for name in coverage.missed:
                function = trace.recorder.unruled.get(name)
                self.fallback.setdefault(name, _NO_RULE.format(function) if function else _UNSEEN)
            # An expert may get no rows at all.
            uses = [
                u for u in trace.recorder.uses if u in coverage.reached and u.output_shape.numel()
            ]
            uses = uses if scalars.requires_grad else []
            gradients = self._fast_gradients(uses, scalars, routings, trace)
            used = coverage.missed.union(*(use.names for use in uses)) & self.fallback.keys()
            if slow := {name: p for name, p in self.parameters.items() if name in used}:
                size = sum(parameter.numel() for parameter in slow.values())
                self._reserve(len(trace.batch) * size * self.runner.dtype.itemsize, trace.batch)
                gradients.dense |= looped_gradients(slow, trace, component)
            require_finite(gradients.tensors(), "gradient of {!r}", trace.batch)
            yield component, gradients

    def _reserve(self, size: int, batch: Batch) -> None:
        if size > self._room:
            self.lessons.require_within(self._room, "passing", size, len(batch))

    def _fast_gradients(
        self, uses: Sequence[Use], scalars: Tensor, routings: Sequence[Hashable], trace: Trace
    ) -> Gradients:
        batch, output_gradients = trace.batch, _backward(scalars, uses, torch.ones_like(scalars))
        structure = _structure(trace.recorder, uses, routings)
        plain = [Layout(1, use.rows // len(batch)) for use in uses]
        counts = self._batch_first.get(structure, set())
        # A finding is trusted only at another batch size, which shows that rows grow with the
        # batch. A table of two rows, one per class, can look like two examples' rows.
        if len(batch) == 1 or not uses or counts - {len(batch)}:
            ownerships = [RowOwnership(layout, True) for layout in plain]
        else:
            is_kept = structure is None and is_routed_by_shape(routings)
            ownerships = self._find_layouts(scalars, uses, output_gradients, routings, is_kept)
            if structure and [x for x, *_ in ownerships if isinstance(x, Layout)] == plain:
                self._batch_first[structure] = counts | {len(batch)}
        self._learn(uses, ownerships)
        reserve, routed = functools.partial(self._reserve, batch=batch), dict[str, bool]()
        assembly = Assembly(len(batch), self.parameters, self.fallback, self.wants_factors, reserve)
        device, dtype = self.runner.device, self.runner.dtype
        for use, (layout, *_) in zip(reversed(uses), reversed(ownerships), strict=True):
            # Popped, so that each is freed as soon as its terms are made.
            rows = output_gradients.pop()
            if layout is None:
                continue
            if isinstance(layout, Routing):
                routed |= dict.fromkeys(use.names, layout.is_complete)
            if (inputs := use.call.input_rows()) is not None:
                inputs = layout.by_example(inputs)
                inputs = inputs.to(device, dtype if inputs.is_floating_point() else None)
            assembly.add(use, inputs, layout.by_example(rows, padding=True).to(device, dtype))
        return assembly.gradients(routed)

    def _learn(self, uses: Sequence[Use], ownerships: Sequence[RowOwnership]) -> None:
        wrong = {
            use.guessed_site
            for use, ownership in zip(uses, ownerships, strict=True)
            if use.guessed_site and not isinstance(ownership.layout, Layout)
        }
        if wrong:
            self._shared_sites |= wrong
            raise _WrongGuessError
        for use, (layout, *_) in zip(uses, ownerships, strict=True):
            if layout is None:
                self.fallback.update(
                    {name: _SHARED for name in use.names if name not in self.fallback}
                )

    def _find_layouts(
        self,
        scalars: Tensor,
        uses: Sequence[Use],
        gradients: Sequence[Tensor],
        routings: Sequence[Hashable],
        is_kept: bool,
    ) -> list[RowOwnership]:
        count = len(scalars)
        graph = routings, tuple((*use.names, use.rows / count) for use in uses)
        counts, known = self._layouts.get(graph, (set(), []))
        if counts - {count} and all_hold(known, gradients):
            return known
        ownerships = find_layouts(
            count,
            gradients,
            lambda w: _backward(scalars, uses, sent(w, scalars.device, scalars.dtype)),
            is_kept,
        )
        if is_kept and all(ownership.certain for ownership in ownerships):
            if [one.layout for one in known] != [one.layout for one in ownerships]:
                counts, known = set(), ownerships
            self._layouts[graph] = (
                counts | {count},
                list(map(RowOwnership.joined, ownerships, known)),
            )
        return ownerships


def _structure(recorder: Recorder, uses: Sequence[Use], routings: Sequence[Hashable]) -> Hashable:
    """A key for passes that differ only in their sizes, and keep the examples apart and first.

    None for any other pass.
    """
    is_apart = recorder.flow.mixing == Mixing.NONE and is_routed_by_shape(routings)
    if not is_apart or not all(use.is_batch_first for use in uses):
        return None
    return recorder.signature, tuple((*use.names, len(use.call.row_shape)) for use in uses)


def _backward(scalars: Tensor, uses: Sequence[Use], weights: Tensor) -> list[Tensor]:
    """The gradient at each use's output, by row. No weight gradient is computed."""
    if not uses:
        return []
    edges = [use.output for use in uses]
    # Where the pass goes on below an edge, autograd gives its gradient from before any hook.
    hooked: dict[Use, Tensor | None] = {}

    def keep(use: Use, gradients: tuple[Tensor | None, ...]) -> None:
        hooked[use] = gradients[use.output.output_nr]

    with contextlib.ExitStack() as stack:
        for use in uses:
            stack.enter_context(use.output.node.register_prehook(functools.partial(keep, use)))
        found = torch.autograd.grad(scalars, edges, weights, retain_graph=True, allow_unused=True)
    gradients = (hooked.pop(use, rows) for use, rows in zip(uses, found, strict=True))
    return [
        use.call.by_row(scalars.new_zeros(use.output_shape) if rows is None else rows)
        for use, rows in zip(uses, gradients, strict=True)
    ]
