"""Kendall's τ between a measure and the gap, on arrays of shape [seeds, *each factor's levels].

A tie counts as 0. An interval is about 95%: it joins a bootstrap over the settings with Student's t
over the seeds, as the models of one seed share their data. With one seed, it holds given that seed.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Tau(NamedTuple):
    value: float
    low: float
    high: float


def overall_tau(measure, gap, held: int | None = None) -> Tau:
    """Over all pairs of settings within a seed, or those that are equal in the factor `held`."""
    agreements = _concordance(*(_by_level(v, held).swapaxes(1, 2) for v in (measure, gap))).mean(1)

    def by_seed(chosen):
        # A setting that is drawn twice makes no pair with itself.
        pairs = max((chosen[:, None] != chosen).sum(), 1)
        return agreements[:, chosen][:, :, chosen].sum((1, 2)) / pairs

    return _with_interval(by_seed, agreements.shape[1])


def factor_tau(measure, gap, factor: int) -> Tau:
    """Over the pairs that differ in that factor alone."""
    levels = gap.shape[factor + 1]
    sums = _concordance(_by_level(measure, factor), _by_level(gap, factor)).sum((2, 3))
    return _with_interval(
        lambda chosen: sums[:, chosen].mean(1) / (levels**2 - levels), sums.shape[1]
    )


def _by_level(values, factor):
    """[seeds, settings of the other factors, levels]."""
    moved = values[..., None] if factor is None else np.moveaxis(values, factor + 1, -1)
    return moved.reshape(len(values), -1, moved.shape[-1])


def _concordance(x, y):
    """For each pair on the last axis: 1 if both order it alike, −1 if not, and 0 for a tie."""
    if np.isnan(x).any() or np.isnan(y).any():
        raise ValueError("A value is NaN, and cannot be ranked.")

    def order(values):
        above = values[..., None] > values[..., None, :]
        return above.astype(int) - above.swapaxes(-1, -2)

    return order(x) * order(y)


def _with_interval(by_seed, settings: int) -> Tau:
    taus = by_seed(np.arange(settings))
    draws = np.random.default_rng(0).integers(settings, size=(1000, settings))
    half = 1.96 * np.std([by_seed(chosen).mean() for chosen in draws])
    if len(taus) > 1:
        half = np.hypot(half, stats.t.ppf(0.975, len(taus) - 1) * stats.sem(taus))
    return Tau(*np.clip(taus.mean() + np.array([0, -half, half]), -1, 1).tolist())
