"""Outputs that end with the batch's longest example, as those of `pad_packed_sequence` do.

Only alone does an example have an output of its own. Its targets are then cut to the same length.
"""

from typing import Any

from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.data.trees import leaves


def differing_axis(first: Tensor, second: Tensor) -> int:
    """The one axis, past the examples', on which two outputs differ in size. Else 0."""
    pairs = enumerate(zip(first.shape, second.shape, strict=False))
    axes = [axis for axis, (one, other) in pairs if axis and one != other]
    return axes[0] if len(axes) == 1 and first.ndim == second.ndim else 0


def is_by_position(target: Any, batch: Batch) -> bool:
    """Whether `target` has an entry for each position of one of the inputs."""
    inputs = (leaf for leaf in leaves(batch.inputs) if isinstance(leaf, Tensor))
    has_positions = isinstance(target, Tensor) and target.ndim > 1
    return has_positions and any(leaf.shape[:2] == target.shape[:2] for leaf in inputs)


def ends(target: Tensor) -> Tensor:
    """For each example, where the last run of equal entries starts, which is its padding if any."""
    is_last = (target == target[:, -1:]).reshape(*target.shape[:2], -1).all(2)
    return target.shape[1] - is_last.flip(1).cumprod(1).sum(1)


def without_padding(target: Tensor, batch: Batch, length: int) -> Tensor:
    is_padded = is_by_position(target, batch) and int(ends(target).max()) <= length
    return target[:, :length] if is_padded else target
