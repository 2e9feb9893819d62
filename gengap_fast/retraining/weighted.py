"""A run in which each training example has a weight."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.common.progress import Advance
from gengap_fast.common.tensors import sent
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import require_labels_in_range
from gengap_fast.experiments.run import Run
from gengap_fast.gradients.losses.per_example import example_losses, is_default_form
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.retraining.course import Course, Step


class WeightedRun(Run):
    """A batch's loss is the mean of w_i · l_i."""

    def __init__(self, course: Course, weights: Tensor) -> None:
        """The last axis of `weights` is the training set."""
        super().__init__(course.recipe, course.start)
        self._weights = weights

    def take(self, steps: Iterable[Step], advance: Advance = lambda amount: None) -> None:
        for parts, seed, ends_epoch in steps:
            self.step(parts, seed)
            if ends_epoch:
                self.end_epoch()
            advance(1)

    def _loss(self, predictions: list[Prediction], parts: list[Batch]) -> Tensor:
        losses = torch.cat(list(map(self._example_losses, predictions, parts)))
        weights = self._weights[..., torch.cat([part.rows for part in parts])]
        return self._mean(losses, sent(weights, losses.device, losses.dtype))

    def _mean(self, losses: Tensor, weights: Tensor) -> Tensor:
        return losses.dot(weights.flatten()) / weights.shape[-1]

    def _example_losses(self, prediction: Prediction, batch: Batch) -> Tensor:
        output, targets, own, *_ = prediction
        is_default = own is None and is_default_form(self._recipe.loss, prediction)
        if not (is_default and is_default_form(F.cross_entropy, prediction)):
            return example_losses(self._recipe.loss, prediction, batch)
        # The same loss as in a plain training loop, in a third of the time of `example_losses`.
        require_labels_in_range(targets, output.shape[1], batch)
        return F.cross_entropy(output, targets.long(), reduction="none")


class Places:
    """Finds where a model holds some parameters and buffers, to swap others in for a while."""

    def __init__(self, model: nn.Module, tensors: Sequence[Tensor]) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        holders = (held for m in model.modules() for held in (m._parameters, m._buffers))
        self._places = [
            (holder, name, numbers[id(tensor)])
            for holder in holders
            for name, tensor in holder.items()
            if id(tensor) in numbers
        ]
        self.tensors = list(tensors)

    @contextlib.contextmanager
    def holding(self, others: Sequence[Tensor]) -> Iterator[None]:
        self._put(others)
        try:
            yield
        finally:
            self._put(self.tensors)

    def _put(self, tensors: Sequence[Tensor]) -> None:
        for holder, name, number in self._places:
            holder[name] = tensors[number]  # type: ignore[assignment]
