"""Splits each example's loss over its labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.gradients.losses.per_example import (
    Loss,
    as_plain_loss,
    default_classes,
    is_default_form,
    label_entropies,
)
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.gradients.model.squeezing import SqueezeGuard
from gengap_fast.gradients.model.standard_losses import LossCall, StandardLosses, label_shares


def label_count(targets: object, source: str) -> int:
    """For each example."""
    if not is_labels(targets):
        raise ValueError(
            f"{source} has no integer labels to split a score over. Pass (inputs, labels), or a "
            'mapping with "labels".'
        )
    return targets[0].numel()


def label_losses(loss: Loss | None, prediction: Prediction, batch: Batch) -> Tensor:
    """`[n, labels]`, as the batch's targets number them. Each row sums to its example's loss."""
    count = label_count(prediction.targets, batch.source)
    labels, what = prediction.targets.reshape(len(batch), count), "loss="
    if prediction.own_loss is not None:
        what = "The model's own loss"
        if (plain := as_plain_loss(prediction.own_loss, batch)) is None:
            raise _not_by_label(what)
        loss, prediction = plain
    if loss is None or is_default_form(loss, prediction):
        classes = default_classes(prediction, batch)
        shares = label_entropies(classes).masked_fill(classes.weights == 0, 0) * classes.weights
        read = prediction.targets.reshape(shares.shape)
    else:
        pairs = zip(prediction.output.split(1), prediction.targets.split(1), strict=True)
        found = [_shares_alone(prediction.as_called(loss), what, *pair) for pair in pairs]
        size = max(len(own) for own, _ in found)
        shares = torch.stack([F.pad(own, (0, size - len(own))) for own, _ in found])
        read = torch.stack([F.pad(x, (0, size - len(x)), value=IGNORED_LABEL) for _, x in found])
    return _renumbered(shares, read, labels, what, batch)


def _shares_alone(loss: Loss, what: str, output: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """And the labels that they belong to."""
    with StandardLosses() as seen, SqueezeGuard():
        value = loss(output, labels)
    call: LossCall | None = seen.call_behind(value)
    if call is None or (shares := label_shares(call)) is None:
        raise _not_by_label(what)
    return shares.flatten(), call.target.flatten()


def _renumbered(shares: Tensor, read: Tensor, labels: Tensor, what: str, batch: Batch) -> Tensor:
    """A causal model shifts its labels, and a learned prompt pads them. The last one tells how."""

    def last(values: Tensor) -> Tensor:
        return ((values != IGNORED_LABEL) * torch.arange(values.shape[1], device=read.device)).amax(
            1
        )

    read, labels, count = read.long(), labels.long(), labels.shape[1]
    places = torch.arange(read.shape[1], device=read.device) + (last(labels) - last(read))[:, None]
    is_inside, places = (places >= 0) & (places < count), places.clamp(0, count - 1)
    strays = (read != IGNORED_LABEL) & ~(is_inside & (labels.gather(1, places) == read))
    if strays.any():
        raise ValueError(
            f"{what} does not read the labels of {batch.name(int(strays.nonzero()[0, 0]))} as one "
            "run, in their order, so its terms cannot be matched with them."
        )
    return shares.new_zeros(labels.shape).scatter_add(1, places, shares)


def _not_by_label(what: str) -> ValueError:
    return ValueError(
        f"{what} is not just the result of cross_entropy or nll_loss on integer labels, so it has "
        "no share for each label. Pass a loss= that is, as for a causal language model: lambda "
        "logits, labels: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])."
    )
