"""An exact curvature that is never formed: each solve takes many passes over the training set."""

import functools
import itertools
import math

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.memory import size_text
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.base import Inverse, exact_default_damping
from gengap_fast.curvature.exact.flat import as_gradients, as_rows, flat_inverse
from gengap_fast.curvature.exact.minres import ARRAYS, minres
from gengap_fast.curvature.exact.second_order import ExactCurvature
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.tiling import Solver
from gengap_fast.storage.records import Record

MOST_STEPS = 3000
# The most right-hand sides in one solve. More would save no further time on a pass, and lose more
# work to an interruption.
_MOST_TOGETHER = 32
_MOST_PASSES_FOR_A_TRACE = 8192


class Iterative:
    def __init__(self, context: CallContext, curvature: ExactCurvature) -> None:
        self._context, self._curvature = context, curvature
        each = ARRAYS * 8 * curvature.size
        if each > context.budget:
            raise Refusal(
                f"An iterative solve over {curvature.size:,} parameters needs {size_text(each)}, "
                f"and max_memory allows {size_text(context.budget)}. Raise max_memory, choose "
                "fewer "
                'params, or use "ekfac".'
            )
        self._together = max(1, min(context.budget // 4 // each, _MOST_TOGETHER))

    def inverse(self, damping: float | None) -> Inverse:
        if damping is None:
            damping = self._context.store.stage("damping", self._default_damping).fields["value"]
        solver = Solver(functools.partial(self._solve, damping), self._together)
        # Each solve checks its own residual, which rounding would spoil first.
        return flat_inverse(self._context, solver, 1)

    def _default_damping(self) -> Record:
        curvature = self._curvature
        if curvature.passes > _MOST_PASSES_FOR_A_TRACE:
            raise Refusal(
                f'The default damping needs the mean eigenvalue, which for this "{curvature.kind}" '
                f"takes {curvature.passes:,} passes over the data. Pass a number as damping=."
            )
        mean = curvature.trace(self._together) / curvature.size
        return Record({"value": exact_default_damping(mean)}, {})

    def _solve(self, damping: float, context: CallContext, gradients: Gradients) -> Gradients:
        product = self._curvature.product(context)

        def times(vectors: Tensor) -> Tensor:
            return product(vectors).add_(vectors, alpha=damping)

        agreed = context.ranks.copy_first_
        targets = agreed(as_rows(gradients).to(torch.float64, copy=True))
        solutions = torch.zeros_like(targets)
        goal, allowed = tolerances.RESIDUALS[context.dtype]
        steps, shown = 0, 0.0
        with context.progress_bar("Solving", 1) as advance:
            for left in itertools.islice(
                minres(times, targets, solutions, goal, agreed), MOST_STEPS
            ):
                share = math.log(max(left, goal), goal) if left < 1 else 0
                advance((share - shown) / context.ranks.size)
                steps, shown = steps + 1, share
        converged = steps == 0 or shown == 1
        worst = math.inf
        if agreed(solutions).isfinite().all():
            # The recurrence's own residual goes on falling after rounding has stopped the true one.
            residuals = (times(solutions) - targets).norm(dim=1) / targets.norm(dim=1)
            worst = float(agreed(residuals.nan_to_num(0).max()))
        if not converged or worst > allowed:
            precision = "" if context.dtype == torch.float64 else ", use model.double()"
            raise Refusal(
                f'The solve with the "{self._curvature.kind}" did not converge: after {steps} '
                f"steps at damping={damping:.3g}, its relative residual is {worst:.1e}. Raise "
                f'damping{precision}, or use fit_curvature with solver="dense".'
            )
        return as_gradients(solutions.to(context.dtype))
