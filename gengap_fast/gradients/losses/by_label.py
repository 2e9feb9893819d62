"""Splits each example's loss over its labels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import IGNORED_LABEL, is_labels, with_ignored
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import Bundle, bundle_in, objects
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


def most_labels(examples: Examples) -> int:
    """The largest number of labels that an example has."""
    return max(_labels(batch)[0].numel() for batch in examples.one_of_each_shape().batches(1))


def _labels(batch: Batch) -> Tensor:
    """The batch's labels, with the examples on the first axis."""
    bundle = bundle_in(batch.targets)
    if not is_labels(labels := bundle.value if bundle else batch.targets):
        raise Refusal(
            f"{batch.source} has no integer labels to split a score over. Pass (inputs, labels), "
            'or a mapping with "labels".'
        )
    return labels[None] if bundle else labels


def label_losses(loss: Loss | None, predict: Callable[[Batch], Prediction], batch: Batch) -> Tensor:
    """Each label's share of its example's loss, as `[n, labels]` in the targets' order."""
    count = _labels(batch)[0].numel()
    shares, read = _shares(loss, predict(batch), batch)

    def read_alone(example: Batch) -> NDArray[np.int64]:
        return _shares(loss, predict(example), example)[1].ravel()

    offsets = [_offset(own, batch.take([k]), read_alone) for k, own in enumerate(read)]
    places = torch.from_numpy(np.add.outer(offsets, np.arange(read.shape[1])).clip(0, count - 1))
    return shares.new_zeros(len(batch), count).scatter_add(1, places.to(shares.device), shares)


def _shares(
    loss: Loss | None, prediction: Prediction, batch: Batch
) -> tuple[Tensor, NDArray[np.int64]]:
    """The terms of each example's loss, and the labels that it read for them."""
    what = "loss="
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
    return shares, read.cpu().long().numpy()


def _shares_alone(loss: Loss, what: str, output: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's share of one example's loss, and the labels that the shares belong to."""
    with StandardLosses() as seen, SqueezeGuard():
        value = loss(output, labels)
    call: LossCall | None = seen.call_behind(value)
    if call is None or (shares := label_shares(call)) is None:
        raise _not_by_label(what)
    return shares.flatten(), with_ignored(call.target.long(), seen.ignored).flatten()


def _offset(
    read: NDArray[np.int64], example: Batch, read_alone: Callable[[Batch], NDArray[np.int64]]
) -> int:
    """The shift from a loss term's index to its label's index in the example's targets.

    A causal model shifts labels, and a learned prompt pads them.
    """
    labels, counted = (
        _labels(example).flatten().cpu().long().numpy(),
        np.flatnonzero(read != IGNORED_LABEL),
    )
    if not len(counted):
        return 0
    offsets = np.flatnonzero(labels == read[counted[0]]) - counted[0]
    fitting = [
        int(offset)
        for offset in sorted(offsets[offsets + counted[-1] < len(labels)], key=abs)
        if (labels[counted + offset] == read[counted]).all()
    ]
    if len(fitting) == 1:
        return fitting[0]
    # Equal labels fit in several places, so each place is given another label in turn.
    for offset in fitting:
        changed = _labels(example).clone(memory_format=torch.contiguous_format)
        changed.view(-1)[counted[0] + offset] = int(read[counted[0]] == 0)
        targets = objects([Bundle(changed[0])]) if bundle_in(example.targets) else changed
        others = read_alone(replace(example, targets=targets))
        if len(others) <= counted[0] or others[counted[0]] != read[counted[0]]:
            return offset
    raise Refusal(
        f"The loss does not read the labels of {example.name(0)} as one run, in their order, so "
        "its terms cannot be matched with them."
    )


def _not_by_label(what: str) -> Refusal:
    return Refusal(
        f"{what} is not just the result of cross_entropy or nll_loss on integer labels, so it has "
        "no share for each label. Pass a loss= that is, as for a causal language model: lambda "
        "logits, labels: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])."
    )
