"""Which calls "auto" gives to Triton on a GPU. The others go to the reference, and so to cuBLAS.

Only shapes and the card decide, and never a clock, so that a result keeps its bits between runs.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gengap_fast.kernels.operands import Factor

# Kernels that beat the reference at any shape, by compute capability. Only a benchmark adds one.
MEASURED_FASTER: dict[tuple[int, int], frozenset[str]] = {}
# Any card does this many float32 operations while it moves a byte. Below it, the bytes that a fused
# kernel does not move are most of the reference's time.
_OPERATIONS_A_BYTE = 8


def suits_triton(kernel: str, like: Tensor, operands: tuple[Any, ...]) -> bool:
    """Whether Triton should run this call. `like` has the operands' device and dtype."""
    if kernel == "layer_moments":
        return True  # One pass in place of several, for all layers at once.
    if kernel == "sign_scores":
        return True  # The reference writes and reads 32 bytes for each one.
    if kernel in MEASURED_FASTER.get(torch.cuda.get_device_capability(like.device), ()):
        return True
    return like.dtype == torch.float32 and _intensity(kernel, operands) <= _OPERATIONS_A_BYTE


def _intensity(kernel: str, operands: tuple[Any, ...]) -> float:
    """Operations for each byte of the reference's temporaries, which are written and read again."""
    out, first, second, *_ = operands
    if kernel == "factored_gram":
        # For each pair of positions, two products and the product of those.
        return float(2 * (first.shape[2] + second.shape[2]) / 24)
    if kernel == "pair_scores":
        # For each pair of examples and feature of s, a product and a running sum.
        return float(2 * first.shape[1] / 16)
    if kernel == "squared_gradients":
        # For each example and element, a gradient and its square.
        return float(2 * first.shape[1] / 16)
    if kernel == "sketch_gradients":
        # The kernel loads both factors for each position, where the reference multiplies tiles.
        return float(2 * first.shape[1])
    # The other kernels save only the copy of a convolution's patches.
    return 2 * out.shape[-1] / 8 if _overlaps(first) else math.inf


def _overlaps(operand: Tensor | Factor) -> bool:
    values = operand.values if isinstance(operand, Factor) else operand
    axes = zip(values.shape, values.stride(), strict=True)
    return values.numel() > 1 + sum((size - 1) * stride for size, stride in axes)
