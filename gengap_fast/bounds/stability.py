"""How far SGD's loss can move when one training example is replaced.

The numbers are those of "Stability of SGD through the normalized loss": Theorems 1, 4, 5 and 7.
"""

import math
from typing import Any

import numpy as np

from gengap_fast.bounds.result import (
    Bound,
    BySteps,
    bound,
    checked_batch_size,
    checked_steps,
    product,
)
from gengap_fast.common.messages import require_integer, require_number
from gengap_fast.weights.moments import Floats

ESTIMATED_ZETA = "ζ is an expectation over runs, so this value from one run's ζ is an estimate."


def euclidean_convex_stability(
    *,
    lipschitz: float,
    n: int,
    lrs: BySteps,
    smoothness: float | None = None,
    max_loss: float = 1.0,
) -> Bound:
    """Theorem 7: (2L²/n)·Σλ, the uniform stability of SGD on a convex, smooth, L-Lipschitz loss.

    With `smoothness` β, it checks that λ ≤ 2/β. It is vacuous from `max_loss` on.

    >>> euclidean_convex_stability(lipschitz=2, n=1000, lrs=[0.1] * 50)
    Euclidean convex stability: 0.04
      lr_sum = 5
    """
    lipschitz, n = require_number("lipschitz", lipschitz), require_integer("n", n, 1)
    rates = checked_steps("lrs", lrs)
    value = product((2 / n, 1), (lipschitz, 2), (total := _sum(rates), 1))
    unmet = _rates_too_large(rates, smoothness)
    return bound("Euclidean convex stability", value, {"lr_sum": total}, _trivial(max_loss), unmet)


def convex_stability(
    *,
    alpha: float,
    lipschitz: float,
    n: int,
    batch_size: int,
    init_norm: float,
    lrs: BySteps,
    smoothness: float | None = None,
    max_loss: float = 1.0,
) -> Bound:
    """Theorem 1: α·2L²B·Σλ / (n·K), with K = ‖w₀‖ − L·Σλ, for the normalized loss.

    It is infinite where K ≤ 0. The last two arguments are as in `euclidean_convex_stability`.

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


def smooth_stability(
    *,
    zetas: BySteps,
    c: float,
    smoothness: float,
    lipschitz: float,
    radius: float,
    alpha: float,
    depth: int,
    max_loss: float,
    n: int,
    batch_size: int,
    lrs: BySteps | None = None,
    steps: BySteps | None = None,
) -> Bound:
    """Theorem 4: on-average stability with a β-smooth loss and rates λ_t ≤ c/t.

    It is the least, over t₀ from 2 to n/B, of
    2BLRα^l / ((n − B)β) · ((T − 1)/(t₀ − 1))^(cβ) · Σ_{t ≥ t₀} ζ_t + M·B·t₀/n.
    `lrs` and `steps`, as in a monitor's history, are only checked.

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
        raise ValueError(f"Theorem 4 needs two batches, and n={n} is under twice the batch_size.")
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


def nonsmooth_stability(
    *,
    zetas: BySteps,
    lrs: BySteps,
    lipschitz: float,
    radius: float,
    alpha: float,
    depth: int,
    max_loss: float,
    n: int,
    batch_size: int,
    steps: BySteps | None = None,
) -> Bound:
    """Theorem 5: on-average stability with no smoothness, as for a ReLU network.

    It is the least, over t₀ from 1 to n/B, of 2LRα^l · Σ_{t ≥ t₀} λ_t·ζ_t + M·B·t₀/n. Pass a
    monitor's `history["step"]` as `steps`, and a history with gaps is refused.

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
    """Each t₀ that can be the best, and the sum from there on. One past the end only costs more."""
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


def _checked_zetas(zetas: BySteps, steps: BySteps | None) -> Floats:
    ratios = checked_steps("zetas", zetas)
    if not len(ratios):
        raise ValueError("zetas is empty. It needs ζ at every step of the run.")
    if steps is not None and not np.array_equal(
        checked_steps("steps", steps), np.arange(len(ratios))
    ):
        raise ValueError(
            "ζ was recorded with gaps, and the bound sums it over every step from 0. "
            "Use Monitor(every=1) for the whole run."
        )
    return ratios


def _checked_rates(lrs: BySteps, zetas: Floats) -> Floats:
    if len(rates := checked_steps("lrs", lrs)) != len(zetas):
        raise ValueError(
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
