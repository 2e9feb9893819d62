"""Layer, RMS, group and instance norm: y = γ · x̂ + β, with x̂ made from one row alone."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall, Sizes, by_axis
from gengap_fast.gradients.capture.rules.batch_norm import batch_norm


@dataclass
class NormCall(LayerCall):
    input: Tensor
    normalize: Callable[[Tensor], Tensor]  # x → x̂, on one axis of rows
    row_axes: int
    by_channel: bool  # whether γ has one value for each index of a row's first axis

    @property
    def row_shape(self) -> Sequence[int]:
        return self.input.shape[: self.row_axes]

    def terms(self, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        normalized = self.normalize(inputs.flatten(0, 1)).reshape(inputs.shape)
        axes = (1, *range(3, inputs.ndim)) if self.by_channel else (1,)
        return normalized.mul_(gradients).sum(axes).flatten(1), gradients.sum(axes).flatten(1)


def layer_norm(
    is_weight: IsWeight,
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> LayerCall:
    shape = by_axis(normalized_shape, 1)
    normalize = functools.partial(F.layer_norm, normalized_shape=shape, eps=eps)
    return NormCall(input, weight, bias, normalize, input.ndim - len(shape), False)


def rms_norm(
    is_weight: IsWeight,
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> LayerCall:
    shape = by_axis(normalized_shape, 1)
    normalize = functools.partial(F.rms_norm, normalized_shape=shape, eps=eps)
    return NormCall(input, weight, None, normalize, input.ndim - len(shape), False)


def group_norm(
    is_weight: IsWeight,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> LayerCall:
    normalize = functools.partial(torch.group_norm, num_groups=num_groups, eps=eps)
    return NormCall(input, weight, bias, normalize, 1, True)


def instance_norm(
    is_weight: IsWeight,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> LayerCall | None:
    if use_input_stats:
        return group_norm(is_weight, input, input.shape[1], weight, bias, eps)
    return batch_norm(is_weight, input, running_mean, running_var, weight, bias, eps=eps)
