"""Models with one output, whose loss says whether they classify."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import Classified, classified, is_labels
from gengap_fast.gradients.losses.per_example import (
    Loss,
    as_read_by,
    example_losses,
    is_plain_cross_entropy,
    takes_probabilities,
)
from gengap_fast.gradients.model.probabilities import DERIVED
from gengap_fast.gradients.model.runner import Prediction


def is_cross_entropy(loss: Loss | None) -> bool:
    """Whether `loss` is unweighted cross-entropy, on one logit or on several."""
    if type(loss) is nn.BCEWithLogitsLoss:
        return loss.weight is None and loss.pos_weight is None
    return loss in (None, F.binary_cross_entropy_with_logits) or is_plain_cross_entropy(loss)


def with_integer_labels(batch: Batch, loss: Loss | None) -> Batch:
    """The batch with a binary cross-entropy's float labels, 0 and 1, turned into integers."""
    is_binary = isinstance(loss, nn.BCEWithLogitsLoss) or loss is F.binary_cross_entropy_with_logits
    targets = batch.targets
    if (
        (is_binary or takes_probabilities(loss))
        and isinstance(targets, Tensor)
        and ((targets == 0) | (targets == 1)).all()
    ):
        return replace(batch, targets=targets.long())
    return batch


def as_classes(prediction: Prediction, batch: Batch, loss: Loss | None) -> Classified | None:
    """The prediction as logits and class labels. None unless each example has one class label.

    An example whose label the loss ignores has a weight of 0.
    """
    prediction = as_read_by(loss, prediction)
    output, known = prediction.logits.detach(), prediction.probabilities
    labels = with_integer_labels(replace(batch, targets=prediction.targets), loss).targets
    is_users = loss is not None and output[0].numel() == 1
    if is_users and isinstance(labels, Tensor) and ((labels == 0) | (labels == 1)).all():
        labels = labels.long()
    if not is_labels(labels) or labels.numel() != len(batch) or output[0].squeeze().ndim > 1:
        return None
    if output[0].numel() == 1 and not (
        ((labels == 0) | (labels == 1)).all()
        and (known.kind != DERIVED if known else _takes_logits(loss, prediction, batch))
    ):
        return None
    return classified(output, labels, batch, needs_labels=False)


def _takes_logits(loss: Loss | None, prediction: Prediction, batch: Batch) -> bool:
    """Whether the loss of a one-output model reads that output as a logit.

    A regression's loss rises again beyond the target, and a classifier's never does. Under label
    smoothing it does, but an output of 0 still favours neither label.
    """
    if loss is None:
        return True
    output, targets = prediction.output.detach()[:1], prediction.targets[:1]

    def at(logit: float, label: int) -> Tensor:
        made = Prediction(torch.full_like(output, logit), torch.full_like(targets, label), None)
        return example_losses(loss, made, batch.take([0]))

    try:
        if at(10, 1) <= at(2, 1) and at(-10, 0) <= at(-2, 0):
            return True
        return bool(at(0, 1).isclose(at(0, 0)) and at(1, 1) < at(1, 0))
    except (RuntimeError, ValueError):
        return False
