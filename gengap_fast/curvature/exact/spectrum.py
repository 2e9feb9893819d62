"""The largest eigenvalues of an exact curvature, by ARPACK's Lanczos method."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.memory import more_memory, size_text
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.exact.second_order import ExactCurvature
from gengap_fast.gradients.engine.context import CallContext

# Some eigenvalue lies within the residual, which is at most this share of it. It is a tenth of the
# accuracy, as the search could else stop at the lower of two that nearly tie.
_RESIDUAL, _ACCURACY = 1e-4, 1e-3
# Lanczos vectors beside two for each eigenvalue. ARPACK can stop only when they are all made.
_SPARE_VECTORS = 4
_WORK_VECTORS, _MOST_RESTARTS = 8, 300


def largest_eigenpairs(
    context: CallContext, curvature: ExactCurvature, count: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The `count` largest eigenvalues in descending order, and their vectors as rows."""
    size = curvature.size
    if (needed := 8 * size * (4 * count + _SPARE_VECTORS + _WORK_VECTORS)) > context.budget:
        raise Refusal(
            f"The search over {size:,} parameters needs {size_text(needed)}, and max_memory "
            f"allows {size_text(context.budget)}. Pass {more_memory(needed)}, or fewer params."
        )
    curvature.require_products()
    product, draws = curvature.product(context), np.random.default_rng(seed)
    with context.progress_bar("Sharpness", 1) as advance:
        left = 1.0

        def times(vectors: Tensor) -> Tensor:
            # How many products it takes is not known, so each moves the bar by a share of the rest.
            nonlocal left
            advance((left - (left := 0.9 * left)) / context.ranks.size)
            return context.ranks.copy_first_(product(vectors.to(context.device))).cpu()

        if size <= 4 * (count + _SPARE_VECTORS):
            rows = times(torch.eye(size, dtype=torch.float64, device="cpu"))
            values, columns = torch.linalg.eigh((rows + rows.T) / 2)
            return values.flip(0)[:count], columns.T.flip(0)[:count]
        values, vectors = _lanczos(times, draws.standard_normal(size), count)
        # One start vector shows a repeated eigenvalue only once, so search what is left again.
        for _ in range(count - 1):
            rest = functools.partial(_deflated, times, values, vectors)
            value, vector = _lanczos(rest, draws.standard_normal(size), 1)
            if value <= values[-1] + _ACCURACY / 2 * values[-1].abs():
                break
            values, order = torch.cat([values[:-1], value]).sort(descending=True, stable=True)
            vectors = torch.cat([vectors[:-1], vector])[order]
        return values, vectors


def _deflated(
    times: Callable[[Tensor], Tensor], values: Tensor, vectors: Tensor, rows: Tensor
) -> Tensor:
    """Multiplies with the known eigenvalues moved below the least of them."""
    along, low = rows @ vectors.T, min(0, 2 * float(values[-1]))
    products = times(rows - along @ vectors)
    return products + (low * along - products @ vectors.T) @ vectors


def _lanczos(times: Callable[[Tensor], Tensor], start: Any, count: int) -> tuple[Tensor, Tensor]:
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    is_zero = True

    def matvec(vector: Any) -> Any:
        nonlocal is_zero
        product = times(torch.from_numpy(vector.reshape(1, -1)))[0].numpy()
        is_zero = is_zero and not product.any()
        return product

    operator = LinearOperator((len(start), len(start)), matvec, dtype=np.float64)
    options = {"ncv": 2 * count + _SPARE_VECTORS, "tol": _RESIDUAL, "maxiter": _MOST_RESTARTS}
    try:
        values, columns = eigsh(operator, count, which="LA", v0=start, **options)
    except ArpackError as error:
        if not is_zero:
            raise Refusal(
                f"The search for {count} eigenvalues did not converge, as when some are zero. "
                "Pass a smaller k, or use model.double()."
            ) from error
        values, columns = np.zeros(count), np.eye(len(start), count)
    order = np.argsort(-values, kind="stable")
    return torch.from_numpy(values[order]), torch.from_numpy(columns.T[order])
