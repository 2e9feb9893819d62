"""Outputs read as class logits, with their labels."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch

IGNORED_LABEL = -100

_are_checked = ContextVar("gengap_labels_are_checked", default=False)


class Classified(NamedTuple):
    """Logits `[n, positions, classes]`, and a label and a weight for each position.

    An example's weights add up to 1 over the positions that count, if any do. One class means one
    logit, which stands for class 1 against class 0.
    """

    logits: Tensor
    labels: Tensor
    weights: Tensor
    class_axis: int  # in the output, which has none if this is past its end

    def label_logits(self) -> Tensor:
        if self.logits.shape[2] == 1:
            return self.logits[..., 0] * (2 * self.labels - 1)
        return self.logits.gather(2, self.labels[..., None])[..., 0]

    def margins(self) -> Tensor:
        """The label's logit minus the log-sum-exp of the others."""
        if self.logits.shape[2] == 1:
            return self.label_logits()
        # Not -inf: where all others are masked too, its gradient is NaN.
        others = self.logits.scatter(2, self.labels[..., None], torch.finfo(self.logits.dtype).min)
        return self.label_logits() - others.logsumexp(2)

    def gaps(self) -> Tensor:
        """The label's logit minus the largest other. A tie is 0, and counts as an error."""
        if self.logits.shape[2] == 1:
            return self.label_logits()
        others = self.logits.scatter(2, self.labels[..., None], -torch.inf)
        return self.label_logits() - others.amax(2)

    def mean(self, values: Tensor) -> Tensor:
        return (values.masked_fill(self.weights == 0, 0) * self.weights).sum(1)


def is_labels(targets: Any) -> TypeGuard[Tensor]:
    return isinstance(targets, Tensor) and not (targets.is_floating_point() or targets.is_complex())


def with_ignored(labels: Tensor, ignored: int) -> Tensor:
    """`labels` with −100 in place of a loss's own `ignore_index`."""
    wide = labels.long()
    return labels if ignored == IGNORED_LABEL else wide.masked_fill(wide == ignored, IGNORED_LABEL)


def class_axes(output: Tensor, labels: Tensor) -> list[int]:
    """The output's possible class axes: the last or axis 1, if the others match the labels."""
    axes = [
        axis
        for axis in dict.fromkeys([output.ndim - 1, 1] if output.ndim > 1 else [])
        if labels.shape == output.shape[:axis] + output.shape[axis + 1 :]
    ]
    count = len(output)
    if axes:
        # With one value for each example, the candidate axes are equivalent.
        return axes[:1] if output.numel() == count else axes
    if labels.numel() == count and output.shape[1:] == (output.numel() // count,):
        return [1]  # labels in a column
    if labels.numel() == output.numel() == count:
        return [output.ndim]  # a single logit with no axis of its own
    return []


def _class_axis(output: Tensor, labels: Tensor, known: int | None) -> int:
    axes = class_axes(output, labels)
    shapes = f"Labels of shape {tuple(labels.shape)}", f"an output of shape {tuple(output.shape)}"
    if not axes:
        raise Refusal(
            f"{shapes[0]} do not fit {shapes[1]}. For one-hot or multi-label targets, or those of "
            "CTC, pass loss=."
        )
    if len(axes) > 1 and known not in axes:
        raise Refusal(
            f"{shapes[0]} fit {shapes[1]} in two ways, so the classes could lie on axis 1 or on "
            "the last. Pass loss=F.cross_entropy for axis 1, or loss=lambda output, labels: "
            "F.cross_entropy(output.movedim(-1, 1), labels). For a margin or a logit, pass a "
            "function as of=."
        )
    return known if known is not None and known in axes else axes[0]


def by_position(output: Tensor, axis: int) -> Tensor:
    """Reshapes `output`, whose classes lie on `axis`, to `[n, positions, classes]`."""
    moved = output[..., None] if axis == output.ndim else output.movedim(axis, -1)
    return moved.reshape(len(output), -1, moved.shape[-1])


def classified(
    output: Tensor,
    labels: Tensor,
    batch: Batch,
    known_axis: int | None = None,
    *,
    needs_labels: bool = True,
) -> Classified:
    axis = _class_axis(output, labels, known_axis)
    logits = by_position(output, axis)
    labels = labels.long().reshape(logits.shape[:2])
    counted = labels != IGNORED_LABEL
    require_labels_in_range(labels, max(logits.shape[2], 2), batch)
    if needs_labels and (unlabelled := ~counted.any(1)).any():
        raise Refusal(
            f"Every label of {batch.name(int(unlabelled.nonzero()[0]))} is {IGNORED_LABEL}, "
            "so it has no class. Leave it out."
        )
    weights = counted.to(output.dtype) / counted.sum(1, keepdim=True).clamp_min(1)
    return Classified(logits, labels * counted, weights, axis)


@contextlib.contextmanager
def checked_labels(are_checked: bool = True) -> Iterator[None]:
    """Skips label range checks, which wait for a GPU, for examples that have passed them."""
    token = _are_checked.set(are_checked)
    try:
        yield
    finally:
        _are_checked.reset(token)


def are_labels_checked() -> bool:
    return _are_checked.get()


def require_labels_in_range(
    labels: Tensor, classes: int, batch: Batch, ignored: int = IGNORED_LABEL
) -> None:
    if are_labels_checked() or not labels.numel():
        return
    labels = labels.long().reshape(len(batch), -1)
    # The quickest test on a CPU. On a GPU it would be two more waits.
    if labels.is_cpu and all(0 <= int(extreme) < classes for extreme in labels.aminmax()):
        return
    outside = ((labels < 0) | (labels >= classes)) & (labels != ignored)
    if outside.any():
        example, position = outside.nonzero()[0].tolist()
        raise Refusal(
            f"The label {int(labels[example, position])} of {batch.name(example)} is out of range: "
            f"the model's output has {classes} classes, so labels run from 0 to {classes - 1}."
        )


def predicted_labels(output: Tensor) -> Tensor:
    if output.numel() == len(output):
        return (output > 0).long().reshape(-1)
    if output.ndim > 2:
        raise Refusal(
            f"An output of shape {tuple(output.shape)} has no single predicted class. "
            "Pass targets, or a function (output, target) -> [n] as of=."
        )
    return output.argmax(1)
