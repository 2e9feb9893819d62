"""Locally elastic stability (Deng, He and Su, arXiv 2010.13988)."""

from __future__ import annotations

import math
from typing import NamedTuple

from gengap_fast.bounds.result import Bound, bound, checked_delta, product
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import THEOREMS
from gengap_fast.common.messages import Refusal, require_integer, require_number
from gengap_fast.metrics.sensitivity import ClassSensitivity

__all__ = [
    "SensitivityBounds",
    "locally_elastic_bound",
    "locally_elastic_sgd_stability",
    "sensitivity_bounds",
]

_SAMPLED = "A largest influence over a sample only estimates the supremum of real retraining."
_NOT_CALIBRATED = "The scores are not calibrated, so their size may be far off."
_LEFT_OUT = "Not every pair of examples was scored, so the value may be too low."


class SensitivityBounds(NamedTuple):
    """Two bounds on test loss less training loss, from `sensitivity_bounds`.

    Attributes:
        locally_elastic: The bound from each training example's mean effect.
        uniform: The bound from the largest effect of all.
    """

    locally_elastic: Bound
    uniform: Bound

    def __repr__(self) -> str:
        return f"{self.locally_elastic}\n{self.uniform}"


@documented(THEOREMS)
def locally_elastic_bound(
    *, sup_mean_beta: float, max_loss: float, n: int, delta: float, eta: float
) -> Bound:
    """Bounds the gap in loss for training in which each example sways few others.

    Test loss less training loss is at most 2b/n + 2·(2b + η + M)·sqrt(2·ln(2/δ)/n), with b =
    n·`sup_mean_beta` (Deng, He and Su, 2020).

    Args:
        sup_mean_beta: The largest mean effect of one training example, as `class_sensitivity`
            measures it.

    Returns:
        A `Bound`.

    Example:
        >>> found = locally_elastic_bound(
        ...     sup_mean_beta=1e-5, max_loss=1, n=50_000, delta=0.05, eta=0.1
        ... )
        >>> round(found.value, 3)
        0.051
    """
    beta, largest = require_number("sup_mean_beta", sup_mean_beta), _largest(max_loss)
    n, eta = require_integer("n", n, 1), require_number("eta", eta, above=0)
    confidence = math.log(2) - math.log(checked_delta(delta))
    deviation = 2 * (2 * n * beta + eta + largest) * math.sqrt(2 * confidence / n)
    terms = {"mean": 2 * beta, "deviation": deviation, "b": n * beta}
    unmet = [_SAMPLED, "It holds only for an n that is large enough for this eta."]
    return bound("Locally elastic bound", 2 * beta + deviation, terms, largest, unmet)


@documented(THEOREMS)
def sensitivity_bounds(
    sensitivity: ClassSensitivity, *, max_loss: float, delta: float, eta: float
) -> SensitivityBounds:
    """Compares what local elasticity and uniform stability promise, from the same scores.

    The first is `locally_elastic_bound`. The second is 2β + (4nβ + M)·sqrt(ln(1/δ) / 2n), with β =
    `sup_beta` (Bousquet and Elisseeff, 2002).

    Args:
        sensitivity: The result of `class_sensitivity`.

    Returns:
        A `SensitivityBounds`.

    Example:
        >>> data = torch.randn(30, 4), torch.arange(30) % 3
        >>> sensitivity = class_sensitivity(torch.nn.Linear(4, 3), data, data)
        >>> sensitivity_bounds(sensitivity, max_loss=5, delta=0.05, eta=0.1).uniform.vacuous
        True
    """
    if not isinstance(sensitivity, ClassSensitivity):
        raise Refusal(
            f"sensitivity must be a ClassSensitivity, not a {type(sensitivity).__name__}."
        )
    n, beta, largest = sensitivity.n_train, float(sensitivity.sup_beta), _largest(max_loss)
    elastic = locally_elastic_bound(
        sup_mean_beta=float(sensitivity.sup_mean_beta), max_loss=largest, n=n, delta=delta, eta=eta
    )
    unmet = [_LEFT_OUT] * sensitivity.suprema_are_underestimates
    unmet += [_NOT_CALIBRATED] * (sensitivity.calibration is None)
    unmet += ["A score is above max_loss, which no change in the loss can be."] * (beta > largest)
    deviation = (4 * n * beta + largest) * math.sqrt(-math.log(delta) / (2 * n))
    terms = {"mean": 2 * beta, "deviation": deviation}
    return SensitivityBounds(
        bound(elastic.name, elastic.value, elastic.terms, largest, [*elastic.unmet, *unmet]),
        bound("Uniform stability bound", sum(terms.values()), terms, largest, [_SAMPLED, *unmet]),
    )


@documented(THEOREMS)
def locally_elastic_sgd_stability(
    *,
    train_lipschitz: float,
    test_lipschitz: float,
    lipschitz: float,
    smoothness: float,
    c: float,
    steps: int,
    n: int,
) -> Bound:
    """Bounds how far leaving out one example z_i moves the expected loss at z, after SGD.

    It is (1 + 1/(αc)) / (n − 1) · (c·(L(z_i) + L)·L(z)·T^(αc))^(1/(αc + 1)), for a loss in [0, 1].

    Args:
        train_lipschitz: L(z_i), the Lipschitz constant of the loss on the example that is left out.
        test_lipschitz: L(z), that on the test example.
        lipschitz: L, the largest over all examples.
        smoothness: α, the Lipschitz constant of the loss's gradient.
        steps: T, how many steps SGD takes.

    Returns:
        A `Bound`.

    Example:
        >>> losses = {"train_lipschitz": 1, "test_lipschitz": 1, "lipschitz": 1, "smoothness": 1}
        >>> round(locally_elastic_sgd_stability(**losses, c=1, steps=50, n=101).value, 6)
        0.2
    """
    own = require_number("train_lipschitz", train_lipschitz)
    other = require_number("test_lipschitz", test_lipschitz)
    if (largest := require_number("lipschitz", lipschitz)) < max(own, other):
        raise Refusal("lipschitz is the largest over all examples, so it cannot be below theirs.")
    c, smoothness = (
        require_number("c", c, above=0),
        require_number("smoothness", smoothness, above=0),
    )
    steps, n = require_integer("steps", steps, 1), require_integer("n", n, 2)
    root = 1 / (smoothness * c + 1)
    gamma = (1 + 1 / smoothness / c) / (n - 1)
    growth = (c, root), (own + largest, root), (other, root), (steps, 1 - root)
    terms = {"gamma": gamma, "growth": product(*growth)}
    return bound("Locally elastic stability of SGD", product((gamma, 1), *growth), terms, 1)


def _largest(max_loss: float) -> float:
    return require_number("max_loss", max_loss, above=0)
