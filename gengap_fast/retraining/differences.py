"""Checks a run's derivative against plain runs whose weights differ a little.

That needs no list of the ways in which a model, a hook or an optimizer can leave autograd.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.model.copies import copy_of
from gengap_fast.gradients.model.float64 import InFloat64
from gengap_fast.retraining.course import Course

# The questions' values at the end of a run, and their slopes in the examples' weights.
Derivative = Callable[[Course, Sequence[Examples]], tuple[Tensor, Tensor]]

_FLOAT32_STEP = 1e-2
# A long step may cross a kink, such as ReLU's, and a short one is lost in rounding.
_FLOAT64_STEPS = (1e-7, -1e-9, 1e-5, -1e-8, 1e-11)


def require_derivative(
    course: Course, questions: Sequence[Examples], found: tuple[Tensor, Tensor], derive: Derivative
) -> None:
    """Raises unless `found`, which `derive` gave, is the derivative along a random direction.

    Float32 cannot take a step that is short enough to avoid kinks. Where it disagrees, a float64
    copy of the run decides.
    """
    is_wide = course.context.runner.model_dtype == torch.float64
    if (_agrees_in_float64 if is_wide else _agrees_in_float32)(course, questions, *found):
        return
    recipe = replace(course.recipe, mode=InFloat64)
    wide = replace(course, recipe=recipe, start=copy_of(course.start).double())
    if not _agrees_in_float64(wide, questions[:1], *derive(wide, questions[:1])):
        raise Refusal(
            "The derivative of the run disagrees with a finite difference, so autograd misses a "
            "part of training. Look for a hook or a wrapped optimizer.step (to clip, pass "
            "clip=), a value read by .item() or NumPy, a weight that forward writes or reads from "
            "a list, a layer other than batch norm that changes the buffers, or a custom backward "
            "with no second derivatives. Or use retrain."
        )


def _direction(course: Course) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(len(course.train), generator=generator, dtype=torch.float64, device="cpu")


def _values(course: Course, questions: Sequence[Examples], weights: Tensor) -> Tensor:
    (run := course.run(weights)).take(course.steps())
    return torch.stack([course.all_values(run, examples).mean() for examples in questions])


def _agrees_in_float32(
    course: Course, questions: Sequence[Examples], values: Tensor, slopes: Tensor
) -> bool:
    step = _FLOAT32_STEP * _direction(course)
    ahead, behind = (_values(course, questions, 1 + sign * step) for sign in (1, -1))
    allowed = tolerances.FLOAT32_DIFFERENCE * _FLOAT32_STEP * slopes.norm()
    is_the_same_run = ((ahead + behind) / 2 - values).norm() <= 10 * allowed
    return bool(is_the_same_run and ((ahead - behind) / 2 - slopes @ step).norm() <= allowed)


def _agrees_in_float64(
    course: Course, questions: Sequence[Examples], values: Tensor, slopes: Tensor
) -> bool:
    direction, size, found = _direction(course), slopes.norm(), []
    close, far = tolerances.FLOAT64_DIFFERENCE
    floor = 100 * torch.finfo(torch.float64).eps / _FLOAT64_STEPS[0] * values.norm()
    for step in _FLOAT64_STEPS:
        found.append((_values(course, questions, 1 + step * direction) - values) / step)
        if found[-1].dist(slopes @ direction) <= close * size + floor:
            return True
    # Differences that agree better with each other than with the derivative show it wrong.
    error = min(one.dist(slopes @ direction) for one in found)
    spread = min(a.dist(b) for a, b in itertools.combinations(found, 2))
    return bool(error <= min(3 * spread, far * size))
