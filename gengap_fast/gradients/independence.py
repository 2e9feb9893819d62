"""Checks that an example's result depends on that example alone, and not on chance.

No backward pass can see a centred input, or statistics taken without a gradient. So examples are
run again, and their outputs and their layers' inputs are compared. The output alone would not do:
under a head that starts at zero, it is the same whatever happens.
"""

from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch import Tensor

from gengap_fast.gradients.batches import Batch
from gengap_fast.gradients.trace import Trace

Run = Callable[[Batch], Trace]


def require_same_alone(run: Run, trace: Trace, position: int, alone: Tensor) -> None:
    """A loose check, as torch's kernels round differently for another batch size."""
    # An output such as f(x) - f0(x) can be rounding alone.
    floor = 1e-3 * trace.largest_input
    tolerance = {torch.bfloat16: 0.25, torch.float16: 0.1}.get(trace.model_dtype, 0.02)
    if _difference(alone, trace.prediction.output, position, floor) > tolerance:
        _refuse(run, trace, position)


def require_same_among_copies(run: Run, trace: Trace, position: int, copies: Trace) -> None:
    """A tight check: at one batch size, torch's kernels round in one way."""
    for first, second in _by_example(trace, copies):
        if _difference(second[position], first, position) > _rounding(trace):
            _refuse(run, trace, position)


def require_repeatable(first: Tensor, second: Tensor, trace: Trace) -> None:
    """For the scalars of one prediction, worked out twice."""
    if _difference(first, second[None], 0) > _rounding(trace):
        raise ValueError("The loss gives another value each time. Fix its random draws.")


def _by_example(trace: Trace, other: Trace) -> Iterator[tuple[Tensor, Tensor]]:
    """The outputs of both, and the inputs of the layers whose rows' owners are known."""
    yield trace.prediction.output, other.prediction.output
    for use, twin in zip(trace.recorder.uses, other.recorder.uses, strict=False):
        if (layout := use.known_layout) and use.names == twin.names:
            first, second = use.input_rows(), twin.input_rows()
            if first is not None and second is not None and first.shape == second.shape:
                if not first.is_floating_point():
                    first, second = first.double(), second.double()
                yield layout.by_example(first), layout.by_example(second)


def _rounding(trace: Trace) -> float:
    return max(1e-9, min(100 * torch.finfo(trace.model_dtype).eps, 0.03))


def _difference(one: Tensor, rows: Tensor, position: int, floor: float = 1e-30) -> float:
    """As a share of the largest value. What is not finite in `rows` is reported elsewhere."""
    one, rows = one.detach().flatten(), rows.detach()
    row = rows[position].flatten()
    if one.shape != row.shape:
        return float("inf")
    if torch.equal(one, row):
        return 0
    # A masked logit, such as -1e9, would hide every difference.
    sizes = rows.abs().nan_to_num(0, 0)
    largest = sizes.masked_fill((sizes > 1e3 * sizes.median()) & (rows < -1e3), 0).max()
    gaps = (one - row).abs().nan_to_num(float("inf")).masked_fill(~row.isfinite(), 0)
    return float(gaps.max()) / max(float(largest), floor, 1e-30)


def _refuse(run: Run, trace: Trace, position: int) -> NoReturn:
    example = trace.batch.name(position)
    pairs = _by_example(trace, run(trace.batch))
    if any(_difference(second, first[None], 0) > _rounding(trace) for first, second in pairs):
        raise ValueError(
            f"The model gives {example} another result each time, even in eval mode. Look for "
            "F.dropout without training=self.training, or other sampling, and turn it off."
        )
    raise ValueError(
        f"Examples interact: the result for {example} depends on the rest of its batch, so it has "
        "no gradient of its own. Look for batch norm with track_running_stats=False, statistics "
        "over the batch, or a layer that takes time first (batch_first=False) on batch-first data."
    )
