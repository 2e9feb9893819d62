"""A depthwise convolution as one matrix product. In float64, torch's goes channel by channel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The product multiplies whole rows, so on wider images most of its work is on zeros.
_WIDEST = 128


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """As `F.conv2d`."""
    is_depthwise = input.ndim == 4 and 1 < groups == input.shape[1] == len(weight)
    is_slow = input.is_cpu and input.dtype == weight.dtype == torch.float64
    if not (is_depthwise and is_slow) or isinstance(padding, str) or input.shape[3] > _WIDEST:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    (down, across), (above, beside), (tall, wide) = (
        torch.tensor(sizes, device="cpu").expand(2).tolist()
        for sizes in (stride, padding, dilation)
    )
    (height, width), columns = weight.shape[2:], torch.arange(input.shape[3], device="cpu")
    # For each column of the weight, which input column each output column reads.
    read = torch.arange(-beside, len(columns) + beside, device="cpu")
    read = read.unfold(0, wide * (width - 1) + 1, across)[:, ::wide]
    bands = weight[:, 0] @ (read.T[:, None] == columns[:, None]).flatten(1).to(weight)
    rows = F.pad(input.transpose(0, 1), (0, 0, above, above))
    rows = rows.unfold(2, tall * (height - 1) + 1, down)[..., ::tall].transpose(3, 4)
    output = rows.flatten(3).flatten(1, 2) @ bands.view(groups, -1, len(read))
    output = output.view(*rows.shape[:3], -1).transpose(0, 1)
    return (output if bias is None else output + bias[:, None, None]).contiguous()
