"""Each example's own loss: what the loss gives for a batch that holds that example alone."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import (
    IGNORED_LABEL,
    Classified,
    class_axes,
    classified,
    is_labels,
    require_labels_in_range,
    with_ignored,
)
from gengap_fast.data.trees import has_rows, leaves, map_leaves
from gengap_fast.gradients.model.probabilities import (
    DERIVED,
    SIGMOID,
    Probabilities,
    require_logits,
)
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, Prediction
from gengap_fast.gradients.model.squeezing import SqueezeGuard
from gengap_fast.gradients.model.standard_losses import OwnLoss, StandardLosses

Loss = Callable[[Any, Any], Tensor]

_FEW_CLASSES = 256
_PLAIN_CROSS_ENTROPY = {"ignore_index": IGNORED_LABEL, "reduction": "mean", "label_smoothing": 0}


def example_losses(loss: Loss | None, prediction: Prediction, batch: Batch) -> Tensor:
    """Each example's loss, as `[n]`: the model's own, the default, or `loss`."""
    output, targets, own_loss, *_ = prediction
    if own_loss is not None:
        return split_own_loss(own_loss, batch).to(output.dtype)
    if is_default_form(loss, prediction):
        return cross_entropy(default_classes(prediction, batch))
    assert loss is not None
    label_losses = (F.cross_entropy, F.nll_loss)
    takes_labels = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss in label_losses
    if takes_labels and is_labels(targets) and output.ndim > 1 and not prediction.added_axes:
        ignored = getattr(loss, "ignore_index", IGNORED_LABEL)
        require_labels_in_range(targets, output.shape[1], batch, ignored)
    return for_each_example(prediction.as_called(loss), "loss", output, targets, batch)


def is_plain_cross_entropy(loss: Loss | None) -> bool:
    if type(loss) is nn.CrossEntropyLoss and loss.weight is None:
        return (loss.ignore_index, loss.label_smoothing) == (IGNORED_LABEL, 0)
    return loss is F.cross_entropy


def takes_probabilities(loss: Loss | None) -> bool:
    return isinstance(loss, nn.BCELoss) or loss is F.binary_cross_entropy


def ignored_label(loss: Loss | None, prediction: Prediction) -> int:
    """The `ignore_index` of `loss`, or else of the model's own loss, however deep its call lies."""
    if loss is None:
        return prediction.own_loss.ignored if prediction.own_loss else IGNORED_LABEL
    if isinstance(ignored := getattr(loss, "ignore_index", None), int):
        return ignored
    if not is_labels(prediction.targets):
        return IGNORED_LABEL
    output, labels = prediction.output.detach()[:1].clone(), prediction.targets[:1].clone()
    # A loss that fails is reported where it is used, and a margin does not use it.
    with (
        StandardLosses() as seen,
        contextlib.suppress(*USER_CODE_ERRORS, TypeError),
        warnings.catch_warnings(action="ignore"),
    ):
        prediction.as_called(loss)(output, labels)
    return int(seen.ignored)


def as_read_by(loss: Loss | None, prediction: Prediction) -> Prediction:
    """`prediction` with −100 for the labels that `loss` ignores.

    Its output is marked as probabilities if `loss` is binary cross-entropy.
    """
    if is_labels(labels := prediction.targets):
        labels = with_ignored(labels, ignored_label(loss, prediction))
        prediction = prediction._replace(targets=labels)
    known = prediction.probabilities
    if (known and known.kind != DERIVED) or not takes_probabilities(loss):
        return prediction
    return prediction._replace(probabilities=Probabilities.from_values(SIGMOID, prediction.output))


def is_default_form(loss: Loss | None, prediction: Prediction) -> bool:
    """Whether `loss` is the default, or is torch's cross-entropy where that means the same."""
    output, targets, *_ = prediction
    one_label = is_labels(targets) and output.ndim == 2 and targets.ndim == 1
    has_logits = one_label and output.shape[1] > 1 and prediction.probabilities is None
    return loss is None or (is_plain_cross_entropy(loss) and has_logits)


def split_own_loss(own: OwnLoss, batch: Batch) -> Tensor:
    """Each example's part of the model's own loss, by repeating the loss call on its rows."""
    if plain := as_plain_loss(own, batch):
        loss, inner = plain
        if loss is None:
            return cross_entropy(default_classes(inner, batch))
        return for_each_example(loss, "The model's own loss", inner.output, inner.targets, batch)
    if len(batch) > 1:
        raise Refusal(
            f"The model's own loss on the batch that starts with {batch.name(0)} is not made "
            "as on the others, and cannot be split by example. Pass batch_size=1."
        )
    return _one_value(own.value, "The model's own loss").reshape(1)


