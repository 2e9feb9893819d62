"""Each example's loss and margin, from what the model returned in training."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import (
    IGNORED_LABEL,
    Classified,
    by_position,
    class_axes,
    classified,
    is_labels,
)
from gengap_fast.data.trees import map_tensors, tensors_in
from gengap_fast.gradients.losses.binary import as_classes
from gengap_fast.gradients.losses.per_example import (
    Loss,
    as_read_by,
    default_classes,
    example_losses,
    is_default_form,
)
from gengap_fast.gradients.model.probabilities import DERIVED, Probabilities, kind_in_graph
from gengap_fast.gradients.model.runner import Prediction, field_of
from gengap_fast.training.examples import NO_LABEL

# How many logits are worked on at once, to stay in the cache.
_BLOCK = 1 << 18
# How near a model's own loss must be to ours. It may be in bfloat16.
_SAME_LOSS = 0.02
# The rounding that a gradient at the output may have, in units of its last place.
_ROUNDING = 4
# The least cosine with the default loss's gradient. It leaves room for a small penalty.
_LIKE = 0.99


class Returned(NamedTuple):
    output: Tensor
    kind: str | None  # of the probabilities that it holds, if it does
    own_loss: Any
    divisor: Any  # of its own loss, if a trainer has given it one

    @classmethod
    def of(cls, result: Any, count: int, kwargs: Mapping[str, Any]) -> "Returned":
        output = result if isinstance(result, Tensor) else field_of(result, "logits")
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise Refusal(
                f"the model returns a {type(result).__name__} with no .logits. Pass forward= to "
                "pick the output"
            )
        if output.shape[:1] != (count,) and count > 1:
            raise Refusal(
                f"a batch of {count} examples gave an output of shape {tuple(output.shape)}, as "
                "under several views. If there is one view, pass forward= to put the examples on "
                "the first axis"
            )
        output = output if output.shape[:1] == (count,) else output[None]
        own = map_tensors(Tensor.detach, field_of(result, "loss"))
        return cls(output, kind_in_graph(output), own, kwargs.get("num_items_in_batch"))


class Unread(NamedTuple):
    """A classifier's logits and labels. Reading a batch takes some 40 small operations."""

    logits: Tensor
    labels: Tensor


def unread(returned: Returned, batch: Batch, loss: Loss | None) -> Unread | None:
    """None unless the batch can as well be read later, together with others."""
    output, labels = returned.output, batch.targets
    is_plain = loss is None and returned.kind is None and returned.own_loss is None
    if is_plain and output.ndim == 2 and output.numel() <= _BLOCK and is_labels(labels):
        return Unread(output.detach().clone(), labels) if labels.ndim == 1 else None
    return None


