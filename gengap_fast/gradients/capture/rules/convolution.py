"""Convolutions with any stride, dilation, groups and padding.

A module whose padding is not zeros pads its input itself, so that case never reaches this rule.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.gradients.algebra.terms import FactoredGradient, Window
from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall, Sizes, by_axis


@dataclass
class ConvolutionCall(LayerCall):
    windows: tuple[Window, ...]
    padding: list[tuple[int, int]]  # before and after, for each axis
    groups: int

    def terms(self, inputs: Tensor, gradients: Tensor) -> FactoredGradient:
        if any(amounts := [amount for pair in reversed(self.padding) for amount in pair]):
            inputs = F.pad(inputs.flatten(0, 1), amounts).unflatten(0, inputs.shape[:2])

        # An example's rows, such as the frames of a video, are one more axis of positions.
        def grouped(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 2, (self.groups, -1)).movedim(1, 3)

        return FactoredGradient(grouped(inputs), grouped(gradients), (Window(), *self.windows))


def convolution(
    is_weight: IsWeight,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> LayerCall | None:
    if input.ndim != weight.ndim:
        return None
    axes = weight.ndim - 2
    windows = tuple(map(Window, weight.shape[2:], by_axis(stride, axes), by_axis(dilation, axes)))
    if isinstance(padding, str):
        totals = [w.dilation * (w.size - 1) if padding == "same" else 0 for w in windows]
    else:
        totals = [2 * amount for amount in by_axis(padding, axes)]
    amounts = [(total // 2, total - total // 2) for total in totals]
    return ConvolutionCall(input, weight, bias, windows, amounts, groups)
