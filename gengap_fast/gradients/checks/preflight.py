"""Runs two examples first, to plan the capture: its sizes, its layout and how its loss splits."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.data.classes import class_axes, is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.checks.channels_last import may_gain_from_channels_last
from gengap_fast.gradients.checks.coupling import is_torchs_own, require_separable
from gengap_fast.gradients.checks.freezing import with_others_frozen
from gengap_fast.gradients.checks.intent import require_as_meant
from gengap_fast.gradients.checks.lengths import find_length_axis
from gengap_fast.gradients.checks.loss_trials import ModelsOwnLoss, UsersLoss, varied_batch
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.gradients.losses.per_example import split_own_loss
from gengap_fast.gradients.model.graph import operation
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS

# The most examples that show whether a user's loss couples them, and whether a model's own does.
_TRIED_ON_A_LOSS, _TRIED_ON_A_MODEL = 128, 8
_TRIED_FOR_A_LENGTH = 64
_LOSS_TRIAL_BYTES = 32 << 20


class Plan(NamedTuple):
    capture: Capture  # never used itself: each pass over the data takes a fork of it
    sample: Gradients
    pass_bytes: int  # what the model's passes need for one example
    data_bytes: int
    one_at_a_time: bool  # whether the loss is the model's own, and cannot be split by example
    outputs: int  # how many the model has for one example


def preflight(
    capture: Capture, examples: Examples, objective: Objective, batch_size: int | None, memory: int
) -> Plan:
    """Plans the capture on the largest examples, which bound the memory that the others need."""
    runner, largest = capture.runner, next(examples.shapes())
    runner.caches.note(runner.model)
    require_as_meant(runner, examples, objective)
    trace = _first_trace(capture, largest, objective, batch_size)
    _require_same_parameters(capture)
    if axis := capture.lessons.length_axis or find_length_axis(capture, trace, largest, objective):
        capture.lessons.length_axis = axis
        trace, batch_size = capture.trace(trace.batch.take([0]), objective), 1
    if runner.caches.search(
        runner.model, capture.parameters, trace.prediction.output, lambda: trace.again([0]).output
    ):
        trace = capture.trace(trace.batch, objective)
    trace = with_others_frozen(capture, trace, objective)
    if _settle_class_axis(trace, examples):
        trace = capture.trace(trace.batch, objective)
    has_own_loss = objective.uses_own_loss and trace.prediction.own_loss is not None
    one_at_a_time = has_own_loss and not _splits_by_example(trace)
    if batch_size != 1:
        _require_separable(trace, largest, objective, one_at_a_time, batch_size, memory)
    if one_at_a_time and len(trace.batch) > 1:
        trace = capture.trace(trace.batch.take([0]), objective)
    gradients = _in_channels_last(capture, trace, objective) or _first(capture, trace, objective)

    stored = sum(tensor.nbytes for _, tensor in gradients.tensors())
    # Activations, their gradients, and the terms that are made of them.
    passing = (2 * trace.recorder.output_bytes + stored) // len(
        trace.batch
    ) + objective.example_bytes
    outputs, size = trace.prediction.output[0].numel(), trace.batch.nbytes() // len(trace.batch)
    return Plan(capture, gradients, passing, size, one_at_a_time, outputs)


def _require_same_parameters(capture: Capture) -> None:
    held = set(map(id, capture.runner.model.parameters()))
    if name := next((k for k, p in capture.parameters.items() if id(p) not in held), None):
        raise Refusal(
            f"The model's forward puts a new parameter in the place of {name!r}, which then has no "
            "gradient. Write to it instead: `with torch.no_grad(): weight.copy_(...)`."
        )


def _require_separable(
    trace: Trace,
    largest: Examples,
    objective: Objective,
    one_at_a_time: bool,
    batch_size: int | None,
    memory: int,
) -> None:
    runner, output = trace.runner, trace.prediction.output
    if trace.prediction.added_axes:
        return  # Such targets make no batch.
    if objective.users_function and not is_torchs_own(objective.users_function[0]):
        # The factor 8 leaves room for the loss's intermediate values.
        fitting = min(memory, _LOSS_TRIAL_BYTES) // max(1, 8 * output[0].nbytes)
        batch = varied_batch(
            largest.changed(lambda b: replace(b, inputs=None)), min(fitting, _TRIED_ON_A_LOSS)
        )
        require_separable(UsersLoss(*objective.users_function, runner, output, batch), output.dtype)
    elif one_at_a_time and not _is_standard_on_own_rows(trace):
        fitting = memory * len(output) // max(1, 2 * trace.recorder.output_bytes)
        batch = varied_batch(largest, min(fitting, batch_size or fitting, _TRIED_ON_A_MODEL))
        require_separable(ModelsOwnLoss(runner, batch), trace.precision)


def _is_standard_on_own_rows(trace: Trace) -> bool:
    """Whether the model's loss is one torch loss on logits that do not widen with the batch.

    Those of a contrastive loss such as InfoNCE do widen.
    """
    own, single = trace.prediction.own_loss, trace.again([0]).own_loss
    if not (own and own.call and single and single.call) or len(trace.batch) == 1:
        return False
    return own.call.input.numel() == len(trace.batch) * single.call.input.numel()


def _first(capture: Capture, trace: Trace, objective: Objective) -> Gradients:
    return next(capture.gradients(trace, objective))[1]


def _first_trace(
    capture: Capture, largest: Examples, objective: Objective, batch_size: int | None
) -> Trace:
    batch = largest.batch([0, -1][:batch_size])
    try:
        return capture.trace(batch, objective)
    except USER_CODE_ERRORS:
        if len(batch) == 1 or not (objective.uses_own_loss and capture.runner.takes_labels(batch)):
            raise
        trace = capture.trace(batch.take([0]), objective)
        if trace.prediction.own_loss is None:
            raise
        return trace


def _settle_class_axis(trace: Trace, examples: Examples) -> bool:
    """Resolves an ambiguous class axis on an example of another length. True if it did so.

    The axis is ambiguous where a length happens to equal the number of classes.
    """
    output, labels, own_loss, known, *_ = trace.prediction
    if own_loss or known or not is_labels(labels) or labels.ndim < 2:
        return False
    if len(class_axes(output, labels)) < 2:
        return False
    # Graphs count as one shape, whatever their sizes.
    first = examples.select(range(min(len(examples), _TRIED_FOR_A_LENGTH)))
    others = (first if trace.prediction.added_axes else examples.one_of_each_shape()).batches(1)
    shape = labels.shape[1:]
    other = next((b for b in others if trace.runner.targets(b, output).shape[1:] != shape), None)
    return other is not None and trace.runner.predict(other).class_axis is not None


def _in_channels_last(capture: Capture, trace: Trace, objective: Objective) -> Gradients | None:
    """Turns channels-last on and returns its gradients, if the outputs agree. Else None."""
    if (
        trace.is_channels_last
        or capture.lessons.keeps_layout
        or not may_gain_from_channels_last(trace)
    ):
        return None
    capture.channels_last.add(shape := trace.batch.inputs.shape[1:])
    with contextlib.suppress(*USER_CODE_ERRORS):
        other = capture.trace(trace.batch, objective)
        own, found = trace.prediction.output.detach(), other.prediction.output.detach()
        if (found - own).abs().max() < tolerances.OTHER_LAYOUT * own.abs().max():
            return _first(capture, other, objective)
    capture.channels_last.remove(shape)
    return None


def _splits_by_example(trace: Trace) -> bool:
    """Whether splitting the model's own loss gives each example the loss that it has alone."""
    output, _, own, *_ = trace.prediction
    if own is None or own.call is None or len(output) == 1:
        return False
    single = trace.again([1]).own_loss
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
        # The loss may be flat here, so the rows are followed back on their own.
        rows = own.call.input.unflatten(0, (len(output), -1))[1]
        (slopes,) = torch.autograd.grad(rows, source, torch.ones_like(rows), retain_graph=True)
    except USER_CODE_ERRORS:
        return False
    tolerance = tolerances.SPLIT_LOSS.of(trace.precision)
    return not slopes[0].any() and torch.allclose(
        losses[1], single.value.to(losses), tolerance, tolerance
    )
