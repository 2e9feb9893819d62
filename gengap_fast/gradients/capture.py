"""From a batch to its per-example gradients: record, prove coverage, find owners, fall back."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gengap_fast.gradients.batches import Batch
from gengap_fast.gradients.coverage import Coverage, is_routed_by_shape, prepare_backward
from gengap_fast.gradients.fallback import looped_gradients
from gengap_fast.gradients.forward import Predictor
from gengap_fast.gradients.objectives import Column, Objective
from gengap_fast.gradients.ownership import Finding, Layout, find_layouts
from gengap_fast.gradients.recorder import Recorder, Use
from gengap_fast.gradients.terms import Gradients, Outer
from gengap_fast.gradients.trace import Trace


class Capture:
    """Captures gradients for the length of one call, and keeps what it learns about the model."""

    def __init__(self, predictor: Predictor, parameters: Mapping[str, Tensor]) -> None:
        self.predictor = predictor
        self.parameters = parameters
        self.fallback: set[str] = set()
        self._copy_inputs = False
        self._layouts: dict[Hashable, list[Finding]] = {}

    def trace(self, batch: Batch, objective: Objective) -> Trace:
        with_labels = objective.offers_labels and self.predictor.takes_labels(batch)
        inputs = self.predictor.inputs(batch, with_labels)
        fast = {name: p for name, p in self.parameters.items() if name not in self.fallback}
        try:
            with Recorder(fast, self._copy_inputs) as recorder:
                result = self.predictor.call(inputs)
        except TypeError as error:
            if not (with_labels and "unexpected keyword argument 'labels'" in str(error)):
                raise
            # A wrapper's **kwargs promised more than the model inside it takes.
            self.predictor.refuses_labels = True
            return self.trace(batch, objective)
        except IndexError as error:
            if not (with_labels and str(error).startswith("Target")):
                raise
            raise ValueError(
                f"A label is out of range in the batch that starts with {batch.name(0)}: {error}"
            ) from error
        if not recorder.inputs_are_intact():
            self._copy_inputs = True
            return self.trace(batch, objective)
        prediction = self.predictor.interpret(result, batch, with_labels)
        return Trace(batch, prediction, recorder, with_labels, self.predictor.model_dtype)

    def gradients(self, trace: Trace, objective: Objective) -> Iterator[Gradients]:
        """One result for each of the objective's columns."""
        prepare_backward(trace.prediction.output)
        coverage = Coverage(trace.recorder.uses, self.parameters)
        operations = coverage.walk(trace.prediction.output)
        for column in objective.columns(trace.prediction, trace.batch):
            scalars = column(trace.prediction, slice(None))
            _require_finite([("loss or output", scalars.detach())], "{}", trace.batch)
            if not scalars.requires_grad:
                raise ValueError(
                    "The output has no gradient with respect to the chosen parameters. Look for "
                    "torch.no_grad() or .detach() in the model or the loss, and check params=."
                )
            coverage.walk(scalars)
            gradients = self._column_gradients(
                trace, objective, coverage, operations, column, scalars
            )
            _require_finite(gradients.tensors(), "gradient of {!r}", trace.batch)
            yield gradients

    def _column_gradients(
        self,
        trace: Trace,
        objective: Objective,
        coverage: Coverage,
        operations: Sequence[str],
        column: Column,
        scalars: Tensor,
    ) -> Gradients:
        batch = trace.batch
        uses = [use for use in trace.recorder.uses if use in coverage.reached]
        self.fallback |= coverage.missed
        output_gradients = _backward(scalars, uses, torch.ones_like(scalars))
        findings = self._find_layouts(scalars, uses, output_gradients, operations)
        for use, (layout, certain) in zip(uses, findings, strict=True):
            use.known_layout = layout if certain else None
            if layout is None:
                self.fallback.update(use.names)

        gradients = Gradients(len(batch))
        use_counts = Counter(name for use in uses for name in use.names)
        for use, (layout, _) in zip(reversed(uses), reversed(findings), strict=True):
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
            run = functools.partial(self.trace, objective=objective)
            gradients.dense |= looped_gradients(self.predictor, slow, trace, column, run)
        return gradients

    def _find_layouts(
        self,
        scalars: Tensor,
        uses: Sequence[Use],
        gradients: Sequence[Tensor],
        operations: Sequence[str],
    ) -> list[Finding]:
        count = len(scalars)
        if count == 1 or not uses:
            return [Finding(Layout(1, use.rows), True) for use in uses]
        graph = operations, tuple((use.weight, use.bias, use.rows / count) for use in uses)
        if graph in self._layouts:
            return self._layouts[graph]
        findings = find_layouts(count, gradients, lambda w: _backward(scalars, uses, w.to(scalars)))
        if is_routed_by_shape(operations) and all(finding.certain for finding in findings):
            self._layouts[graph] = findings
        return findings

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


def _require_finite(tensors: Sequence[tuple[str, Tensor]], what: str, batch: Batch) -> None:
    # A sum is the cheapest test. If it only overflowed, the search finds nothing.
    if not tensors or torch.stack([tensor.sum() for _, tensor in tensors]).isfinite().all():
        return
    for name, tensor in tensors:
        finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
        if not finite.all():
            example = batch.name(int((~finite).nonzero()[0]))
            raise ValueError(
                f"The {what.format(name)} is not finite for {example}. "
                "Check that example, and the weights, for NaN or infinity."
            )
