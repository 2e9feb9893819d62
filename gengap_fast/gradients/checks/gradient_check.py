"""Whether captured gradients are those that plain autograd gives for an example alone."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import norms, random_directions
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.losses.objectives import Component
from gengap_fast.gradients.model.graph import measured_gradients
from gengap_fast.gradients.model.runner import Prediction

_DIRECTIONS = 8


class Verdict(NamedTuple):
    differing: set[str]
    outputs: list[tuple[list[int], Tensor]]  # of the examples that ran alone


class _Errors(NamedTuple):
    names: list[str]
    errors: Tensor
    sizes: Tensor  # of autograd's gradients

    def beyond(self, tolerance: tolerances.GradientError) -> set[str]:
        allowed = tolerance.own * self.sizes + tolerance.whole * norms(self.sizes)
        within = (self.errors <= allowed).tolist()
        return {name for name, is_within in zip(self.names, within, strict=True) if not is_within}


class GradientCheck:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters

    def run(
        self,
        trace: Trace,
        component: Component,
        gradients: Gradients,
        positions: list[int],
        spares: list[int],
        looped: Collection[str],
    ) -> Verdict:
        """Compares the captured gradients at `positions` with autograd on each example alone.

        `spares` replace an example with no gradient, and give second opinions. `looped` parameters
        come from autograd already, so they only have to be repeatable.
        """
        close, far = tolerances.GRADIENTS[trace.precision]
        outputs, others = [], iter(spares)

        def measured(rows: list[int], at: int = 0) -> _Errors:
            prediction = trace.again(rows, trace.is_channels_last and len(rows) > 1)
            if len(rows) == 1:
                outputs.append((rows, prediction.output.detach()))
                prediction = _pinned(prediction, trace.prediction, rows[0])
            own = gradients.part(slice(rows[0], rows[0] + 1))
            return self._errors(own, component(prediction, rows)[at], trace.precision)

        def differing(position: int) -> set[str]:
            alone = measured([position])
            # Not by recursion, whose cycle would keep the batch's graph until the next collection.
            while not alone.sizes.any() and not alone.errors.any():
                if (position := next(others, -1)) < 0:
                    return set()
                alone = measured([position])
            if not (suspects := alone.beyond(close)):
                return suspects
            if suspects.difference(looped) and not alone.beyond(far):
                # Crossing a kink is chance, while a real fault shows in other examples too.
                if any(not suspects & measured([other]).beyond(close) for other in others):
                    return set()
                # A batch of copies, of the same size, rounds the example as its batch did.
                if not measured([position] * len(trace.batch), position).beyond(close):
                    return set()
            changes = (measured([position]).errors - alone.errors).abs()
            if alone._replace(errors=changes).beyond(close):
                raise Refusal(
                    f"The gradient of {trace.batch.name(position)} has another value each time, "
                    "even in eval mode. Look for F.dropout without training=self.training, or "
                    "other random draws in the model or the loss, and turn them off."
                )
            return suspects.difference(looped)

        return Verdict(set().union(*map(differing, positions)), outputs)

    def agrees(self, captured: Gradients, scalar: Tensor, precision: torch.dtype) -> bool:
        """Whether one example's `captured` gradient is that of `scalar`, and is not zero."""
        found = self._errors(captured, scalar, precision)
        return bool(found.sizes.any()) and not found.beyond(tolerances.GRADIENTS[precision][0])

    def _errors(self, captured: Gradients, scalar: Tensor, precision: torch.dtype) -> _Errors:
        def measure(name: str, part: Tensor | None) -> Tensor:
            return _norms(captured, name, part).to(scalar.device)

        found = measured_gradients(scalar, self._parameters, measure)
        found |= {name: measure(name, None) for name in captured.names() if name not in found}
        zeros = scalar.new_zeros(2)
        errors, sizes = (
            torch.stack([found.get(k, zeros) for k in self._parameters]).cpu().double().T
        )
        # In float16, autograd's gradient underflows or overflows where the captured one does not.
        limits = torch.finfo(precision)
        counts = errors.new_tensor([parameter.numel() for parameter in self._parameters.values()])
        errors = (errors - limits.smallest_normal * limits.eps * counts.sqrt()).clamp_min(0)
        lost = ~sizes.isfinite()
        return _Errors(
            list(self._parameters), errors.masked_fill(lost, 0), sizes.masked_fill(lost, 0)
        )


def _norms(captured: Gradients, name: str, true: Tensor | None) -> Tensor:
    """The norms of the captured gradient's error and of `true`. A `true` of None is zero."""
    sketched = _sketch(captured, name)
    found = captured.formed(name) if sketched is None else sketched[0]
    if true is None:
        error = torch.zeros(()) if found is None else norms(found)
        return torch.stack([error, 0 * error])
    true = true.to_dense().to(torch.promote_types(true.dtype, torch.float32))
    size = norms(true)
    if found is None:
        return size.repeat(2)
    true = true.to(found).reshape(len(found), -1)
    true = true if sketched is None else true @ sketched[1]
    return torch.stack([norms(found - true), size.to(found)])


def _sketch(captured: Gradients, name: str) -> tuple[Tensor, Tensor] | None:
    """A factored gradient times a few random directions, and the directions, if it is linear."""
    outer, lookup = captured.outer.get(name), captured.lookups.get(name)
    if (term := outer or lookup) is None or (outer and not outer.is_linear):
        return None
    rows, columns = term.matrix_shape
    directions = random_directions(columns, _DIRECTIONS, term.gradients)
    sketch = directions.new_zeros(rows, _DIRECTIONS)
    if outer:
        by_row, by_column = (factor[0, 0] for factor in outer.by_row_and_column)
        sketch += by_row @ (by_column.T @ directions)
    if lookup:
        sketch.index_add_(0, lookup.indices[0], lookup.gradients[0] @ directions)
    return sketch, directions


def _pinned(alone: Prediction, whole: Prediction, position: int) -> Prediction:
    """`alone` with the example's output values from its batch, as a loss magnifies rounding."""

    def pin(own: Tensor, values: Tensor) -> Tensor:
        count = len(whole.output)
        if own.numel() * count != values.numel():
            return own
        own = own.clone()
        own.detach().copy_(values.detach().reshape(count, *own.shape)[position])
        return own

    own_loss = alone.own_loss
    if own_loss and own_loss.call and whole.own_loss and whole.own_loss.call:
        pinned = pin(own_loss.call.input, whole.own_loss.call.input)
        own_loss = own_loss._replace(call=own_loss.call._replace(input=pinned))
    if known := whole.probabilities and alone.probabilities:
        alone = alone._replace(probabilities=known._replace(logits=pin(alone.logits, whole.logits)))
    return alone._replace(output=pin(alone.output, whole.output), own_loss=own_loss)
