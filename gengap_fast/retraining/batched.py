"""Trains many runs of a small model at once. Its weights get an axis of runs, under `vmap`."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.experiments.run import schedulers_in
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, Called, Prediction
from gengap_fast.retraining.course import Course
from gengap_fast.retraining.weighted import Places, WeightedRun

# Optimizers that treat each element alone, and make their state at the first step.
_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)
# What vmap raises where a model does something that it cannot batch.
MISFITS = (*USER_CODE_ERRORS, TypeError, AttributeError)
# On a CPU, a larger step gains nothing, and more runs together leave the cache.
_LARGEST_CPU_STEP_BYTES, _CPU_BYTES_TOGETHER = 8 << 20, 64 << 20
_MOST_TOGETHER = 256


class BatchedRuns(WeightedRun):
    def __init__(self, course: Course, weights: Tensor) -> None:
        """`weights` is `[runs, n_train]`."""
        super().__init__(course, weights)
        self._course, self._is_apart = course, False
        # After the optimizer is made, whose groups may go by a weight's number of axes.
        own = [*self.trained(), *self.model.buffers()]
        for tensor in own:
            tensor.data = tensor.data.expand(len(weights), *tensor.shape).clone()
        self._places = Places(self.model, own)

    def all_values(self) -> Tensor:
        """Each run's test values, `[runs, n_test]`."""
        self._is_apart, values = True, []
        for number in range(len(self._weights)):
            with self._places.holding([tensor[number] for tensor in self._places.tensors]):
                values.append(self._course.all_values(self))
        return torch.stack(values)

    def predict(self, batch: Batch, offers_labels: bool) -> Prediction:
        """Runs the batch through all runs. In training, their outputs are joined as one batch."""
        if self._is_apart:
            return super().predict(batch, offers_labels)
        runner = self._runner

        def output(tensors: list[Tensor]) -> Tensor:
            with self._places.holding(tensors):
                result = runner.call(runner.inputs(batch, False), False, batch).result
            found: Tensor = result if isinstance(result, Tensor) else result.logits
            return found

        outputs = torch.vmap(output, randomness="same")(self._places.tensors)
        return runner.interpret(Called(outputs.flatten(0, 1), None, None), self._repeated(batch))

    def _example_losses(self, prediction: Prediction, batch: Batch) -> Tensor:
        return super()._example_losses(prediction, self._repeated(batch))

    def _loss(self, predictions: list[Prediction], parts: list[Batch]) -> Tensor:
        if len(parts) > 1:
            raise Refusal("A step of several parts is not batched over runs.")
        return super()._loss(predictions, parts)

    def _repeated(self, batch: Batch) -> Batch:
        return replace(batch, inputs=None).take(np.tile(np.arange(len(batch)), len(self._weights)))


def runs_together(course: Course, weights: Tensor) -> int:
    """How many runs to train at once. Memory size decides, never timing.

    It is 1 unless a batched step gives the same result as an ordinary one.
    """
    context, run = course.context, WeightedRun(course, weights[0])
    size = min(course.recipe.batch_size, len(course.train)) * course.losses.plan.pass_bytes
    size += 5 * sum(parameter.nbytes for parameter in run.trained())
    room = context.budget // 4
    if context.device.type == "cpu":
        # Under vmap, a convolution has a group for each run, which is slow on a CPU.
        if size > _LARGEST_CPU_STEP_BYTES or any(p.ndim > 2 for p in run.trained()):
            return 1
        room = min(room, _CPU_BYTES_TOGETHER)
    count = min(room // size, len(weights), _MOST_TOGETHER)
    return count if count > 1 and _is_plain(run) and _steps_alike(course, run, weights[:2]) else 1


def _is_plain(run: WeightedRun) -> bool:
    """Whether one optimizer step over the stacked runs equals a step of each run alone."""
    follows_loss = any(isinstance(x, ReduceLROnPlateau) for x in schedulers_in(run.scheduler))
    return type(run.optimizer) in _ELEMENTWISE and not (follows_loss or run.has_hooks)


def _steps_alike(course: Course, run: WeightedRun, weights: Tensor) -> bool:
    step, seen = next(course.steps(range(1))), list[Prediction]()
    run.step(step.parts, step.seed, seen.extend)
    if any(prediction.own_loss or prediction.probabilities for prediction in seen):
        return False
    try:
        (runs := BatchedRuns(course, weights)).step(step.parts, step.seed)
    except MISFITS:
        return False
    own, found = (
        [*(p.grad for p in one.trained() if p.grad is not None), *one.model.buffers()]
        for one in (run, runs)
    )
    if not own or len(own) != len(found) or any(tensor.is_sparse for tensor in own):
        return False
    errors = torch.stack(
        [(x.double() - y[0].double()).norm() for x, y in zip(own, found, strict=True)]
    )
    sizes = torch.stack([x.double().norm() for x in own])
    rounding = 100 * torch.finfo(run.dtype).eps
    return bool(rounding < 1e-3 and (errors <= rounding * (sizes + sizes.median())).all())
