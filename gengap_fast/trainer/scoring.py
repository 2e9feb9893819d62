"""A run's loss and error on a data set, in eval mode."""

from typing import NamedTuple

import torch

from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import map_leaves, tensors_in, unpacked
from gengap_fast.gradients.checks.intent import require_as_meant
from gengap_fast.gradients.losses.binary import as_classes
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import as_plain_loss, example_losses
from gengap_fast.trainer.run import Run
from gengap_fast.trainer.steps import singles

_LEAST_TOGETHER = 64


class Score(NamedTuple):
    loss: float
    error: float | None  # None if the targets are no class labels


def score(run: Run, examples: Examples) -> Score:
    batches = examples.by_shape().batches(max(run.recipe.batch_size, _LEAST_TOGETHER))
    with run.in_eval_mode():
        sums = [_sums(run, batch) for batch in batches]
    counts = [own for _, own in sums if own is not None]
    labelled = sum(count for _, count in counts) if len(counts) == len(sums) else 0
    error = sum(wrong for wrong, _ in counts) / labelled if labelled else None
    return Score(sum(loss for loss, _ in sums) / len(examples), error)


def require_usable(run: Run, examples: Examples) -> None:
    """Raises for examples that the model cannot take, by scoring suspect batches.

    NaN or infinity alone is no fault, as a mask may hold it. On a GPU, all batches are scored.
    """
    with run.in_eval_mode():
        require_as_meant(run.runner, examples, Scalar("loss", run.recipe.loss))
    for batch in examples.by_shape().batches(max(run.recipe.batch_size, _LEAST_TOGETHER)):
        tensors = tensors_in(map_leaves(unpacked, (batch.inputs, batch.targets)))
        if run.checks_ahead or not all(tensor.sum().isfinite() for tensor in tensors):
            score(run, Examples.of(batch))


def _sums(run: Run, batch: Batch) -> tuple[float, tuple[int, int] | None]:
    """The total loss, and for a classifier the numbers of errors and of labels that count."""
    loss = run.recipe.loss
    with_labels = loss is None and run.runner.takes_labels(batch)
    # The graph shows how the model's own loss splits, and what its output is.
    with torch.set_grad_enabled(with_labels or not run.runner.has_seen_output):
        prediction = run.predict(batch, with_labels)
        if (own := prediction.own_loss) is not None and as_plain_loss(own, batch) is None:
            losses = own.value.mean().expand(len(batch))
            # This loss does not say which example is at fault.
            for one in singles(batch) if len(batch) > 1 and not losses[0].isfinite() else ():
                _sums(run, one)
        else:
            losses = example_losses(loss, prediction, batch)
    require_finite([("loss", losses := losses.detach().double())], "{}", batch)
    if (classes := as_classes(prediction, batch, loss)) is None:
        return float(losses.sum()), None
    counted = classes.weights != 0
    return float(losses.sum()), (int((counted & ~(classes.gaps() > 0)).sum()), int(counted.sum()))
