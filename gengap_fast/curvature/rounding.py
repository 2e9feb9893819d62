"""Refuses a damping so small that the scores would be the gradients' rounding, magnified.

The eigenvalues alone cannot tell: where one is zero, the gradients are often exactly zero too. So a
few scores are worked out twice, the second time from gradients that are moved by a rounding error.
"""

from dataclasses import replace

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.base import Inverse
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients, concatenated
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.objectives import Objective

_EXAMPLES = 16
_HARMLESS = 1e-2  # skip the check if the condition number times the rounding is below this


def require_above_rounding(
    context: CallContext,
    inverse: Inverse,
    train: tuple[Examples, Objective],
    test: tuple[Examples, Objective],
) -> None:
    context, dtype = context.alone(), context.runner.model_dtype
    rounding, generator = torch.finfo(dtype).eps, torch.Generator().manual_seed(0)
    if inverse.condition * rounding < _HARMLESS:
        return

    def moved(values: Tensor) -> Tensor:
        noise = torch.randn(values.shape, generator=generator, dtype=values.dtype, device="cpu")
        return values.addcmul(values, noise.to(values.device), value=rounding)

    def twice(gradients: Gradients) -> Gradients:
        outer = {
            name: replace(term, inputs=moved(term.inputs), gradients=moved(term.gradients))
            for name, term in gradients.outer.items()
        }
        dense = {name: moved(rows) for name, rows in gradients.dense.items()}
        other = replace(gradients, outer=outer, dense=dense)
        return concatenated([inverse.prepare(gradients), inverse.prepare(other)])

    def sample(examples: Examples, objective: Objective) -> tuple[Gradients, Tensor]:
        """A few examples' gradients, plain and perturbed, and a mask of the perturbed ones."""
        live = live_gradients(context, examples.sample(_EXAMPLES), objective, twice)
        span = range(min(len(live.examples), live.panel_size))
        parts = [part for _, (part,) in live.of(live.examples.batches(live.batch_size, span))]
        marks = [
            torch.arange(part.count, device=context.device) >= part.count // 2 for part in parts
        ]
        return concatenated(parts), torch.cat(marks)

    (left, rows), (right, columns) = sample(*train), sample(*test)
    right = inverse.solver.solve(context, right) if inverse.solver else right
    scores = torch.zeros(left.count, right.count, dtype=torch.float64, device=context.device)
    Products(context.scratch_bytes, inverse.weights).add(scores, left, right, lambda share: None)
    plain, other = scores[~rows][:, ~columns], scores[rows][:, columns]
    if (
        not (error := (other - plain).norm())
        <= max(tolerances.SCORES, 16 * rounding) * plain.norm()
    ):
        precision = "" if dtype == torch.float64 else ", or use model.double()"
        raise Refusal(
            f"At this damping the curvature is singular to rounding: in {dtype}, rounding alone "
            f"moves the scores by {error / plain.norm():.1%}. Raise damping{precision}."
        )
