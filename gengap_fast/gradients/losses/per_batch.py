"""A batch's loss, as a training loop computes it, and each example's share of its gradient.

A batch whose examples differ in shape comes in parts, and has the loss that it would have padded.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import IGNORED_LABEL, is_labels, require_labels_in_range
from gengap_fast.data.trees import layout_of, map_leaves
from gengap_fast.gradients.losses.per_example import (
    Loss,
    cross_entropy,
    default_classes,
    is_default_form,
    on_batch,
)
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.gradients.model.squeezing import SqueezeGuard
from gengap_fast.gradients.model.standard_losses import LossCall, StandardLosses


def batch_loss(loss: Loss | None, predictions: Sequence[Prediction], parts: list[Batch]) -> Tensor:
    first = predictions[0]
    if len(parts) == 1 and is_plain(loss, first):
        require_labels_in_range(first.targets, first.output.shape[1], parts[0])
        return (loss or F.cross_entropy)(first.output, first.targets.long()).mean()
    pairs = [(prediction.output, prediction.targets) for prediction in predictions]
    if (
        loss is not None
        and len(set(map(layout_of, pairs))) == 1 < len(parts)
        and not first.added_axes
    ):
        return on_batch(loss, *map_leaves(_joined, *pairs)).mean()
    with SqueezeGuard() if len(parts) > 1 else contextlib.nullcontext():
        terms = [_term(loss, *pair, parts) for pair in zip(predictions, parts, strict=True)]
    values = torch.stack([value for value, _ in terms])
    if terms[0][1] is None:
        return values.sum()
    sizes = torch.stack([size for _, size in terms if size is not None]).to(values)
    # A part with no label has a mean of NaN.
    shares = sizes / sizes.sum().clamp_min(torch.finfo(sizes.dtype).tiny)
    return (values * shares).where(sizes != 0, 0).sum()


def is_plain(loss: Loss | None, prediction: Prediction) -> bool:
    """Whether the loss is torch's cross-entropy, as it stands, on one label for each example."""
    forms = (is_default_form(own, prediction) for own in (F.cross_entropy, loss))
    return prediction.own_loss is None and all(forms)


def no_batch(parts: list[Batch], need: str) -> Refusal:
    if any(part.runs_alone for part in parts):
        return Refusal(
            f"The examples of train cannot be joined, and {need}. Their inputs or targets have no "
            "axis of examples, so each runs alone. Give them one, use batch_size=1, or give "
            "retrain your own loop as fit=."
        )
    return Refusal(
        f"The examples of train differ in shape, and {need}. Pad them all to one length, use "
        "batch_size=1, or give retrain your own loop as fit=."
    )


def label_counts(prediction: Prediction) -> Tensor:
    """How many labels each example has, or 1 if its targets are no labels."""
    count, labels, own = len(prediction.output), prediction.targets, prediction.own_loss
    labels = own.call.target if own and own.call else labels
    if not is_labels(labels) or labels.numel() % count:
        return torch.ones(count, device=prediction.output.device)
    return labels.reshape(count, -1).ne(own.ignored if own else IGNORED_LABEL).sum(1)


def rows_read(loss: Loss | None, prediction: Prediction) -> Tensor | None:
    """The tensor, with the examples along its first axis, through which alone the loss reads them.

    None if the model's own loss also has another path to the weights, such as a hidden layer.
    """
    if (own := prediction.own_loss) is None:
        return prediction.logits if is_default_form(loss, prediction) else prediction.output
    if len(prediction.output) == 1:
        return own.value
    if own.call and not len(own.call.input) % len(prediction.output):
        return own.call.input
    if own.is_output:
        return None
    head, seen, pending = prediction.output.grad_fn, set(), [own.value.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node is not head and node not in seen:
            if hasattr(node, "variable"):
                return None
            seen.add(node)
            pending += [below for below, _ in node.next_functions]
    return prediction.output


@contextlib.contextmanager
def scaling_shares(heads: Sequence[Tensor | None], weights: Sequence[Tensor]) -> Iterator[None]:
    """Makes a backward pass multiply each example's gradient by its weight.

    That scales its share of the loss, under any reduction. `heads` come from `rows_read`.
    """

    def scale(head: Tensor, own: Tensor) -> Any:
        def hook(slopes: Tensor) -> Tensor:
            rows = slopes.reshape(own.numel(), -1)
            return (rows * own.view(-1, 1)).to(slopes.dtype).view(slopes.shape)

        return head.register_hook(hook)

    with contextlib.ExitStack() as stack:
        for head, own in zip(heads, weights, strict=True):
            if head is None:
                raise Refusal(
                    "The model's own loss is made in another way on some batches, and has no share "
                    "for each example there. Give retrain your own loop as fit=."
                )
            if head.requires_grad:
                stack.enter_context(scale(head, own))
        yield


def _term(
    loss: Loss | None, prediction: Prediction, batch: Batch, parts: list[Batch]
) -> tuple[Tensor, Tensor | None]:
    """One part's loss, and what it has divided by. None for a sum."""
    output, targets, own, *_ = prediction
    if own is not None:
        return own.value.mean(), _divisor(own.call) if own.call else label_counts(prediction).sum()
    if is_default_form(loss, prediction):
        counts = (classes := default_classes(prediction, batch)).weights.count_nonzero(1)
        return (cross_entropy(classes) * counts).sum() / counts.sum().clamp_min(1), counts.sum()
    assert loss is not None
    if len(parts) == 1:
        return on_batch(prediction.as_called(loss), output, targets).mean(), None
    with StandardLosses(by_count=False) as seen:
        value = on_batch(prediction.as_called(loss), output, targets)
    if (call := seen.call_behind(value)) is None:
        raise no_batch(parts, "a loss= that is not one of torch's needs them in one batch")
    return value.mean(), _divisor(call)


def _divisor(call: LossCall) -> Tensor | None:
    options, target = call.options, call.target
    if options.get("reduction") == "sum":
        return None
    if call.function not in (F.cross_entropy, F.nll_loss) or not is_labels(target):
        return torch.full((), target.numel(), device=target.device)
    counted = target != options.get("ignore_index", IGNORED_LABEL)
    weights: Tensor | None = options.get("weight")
    return torch.sum(counted if weights is None else weights[target * counted] * counted)


def _joined(*leaves: object) -> object:
    if isinstance(leaves[0], list):
        return list(itertools.chain(*leaves))  # type: ignore[arg-type]
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]  # type: ignore[arg-type]
