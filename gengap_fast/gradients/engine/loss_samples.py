"""Identifies `loss` and `forward` by their values on some examples, as code cannot be compared."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.contractions import own_products
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.objectives import Component, Of, Rows, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.storage.fingerprints import are_same_loss_samples

_RANDOM_EXAMPLES, _FEW_EXAMPLES = 32, 2
_MOST_CLASSES = 1024


def loss_sample(
    context: CallContext, examples: Examples, loss: Loss | None, of: Of | None = "loss"
) -> Tensor:
    """`[3, examples]`: the loss, the loss at a fixed output, and the gradient's norm.

    The second is free of the model's rounding, and the third shows what a pass detaches.
    """
    return _measured(
        context, examples.select(_chosen(examples, _RANDOM_EXAMPLES)), _Noted(of, loss)
    )


def begins_alike(sample: Tensor, context: CallContext, examples: Examples) -> bool:
    """Whether the default loss gives a `loss_sample`'s values, on a few of its examples."""
    few, whole = (_chosen(examples, count) for count in (_FEW_EXAMPLES, _RANDOM_EXAMPLES))
    if sample.shape[1] != whole.sum():
        return False
    found = _measured(context, examples.select(few), _Noted("loss", None))
    return are_same_loss_samples(sample[:, few[whole]], found, context.runner.model_dtype)


def _measured(context: CallContext, examples: Examples, objective: "_Noted") -> Tensor:
    live, parts = live_gradients(context.alone(), examples, objective), []
    for _, (gradients,) in live.of(examples.batches(live.batch_size)):
        norms = own_products(gradients, {}, context.scratch_bytes).clamp_min(0).sqrt()
        parts.append(torch.stack([row.cpu().double() for row in (*objective.values, norms)]))
    return torch.cat(parts, 1)


class _Noted(Scalar):
    """A `Scalar` objective that also saves the last batch's losses in `values`."""

    def __init__(self, of: Of | None, loss: Loss | None) -> None:
        super().__init__(of, loss)
        self.key = Scalar(of, loss).key
        self.values: tuple[Tensor, ...] = ()

    def components(self, prediction: Prediction, batch: Batch) -> Iterable[Component]:
        (component,) = super().components(prediction, batch)
        return [functools.partial(self._noting, component, prediction)]

    def _noting(
        self, component: Component, whole: Prediction, prediction: Prediction, rows: Rows
    ) -> Tensor:
        losses = component(prediction, rows)
        # The checks run some of the examples again.
        if prediction is whole:
            self.values = losses.detach(), _at_fixed_output(component, prediction)
        return losses


def _at_fixed_output(component: Component, prediction: Prediction) -> Tensor:
    output = prediction.output.detach()
    if prediction.own_loss is not None:
        return output.new_zeros(len(output))
    # In (0, 1), where losses on probabilities are defined too.
    wave = torch.arange(output[0].numel(), dtype=torch.float64, device="cpu").sin() * 0.45 + 0.5
    fixed = wave.to(output).view(output.shape[1:]).expand_as(output).clone()
    return component(prediction.with_output(fixed), slice(None)).detach().nan_to_num(0, 0, 0)


def _chosen(examples: Examples, count: int) -> Tensor:
    """A mask of `count` random examples and one per class, as classes may be weighted."""
    chosen = np.random.RandomState(0).permutation(len(examples)) < count
    if is_labels(labels := examples.labels()) and labels.ndim == 1:
        _, firsts = np.unique(labels.numpy(), return_index=True)
        chosen[firsts[:_MOST_CLASSES]] = True
    return torch.from_numpy(chosen)
