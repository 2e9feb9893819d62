"""From a batch to its per-example gradients: record, prove coverage, find owners, fall back."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.gradients.batches import Batch, Examples
from gengap_fast.gradients.coverage import Coverage, is_routed_by_shape
from gengap_fast.gradients.fallback import looped_gradients
from gengap_fast.gradients.forward import Prediction, Predictor
from gengap_fast.gradients.independence import require_independent
from gengap_fast.gradients.objectives import Column, Objective
from gengap_fast.gradients.ownership import Layout, find_layouts
from gengap_fast.gradients.recorder import Recorder, Use
from gengap_fast.gradients.terms import Gradients, Outer

_PROBE_SIZE = 3


class Probe(NamedTuple):
    gradients: Gradients
    pass_bytes: int  # what the model's passes need for one example
    one_at_a_time: bool  # whether the model computes its own loss, which is a batch's mean


class _Trace(NamedTuple):
    batch: Batch
    prediction: Prediction
    recorder: Recorder
    with_labels: bool


class Capture:
    """Captures gradients for the length of one call, and keeps what it learns about the model."""

    def __init__(self, predictor: Predictor, parameters: Mapping[str, Tensor]) -> None:
        self.predictor = predictor
        self.parameters = parameters
        self.fallback: dict[str, str] = {}  # why each parameter takes it
        self._copy_inputs = False
        self._layouts: dict[Hashable, list[Layout | None]] = {}

    def probe(self, examples: Examples, objective: Objective) -> Probe:
        """Runs the checks that are too dear for every batch, on a few of the largest examples."""
        segment = max(examples.segments, key=Batch.example_size)
        last = len(segment) - 1
        batch = segment.take([last * k // (_PROBE_SIZE - 1) for k in range(_PROBE_SIZE)])
        trace = (
            self._trace(batch.take([0]), objective)
            if self._offers_labels(batch, objective)
            else None
        )
        if trace is None or trace.prediction.own_loss is None:
            trace = self._trace(batch, objective)
            require_independent(self.predictor, batch, trace.prediction.output)
        gradients = next(self._differentiate(trace, objective))
        stored = sum(tensor.nbytes for _, tensor in gradients.tensors())
        # Activations, their gradients, and the terms that are made of them.
        pass_bytes = (2 * trace.recorder.output_bytes + stored) // len(trace.batch)
        return Probe(gradients, pass_bytes, trace.prediction.own_loss is not None)

    def gradients(self, batch: Batch, objective: Objective) -> Iterator[Gradients]:
        """One result for each of the objective's columns."""
        return self._differentiate(self._trace(batch, objective), objective)

    def _offers_labels(self, batch: Batch, objective: Objective) -> bool:
        return objective.allows_own_loss and self.predictor.takes_labels(batch)

    def _trace(self, batch: Batch, objective: Objective) -> _Trace:
        with_labels = self._offers_labels(batch, objective)
        inputs = self.predictor.inputs(batch, with_labels)
        fast = {name: p for name, p in self.parameters.items() if name not in self.fallback}
        with Recorder(fast, self._copy_inputs) as recorder:
            result = self.predictor.call(inputs)
        if not recorder.inputs_are_intact():
            self._copy_inputs = True
            return self._trace(batch, objective)
        prediction = self.predictor.interpret(result, batch, with_labels)
        return _Trace(batch, prediction, recorder, with_labels)

    def _differentiate(self, trace: _Trace, objective: Objective) -> Iterator[Gradients]:
        coverage = Coverage(trace.recorder.uses, self.parameters)
        operations = coverage.walk(trace.prediction.output)
        for column in objective.columns(trace.prediction, trace.batch):
            scalars = column(trace.prediction, slice(None))
            _require_finite([("loss or output", scalars.detach())], trace.batch)
            if not scalars.requires_grad:
                raise ValueError(
                    "The output has no gradient with respect to the chosen parameters. Look for "
                    "torch.no_grad() or .detach() in the model or the loss, and check params=."
                )
            coverage.walk(scalars)
            gradients = self._column_gradients(trace, coverage, operations, column, scalars)
            described = [(f"gradient of {name!r}", tensor) for name, tensor in gradients.tensors()]
            _require_finite(described, trace.batch)
            del described
            yield gradients

    def _column_gradients(
        self,
        trace: _Trace,
        coverage: Coverage,
        operations: Sequence[str],
        column: Column,
        scalars: Tensor,
    ) -> Gradients:
        batch = trace.batch
        uses = [use for use in trace.recorder.uses if use in coverage.reached]
        for name in coverage.missed:
            self.fallback.setdefault(name, "it has a use with no fast rule")
        output_gradients = _backward(scalars, uses, torch.ones_like(scalars))
        layouts = self._find_layouts(scalars, uses, output_gradients, operations)
        for use, layout in zip(uses, layouts, strict=True):
            if layout is None:
                reason = "its rows do not each belong to one example, in a regular order"
                self.fallback.update(dict.fromkeys(use.names, reason))

        gradients = Gradients(len(batch))
        use_counts = Counter(name for use in uses for name in use.names)
        for use, layout in zip(reversed(uses), reversed(layouts), strict=True):
            # Popped, so that each is freed as soon as its terms are made.
            rows = output_gradients.pop()
            if layout is not None:
                self._add_terms(gradients, use, layout, rows, use_counts)
        slow = {
            name: parameter
            for name, parameter in self.parameters.items()
            if name in self.fallback and (name in coverage.missed or name in use_counts)
        }
        if slow:
            output = trace.prediction.output
            gradients.dense |= looped_gradients(
                self.predictor, slow, batch, output, column, trace.with_labels
            )
        return gradients

    def _find_layouts(
        self,
        scalars: Tensor,
        uses: Sequence[Use],
        gradients: Sequence[Tensor],
        operations: Sequence[str],
    ) -> Sequence[Layout | None]:
        count = len(scalars)
        if count == 1 or not uses:
            return [Layout(1, use.rows) for use in uses]
        graph = operations, tuple((use.weight, use.bias, use.rows / count) for use in uses)
        if graph in self._layouts:
            return self._layouts[graph]
        findings = find_layouts(count, gradients, lambda w: _backward(scalars, uses, w.to(scalars)))
        layouts = [finding.layout for finding in findings]
        if is_routed_by_shape(operations) and all(finding.certain for finding in findings):
            self._layouts[graph] = layouts
        return layouts

    def _add_terms(
        self, into: Gradients, use: Use, layout: Layout, rows: Tensor, use_counts: Counter[str]
    ) -> None:
        weight, bias = (None if name in self.fallback else name for name in (use.weight, use.bias))
        inputs, gradients = (
            layout.by_example(tensor).to(self.predictor.device, self.predictor.dtype)
            for tensor in (use.by_row(use.call.input.detach()), rows)
        )
        terms = use.call.terms(inputs, gradients)
        if isinstance(terms, Outer) and weight and use_counts[weight] == 1:
            fused = bias if bias and use_counts[bias] == 1 else None
            into.outer[weight] = replace(terms, bias=fused)
            weight, bias = None, None if fused else bias
        # What is left is summed over its uses, which gives a shared weight its cross terms.
        for slot, name in enumerate((weight, bias)):
            if name is None:
                continue
            if isinstance(terms, Outer):
                part = (terms.bias_gradients() if slot else terms.weight_gradients()).flatten(1)
            else:
                part = terms[slot]
            into.dense[name] = into.dense[name].add_(part) if name in into.dense else part


def _backward(scalars: Tensor, uses: Sequence[Use], weights: Tensor) -> list[Tensor]:
    """The gradient at each use's output, by row. No weight gradient is computed."""
    if not uses:
        return []
    edges = [use.output for use in uses]
    gradients = torch.autograd.grad(scalars, edges, weights, retain_graph=True, allow_unused=True)
    return [
        use.by_row(use.call.input.new_zeros(use.output_shape) if rows is None else rows)
        for use, rows in zip(uses, gradients, strict=True)
    ]


def _require_finite(tensors: Sequence[tuple[str, Tensor]], batch: Batch) -> None:
    # A sum is the cheapest test. If it only overflowed, the search finds nothing.
    if not tensors or torch.stack([tensor.sum() for _, tensor in tensors]).isfinite().all():
        return
    for what, tensor in tensors:
        finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
        if not finite.all():
            raise ValueError(
                f"The {what} is not finite for {batch.name(int((~finite).nonzero()[0]))}, so it "
                "has no finite gradient. Check that example, and the weights, for NaN or infinity."
            )
