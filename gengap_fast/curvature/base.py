"""The interface behind every kind of curvature."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.algebra.contractions import own_products
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import Prepare
from gengap_fast.gradients.engine.tiling import Solver

_DAMPING_SHARE = 0.1
_LEAST_DAMPING = 1e-12


class Pairs(NamedTuple):
    """The size of a scoring job, from which an inverse chooses its cheapest form."""

    few: int  # examples on the smaller side
    many: int
    sample: Gradients  # of the larger side
    room: float  # bytes, for what a solver makes of the smaller side


class Inverse(NamedTuple):
    """gᵀ(H + λI)⁻¹h = Σ g̃ · weights · solve(h̃), where `prepare` turns g into g̃."""

    prepare: Prepare
    weights: Mapping[str, Tensor]  # 1 where there is no entry
    solver: Solver | None
    # The largest condition number of a block whose damping is below its default, or else 1.
    condition: float
    # (H + λI)⁻¹ times gradients that are not prepared, formed for each parameter.
    applied: Callable[[CallContext, Gradients], Gradients]
    # The same inverse in its cheapest form for some work, if it has several.
    arranged: Callable[[Pairs], "Inverse"] | None = None

    def own_products(self, context: CallContext, prepared: Gradients) -> Tensor:
        """Each gᵀ(H + λI)⁻¹g, in float64. This rank works alone."""
        if self.solver is None:
            return own_products(prepared, self.weights, context.scratch_bytes)
        sums = []
        for first in range(0, prepared.count, self.solver.most):
            part = prepared.part(slice(first, first + self.solver.most))
            solved = self.solver.solve(context.alone(), part).dense
            pairs = (rows.double() * solved[name] for name, rows in part.dense.items())
            sums.append(torch.stack([products.sum(1) for products in pairs]).sum(0))
        return torch.cat(sums)

    def unit_scales(self, context: CallContext, prepared: Gradients) -> Tensor:
        """The factor that gives each gradient length 1 in the curvature's metric, or 0."""
        squares = self.own_products(context, prepared)
        if self.solver and (squares < 0).any():
            raise Refusal(
                "normalize=True takes the root of each example's score on itself, and this "
                'curvature makes some negative. Raise damping, or use "ggn" or "ekfac".'
            )
        # An overflow must not pass for a gradient of zero.
        return (squares.rsqrt() + 0 * squares).masked_fill(squares <= 0, 0)


class Operator(Protocol):
    """A fitted curvature, built from the `Record` that its fit returns and that is stored."""

    def inverse(self, damping: float | None) -> Inverse: ...


def default_damping(mean_eigenvalue: Tensor) -> Tensor:
    return (_DAMPING_SHARE * mean_eigenvalue).clamp_min(_LEAST_DAMPING)


def exact_default_damping(mean_eigenvalue: Tensor) -> float:
    if mean_eigenvalue < -_LEAST_DAMPING:
        raise Refusal(
            f"The curvature's mean eigenvalue is negative ({mean_eigenvalue:.3g}), so it has no "
            'default damping. Pass a number as damping=, or use "ggn" with a convex loss.'
        )
    return float(default_damping(mean_eigenvalue))