def as_plain_loss(own: OwnLoss, batch: Batch) -> tuple[Loss | None, Prediction] | None:
    """A model's own loss as a loss on the input of its standard call, if it splits by example."""
    count, call = len(batch), own.call
    if call is None:
        return None
    if count == 1:
        inputs, targets = call.input[None], call.target[None]
    elif call.input.ndim and call.target.ndim and not len(call.input) % count:
        inputs, targets = (tensor.unflatten(0, (count, -1)) for tensor in (call.input, call.target))
    else:
        return None
    is_plain = call.function is F.cross_entropy and all(
        value is None or (name in _PLAIN_CROSS_ENTROPY and value == _PLAIN_CROSS_ENTROPY[name])
        for name, value in call.options.items()
    )
    is_default = is_plain and is_labels(targets) and inputs.ndim == 3 and inputs.shape[2] > 1

    def alone(rows: Tensor, target: Tensor) -> Tensor:
        return call.function(rows[0], target[0], **call.options)

    return None if is_default else alone, Prediction(inputs, targets, None, 2)


def default_classes(prediction: Prediction, batch: Batch) -> Classified:
    if prediction.targets is None:
        raise Refusal(f"{batch.source} has no targets. A loss needs (inputs, targets).")
    if isinstance(first := prediction.targets, list) and isinstance(first[0], str):
        raise Refusal(
            f"The targets of {batch.source} are text, such as {first[0]!r:.40}. Pass each class as "
            "its number in the model's output, as in training."
        )
    if not is_labels(prediction.targets):
        raise Refusal(
            f"The targets of {batch.source} are not integer labels, so there is no default loss. "
            "Pass one, such as loss=torch.nn.MSELoss()."
        )
    require_logits(prediction.probabilities)
    logits, axis = prediction.logits, prediction.class_axis
    labels = with_ignored(prediction.targets, ignored_label(None, prediction))
    classes = classified(logits, labels, batch, axis, needs_labels=False)
    if not _has_default_loss(prediction, classes.logits.shape[2]):
        raise Refusal(
            "The model's output comes from a softmax, or from a sigmoid for each of several "
            "classes, so there is no default loss. Pass the one that it was trained on, such as "
            "loss=lambda p, labels: F.nll_loss(p.log(), labels)."
        )
    return classes


def _has_default_loss(prediction: Prediction, width: int) -> bool:
    """Whether the default loss applies: to logits, or to the output of a single sigmoid.

    Other models with probabilities may be trained on their logarithms, or on them as if logits.
    """
    known = prediction.probabilities
    return known is None or (known.kind == SIGMOID and width == 1)


def cross_entropy(classes: Classified) -> Tensor:
    return classes.mean(label_entropies(classes))


def label_entropies(classes: Classified) -> Tensor:
    """Cross-entropy as `[n, positions]`, with a gradient that avoids cancellation in p − 1."""
    if classes.logits.shape[2] <= _FEW_CLASSES:
        return -F.logsigmoid(classes.margins())
    losses: Tensor = _WideCrossEntropy.apply(classes.logits, classes.labels[..., None])
    return losses


class _WideCrossEntropy(torch.autograd.Function):
    """`label_entropies` for many classes, as in a vocabulary, in a third of the memory passes."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        slopes = logits.softmax(2)
        largest, own = slopes.amax(2, keepdim=True), slopes.gather(2, labels)
        others = slopes.scatter_(2, labels, 0).sum(2, keepdim=True)
        # Not quite 1: softmax's own sum of so many terms drifts by 1e-5 in float32.
        total = own + others
        context.save_for_backward(slopes.scatter_(2, labels, -others), total, logits)
        gap = logits.amax(2, keepdim=True) - logits.gather(2, labels)
        return torch.where(others < own, (others / own).log1p(), gap + (total / largest).log())[
            ..., 0
        ]

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None]:
        slopes, total, logits = context.saved_tensors
        if torch.is_grad_enabled():
            # A Hessian needs the slopes as a function of the logits.
            p = logits.softmax(2)
            return (slopes / total + (p - p.detach())) * weights[..., None], None
        return slopes * (weights[..., None] / total), None


def is_default_loss(prediction: Prediction, batch: Batch) -> bool:
    """Whether the model's own loss is the cross-entropy over all the labels of the batch."""
    output, labels, own_loss, *_ = as_read_by(None, prediction)
    if own_loss is None or own_loss.is_output or (own := own_loss.value).numel() != 1:
        return False
    if not is_labels(labels) or not class_axes(output, labels):
        return False
    with torch.no_grad():
        axis = prediction.class_axis
        classes = classified(prediction.logits, labels, batch, axis, needs_labels=False)
        counts = classes.weights.count_nonzero(1)
        default = (cross_entropy(classes) * counts).sum() / counts.sum().clamp_min(1)
    tolerance = tolerances.DEFAULT_LOSS.of(own.dtype)
    return torch.allclose(default, own.detach().to(default), rtol=tolerance, atol=tolerance)


