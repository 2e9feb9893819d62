"""95% intervals for a mean on test less that on train, were the examples independent draws."""

import math

from scipy.special import ndtri, stdtrit
from torch import Tensor

_UPPER_TAIL = 0.975


def gap_in_means(train: Tensor, test: Tensor) -> tuple[float, float] | None:
    """Welch's interval. None if a side has one example."""
    if min(len(train), len(test)) < 2:
        return None
    gap, half = float(test.mean() - train.mean()), 0.0
    variances = [float(side.var()) / len(side) for side in (train, test)]
    if total := sum(variances):
        shares = zip(variances, (train, test), strict=True)
        freedom = 1 / sum((v / total) ** 2 / (len(side) - 1) for v, side in shares)
        half = float(stdtrit(freedom, _UPPER_TAIL)) * math.sqrt(total)
    return gap - half, gap + half


def gap_in_shares(train: Tensor, test: Tensor) -> tuple[float, float]:
    """Newcombe's interval, for zeros and ones. It holds where a side has no error at all, too."""
    gap = float(test.mean() - train.mean())
    (train_down, train_up), (test_down, test_up) = _wilson_reach(train), _wilson_reach(test)
    return gap - math.hypot(test_down, train_up), gap + math.hypot(test_up, train_down)


def _wilson_reach(hits: Tensor) -> tuple[float, float]:
    """How far Wilson's interval goes below and above the share."""
    share, weight = float(hits.mean()), float(ndtri(_UPPER_TAIL)) ** 2 / len(hits)
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (share * (1 - share) + weight / 4)) / (1 + weight)
    return share - centre + half, centre + half - share
