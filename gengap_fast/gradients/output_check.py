"""Whether examples have the same outputs in other company as in their batch.

torch's kernels round differently for another batch size, but in one way at one size. So a doubtful
difference is settled on a batch of the same size that holds only copies of the example.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.gradients.trace import Trace

# As shares of an output's norm: what is surely rounding, and the most that rounding can explain.
_TOLERANCES = {
    torch.float64: (1e-9, 1e-4),
    torch.float32: (2e-5, 1e-2),
    torch.float16: (4e-3, 0.1),
    torch.bfloat16: (3e-2, 0.25),
}
# A masked logit, such as -1e9, would hide every difference.
_MASKED = -1e3


class _Difference(NamedTuple):
    gap: float
    position: int
    company: list[int]
    output: Tensor


def interaction(trace: Trace, reruns: Iterable[tuple[list[int], Tensor]]) -> ValueError | None:
    """`reruns` are positions in the batch, each with the output for a batch of those alone."""
    close, far = _TOLERANCES[trace.predictor.model_dtype]
    whole = trace.prediction.output.detach()
    worst, compared, distant = None, 0, 0
    for company, output in reruns:
        for position, row in zip(company, output.detach(), strict=True):
            compared += 1
            if (gap := _gap(row, whole[position])) <= close:
                continue
            distant += _gap(row, whole[position], _floor(trace)) > far
            if worst is None or gap > worst.gap:
                worst = _Difference(gap, position, company, row.clone())
    if worst is None:
        return None

    position, example = worst.position, trace.batch.name(worst.position)
    everyone = list(range(len(whole)))
    repeated = trace.again(everyone, trace.is_channels_last).output.detach()
    if _gap(repeated, whole) > close:
        return ValueError(
            f"The model gives {example} another result each time, even in eval mode. Look for "
            "F.dropout without training=self.training, or other sampling, and turn it off."
        )
    # Where a model routes or quantizes, rounding can take a rare example far.
    is_systematic = distant > (0 if trace.predictor.model_dtype == torch.float64 else compared // 4)
    if (
        is_systematic
        or _needs_company(trace, everyone, position, whole[position], trace.is_channels_last)
        or _needs_company(trace, worst.company, position, worst.output, False)
    ):
        return ValueError(
            f"Examples interact: the result for {example} depends on the rest of its batch. Look "
            "for batch norm with track_running_stats=False, a statistic or a capacity of the whole "
            "batch, or a layer that takes time first (batch_first=False) on batch-first data. "
            f"{_way_out(trace, position)}"
        )
    return None


def _needs_company(
    trace: Trace, company: list[int], position: int, output: Tensor, is_channels_last: bool
) -> bool:
    if len(company) == 1:
        return False
    close, far = _TOLERANCES[trace.predictor.model_dtype]
    copies = trace.again([position] * len(company), is_channels_last).output.detach()
    if _gap(copies[company.index(position)], output) > close:
        return True
    return any(_gap(copy, output, _floor(trace)) > far for copy in copies)


def _way_out(trace: Trace, position: int) -> str:
    # Raises a better error if the model cannot run on one example.
    trace.again([position])
    return "If what the model makes of each example alone is what you mean, pass batch_size=1."


def _floor(trace: Trace) -> float:
    """An output such as f(x) − f₀(x) can be rounding alone."""
    return 1e-3 * trace.largest_input


def _gap(found: Tensor, expected: Tensor, floor: float = 0) -> float:
    """What is not finite in `expected` is reported elsewhere."""
    if found.shape != expected.shape:
        return math.inf
    error, size = torch.dist(found, expected), expected.norm()
    if not error.isfinite() or (expected.numel() and expected.min() < _MASKED):
        kept = expected.isfinite() & ((expected >= _MASKED) | (found != expected))
        error, size = (found - expected)[kept].norm().nan_to_num(math.inf), expected[kept].norm()
    return float(error) / max(float(size), floor * math.sqrt(expected.numel()), 1e-30)
