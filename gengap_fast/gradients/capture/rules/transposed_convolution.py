"""Transposed convolutions: the windows slide over the output's gradient, not over the input."""

from dataclasses import replace

import torch
from torch import Tensor

from gengap_fast.gradients.algebra.terms import FactoredGradient, Window
from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall, Sizes, by_axis
from gengap_fast.gradients.capture.rules.convolution import ConvolutionCall


class TransposedConvolutionCall(ConvolutionCall):
    def terms(self, inputs: Tensor, gradients: Tensor) -> tuple[FactoredGradient, Tensor]:  # type: ignore[override]
        bias = torch.sum(gradients, (1, *range(3, gradients.ndim)))
        return replace(super().terms(gradients, inputs), is_layer=False), bias


def transposed_convolution(
    is_weight: IsWeight,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> LayerCall | None:
    if input.ndim != weight.ndim:
        return None
    axes = weight.ndim - 2
    windows = tuple(map(Window, weight.shape[2:], by_axis(stride, axes), by_axis(dilation, axes)))
    # The padding was cut from the output, and goes back on as zeros.
    amounts = [(amount, amount) for amount in by_axis(padding, axes)]
    return TransposedConvolutionCall(input, weight, bias, windows, amounts, groups)
