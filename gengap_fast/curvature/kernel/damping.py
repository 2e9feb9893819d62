"""Finds the damping that stands for the length of training."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.curvature.held_out import Gap
from gengap_fast.curvature.kernel.curves import Curves
from gengap_fast.curvature.kernel.roots import root_between
from gengap_fast.curvature.kernel.steps import Steps

# A damping from held-out data that is this many times from that of the training loss is not
# trusted, as the data is then likely of another kind. A few examples are trusted less: half as
# many times as there are of them.
_MOST_APART = 30
# The accuracy of a damping's logarithm.
_PRECISION = 1e-5
# How many dampings each round of the search for a minimum tries.
_GRID = 65
# Scores still depend on a damping if ten times as much moves the left-out loss by this share.
_STILL_MOVING = 0.1
# How many training examples' scores show the rounding.
_TRIED_ROWS = 512
# A negative eigenvalue is rounding, and the damping must be this many times as large.
_ABOVE_NEGATIVE = 50


class Calibrated(NamedTuple):
    trained: float  # the damping by the training loss
    is_cut_short: bool  # whether rounding forbids a lower one, which would change the scores
    held_out: float = 0  # the damping by the gap, if that gives one


class Start(NamedTuple):
    """Of a model that has learned nothing."""

    values: Tensor
    curvatures: Tensor
    is_beaten: bool  # whether the model has a lower training loss

    @classmethod
    def of(cls, curves: Curves) -> Self:
        values = torch.full_like(curves.values, curves.unlearned())
        is_beaten = bool(curves.at(curves.values).sum() < curves.at(values).sum())
        return cls(values, curves.slopes(values)[1], is_beaten)


def calibrate(
    steps: Steps, curves: Curves, start: Start, gap: Gap | None, least: float
) -> Calibrated:
    """The dampings by the training loss and by the gap."""

    def rise(damping: float) -> float:
        return float(curves.rises(steps.own_changes(damping)).nan_to_num(torch.inf).sum())

    trained = _by_training_loss(steps, curves.values, start, least)
    is_cut_short = trained == least and rise(10 * least) < (1 - _STILL_MOVING) * rise(least)
    if gap is not None and start.is_beaten:

        def excess(logarithm: float) -> float:
            return math.log(max(rise(math.exp(logarithm)) / gap.total, math.ulp(0)))

        apart = min(_MOST_APART, gap.held / 2)
        ends = max(least, trained / apart), trained * apart
        low, high = ((end, excess(end)) for end in map(math.log, ends))
        if low[1] >= 0 >= high[1]:
            found = math.exp(root_between(excess, low, high, _PRECISION))
            return Calibrated(trained, is_cut_short, max(found, least))
    return Calibrated(trained, is_cut_short)


def least_damping(steps: Steps, columns: Tensor, dtype: torch.dtype) -> float:
    """The damping below which rounding to `dtype` would show in the scores of some `columns`."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(columns.shape, generator=generator, dtype=columns.dtype, device="cpu")
    both = torch.cat([columns * noise.to(columns.device) * torch.finfo(dtype).eps, columns], 1)
    rows = torch.arange(0, count := len(steps.roots), -(-count // _TRIED_ROWS), device="cpu")
    least, damping = float(steps.eigenvalues[0]), float(steps.eigenvalues[-1])
    limit = max(tolerances.INVERTIBLE * damping, -_ABOVE_NEGATIVE * least)
    while (lower := damping / 3) >= limit:
        errors, scores = steps.changes(lower, rows)(both).chunk(2, 1)
        if not errors.norm() <= tolerances.SCORES * scores.norm():
            break
        damping = lower
    return damping


def _by_training_loss(steps: Steps, values: Tensor, start: Start, least: float) -> float:
    """The damping at which the model is nearest to a minimum of the training loss plus a ridge.

    The ridge pulls towards a model that has learned nothing. The distance is the length of a
    Newton step from the model, as the curvature measures it, and is zero for a true ridge fit.
    """
    pull, back = steps.forces(values - start.values)
    # For a model that has learned nothing it would be infinite. The mean eigenvalue at the start
    # stands in for the largest where every example's w has vanished.
    at_start = float((start.curvatures * steps.squares).mean()) / len(values)
    low, high = least, max(float(steps.eigenvalues[-1]), at_start, least)
    if not start.is_beaten:
        return high
    shares = torch.linspace(0, 1, _GRID, dtype=pull.dtype, device=pull.device)[:, None]
    while True:
        tried = low * (high / low) ** shares
        best = int(((pull - tried * back) / (steps.eigenvalues + tried)).square().sum(1).argmin())
        if math.log(high / low) <= _PRECISION:
            return float(tried[best])
        low, high = float(tried[max(best - 1, 0)]), float(tried[min(best + 1, _GRID - 1)])
