"""How far two results may differ and still count as equal, for all checks on gradients.

Unless stated, each is a share of the size of what is compared, so no check has a least size.
"""

from typing import NamedTuple

import torch


class Band(NamedTuple):
    close: float  # what is surely rounding
    far: float  # the most that rounding can explain, as when it takes a unit across ReLU's kink


class GradientError(NamedTuple):
    """Shares of one parameter's gradient norm, and of the whole gradient's.

    Some gradients, such as that of the bias of attention's keys, are zero but for rounding.
    """

    own: float
    whole: float


class Scaled(NamedTuple):
    """A tolerance of so many of a dtype's rounding errors, within limits."""

    roundings: float
    least: float = 0
    most: float = torch.inf

    def of(self, dtype: torch.dtype) -> float:
        return max(self.least, min(self.roundings * torch.finfo(dtype).eps, self.most))


# An example in its batch, against the example alone. The gradients' pairs are close and far too.
OUTPUTS = {
    torch.float64: Band(1e-9, 1e-4),
    torch.float32: Band(2e-5, 1e-2),
    torch.float16: Band(4e-3, 0.1),
    torch.bfloat16: Band(3e-2, 0.25),
}
GRADIENTS = {
    torch.float64: (GradientError(1e-6, 1e-8), GradientError(1e-3, 1e-6)),
    torch.float32: (GradientError(3e-4, 3e-6), GradientError(0.1, 1e-3)),
    torch.float16: (GradientError(1e-2, 1e-3), GradientError(0.25, 1e-2)),
    torch.bfloat16: (GradientError(5e-2, 5e-3), GradientError(0.5, 5e-2)),
}
# An output like f(x) − f₀(x) can be all rounding, so this share of the last layer's input counts.
LEAST_OUTPUT = 1e-3

# One batch, run in two ways: with parameters frozen or a cache cleared, and with channels last.
RERUN, OTHER_LAYOUT = Scaled(100), 1e-4

# A row against its owner's multiple of it. A GPU's backward pass may sum in any order.
ROW_IN_LAYOUT, ROUTED_ROW = Scaled(8, 1e-4), Scaled(8)
# The share of an example's largest gradient that cancellation may leave in a row, beside rounding.
ROW_NOISE = 1e-5
# A gradient below this share of the largest at any of its example's positions counts as zero.
NO_GRADIENT = {torch.float32: 1e-5, torch.float64: 1e-13}

# One loss, called in two ways; a model's own, split by example; and that against the default.
SAME_LOSS, SPLIT_LOSS, DEFAULT_LOSS = 1e-4, Scaled(16, 1e-4), Scaled(4, 1e-5)
# A loss on a batch: the others' gradients, its value on copies, and the examples' weights.
COUPLING, COPIES, WEIGHTS = Scaled(1000, 1e-7, 0.1), 1e-3, 1e-2
# Below this share of the largest, a confident example's gradient is mostly rounding.
CLEAR_GRADIENT = 1e-3
# How far below zero an eigenvalue of a convex loss's Hessian may lie: a share, and a constant.
CONVEXITY = 1e-4, Scaled(10)

# Second derivatives: against a first, in their symmetry, and against finite differences.
TRANSPOSED_PRODUCT, SYMMETRY = 1e-4, 1e-3
FINITE_DIFFERENCES = {torch.float64: 1e-5, torch.float32: 1e-2}
# A solver's residual: the one to aim for, and the largest true one that rounding may leave.
RESIDUALS = {torch.float64: Band(1e-12, 1e-6), torch.float32: Band(1e-6, 1e-4)}
# The error that rounding may cause in a score, and the least eigenvalue that needs no damping.
SCORES, INVERTIBLE = 2e-3, 1e-10

# A signature's values. A float64 model may compute partly in float32, and a gradient cross a kink.
STORED_LOSSES, STORED_OUTPUTS, STORED_GRADIENTS = 1e-4, 1e-3, 1e-2
# A batch's loss against its examples' alone.
BATCH_LOSS = Scaled(16, 1e-5)
# The steps of a run that trains with others against its steps alone, and those of two ranks.
BATCHED_STEPS, OTHER_MACHINES_STEPS = {torch.float64: 1e-8, torch.float32: 1e-3}, 1e-2
# A stored run against its replay, in roundings: where it was taken, and on another machine.
REPLAYED_RUN, REPLAY_ELSEWHERE = 8, 1000
REPLAYED_SLOPES = {torch.float64: 1e-9, torch.float32: 1e-4}
# A run's derivative against a finite difference.
FLOAT32_DIFFERENCE, FLOAT64_DIFFERENCE = 1e-2, Band(1e-5, 2e-2)


def half_the_digits(dtype: torch.dtype) -> float:
    """For what second derivatives give."""
    return float(torch.finfo(dtype).eps ** 0.5)
