"""Finds by trial which one number a loss depends on, and reads it for every example."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.curvature.held_out import read_losses
from gengap_fast.curvature.kernel.curves import (
    INSTEAD,
    Curves,
    Margin,
    NoKernelError,
    OfMargins,
    OfOutputs,
)
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import Classified
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import layout_of, leaves, map_leaves, map_tensors
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.losses.binary import as_classes
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import (
    Loss,
    as_plain_loss,
    as_read_by,
    example_losses,
    is_default_loss,
)
from gengap_fast.gradients.model.runner import Prediction

# The margins at which a loss is tried. The first gives each example's weight.
_TRIED = 0.0, -3.0, 2.0
# Below this margin, probabilities have lost the digits that a loss is compared by.
_SATURATED = -5.0


class _Margins(NamedTuple):
    values: Tensor
    weights: Tensor
    classes: int


class _Outputs(NamedTuple):
    values: Tensor
    losses: Tensor
    targets: Any


class _Part(NamedTuple):
    """What a batch shows, on the CPU."""

    positions: Tensor
    margins: _Margins | None
    outputs: _Outputs | None
    are_probabilities: bool


def read_curves(context: CallContext, examples: Examples, loss: Loss | None) -> Curves:
    """The examples' losses as functions of one number. Any other loss is refused."""
    # Every rank reads the first example, which rules out most other losses at once.
    ((first, prediction, losses),) = read_losses(context.alone(), examples.select([0]), loss)
    _, function = _outputs(loss, prediction, first, losses) or (None, None)
    if function is None and _margins(loss, prediction, first, losses) is None:
        raise _not_one_number(examples)
    own = [_part(examples, loss, *found) for found in read_losses(context, examples, loss)]
    parts = [part for found in context.ranks.gather(own) for part in found]
    positions, margins, outputs, are_probabilities = zip(*parts, strict=True)
    order = torch.cat(positions).argsort()

    def joined(*parts: Tensor) -> Tensor:
        whole = torch.cat([part.to(context.device) for part in parts])[order]
        return whole.double() if whole.is_floating_point() else whole

    if all(margins):
        values, weights, classes = zip(*margins, strict=True)
        return OfMargins(Margin(loss), joined(*values), joined(*weights), max(2, *classes))
    if function is None or not all(outputs):
        raise _not_one_number(examples)
    values, expected, targets = zip(*outputs, strict=True)
    shapes = {(x.shape[1:], layout_of(y)) for x, y in zip(values, targets, strict=True)}
    if len(shapes) > 1:
        raise _not_one_number(examples)
    curves = OfOutputs(
        Scalar("output", loss),
        joined(*values).flatten(),
        function,
        values[0].shape[1:],
        map_leaves(joined, *targets),
        first,
    )
    losses = joined(*expected)
    if not _agree(curves.at(curves.values), losses, losses.abs().mean(), context.dtype).all():
        raise _not_one_number(examples)
    if any(are_probabilities) and _has_poles(curves):
        raise NoKernelError(
            f"The loss of {examples.source} takes the logarithm of a probability, which a step of "
            '"kernel" could take out of (0, 1). Pass forward= to give the logit, with a loss on '
            "that, such as torch.nn.BCEWithLogitsLoss()."
        )
    return curves


@torch.no_grad()
def _part(
    examples: Examples, loss: Loss | None, batch: Batch, prediction: Prediction, losses: Tensor
) -> _Part:
    outputs, _ = _outputs(loss, prediction, batch, losses) or (None, None)
    margins = _margins(loss, prediction, batch, losses)
    are_probabilities = as_read_by(loss, prediction).probabilities is not None
    part: _Part = map_tensors(
        Tensor.cpu, _Part(examples.positions_of(batch), margins, outputs, are_probabilities)
    )
    return part


def _has_poles(curves: Curves) -> bool:
    """Whether a loss moves much within the last thousandth before 0 or 1."""
    points = curves.values.new_tensor([1e-6, 1e-3, 0.5, 1 - 1e-3, 1 - 1e-6])
    losses = curves.at(points[:, None].repeat(1, len(curves.values)))
    at_the_ends = (losses[0] - losses[1]).abs() + (losses[4] - losses[3]).abs()
    return not (at_the_ends <= (losses[1:4].amax(0) - losses[1:4].amin(0)) / 10).all()


def _not_one_number(examples: Examples) -> NoKernelError:
    return NoKernelError(
        '"kernel" needs a loss that is a function of one number for each example: cross-entropy on '
        "one label, with or without class weights, or a convex loss of a model's one output. That "
        f"of {examples.source} is not, as with several labels or outputs, or smoothing. {INSTEAD}"
    )


