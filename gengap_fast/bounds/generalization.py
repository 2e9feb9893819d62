"""From stability to a bound on test error: Theorems 2, 3 and 6."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np

from gengap_fast.bounds.result import Bound, bound, checked_delta, unmet_of
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import THEOREMS
from gengap_fast.common.messages import Refusal, require_integer, require_number

__all__ = ["average_stability_bound", "best_alpha_bound", "uniform_stability_bound"]

OfAlpha = Callable[[float], SupportsFloat]

# α is searched from max_alpha down, in halves of a power of two.
_HALVINGS = np.arange(0, 20.5, 0.5)


@documented(THEOREMS)
def uniform_stability_bound(
    *, train_loss: float, epsilon: float | Bound, max_loss: float, n: int, delta: float
) -> Bound:
    """Bounds the expected test error from a uniform stability (Theorem 2).

    It is L_S + ε + (2nε + M)·sqrt(ln(1/δ) / 2n).

    Returns:
        A `Bound`.

    Example:
        >>> import math
        >>> sizes = {"max_loss": 1, "n": 200, "delta": math.exp(-1)}
        >>> uniform_stability_bound(train_loss=0.1, epsilon=0, **sizes)
        Uniform stability bound: 0.15
          train_loss = 0.1
          epsilon = 0
          deviation = 0.05
    """
    numbers = _checked(train_loss, epsilon, max_loss, n)
    terms = _uniform_terms(*numbers, -math.log(checked_delta(delta)))
    unmet = _unmet(train_loss, epsilon, max_loss)
    return bound("Uniform stability bound", sum(terms.values()), terms, 1, unmet)


@documented(THEOREMS)
def best_alpha_bound(
    *,
    train_loss: OfAlpha,
    epsilon: OfAlpha,
    max_loss: OfAlpha,
    max_alpha: float,
    n: int,
    delta: float,
) -> Bound:
    """Bounds the test error at the best scale α, and pays for choosing it (Theorem 3).

    It is the least, over α up to C, of max(L_S^α, L_S^(α/2)) + ε + (2nε + M)·sqrt((2·ln(√2·(2 +
    log₂(C/α))) + ln(1/δ)) / 2n). Every α gives a valid bound, and the search tries about 60.

    Args:
        train_loss: A function from α to L_S^α, the mean normalized training loss.
        epsilon: A function from α to the uniform stability ε.
        max_loss: A function from α to M, the largest value that the loss can take.
        max_alpha: C, the largest α to try.

    Returns:
        A `Bound`, with the best α in its `terms`.

    Example:
        >>> import math
        >>> losses = {"train_loss": lambda a: math.exp(-a), "max_loss": lambda a: a + 1}
        >>> best = best_alpha_bound(**losses, epsilon=lambda a: 0, max_alpha=64, n=9999, delta=0.05)
        >>> round(best.terms["alpha"]), best.vacuous
        (7, False)
    """
    from scipy.optimize import minimize_scalar

    if not all(map(callable, (train_loss, epsilon, max_loss))):
        raise Refusal("train_loss, epsilon and max_loss must each be a function of alpha.")
    largest, delta = require_number("max_alpha", max_alpha, above=0), checked_delta(delta)
    loss_at = functools.cache(
        lambda alpha: require_number("train_loss", train_loss(alpha), infinite=True)
    )

    @functools.cache
    def at(halvings: float) -> Bound:
        alpha = largest * 2.0**-halvings
        given = max(loss_at(alpha), loss_at(alpha / 2)), epsilon(alpha), max_loss(alpha)
        confidence = 2 * math.log(math.sqrt(2) * (2 + halvings)) - math.log(delta)
        terms = _uniform_terms(*_checked(*given, n), confidence)
        return bound(
            "Best-α bound", sum(terms.values()), terms | {"alpha": alpha}, 1, _unmet(*given)
        )

    grid = [at(float(halvings)) for halvings in _HALVINGS]
    place = int(np.argmin([candidate.value for candidate in grid]))
    best, around = grid[place], _HALVINGS[max(0, place - 1) : place + 2]
    if math.isfinite(best.value):
        found = minimize_scalar(
            lambda halvings: min(at(float(halvings)).value, 2 * best.value),
            bounds=(around[0], around[-1]),
            options={"xatol": 1e-4},
        )
        best = min(best, at(float(found.x)), key=float)
    stabilities = np.array([candidate.terms["epsilon"] for candidate in grid])
    falls = (stabilities[1:] > stabilities[:-1]).any()
    unmet = [*best.unmet, *["epsilon must not fall as alpha grows, and it does."] * int(falls)]
    return bound(best.name, best.value, best.terms, 1, unmet)


@documented(THEOREMS)
def average_stability_bound(
    *, train_loss: float, epsilon: float | Bound, max_loss: float, n: int, delta: float
) -> Bound:
    """Bounds the test error from an on-average stability (Theorem 6).

    It is L_S + sqrt((2M² + 12nMε) / (nδ)).

    Returns:
        A `Bound`.

    Example:
        >>> sizes = {"max_loss": 1, "n": 2000, "delta": 0.1}
        >>> round(average_stability_bound(train_loss=0.1, epsilon=0, **sizes).value, 6)
        0.2
    """
    loss, stability, largest, n = _checked(train_loss, epsilon, max_loss, n)
    # In this order nothing overflows early, and no infinity meets a zero.
    deviation = math.sqrt(largest) * math.sqrt(2 * largest / n + 12 * stability)
    deviation /= math.sqrt(checked_delta(delta))
    terms = {"train_loss": loss, "deviation": deviation, "epsilon": stability, "max_loss": largest}
    unmet = _unmet(train_loss, epsilon, max_loss)
    return bound("On-average stability bound", loss + deviation, terms, 1, unmet)


def _uniform_terms(
    train_loss: float, epsilon: float, max_loss: float, n: int, confidence: float
) -> dict[str, float]:
    deviation = (2 * n * epsilon + max_loss) * math.sqrt(confidence / (2 * n))
    return {"train_loss": train_loss, "epsilon": epsilon, "deviation": deviation}


def _checked(
    train_loss: Any, epsilon: Any, max_loss: Any, n: Any
) -> tuple[float, float, float, int]:
    return (
        require_number("train_loss", train_loss, infinite=True),
        require_number("epsilon", epsilon, infinite=True),
        require_number("max_loss", max_loss, above=0, infinite=True),
        require_integer("n", n, 2),
    )


def _unmet(train_loss: SupportsFloat, epsilon: Any, max_loss: SupportsFloat) -> list[str]:
    is_exceeded = float(train_loss) > float(max_loss) * (1 + 1e-9)
    return [*unmet_of(epsilon), *["The training loss is above max_loss."] * is_exceeded]
