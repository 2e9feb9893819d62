"""MINRES (Paige and Saunders, 1975) for symmetric systems, definite or not.

Several right-hand sides take their steps together, so that they share each pass over the data.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# How many arrays of the right-hand sides' size a solve holds.
ARRAYS = 12

Map = Callable[[Tensor], Tensor]


def minres(
    times: Map, targets: Tensor, solutions: Tensor, goal: float, agreed: Map
) -> Iterator[float]:
    """Adds to each row of `solutions`, until `times` maps what was added to that row of `targets`.

    After each step it yields the largest residual that is left, over its target's norm. It ends
    when all are at most `goal`. `agreed` gives every rank the same tensor, as the recurrence would
    amplify a difference in the last bit.
    """
    norms = agreed(targets.norm(dim=1, keepdim=True))
    live = norms[:, 0].nonzero()[:, 0]
    norms, v = norms[live], agreed(targets[live] / norms[live])
    v_old, w, w_old = (torch.zeros_like(v) for _ in range(3))
    beta, sine, sine_old = (torch.zeros_like(norms) for _ in range(3))
    residual, cosine, cosine_old = (torch.ones_like(norms) for _ in range(3))
    while len(live):
        # A Lanczos step, and the rotation that keeps its tridiagonal matrix triangular.
        v_new = times(v).addcmul_(v_old, -beta)
        alpha = torch.linalg.vecdot(v, v_new)[:, None]
        beta_new = v_new.addcmul_(v, -alpha).norm(dim=1, keepdim=True)
        diagonal = cosine * alpha - cosine_old * sine * beta
        near, far = sine * alpha + cosine_old * cosine * beta, sine_old * beta
        pivot = diagonal.hypot(beta_new)
        cosine_old, sine_old, cosine, sine = cosine, sine, diagonal / pivot, beta_new / pivot
        w_old, w = w, w_old.mul_(-far).addcmul_(w, -near).add_(v).div_(pivot)
        solutions.index_add_(0, live, w * (norms * residual * cosine))
        residual = agreed(-sine * residual)
        v_old, v, beta = v, agreed(v_new.div_(beta_new)), beta_new
        yield float(residual.abs().max())

        if not (going := residual[:, 0].abs() > goal).all():
            live, norms, v, v_old, w, w_old = (x[going] for x in (live, norms, v, v_old, w, w_old))
            beta, residual, sine, sine_old, cosine, cosine_old = (
                x[going] for x in (beta, residual, sine, sine_old, cosine, cosine_old)
            )