def _margins(
    loss: Loss | None, prediction: Prediction, batch: Batch, losses: Tensor
) -> _Margins | None:
    """None unless the loss is a multiple of softplus(−margin), here and at made-up outputs."""
    classes, again = _classes(loss, prediction, batch), _on_outputs(loss, prediction, batch)
    if classes is None or again is None:
        return None
    are_probabilities = as_read_by(loss, prediction).probabilities is not None
    made = (_with_margin(classes, margin, are_probabilities) for margin in _TRIED)
    tried = [again(output.view(prediction.output.shape)).double() for output in made]
    weights = tried[0] / math.log(2)
    margins = classes.mean(classes._replace(logits=classes.logits.double()).margins())
    points = torch.stack([*(torch.full_like(margins, margin) for margin in _TRIED), margins])
    expected, dtype = -weights * F.logsigmoid(points), losses.dtype
    is_same = _agree(torch.stack([*tried, losses.double()]), expected, weights, dtype)
    if are_probabilities:
        is_same |= points < _SATURATED
    is_counted = classes.weights[:, 0] > 0
    if not (is_same.all() and (weights >= 0).all() and not weights[~is_counted].any()):
        return None
    return _Margins(margins, weights, classes.logits.shape[2])


def _classes(loss: Loss | None, prediction: Prediction, batch: Batch) -> Classified | None:
    """As `as_classes`, but a sigmoid's targets of 0 and 1 are labels under any loss."""
    targets = prediction.targets
    if prediction.probabilities and isinstance(targets, Tensor) and targets.is_floating_point():
        is_binary = bool(((targets == 0) | (targets == 1)).all())
        prediction = prediction._replace(targets=targets.long() if is_binary else targets)
    return as_classes(prediction, batch, loss)


def _with_margin(classes: Classified, margin: float, as_probabilities: bool) -> Tensor:
    """An output with this margin. Log-probabilities are logits too, so they suit either loss."""
    logits, labels = classes.logits[:, 0], classes.labels
    if logits.shape[1] == 1:
        signed = margin * (2 * labels - 1).to(logits)
        return signed.sigmoid() if as_probabilities else signed
    uneven = torch.arange(logits.shape[1], device=logits.device).to(logits).sin().expand_as(logits)
    others = uneven.scatter(1, labels, -torch.inf)
    made = others.scatter(1, labels, others.logsumexp(1, keepdim=True) + margin)
    return made.softmax(1) if as_probabilities else made.log_softmax(1)


def _on_outputs(
    loss: Loss | None, prediction: Prediction, batch: Batch
) -> Callable[[Tensor], Tensor] | None:
    """The batch's losses as a function of the output. None for an own loss that hides it."""
    if (own := prediction.own_loss) is not None:
        if plain := as_plain_loss(own, batch):
            loss, inner = plain
            if inner.output.numel() != prediction.output.numel():
                return None
            prediction = inner
        elif is_default_loss(prediction, batch):
            prediction = as_read_by(None, prediction)._replace(own_loss=None)
        else:
            return None
    return functools.partial(_losses_at, loss, prediction, batch)


def _losses_at(loss: Loss | None, prediction: Prediction, batch: Batch, output: Tensor) -> Tensor:
    moved = prediction.with_output(output.reshape(prediction.output.shape))
    return example_losses(loss, moved, batch)


def _outputs(
    loss: Loss | None, prediction: Prediction, batch: Batch, losses: Tensor
) -> tuple[_Outputs, Loss] | None:
    """None unless the model has one output, and a loss that can be called on any value of that."""
    output, targets, own, *_ = prediction
    if output.numel() != len(batch):
        return None
    if own is not None:
        if own.is_output or (call := own.call) is None or call.target.numel() != len(batch):
            return None
        loss = functools.partial(call.function, **call.options)
        output, targets = output.reshape(-1, 1), call.target.reshape(-1, 1)
    elif loss is not None:
        # A bare prediction, as this one would keep its batch's graph alive.
        bare = Prediction(output.detach(), None, None, added_axes=prediction.added_axes)
        loss = bare.as_called(loss)
    if loss is None or not all(isinstance(leaf, Tensor) for leaf in leaves(targets)):
        return None
    return _Outputs(output.detach(), losses, targets), loss


def _agree(found: Tensor, expected: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    tolerance = tolerances.SPLIT_LOSS.of(dtype)
    return (found - expected).abs() <= tolerance * (expected.abs() + scale)
