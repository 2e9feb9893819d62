"""Checks that an example's output does not depend on the rest of its batch.

torch's kernels round differently for another batch size, but in one way at one size. So a doubtful
difference is settled on a batch of the same size that holds only copies of the example.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import norms
from gengap_fast.gradients.capture.trace import Trace

# A masked logit, such as -1e9, would hide every difference.
_MASKED = -1e3


class _Difference(NamedTuple):
    gap: float
    position: int
    company: list[int]
    output: Tensor


def interaction(trace: Trace, reruns: Iterable[tuple[list[int], Tensor]]) -> Refusal | None:
    """The error to raise if examples affect each other or the model is random, else None.

    `reruns` are lists of positions in the batch, each with the output for a batch of those alone.
    """
    close, far = tolerances.OUTPUTS[trace.precision]
    whole = trace.prediction.output.detach()
    worst, compared, distant = None, 0, 0
    for company, output in reruns:
        errors, compared = gaps(output, whole[company]), compared + len(company)
        if (gap := float(errors.max())) <= close:
            continue
        distant += int((gaps(output, whole[company], _floor(trace)) > far).sum())
        if worst is None or gap > worst.gap:
            place = int(errors.argmax())
            worst = _Difference(gap, company[place], company, output[place].detach().clone())
    if worst is None:
        return None

    position, example = worst.position, trace.batch.name(worst.position)
    everyone = list(range(len(whole)))
    repeated = trace.again(everyone, trace.is_channels_last).output.detach()
    # The recorded pass runs an LSTM or a bag step by step, so it rounds in another way. That shows
    # in an output near 0, and is settled between plain passes.
    if gaps(repeated, whole).max() > close and (
        gaps(repeated, whole, _floor(trace)).max() > far
        or gaps(trace.again(everyone, trace.is_channels_last).output, repeated).max() > close
    ):
        return Refusal(
            f"The model gives {example} another result each time, even in eval mode. Look for "
            "F.dropout without training=self.training, or other sampling, and turn it off."
        )
    # Where a model routes or quantizes, rounding can take a rare example far.
    is_systematic = distant > (0 if trace.precision == torch.float64 else compared // 4)
    if (
        is_systematic
        or _needs_company(trace, everyone, position, repeated[position], trace.is_channels_last)
        or _needs_company(trace, worst.company, position, worst.output, False)
    ):
        return Refusal(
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
    close, far = tolerances.OUTPUTS[trace.precision]
    copies = trace.again([position] * len(company), is_channels_last).output.detach()
    expected = output.expand(len(company), *output.shape)
    is_other = gaps(copies, expected)[company.index(position)] > close
    return bool(is_other or gaps(copies, expected, _floor(trace)).max() > far)


def _way_out(trace: Trace, position: int) -> str:
    # Raises a better error if the model cannot run on one example.
    trace.again([position])
    return "If what the model makes of each example alone is what you mean, pass batch_size=1."


def _floor(trace: Trace) -> float:
    """The least scale to judge errors by, as an output like f(x) − f₀(x) can be all rounding."""
    return tolerances.LEAST_OUTPUT * trace.largest_input


def gaps(found: Tensor, expected: Tensor, floor: float = 0) -> Tensor:
    """Each example's relative error. Non-finite `expected` values are reported elsewhere."""
    if found.shape != expected.shape:
        return torch.full((len(found),), math.inf, device="cpu")
    found, expected = (side.detach().reshape(len(side), -1) for side in (found, expected))
    errors, sizes = norms(found - expected, 1), norms(expected, 1)
    if not errors.isfinite().all() or (expected.numel() and expected.min() < _MASKED):
        ignored = ~expected.isfinite() | ((expected < _MASKED) & (found == expected))
        errors, sizes = (norms(x.masked_fill(ignored, 0), 1) for x in (found - expected, expected))
    least = max(floor * math.sqrt(expected.shape[1]), torch.finfo(sizes.dtype).smallest_normal)
    shares: Tensor = (errors / sizes.clamp_min(least)).nan_to_num(math.inf)
    return shares
