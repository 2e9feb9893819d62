"""Runs a few examples first, for the checks and the sizes that are too dear for every batch."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gengap_fast.gradients.batches import Batch, Examples
from gengap_fast.gradients.capture import Capture
from gengap_fast.gradients.channels_last import suits_channels_last
from gengap_fast.gradients.forward import Prediction
from gengap_fast.gradients.graph import operation
from gengap_fast.gradients.independence import (
    require_repeatable,
    require_same_alone,
    require_same_among_copies,
)
from gengap_fast.gradients.losses import split_own_loss
from gengap_fast.gradients.objectives import Objective
from gengap_fast.gradients.terms import Gradients
from gengap_fast.gradients.trace import Trace

# What a model raises for a batch of a size that it cannot take.
_REFUSALS = (ValueError, RuntimeError, IndexError, AssertionError)


class Probe(NamedTuple):
    gradients: Gradients
    pass_bytes: int  # what the model's passes need for one example
    one_at_a_time: bool  # whether the loss is the model's own, and cannot be split by example
    outputs: int  # how many the model has for one example


def probe(
    capture: Capture, examples: Examples, objective: Objective, batch_size: int | None
) -> Probe:
    """On the largest examples, which bound the memory that the others need."""
    largest = max(examples.segments, key=Batch.example_size)
    if all(map(capture.chain.vouches_for, examples.segments)):
        # A user's loss may be random, and torch's convolutions have faults that the tests show.
        if not (objective.runs_users_code or capture.chain.convolves):
            trace = capture.trace(largest.take([0]), objective)
            return _measured(trace, next(capture.gradients(trace, objective)), objective, False)
        if suits_channels_last(capture.predictor, _three_of(largest)):
            capture.channels_last.add(largest.inputs.shape[1:])
    longest = max(examples.segments, key=len)
    if len(largest) == 1 < len(longest):
        # Among copies of itself, an example shows no interaction.
        _probe_segment(capture, longest, objective, batch_size)
    return _probe_segment(capture, largest, objective, batch_size)


def _three_of(segment: Batch) -> Batch:
    return segment.take([0, (len(segment) - 1) // 2, len(segment) - 1])


def _probe_segment(
    capture: Capture, segment: Batch, objective: Objective, batch_size: int | None
) -> Probe:
    run = functools.partial(capture.trace, objective=objective)
    batch = _three_of(segment)
    try:
        trace = run(batch)
    except _REFUSALS:
        takes_labels = objective.uses_own_loss and capture.predictor.takes_labels(batch)
        if batch_size != 1 and not takes_labels:
            raise
        trace = run(batch.take([0]))
        if batch_size != 1 and trace.prediction.own_loss is None:
            raise

    middle, alone = len(trace.batch) // 2, None
    # Batch statistics need company, and so does a careless squeeze. The copies tell which.
    with contextlib.suppress(*_REFUSALS):
        alone = capture.predictor.predict(trace.batch.take([middle]), trace.with_labels)
    if alone is not None:
        require_same_alone(run, trace, middle, alone.output)
    copies = run(trace.batch.take([middle] * len(trace.batch)))
    require_same_among_copies(run, trace, middle, copies)
    has_own_loss = objective.uses_own_loss and trace.prediction.own_loss is not None
    one_at_a_time = has_own_loss and not _splits_by_example(trace, middle, alone)
    if one_at_a_time:
        capture.predictor.splits_own_loss = False
        trace = copies = run(trace.batch.take([middle]))
        middle = 0
    gradients = next(capture.gradients(trace, objective))
    # Now that the rows' owners are known, this compares the layers' inputs too.
    require_same_among_copies(run, trace, middle, copies)
    return _measured(trace, gradients, objective, one_at_a_time)


def _measured(
    trace: Trace, gradients: Gradients, objective: Objective, one_at_a_time: bool
) -> Probe:
    if objective.runs_users_code:
        column = next(iter(objective.columns(trace.prediction, trace.batch)))
        first, second = (column(trace.prediction, slice(None)) for _ in range(2))
        require_repeatable(first, second, trace)

    stored = sum(tensor.nbytes for _, tensor in gradients.tensors())
    # Activations, their gradients, and the terms that are made of them.
    pass_bytes = (2 * trace.recorder.output_bytes + stored) // len(trace.batch)
    return Probe(gradients, pass_bytes, one_at_a_time, trace.prediction.output[0].numel())


def _splits_by_example(trace: Trace, position: int, alone: Prediction | None) -> bool:
    """Whether splitting the model's own loss gives each example the loss that it has alone."""
    output, _, own = trace.prediction
    if own is None or own.call is None or len(output) == 1:
        return False
    single = alone.own_loss if alone else None
    if single is None or single.call is None:
        return False
    # Class weights that are made anew in each call may come from the batch's labels.
    for name, option in own.call.options.items():
        other = single.call.options.get(name)
        if option is not other and (
            isinstance(option, Tensor) or isinstance(other, Tensor) or option != other
        ):
            return False
    source: Any = output
    if output.grad_fn is not None and operation(output.grad_fn) == "ToCopy":
        # The output has been widened since the model's loss read it.
        below: Any = output.grad_fn.next_functions[0]
        source = GradientEdge(*below)
    try:
        losses = split_own_loss(own, trace.batch)
        # Equal values alone would pass under a head of zeros, whatever the order of the rows.
        (slopes,) = torch.autograd.grad(losses[position], source, retain_graph=True)
    except _REFUSALS:
        return False
    tolerance = max(1e-4, 16 * torch.finfo(trace.model_dtype).eps)
    return not (slopes[:position].any() or slopes[position + 1 :].any()) and torch.allclose(
        losses[position], single.value.to(losses), tolerance, tolerance
    )
