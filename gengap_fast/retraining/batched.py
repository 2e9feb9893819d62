"""Trains many runs of a small model at once. Its weights get an axis of runs, under `vmap`.

Whether that is right for a model and an optimizer shows in one run that also goes alone.
"""

import contextlib
import warnings
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gengap_fast.common import tolerances
from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.losses.per_batch import batch_loss, is_plain, scaling_shares
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, Called, Prediction
from gengap_fast.retraining.course import Course
from gengap_fast.retraining.places import Places
from gengap_fast.retraining.updates import clipped
from gengap_fast.trainer.run import Run

# What vmap or an optimizer raises where it cannot batch.
_MISFITS = (*USER_CODE_ERRORS, TypeError, AttributeError)
# On a CPU, a larger step gains nothing, and more runs together leave the cache.
_LARGEST_CPU_STEP_BYTES, _CPU_BYTES_TOGETHER = 8 << 20, 64 << 20
# With the one that checks them, fewer runs gain nothing.
LEAST_TOGETHER, _MOST_TOGETHER = 3, 256


class BatchedRuns(Run):
    def __init__(self, course: Course, weights: Tensor) -> None:
        """`weights` is `[runs, n_train]`."""
        super().__init__(course.recipe, course.start, weights)
        # After the optimizer is made, whose groups may go by a weight's number of axes.
        for tensor in self.tensors():
            tensor.data = tensor.data.expand(len(weights), *tensor.shape).clone()
        self.places = Places(self.model, self.tensors())

    def backward(self, parts: list[Batch]) -> tuple[list[Prediction], Tensor]:
        (batch,), runner, weights = parts, self.runner, self.weights_of(parts)
        assert weights is not None

        def output(tensors: list[Tensor]) -> Tensor:
            masks = contextlib.nullcontext() if runner.device.type == "cpu" else PlainMasks()
            with self.places.holding(tensors), masks:
                result = runner.call(runner.inputs(batch, False), False, batch).result
            found: Tensor = result if isinstance(result, Tensor) else result.logits
            return found

        outputs = torch.vmap(output, randomness="same")(self.places.tensors)
        first = runner.interpret(Called(outputs[0].detach(), None, None), batch)
        if is_plain(self.recipe.loss, first):
            # As below, with one call for all the runs.
            labels = first.targets.long().repeat(len(outputs))
            losses = F.cross_entropy(outputs.flatten(0, 1), labels) * len(outputs)
        else:
            losses = torch.vmap(
                lambda own: batch_loss(self.recipe.loss, [first.with_output(own)], parts)
            )(outputs)
        with scaling_shares([outputs], [weights]):
            losses.sum().backward()
        if self.recipe.clip:
            trained = self.trained()
            gradients = clipped([p.grad for p in trained], self.recipe.clip, run_axes=1)
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.grad = gradient
        return [], losses.detach().sum()

    def as_one(self, number: int) -> contextlib.AbstractContextManager[None]:
        """In this context, the model is that of one run."""
        return self.places.holding([tensor[number] for tensor in self.places.tensors])


class PlainMasks(TorchFunctionMode):
    """Draws dropout's mask outside `vmap`, inside which a GPU's fused kernel is not used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.dropout:
            return func(*args, **(kwargs or {}))
        values = args[0]
        shape, options = values.shape, {"dtype": values.dtype, "device": values.device}
        with torch._C._DisableFuncTorch():
            mask = func(torch.ones(shape, **options), *args[1:], **{**kwargs, "inplace": False})
        return values * mask


def most_together(course: Course, runs: int) -> int:
    """How many runs to train at once, if two steps allow it. Memory decides, never timing."""
    context, run = course.context, course.run()
    size = min(course.recipe.batch_size, len(course.train)) * course.losses.plan.pass_bytes
    size += 5 * sum(parameter.nbytes for parameter in run.trained())
    room = context.budget // 4
    # One run could not show that the others need rates of their own.
    if run.schedule.follows_loss or run.runner.model_dtype.itemsize < 4:
        return 1
    if context.device.type == "cpu":
        # Under vmap, a convolution has a group for each run, which is slow on a CPU.
        if size > _LARGEST_CPU_STEP_BYTES or any(p.ndim > 2 for p in run.trained()):
            return 1
        room = min(room, _CPU_BYTES_TOGETHER)
    if (count := min(room // size, runs, _MOST_TOGETHER)) < LEAST_TOGETHER:
        return 1
    short = replace(course, step_count=min(course.step_count, 2))
    weights = torch.ones(2, len(course.train), device="cpu")
    return count if trained_together(short, weights, 0, lambda amount: None) else 1


def trained_together(
    course: Course, weights: Tensor, repeat: int, advance: Advance
) -> BatchedRuns | None:
    """The finished runs, or None if the last of them does not train as it does alone.

    The run that goes alone is set to its twin after each step, or training would magnify rounding.
    """
    alone, dtype = course.run(weights[-1]), course.context.runner.model_dtype
    # One by one, the runs meet any real error again.
    with contextlib.suppress(*_MISFITS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        runs = BatchedRuns(course, weights)
        before, sums = _flat(alone.tensors()), torch.zeros(2, device=alone.runner.device)
        rounding, most = torch.finfo(dtype).eps, tolerances.BATCHED_STEPS[dtype]
        for step in course.steps(repeat=repeat):
            runs.take([step])
            alone.take([step])
            twins = [tensor.detach()[-1] for tensor in runs.tensors()]
            own, found = _flat(alone.tensors()), _flat(twins)
            sums += torch.stack([own.dist(found) - rounding * own.norm(), own.dist(before)])
            torch._foreach_copy_([tensor.data for tensor in alone.tensors()], twins)
            before = found
            is_due = step.ends_epoch or alone.step_count == course.step_count
            if is_due and not sums[0] <= most * sums[1]:
                return None
            advance(len(weights))
        test = course.questions.examples.sample(course.questions.batch_size)
        with runs.as_one(-1):
            values = course.all_values(runs, test)
        if (values - course.all_values(alone, test)).norm() <= most * values.norm():
            return runs
    return None


def _flat(tensors: list[Tensor]) -> Tensor:
    """The floating-point values. Counters would outweigh them, and masks may be infinite."""
    floats = [tensor.detach().reshape(-1) for tensor in tensors if tensor.is_floating_point()]
    return torch.cat(floats).nan_to_num_(torch.nan, 0, 0)
