"""Kendall's τ between a measure and the gap, on arrays of shape [seeds, *each factor's levels]."""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Tau(NamedTuple):
    value: float
    low: float  # of a 95% bootstrap interval
    high: float


def overall_tau(measure, gap) -> Tau:
    """Over all pairs of settings, within each seed. The interval resamples the settings."""
    agreement = _concordance(*(values.reshape(len(values), -1) for values in (measure, gap))).mean(
        0
    )

    def tau(chosen):
        # A setting that is drawn twice makes no pair with itself.
        distinct = chosen[:, None] != chosen
        return agreement[np.ix_(chosen, chosen)].sum() / max(distinct.sum(), 1)

    return _with_interval(np.arange(len(agreement)), tau)


def factor_tau(measure, gap, factor: int) -> Tau:
    """Over the pairs that differ in that factor alone. The interval resamples the other factors."""
    levels = gap.shape[factor + 1]
    groups = (np.moveaxis(v, factor + 1, -1).reshape(len(v), -1, levels) for v in (measure, gap))
    return _with_interval(_concordance(*groups).sum((2, 3)).mean(0) / (levels**2 - levels), np.mean)


def _concordance(x, y):
    """For each pair on the last axis: 1 if both order it alike, −1 if not, and 0 for a tie."""

    def order(values):
        return np.sign(np.nan_to_num(values[..., None] - values[..., None, :]))

    return order(x) * order(y)


def _with_interval(sample, statistic) -> Tau:
    interval = stats.bootstrap(
        (sample,),
        statistic,
        vectorized=False,
        n_resamples=2000,
        method="percentile",
        random_state=0,
    ).confidence_interval
    return Tau(float(statistic(sample)), float(interval.low), float(interval.high))
