"""The examples of a training step, and their loss. Those of several shapes run as several parts."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions
from gengap_fast.data.classes import IGNORED_LABEL, is_labels, require_labels_in_range
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data, read_examples
from gengap_fast.data.trees import layout_of, map_leaves
from gengap_fast.gradients.losses.per_example import Loss, example_losses, is_default_form, on_batch
from gengap_fast.gradients.model.runner import Prediction


@contextlib.contextmanager
def reading(
    train: Data, other: Data, name: str, collate_fn: Collate | None
) -> Iterator[tuple[Examples, Examples]]:
    first = read_examples(train, "train", collate_fn)
    sides = first, read_examples(other, name, collate_fn, beside=[first])
    with contextlib.closing(sides[0]), contextlib.closing(sides[1]):
        require_any_order(sides[0])
        yield sides


def require_any_order(train: Examples) -> None:
    if not train.takes_any_order:
        raise Refusal(
            "train is too large to hold, and has no index, so random batches cannot be drawn "
            "from it. Pass a Dataset with __getitem__ and __len__."
        )


def read_steps(examples: Examples, steps: Sequence[Positions]) -> Iterator[list[Batch]]:
    """Yields each step's batches, one for each shape. One pass reads all, so workers read ahead."""
    cuts = [examples.cuts_of(rows) for rows in steps]
    batches = examples.read(itertools.chain.from_iterable(cuts))
    return (list(itertools.islice(batches, len(own))) for own in cuts)


def require_no_batch_norm(model: nn.Module, parts: list[Batch]) -> None:
    if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules()):
        raise _no_batch(parts, "batch norm needs them in one batch")


def _no_batch(parts: list[Batch], need: str) -> Refusal:
    if any(part.runs_alone for part in parts):
        return Refusal(
            f"The examples of train cannot be joined, and {need}. Their inputs or targets have no "
            "axis of examples, so each runs alone. Give them one, or use batch_size=1."
        )
    return Refusal(
        f"The examples of train differ in shape, and {need}. Pad them all to one length, or use "
        "batch_size=1."
    )


def step_loss(loss: Loss | None, predictions: list[Prediction], parts: list[Batch]) -> Tensor:
    """The loss that a plain training loop would compute if the parts were one batch."""
    if len(parts) == 1:
        return _batch_loss(loss, predictions[0], parts[0])
    if loss is None:
        counts = torch.stack(list(map(_count, predictions)))
        means = torch.stack(
            [_batch_loss(None, *pair) for pair in zip(predictions, parts, strict=True)]
        )
        return (means * counts).where(counts > 0, 0).sum() / counts.sum()
    pairs = [(prediction.output, prediction.targets) for prediction in predictions]
    if len(set(map(layout_of, pairs))) > 1 or any(p.added_axes for p in predictions):
        raise _no_batch(parts, "loss= needs their outputs and targets in one batch")
    output, targets = map_leaves(_joined, *pairs)
    return on_batch(loss, output, targets).mean()


def _joined(*leaves: object) -> object:
    if isinstance(leaves[0], list):
        return list(itertools.chain(*leaves))  # type: ignore[arg-type]
    return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]  # type: ignore[arg-type]


def _count(prediction: Prediction) -> Tensor:
    """How many terms a part's loss averages: examples, or tokens for a language model's own."""
    call = prediction.own_loss and prediction.own_loss.call
    if call and is_labels(call.target):
        return call.target.ne(call.options.get("ignore_index", IGNORED_LABEL)).sum()
    return torch.full((), len(prediction.output), device=prediction.output.device)


def _batch_loss(loss: Loss | None, prediction: Prediction, batch: Batch) -> Tensor:
    """One batch's mean loss, as a plain training loop would compute it."""
    output, targets, own, *_ = prediction
    if own is not None:
        return own.value.mean()
    if loss is not None and not is_default_form(loss, prediction):
        return on_batch(prediction.as_called(loss), output, targets).mean()
    if not is_default_form(F.cross_entropy, prediction):
        return example_losses(None, prediction, batch).mean()
    require_labels_in_range(targets, output.shape[1], batch)
    return (loss or F.cross_entropy)(output, targets.long()).mean()
