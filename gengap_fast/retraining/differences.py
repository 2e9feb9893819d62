"""Checks a run's derivative against plain runs whose weights differ a little.

That needs no list of the ways in which a model, a hook or an optimizer can leave autograd.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointError

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.model.copies import copy_of
from gengap_fast.gradients.model.float64 import InFloat64
from gengap_fast.retraining.course import Course
from gengap_fast.retraining.kinks import Kinks
from gengap_fast.trainer.recipe import MakeOptimizer

# From the positions of each question's test examples to the questions' values at the end of a run,
# and their slopes in the training examples' weights.
Derivative = Callable[[Course, Sequence[Tensor]], tuple[Tensor, Tensor]]

_FLOAT32_STEP = 1e-2
# A long step may cross a kink, such as ReLU's, and a short one is lost in rounding.
_FLOAT64_STEPS = (1e-7, -1e-9, 1e-5, -1e-8, 1e-11)
_LEAST_EPS = 1e-3


class DerivativeCheck:
    """Compares slopes with finite differences along one random direction, for any questions."""

    def __init__(self, course: Course, derive: Derivative) -> None:
        self._course, self._derive, self._is_settled = course, derive, False
        generator, count = torch.Generator().manual_seed(0), len(course.train)
        self._direction = torch.randn(count, generator=generator, dtype=torch.float64, device="cpu")
        self._runs: dict[float, Tensor] = {}  # all test values, by step

    def require(self, questions: Sequence[Tensor], values: Tensor, slopes: Tensor) -> None:
        """Raises unless `slopes` are the derivative of `values`.

        Float32, also where a float64 model asks for it, cannot take a step that is short enough to
        avoid kinks, and only the common ones are held fixed. So where they disagree, a float64 copy
        of the run decides, for all of test.
        """
        course = self._course
        is_wide = course.context.runner.model_dtype == torch.float64
        agrees = self._agrees_in_float64 if is_wide else self._agrees_in_float32
        if self._is_settled or agrees(questions, values, slopes):
            return
        calm = functools.partial(_with_larger_eps, course.recipe.optimizer)
        recipe = replace(course.recipe, optimizer=calm, mode=InFloat64)
        wide = replace(course, recipe=recipe, start=copy_of(course.start).double())
        whole = [torch.arange(len(course.questions.examples), device="cpu")]
        check = DerivativeCheck(wide, self._derive)
        if not check._agrees_in_float64(whole, *self._derive(wide, whole)):
            raise Refusal(
                "The derivative of the run disagrees with a finite difference, so autograd misses "
                "a part of training. Look for a hook or a wrapped optimizer.step (to clip, pass "
                "clip=), a value read by .item() or NumPy, a weight that forward writes or reads "
                "from a list, a layer other than batch norm that changes the buffers, or a custom "
                "backward with no second derivatives. Or use retrain."
            )
        self._is_settled = True

    def _values(self, questions: Sequence[Tensor], step: float) -> Tensor:
        if step not in self._runs:
            (run := self._course.run(1 + step * self._direction)).take(self._course.steps())
            self._runs[step] = self._course.all_values(run)
        return torch.stack([self._runs[step][positions].mean() for positions in questions])

    def _take_both_ways(self) -> None:
        """Takes the two float32 runs, step by step behind a plain one that shows the kinks."""
        course, kinks = self._course, Kinks()
        guided = replace(course, recipe=replace(course.recipe, mode=lambda: kinks))
        runs = {h: guided.run(1 + h * self._direction) for h in (_FLOAT32_STEP, -_FLOAT32_STEP)}
        plain = guided.run(torch.ones_like(self._direction))
        try:
            for number, step in enumerate(course.steps()):
                if kinks.pieces or not number:
                    kinks.note()
                    plain.take([step])
                for run in runs.values():
                    kinks.repeat()
                    run.take([step])
        except CheckpointError:
            return  # The model's own checkpoints run again outside the mode.
        self._runs |= {size: course.all_values(run) for size, run in runs.items()}

    def _agrees_in_float32(
        self, questions: Sequence[Tensor], values: Tensor, slopes: Tensor
    ) -> bool:
        if _FLOAT32_STEP not in self._runs:
            self._take_both_ways()
        ahead, behind = (self._values(questions, sign * _FLOAT32_STEP) for sign in (1, -1))
        allowed = tolerances.FLOAT32_DIFFERENCE * _FLOAT32_STEP * slopes.norm(dim=1)
        errors = (ahead - behind) / 2 - _FLOAT32_STEP * slopes @ self._direction
        is_the_same_run = ((ahead + behind) / 2 - values).abs() <= 10 * allowed
        return bool((is_the_same_run & (errors.abs() <= allowed)).all())

    def _agrees_in_float64(
        self, questions: Sequence[Tensor], values: Tensor, slopes: Tensor
    ) -> bool:
        expected, sizes, found = slopes @ self._direction, slopes.norm(dim=1), []
        close, far = tolerances.FLOAT64_DIFFERENCE
        floor = 100 * torch.finfo(torch.float64).eps / _FLOAT64_STEPS[0] * values.abs()
        for step in _FLOAT64_STEPS:
            found.append((self._values(questions, step) - values) / step)
            errors = (torch.stack(found) - expected).abs().nan_to_num(torch.inf).amin(0)
            if (is_close := errors <= close * sizes + floor).all():
                return True
        # Differences that agree better with each other than with the derivative show it wrong.
        spreads = torch.stack(found).sort(0).values.diff(dim=0).amin(0)
        return bool((is_close | (errors <= torch.minimum(3 * spreads, far * sizes))).all())


def _with_larger_eps(make: MakeOptimizer, parameters: list[Tensor]) -> Optimizer:
    """Adam would magnify a gradient that is all rounding, such as a bias's before batch norm."""
    optimizer = make(parameters)
    for group in (group for group in optimizer.param_groups if "eps" in group):
        group["eps"] = max(group["eps"], _LEAST_EPS)
    return optimizer
