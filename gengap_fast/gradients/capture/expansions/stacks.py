"""Products with a stack of matrices, as of experts: a linear map for each member."""

import torch
from torch import Tensor

from gengap_fast.gradients.capture.expansions.host import Host

# Each member is a recorded call. With more, the loop over examples is faster.
MOST_MEMBERS = 512
# The limit for a computed or strided stack, which is also differentiated for each example.
_MOST_COMPUTED = 16


def are_too_many(host: Host, stack: Tensor) -> bool:
    count = len(stack)
    return count > _MOST_COMPUTED and (
        count > MOST_MEMBERS or not host.is_part_of_parameter(stack[0])
    )


def matmul(host: Host, input: Tensor, other: Tensor) -> Tensor | None:
    stack = other if host.is_weight(other) else input
    if stack.ndim != 3 or are_too_many(host, stack) or min(input.ndim, other.ndim) < 2:
        return None
    count = max(side.shape[-3] for side in (input, other) if side.ndim > 2)
    if len(stack) == 1:
        return input @ other[0] if stack is other and input.ndim > 2 else None
    left, right = (_members(side, count) for side in (input, other))
    return torch.stack([x @ y for x, y in zip(left, right, strict=True)], -3)


def bmm(host: Host, input: Tensor, mat2: Tensor) -> Tensor | None:
    return matmul(host, input, mat2)


def baddbmm(
    host: Host, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    return torch.bmm(batch1, batch2) + input if (beta, alpha) == (1, 1) else None


def grouped_mm(
    host: Host,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | None:
    is_plain = offs is None and bias is None and out_dtype in (None, input.dtype)
    return matmul(host, input, mat2) if is_plain else None


def _members(side: Tensor, count: int) -> tuple[Tensor, ...]:
    members = side.unbind(-3) if side.ndim > 2 else (side,)
    return members * count if len(members) == 1 else members