def for_each_example(
    function: Loss, argument: str, output: Tensor, targets: Any, batch: Batch
) -> Tensor:
    """`function(output, target)` on each example alone, as `[n]`."""

    def alone(form: Loss, position: int) -> Tensor:
        def row(leaf: Any) -> Any:
            return leaf[position : position + 1] if has_rows(leaf) or type(leaf) is list else leaf

        try:
            value = form(row(output), map_leaves(row, targets))
        except IndexError as error:
            raise Refusal(
                f"{argument}= failed on {batch.name(position)}: {error} Is its label out of range?"
            ) from error
        except (TypeError, AttributeError) as error:
            if targets is not None:
                raise
            raise Refusal(f"{batch.source} has no targets, and {argument}= needs them.") from error
        return _one_value(value, f"{argument}=").to(output.dtype)

    form, first = _first_that_runs(function, functools.partial(alone, position=0))

    def mapped(row: Tensor, target: Any) -> Tensor:
        lifted = map_leaves(lambda leaf: None if leaf is None else leaf[None], target)
        return form(row[None], lifted).reshape(()).to(output.dtype)

    if len(output) == 1:
        return first[None]
    # vmap is only a shortcut. The loop meets any real error again.
    with (
        contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "There is a performance drop")
        # vmap would take a list of examples for a list of batches.
        if list not in map(type, leaves(targets)):
            values: Tensor = torch.vmap(mapped, (0, None if targets is None else 0))(
                output, targets
            )
            if torch.isclose(values[0], first, rtol=tolerances.SAME_LOSS):
                return values
    return torch.stack([first, *(alone(form, position) for position in range(1, len(output)))])


def on_batch(function: Loss, output: Tensor, targets: Any) -> Tensor:
    """Calls a loss on a whole batch. If it fails, retries with targets in the output's dtype."""
    try:
        with StandardLosses(by_count=False):
            return function(output, targets)
    except RuntimeError:
        return function(output, _rounded(targets, output))


def _first_that_runs(function: Loss, trial: Callable[[Loss], Tensor]) -> tuple[Loss, Tensor]:
    """Finds a way to call the loss on one example, and returns it with the `trial`'s value.

    It runs as written, or keeping the batch axis that it squeezes. Targets are rounded only if need
    be.
    """

    def form(output: Tensor, targets: Any, guard: SqueezeGuard | None, rounds: bool) -> Tensor:
        with StandardLosses(), guard or contextlib.nullcontext():
            return function(output, _rounded(targets, output) if rounds else targets)

    def tried(guard: SqueezeGuard | None) -> tuple[Loss, Tensor]:
        with contextlib.suppress(*USER_CODE_ERRORS):
            return (plain := functools.partial(form, guard=guard, rounds=False)), trial(plain)
        return (rounded := functools.partial(form, guard=guard, rounds=True)), trial(rounded)

    guard = SqueezeGuard()
    try:
        kept = tried(guard)
    except USER_CODE_ERRORS:
        if not guard.was_needed:
            raise
        return tried(None)
    if not guard.was_needed:
        return kept
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using a target size")
            _, written = tried(None)
    except USER_CODE_ERRORS:
        return kept
    if not torch.isclose(written, kept[1], rtol=tolerances.SAME_LOSS, equal_nan=True):
        raise Refusal(
            "The loss calls squeeze(), which on one example also drops the axis of examples, and "
            "that changes its value. Name the axis: squeeze(1), or squeeze(0) if that is meant."
        )
    return kept


def _rounded(targets: Any, output: Tensor) -> Any:
    def cast(leaf: Any) -> Any:
        is_real = isinstance(leaf, Tensor) and leaf.is_floating_point()
        return leaf.to(output.dtype) if is_real else leaf

    return map_leaves(cast, targets)


def _one_value(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise Refusal(
            f"{what} must give a tensor with one value for each example, but gave {found} for "
            "one example. Sum or average over the other axes."
        )
    return value.reshape(())