def read_together(parts: Sequence[Tensor | Unread]) -> Iterator[Tensor]:
    """The rows of `read` for the parts in turn, with like ones joined."""

    def kind(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.device
        return part.logits.shape[1], *((x.dtype, x.device) for x in part)

    for key, like in itertools.groupby(parts, kind):
        joined: Any = list(like)
        if isinstance(key, torch.device):
            yield torch.cat(joined)
        else:
            logits, labels = map(torch.cat, zip(*joined, strict=True))
            batch = Batch(None, labels, torch.arange(len(labels), device="cpu"), "the last batches")
            yield read(Returned(logits, None, None, None), batch, None)


def read(returned: Returned, batch: Batch, loss: Loss | None) -> Tensor:
    """`[n, 5]`: the loss, margin, gap and label, and whether the example has any label."""
    prediction = _prediction(returned, batch)
    with torch.no_grad():
        classes = _classes(prediction, batch, loss, returned.own_loss is not None)
        values = prediction.output.new_full((5, len(batch)), torch.nan, dtype=torch.float64)
        values[3], values[4], counts = NO_LABEL, 1, None
        if classes is not None:
            is_counted = classes.weights != 0
            margins, gaps = _margins_and_gaps(classes)
            by_label = torch.stack([-F.logsigmoid(margins), margins, gaps]).where(is_counted, 0)
            values[4] = counts = is_counted.sum(1)
            values[:3] = by_label.sum(2, dtype=torch.float64) / counts
            if is_counted.shape[1] == 1:
                values[3] = classes.labels[:, 0]
        if loss is None and returned.own_loss is not None:
            values[0] = _own_losses(returned, prediction, values[0], counts)
        elif classes is None or not is_default_form(loss, prediction):
            values[0] = example_losses(loss, _widened(prediction), batch)
    return values.T


def follows_labels(returned: Returned, gradient: Tensor, batch: Batch, loss: Loss | None) -> bool:
    """Whether the `gradient` that training sent back is that of each row's own label.

    It may have any factor, and label smoothing. Rows that were mixed or moved have another one.
    """
    rows = _few(gradient)
    returned, batch = returned._replace(output=returned.output[rows]), batch.take(rows)
    with torch.enable_grad():
        point = returned.output.detach().to(_wide(returned.output)).requires_grad_()
        prediction = _prediction(returned, batch).with_output(point)
        totals = [example_losses(loss, prediction, batch).sum()]
        if (classes := _classes(prediction, batch, loss, False)) and classes.logits.requires_grad:
            logits = classes.logits
            both = F.pad(logits, (1, 0)) if logits.shape[2] == 1 else logits
            totals.append(-classes.mean(both.log_softmax(2).mean(2)).sum())
        slopes = [torch.autograd.grad(total, point, retain_graph=True)[0] for total in totals]
    basis, sent = torch.stack(slopes).flatten(1).double(), gradient[rows].flatten().double()
    factors = torch.linalg.pinv((basis @ basis.T).cpu()).to(basis) @ (basis @ sent)
    rounding = torch.finfo(gradient.dtype).eps + torch.finfo(torch.float32).eps
    allowed = _ROUNDING * rounding * (sent.norm() + factors.abs().sum() * len(batch) ** 0.5)
    # Smoothing takes less than half from a label. Any more would fit other labels as well.
    is_own = factors[0] > factors[1:].abs().sum()
    return bool(is_own and (sent - factors @ basis).norm() <= allowed)


def is_like_default(returned: Returned, gradient: Tensor, batch: Batch) -> bool:
    """Whether training's loss is the default one, with any weight for each label.

    Class weights and the focal loss are that. Other labels, or outputs that the loop changes, are
    not.
    """
    rows = _few(gradient)
    part, few = returned._replace(output=returned.output[rows]), batch.take(rows)
    if (classes := _classes(_widened(_prediction(part, few)), few, None, False)) is None:
        return True
    logits, labels = classes.logits, classes.labels[..., None]
    sent = by_position(gradient[rows], classes.class_axis).to(logits)
    if logits.shape[2] == 1:
        slopes = [(0.5 - labels).to(logits)]
    else:
        # The second is of a loss that takes the output for probabilities, or their logarithms.
        hot = torch.zeros_like(logits).scatter_(2, labels, 1)
        slopes = [logits.softmax(2) - hot, -hot]
    along = torch.stack([(F.normalize(own, dim=2) * sent).sum(2) for own in slopes]).amax(0)
    is_like = along.clamp_min(0).norm() >= _LIKE * sent.norm()
    return bool(is_like) or follows_labels(returned, gradient, batch, None)


def _few(gradient: Tensor) -> slice:
    """Some rows are enough, as a language model's would take many times their memory."""
    return slice(max(2, 8 * _BLOCK // gradient[0].numel()))


def _wide(output: Tensor) -> torch.dtype:
    return torch.promote_types(output.dtype, torch.float32)


def _widened(prediction: Prediction) -> Prediction:
    return prediction.with_output(prediction.output.to(_wide(prediction.output)))


def _prediction(returned: Returned, batch: Batch) -> Prediction:
    kind, output = returned.kind, returned.output.detach()
    targets = map_tensors(lambda t: t.to(output.device), batch.targets)
    known = Probabilities.from_values(kind, output.to(_wide(output))) if kind else None
    # A mapping's labels go with the last axis, as in transformers.
    return Prediction(output, targets, None, output.ndim - 1 if batch.label_key else None, known)


def _classes(
    prediction: Prediction, batch: Batch, loss: Loss | None, has_own_loss: bool
) -> Classified | None:
    """None if the model is no classifier."""
    if loss is None and not has_own_loss:
        if _are_inputs(prediction.targets, batch) and not batch.label_key:
            raise Refusal("the targets are the inputs. Pass the loss= that shifts them")
        if not _are_inputs(prediction.targets, batch):
            return default_classes(prediction, batch)
    labels, known = prediction.targets, prediction.probabilities
    if not isinstance(labels, Tensor) or (known and known.kind == DERIVED):
        return None
    if prediction.output.numel() == len(batch):
        return as_classes(_widened(prediction), batch, loss)
    if not is_labels(labels) or not (axes := class_axes(prediction.output, labels)):
        return None
    labels = as_read_by(loss, prediction).targets
    if _are_inputs(labels, batch):
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    if len(axes) > 1 and prediction.class_axis is None:
        return None
    return classified(prediction.logits, labels, batch, prediction.class_axis, needs_labels=False)


def _are_inputs(labels: Any, batch: Batch) -> bool:
    """Whether the labels are the tokens that the model read, so that it predicts the next ones."""
    if not is_labels(labels) or labels.ndim != 2 or labels.shape[1] < 2:
        return False
    ids = batch.inputs.get("input_ids") if isinstance(batch.inputs, dict) else None
    ids = next(iter(tensors_in(batch.inputs)), None) if ids is None else ids
    if not is_labels(ids) or ids.shape != labels.shape:
        return False
    return bool(((ids.to(labels.device) == labels) | (labels == IGNORED_LABEL)).all())


def _margins_and_gaps(classes: Classified) -> tuple[Tensor, Tensor]:
    """As `Classified` gives them, but with no copy of a language model's logits."""
    own = classes.label_logits().to(_wide(classes.logits))
    if classes.logits.shape[2] == 1:
        return own, own
    logits, labels = classes.logits.flatten(0, 1), classes.labels.reshape(-1, 1)
    step = max(1, _BLOCK * (1 if logits.is_cpu else 256) // logits.shape[1])
    peaks, sums = [], []
    for block, places in zip(logits.split(step), labels.split(step), strict=True):
        others = block.to(own.dtype, copy=True).scatter_(1, places, torch.finfo(own.dtype).min)
        peaks.append(others.amax(1))
        # exp2 takes half the time of exp.
        sums.append(others.sub_(peaks[-1][:, None]).mul_(1 / math.log(2)).exp2_().sum(1))
    gaps = own - torch.cat(peaks).view_as(own)
    return gaps - torch.cat(sums).view_as(own).log(), gaps


def _own_losses(
    returned: Returned, prediction: Prediction, entropies: Tensor, counts: Tensor | None
) -> Tensor:
    """The standard loss of each example that adds up to the model's own."""
    output, targets, own = prediction.output, prediction.targets, returned.own_loss
    candidates = [] if counts is None else [(entropies, counts)]
    if isinstance(targets, Tensor) and targets.numel() == output.numel():
        values, wanted = (x.reshape(len(output), -1).double() for x in (output, targets))
        for function in (F.mse_loss, F.binary_cross_entropy_with_logits):
            losses = function(values, wanted, reduction="none").mean(1)
            candidates.append((losses, torch.ones_like(losses)))
    for losses, weights in candidates if isinstance(own, Tensor) and own.numel() == 1 else ():
        total = float((losses * weights).where(weights > 0, 0).sum())
        divisors = [max(1, int(weights.sum())), 1, float(returned.divisor or 1)]
        found = float(own)
        if not all(abs(total / d - found) > _SAME_LOSS * abs(found) + 1e-6 for d in divisors):
            return losses
    raise Refusal("the model's own loss is no standard one, so it cannot be split. Pass loss=")
