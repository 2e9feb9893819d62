"""Each example's own loss: what the loss gives for a batch that holds that example alone."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.gradients.batches import Batch, has_rows, map_leaves
from gengap_fast.gradients.classes import (
    IGNORED_LABEL,
    Classified,
    classified,
    is_labels,
    require_labels_in_range,
)
from gengap_fast.gradients.forward import Prediction

Loss = Callable[[Any, Any], Tensor]


def example_losses(loss: Loss | None, prediction: Prediction, batch: Batch) -> Tensor:
    """`[n]`. A batch on which the model computed its own loss holds one example."""
    output, targets, own_loss = prediction
    if own_loss is not None:
        return _one_value(own_loss, "The model's own loss").to(output.dtype).reshape(1)
    if loss is None:
        return cross_entropy(default_classes(prediction, batch))
    label_losses = (F.cross_entropy, F.nll_loss)
    takes_labels = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss in label_losses
    if takes_labels and is_labels(targets) and output.ndim > 1:
        # On a GPU, torch's own check ends the process's use of the device.
        ignored = getattr(loss, "ignore_index", IGNORED_LABEL)
        require_labels_in_range(targets, output.shape[1], batch, ignored)
    return for_each_example(loss, "loss", output, targets, batch)


def default_classes(prediction: Prediction, batch: Batch) -> Classified:
    if prediction.targets is None:
        raise ValueError(f"{batch.source} has no targets. A loss needs (inputs, targets).")
    if not is_labels(prediction.targets):
        raise ValueError(
            f"The targets of {batch.source} are not integer labels, so there is no default loss. "
            "Pass one, such as loss=torch.nn.MSELoss()."
        )
    return classified(prediction.output, prediction.targets, batch)


def cross_entropy(classes: Classified) -> Tensor:
    # softplus(-margin) keeps its gradient accurate on confident examples, where p - 1 cancels.
    return classes.mean(-F.logsigmoid(classes.margins()))


def is_default_loss(prediction: Prediction, batch: Batch) -> bool:
    """Whether the model's own loss is the cross-entropy over all the labels of the batch."""
    own = prediction.own_loss
    if own is None or own.numel() != 1 or not is_labels(prediction.targets):
        return False
    with torch.no_grad():
        classes = default_classes(prediction, batch)
        counts = classes.weights.count_nonzero(1)
        default = (cross_entropy(classes) * counts).sum() / counts.sum()
    tolerance = max(1e-5, 4 * torch.finfo(own.dtype).eps)
    return torch.allclose(default, own.detach().to(default), rtol=tolerance, atol=tolerance)


def for_each_example(
    function: Loss, argument: str, output: Tensor, targets: Any, batch: Batch
) -> Tensor:
    """`function(output, target)` on each example alone, as `[n]`."""

    def alone(position: int) -> Tensor:
        def row(leaf: Any) -> Any:
            return leaf[position : position + 1] if has_rows(leaf) or type(leaf) is list else leaf

        try:
            value = function(row(output), map_leaves(row, targets))
        except IndexError as error:
            raise ValueError(
                f"{argument}= failed on {batch.name(position)}: {error} Is its label out of range?"
            ) from error
        except (TypeError, AttributeError) as error:
            if targets is not None:
                raise
            raise ValueError(
                f"{batch.source} has no targets, and {argument}= needs them."
            ) from error
        return _one_value(value, f"{argument}=")

    def mapped(row: Tensor, target: Any) -> Tensor:
        lifted = map_leaves(lambda leaf: None if leaf is None else leaf[None], target)
        return function(row[None], lifted).reshape(())

    first = alone(0)
    if len(output) == 1:
        return first[None]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            each = torch.vmap(mapped, (0, None if targets is None else 0))
            values: Tensor = each(output, targets)
        if torch.isclose(values[0], first, rtol=1e-4):
            return values
    except (RuntimeError, ValueError, TypeError, IndexError):
        pass  # vmap is only a shortcut. The loop meets any real error again.
    return torch.stack([first, *map(alone, range(1, len(output)))])


def _one_value(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"{what} must give a tensor with one value for each example, but gave {found} for "
            "one example. Sum or average over the other axes."
        )
    return value.reshape(())
