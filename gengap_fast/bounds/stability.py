"""How far SGD's loss can move when one training example is replaced.

The numbers are those of the paper that docs/sources.md names: Theorems 1, 4, 5 and 7.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gengap_fast.bounds.result import (
    Bound,
    bound,
    checked_batch_size,
    checked_steps,
    product,
)
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import THEOREMS
from gengap_fast.common.messages import Refusal, require_integer, require_number
from gengap_fast.common.tensors import Numbers
from gengap_fast.weights.moments import Floats

__all__ = [
    "convex_stability",
    "euclidean_convex_stability",
    "nonsmooth_stability",
    "smooth_stability",
]

ESTIMATED_ZETA = "ζ is an expectation over runs, so this value from one run's ζ is an estimate."


@documented(THEOREMS)
def euclidean_convex_stability(
    *,
    lipschitz: float,
    n: int,
    lrs: Numbers,
    smoothness: float | None = None,
    max_loss: float = 1.0,
) -> Bound:
    """Bounds the uniform stability of SGD on a convex, smooth loss (Theorem 7).

    ε = 2L² · Σλ / n.

    Args:
        smoothness: β, the Lipschitz constant of the loss's gradient. It only checks that λ ≤ 2/β.
        max_loss: The largest value that the loss can take. From there on, the bound is vacuous.

    Returns:
        ε, as a `Bound`.

    Example:
        >>> euclidean_convex_stability(lipschitz=2, n=1000, lrs=[0.1] * 50)
        Euclidean convex stability: 0.04
          lr_sum = 5
    """
    lipschitz, n = require_number("lipschitz", lipschitz), require_integer("n", n, 1)
    rates = checked_steps("lrs", lrs)
    value = product((2 / n, 1), (lipschitz, 2), (total := _sum(rates), 1))
    unmet = _rates_too_large(rates, smoothness)
    return bound("Euclidean convex stability", value, {"lr_sum": total}, _trivial(max_loss), unmet)


@documented(THEOREMS)
def convex_stability(
    *,
    alpha: float,
    lipschitz: float,
    n: int,
    batch_size: int,
    init_norm: float,
    lrs: Numbers,
    smoothness: float | None = None,
    max_loss: float = 1.0,
) -> Bound:
    """Bounds the uniform stability of a linear model's normalized loss under SGD (Theorem 1).

    ε = α·2L²B·Σλ / (n·K), with K = ‖w₀‖ − L·Σλ. It is infinite where K ≤ 0.

    Args:
        init_norm: ‖w₀‖, the norm of the weights before training.
        smoothness: β, the Lipschitz constant of the loss's gradient. It only checks that λ ≤ 2/β.
        max_loss: The largest value that the loss can take. From there on, the bound is vacuous.

    Returns:
        ε, as a `Bound`.

    Example:
        >>> sizes = {"n": 1000, "batch_size": 10}
        >>> convex_stability(alpha=1, lipschitz=2, init_norm=20, lrs=[0.1] * 50, **sizes)
        Convex stability: 0.04
          lr_sum = 5
          least_norm = 10
    """
    alpha, lipschitz = (
        require_number("alpha", alpha, above=0),
        require_number("lipschitz", lipschitz),
    )
    n, batch_size = _sizes(n, batch_size)
    rates = checked_steps("lrs", lrs)
    total, unmet = _sum(rates), _rates_too_large(rates, smoothness)
    least_norm = require_number("init_norm", init_norm) - (lipschitz and lipschitz * total)
    value = math.inf
    if least_norm > 0:
        value = product(
            (2 * batch_size / n, 1), (alpha, 1), (lipschitz, 2), (total, 1), (least_norm, -1)
        )
    else:
        unmet.append("The steps could reach the origin: init_norm is not above lipschitz · Σ lrs.")
    terms = {"lr_sum": total, "least_norm": least_norm}
    return bound("Convex stability", value, terms, _trivial(max_loss), unmet)


@documented(THEOREMS)
def smooth_stability(
    *,
    zetas: Numbers,
    c: float,
    smoothness: float,
    lipschitz: float,
    radius: float,
    alpha: float,
    depth: int,
    max_loss: float,
    n: int,
    batch_size: int,
    lrs: Numbers | None = None,
    steps: Numbers | None = None,
) -> Bound:
    """Bounds the on-average stability of SGD on a network with a smooth loss (Theorem 4).

    For T steps, ε is the least, over t₀ from 2 to n/B, of 2BLRα^l / ((n − B)β) · ((T − 1)/(t₀ −
    1))^(cβ) · Σ_{t ≥ t₀} ζ_t + M·B·t₀/n.

    Args:
        lrs: The learning rate at each step. It only checks that they are at most c/t.

    Returns:
        ε, as a `Bound`.

    Example:
        >>> network = {"lipschitz": 1, "radius": 1, "alpha": 1, "depth": 2, "max_loss": 1}
        >>> run = {"zetas": [0.1] * 3, "n": 101, "batch_size": 1}
        >>> round(smooth_stability(c=1, smoothness=1, **network, **run).value, 4)
        0.0238
    """
    c, smoothness = (
        require_number("c", c, above=0),
        require_number("smoothness", smoothness, above=0),
    )
    n, batch_size = _sizes(n, batch_size)
    if n // batch_size < 2:
        raise Refusal(f"Theorem 4 needs two batches, and n={n} is under twice the batch_size.")
    ratios, unmet = _checked_zetas(zetas, steps), [ESTIMATED_ZETA]
    if lrs is not None:
        rates = _checked_rates(lrs, ratios)
        if len(late := np.flatnonzero(rates * np.arange(len(rates)) > c * (1 + 1e-6))):
            unmet.append(f"The rates must be at most c/t, and lrs[{late[0]}] is not.")
    starts, tails = _tails(ratios, 2, n // batch_size)
    drift = product(
        (2 * batch_size / (n - batch_size), 1),
        *_scale(lipschitz, radius, alpha, depth),
        (smoothness, -1),
        (np.maximum(len(ratios) - 1, starts - 1) / (starts - 1), min(c * smoothness, 1e300)),
        (tails, 1),
    )
    return _at_best_start("Smooth stability", starts, drift, max_loss, batch_size / n, unmet)


@documented(THEOREMS)
def nonsmooth_stability(
    *,
    zetas: Numbers,
    lrs: Numbers,
    lipschitz: float,
    radius: float,
    alpha: float,
    depth: int,
    max_loss: float,
    n: int,
    batch_size: int,
    steps: Numbers | None = None,
) -> Bound:
    """Bounds the on-average stability of SGD with no smoothness, as for ReLU (Theorem 5).

    ε is the least, over t₀ from 1 to n/B, of 2LRα^l · Σ_{t ≥ t₀} λ_t·ζ_t + M·B·t₀/n.

    Returns:
        ε, as a `Bound`.

    Example:
        >>> network = {"lipschitz": 1, "radius": 1, "alpha": 1, "depth": 2, "max_loss": 1}
        >>> run = {"zetas": [0.5, 0.5, 0.1], "lrs": [0.1] * 3, "n": 10, "batch_size": 1}
        >>> round(nonsmooth_stability(**network, **run).value, 4)
        0.22
    """
    n, batch_size = _sizes(n, batch_size)
    ratios = _checked_zetas(zetas, steps)
    with np.errstate(over="ignore"):
        starts, tails = _tails(ratios * _checked_rates(lrs, ratios), 1, n // batch_size)
    drift = product((2, 1), *_scale(lipschitz, radius, alpha, depth), (tails, 1))
    share = batch_size / n
    return _at_best_start("Non-smooth stability", starts, drift, max_loss, share, [ESTIMATED_ZETA])


def _at_best_start(
    name: str, starts: Floats, drift: Floats, max_loss: float, share: float, unmet: list[str]
) -> Bound:
    max_loss = _trivial(max_loss)
    with np.errstate(over="ignore"):
        burn_in = max_loss * (share * starts)
        best = int(np.argmin(totals := drift + burn_in))
    terms = {"t0": starts[best], "drift": drift[best], "burn_in": burn_in[best]}
    return bound(name, totals[best], terms, max_loss, unmet)


def _tails(values: Floats, first: int, last: int) -> tuple[Floats, Floats]:
    """Each start step t₀ that could be the best, and the sum of `values` from there on.

    A t₀ beyond the end of the run only costs more, so it is left out.
    """
    starts = np.arange(first, max(first, min(last, len(values))) + 1)
    with np.errstate(over="ignore"):
        sums = np.append(values[::-1].cumsum()[::-1], 0)
    return starts.astype(np.float64), sums[np.minimum(starts, len(values))]


def _scale(lipschitz: Any, radius: Any, alpha: Any, depth: Any) -> list[tuple[float, float]]:
    return [
        (require_number("lipschitz", lipschitz, infinite=True), 1),
        (require_number("radius", radius), 1),
        (require_number("alpha", alpha, above=0), require_integer("depth", depth, 1)),
    ]


def _sizes(n: Any, batch_size: Any) -> tuple[int, int]:
    n = require_integer("n", n, 1)
    return n, checked_batch_size(require_integer("batch_size", batch_size, 1), n)


def _checked_zetas(zetas: Numbers, steps: Numbers | None) -> Floats:
    ratios = checked_steps("zetas", zetas)
    if not len(ratios):
        raise Refusal("zetas is empty. It needs ζ at every step of the run.")
    if steps is not None and not np.array_equal(
        checked_steps("steps", steps), np.arange(len(ratios))
    ):
        raise Refusal(
            "ζ was recorded with gaps, and the bound sums it over every step from 0. "
            "Use Monitor(every=1) for the whole run."
        )
    return ratios


def _checked_rates(lrs: Numbers, zetas: Floats) -> Floats:
    if len(rates := checked_steps("lrs", lrs)) != len(zetas):
        raise Refusal(
            f"zetas and lrs have different lengths, {len(zetas)} and {len(rates)}. Each needs one "
            "entry for every step, with no gaps."
        )
    return rates


def _rates_too_large(rates: Floats, smoothness: float | None) -> list[str]:
    if (
        smoothness is None
        or float(rates.max(initial=0)) * require_number("smoothness", smoothness) <= 2
    ):
        return []
    return [f"The rates must be at most 2/smoothness, and the largest is {rates.max():.3g}."]


def _sum(rates: Floats) -> float:
    with np.errstate(over="ignore"):
        return float(rates.sum())


def _trivial(max_loss: Any) -> float:
    return require_number("max_loss", max_loss, above=0, infinite=True)
