"""Checks that an example's output depends on that example alone.

No backward pass can see a centred input, or statistics taken without a gradient.
"""

import torch
from torch import Tensor

from gengap_fast.gradients.batches import Batch
from gengap_fast.gradients.forward import Predictor

# A difference of this share of the largest output is not rounding, whatever the batch's shape.
_PLAIN_DIFFERENCE = {torch.bfloat16: 0.25, torch.float16: 0.1}
_DEFAULT_PLAIN_DIFFERENCE = 0.02


def require_independent(predictor: Predictor, batch: Batch, output: Tensor) -> None:
    """Runs the middle example of `batch` again: alone, and if in doubt, among copies of itself."""
    middle = len(batch) // 2
    eps = torch.finfo(predictor.model_dtype).eps
    rounding = max(1e-9, min(100 * eps, 0.03))
    try:
        alone = predictor.predict(batch.take([middle])).output
        difference = _difference(alone, output, middle)
    except (ValueError, RuntimeError, IndexError):
        # Batch statistics need company, and so does a careless squeeze. The next run tells which.
        difference = _plain_difference(predictor)
    if difference <= rounding:
        return
    if difference <= _plain_difference(predictor):
        # At the same batch size, torch's kernels round in the same way.
        copies = predictor.predict(batch.take([middle] * len(batch))).output
        if _difference(copies[middle], output, middle) <= rounding:
            return
    if _difference(predictor.predict(batch).output[middle], output, middle) > rounding:
        raise ValueError(
            f"The model gives {batch.name(middle)} another output each time, even in eval mode. "
            "Look for F.dropout without training=self.training, or other sampling, and turn it off."
        )
    raise _interaction(batch.name(middle))


def require_same_alone(
    predictor: Predictor, batch: Batch, output: Tensor, position: int, alone: Tensor
) -> None:
    """For an example that has been run alone anyway."""
    if _difference(alone, output, position) > _plain_difference(predictor):
        raise _interaction(batch.name(position))


def _plain_difference(predictor: Predictor) -> float:
    return _PLAIN_DIFFERENCE.get(predictor.model_dtype, _DEFAULT_PLAIN_DIFFERENCE)


def _difference(one: Tensor, output: Tensor, position: int) -> float:
    """As a share of the largest output. What is not finite in the batch is reported elsewhere."""
    one, output = one.detach().flatten(), output.detach()
    row = output[position].flatten()
    if one.shape != row.shape:
        return float("inf")
    # A masked logit, such as -1e9, would hide every difference.
    sizes = output.abs().nan_to_num(0, 0)
    largest = sizes.masked_fill((sizes > 1e3 * sizes.median()) & (output < -1e3), 0).max()
    gaps = (one - row).abs().nan_to_num(float("inf")).masked_fill(~row.isfinite(), 0)
    return float(gaps.max()) / max(float(largest), 1e-30)


def _interaction(example: str) -> ValueError:
    return ValueError(
        f"Examples interact: the output for {example} depends on the rest of its batch, so it has "
        "no gradient of its own. Look for batch norm with track_running_stats=False, statistics "
        "over the batch, or a layer that takes time first (batch_first=False) on batch-first data."
    )
