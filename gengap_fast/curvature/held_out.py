"""The gap between held-out and training loss, by which scores get their size."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.curvature.base import Inverse
from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.tiling import example_values
from gengap_fast.gradients.losses.binary import as_classes
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Prediction

HELD_OUT, TRAINING_LOSS = "held out", "training loss"

_STANDARD_ERRORS = 2


class Gap(NamedTuple):
    size: float  # the mean held-out loss less the mean training loss
    examples: int  # how many training examples have a label that the loss does not ignore
    held: int  # and how many held-out ones

    @property
    def total(self) -> float:
        """What the training examples' losses should rise by in all, if each is left out in turn."""
        return self.size * self.examples


def read_losses(
    context: CallContext, examples: Examples, loss: Loss | None
) -> Iterator[tuple[Batch, Prediction, Tensor]]:
    """This rank's batches, in any order, with their predictions and losses."""
    live = live_gradients(context, examples, Scalar("loss", loss))
    batches = live.padded(context.share(examples, live.batch_size))
    for batch, prediction in live.predictions(batches):
        context.tidy()
        require_finite([("loss", losses := live.scalars(prediction, batch).detach())], "{}", batch)
        yield batch, prediction, losses


def usable_gap(context: CallContext, own: Tensor, held: Tensor) -> Gap | None:
    """From training and held-out losses. None unless it stands clear of the latter's noise."""
    gap = None
    if len(held) > 1 and len(own):
        size, error = float(held.mean() - own.mean()), float(held.std()) / len(held) ** 0.5
        gap = Gap(size, len(own), len(held)) if size > _STANDARD_ERRORS * error else None
    return context.ranks.from_first(lambda: gap)


def scale_for(
    context: CallContext, inverse: Inverse, train: Examples, loss: Loss | None, gap: Gap
) -> float | None:
    """The factor that makes the mean self-influence equal the gap. None if all of that is zero."""
    context = context.within("self")
    live = live_gradients(context, train, Scalar("loss", loss), inverse.prepare)
    products = example_values("Calibration", live, functools.partial(inverse.own_products, context))
    total = float(products.sum()) / len(train)
    return gap.total / total if total > 0 else None


def sizes_note(kind: str, calibration: str | None, rank: int | None = None) -> str:
    """Says whether the sizes of a curvature's scores may be quoted."""
    if calibration == TRAINING_LOSS:
        return "calibrated on the training loss alone: quote sizes only as rough"
    if calibration is None:
        return "not calibrated: quote ranks, not sizes"
    if kind != "kernel":
        return "scaled on held-out data: quote sizes only as rough"
    if rank is not None:
        return f"calibrated on held-out data, with {rank:,} landmarks: quote sizes only as rough"
    return "calibrated on held-out data: sizes may be quoted, though the largest tend to run high"


def counted_losses(context: CallContext, examples: Examples, loss: Loss | None) -> Tensor:
    """The losses, but for those of examples whose one label is ignored."""
    parts = []
    for batch, prediction, losses in read_losses(context, examples, loss):
        # Any other example has a loss to show for itself, so most batches need no closer look.
        if not losses.all() and (classes := as_classes(prediction, batch, loss)):
            losses = losses[classes.weights[:, 0] > 0]
        parts.append(losses.cpu().double())
    return torch.cat([part for own in context.ranks.gather(parts) for part in own])
