"""Finds the damping that stands for the length of training."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.curvature.held_out import Gap
from gengap_fast.curvature.kernel.curves import Curves
from gengap_fast.curvature.kernel.roots import root_between
from gengap_fast.curvature.kernel.steps import Steps

# A damping from held-out data that is this many times from that of the training loss is not
# trusted, as the data is then likely of another kind.
_MOST_APART = 30
# The accuracy of a damping's logarithm.
_PRECISION = 1e-5
# Newton's method ends with a step that gains this share of the objective, which leaves its square.
_LAST_GAIN = 1e-7
_MOST_STEPS, _MOST_HALVINGS = 100, 40
# Scores still depend on a damping if ten times as much moves the left-out loss by this share.
_STILL_MOVING = 0.1


class Calibrated(NamedTuple):
    damping: float
    is_held_out: bool
    is_cut_short: bool  # whether rounding forbids a lower damping, which would change the scores


def calibrate(
    gram: Tensor, steps: Steps, curves: Curves, gap: Gap | None, least: float, dtype: torch.dtype
) -> Calibrated:
    """The damping by the gap, or else by the training loss. It overwrites `gram`."""

    def rise(damping: float) -> float:
        return float(curves.rises(steps.own_changes(damping)).nan_to_num(torch.inf).sum())

    trained = _by_training_loss(_RidgeFits(gram, curves, dtype), steps, least)
    if gap is not None:

        def excess(logarithm: float) -> float:
            return math.log(max(rise(math.exp(logarithm)) / gap.total, math.ulp(0)))

        ends = max(least, trained / _MOST_APART), trained * _MOST_APART
        low, high = ((end, excess(end)) for end in map(math.log, ends))
        if low[1] >= 0 >= high[1]:
            found = math.exp(root_between(excess, low, high, _PRECISION))
            return Calibrated(max(found, least), True, False)
    is_cut_short = trained == least and rise(10 * least) < (1 - _STILL_MOVING) * rise(least)
    return Calibrated(trained, False, is_cut_short)


def _by_training_loss(fits: "_RidgeFits", steps: Steps, least: float) -> float:
    """The damping at which a ridge fit in the kernel has the model's own training loss."""
    target = float(fits.curves.at(fits.curves.values).mean())

    def excess(logarithm: float) -> float:
        return fits.loss(math.exp(logarithm)) - target

    # For a model that has learned nothing it would be infinite. The mean eigenvalue at the start
    # stands in for the largest where every example's w has vanished.
    most = max(float(steps.eigenvalues[-1]), fits.first_trace / len(steps.eigenvalues))
    # Each fit starts from the one before, which keeps Newton's method short.
    damping, above = max(most, fits.first_trace), None
    while (found := excess(math.log(damping))) > 0:
        if damping <= least:
            return least
        above = math.log(damping), found
        damping = max(damping / 10, most if damping > most else least)
    if above is None or damping >= most:
        return most
    return max(least, math.exp(root_between(excess, above, (math.log(damping), found), _PRECISION)))


class _RidgeFits:
    """Minimizes mean l(f₀ + K·α) + (λ/2)·αᵀKα over α, for one λ after another."""

    def __init__(self, gram: Tensor, curves: Curves, dtype: torch.dtype) -> None:
        self.curves, self._gram, self._lift = curves, gram, _make_definite_(gram, dtype)
        self._start = torch.full_like(curves.values, curves.unlearned())
        self._weights = torch.zeros_like(self._start)
        self.first_trace = float((curves.slopes(self._start)[1] * gram.diagonal()).mean())

    def loss(self, damping: float) -> float:
        """The mean loss at the minimum."""
        objective = self._objective(self._weights, damping)
        for _ in range(_MOST_STEPS):
            step, gain = self._newton_step(damping)
            for length in (0.5**k for k in range(_MOST_HALVINGS)):
                tried = self._objective(weights := self._weights + length * step, damping)
                if tried <= objective - length * gain / 4:
                    self._weights, objective = weights, tried
                    break
            else:
                break  # What is left to gain is rounding.
            if gain <= _LAST_GAIN * abs(objective):
                break
        # The lift would let every example fit a little of its own residual.
        learned = self._gram @ self._weights - self._lift * self._weights
        return float(self.curves.at(self._start + learned).mean())

    def _objective(self, weights: Tensor, damping: float) -> float:
        learned = self._gram @ weights
        loss = float(self.curves.at(self._start + learned).mean())
        return loss + damping / 2 * float(weights @ learned)

    def _newton_step(self, damping: float) -> tuple[Tensor, float]:
        """The step in α, and the objective's downward slope along it."""
        gram, count = self._gram, len(self._gram)
        residuals, curvatures = self.curves.slopes(self._start + gram @ self._weights)
        roots, wanted = (curvatures / count).sqrt(), residuals / count - damping * self._weights
        system = (gram * roots).mul_(roots[:, None])
        system.diagonal().add_(damping)
        factor, pushed = torch.linalg.cholesky(system), gram @ wanted
        del system
        step = wanted - roots * torch.cholesky_solve((roots * pushed)[:, None], factor)[:, 0]
        return step / damping, float(pushed @ step) / damping


def _make_definite_(gram: Tensor, dtype: torch.dtype) -> Tensor:
    """Lifts the diagonal just above K's rounding, without which a fit could fall for ever.

    Returns what it has added.
    """
    squares = gram.diagonal().clone()
    share = max(torch.finfo(dtype).eps, len(gram) * torch.finfo(gram.dtype).eps)
    while share < 1:
        # An example with no gradient has a row of zeros, which does no harm.
        gram.diagonal().copy_(squares * (1 + share) + (squares == 0))
        if not torch.linalg.cholesky_ex(gram).info:
            break
        share *= 4
    gram.diagonal().copy_(squares * (1 + 2 * share))
    return 2 * share * squares
