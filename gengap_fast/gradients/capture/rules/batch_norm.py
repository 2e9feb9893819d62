"""Batch norm with running statistics: y = γ · (x − μ) / √(σ² + ε) + β."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall


@dataclass
class BatchNormCall(LayerCall):
    mean: Tensor
    variance: Tensor
    eps: float

    def terms(self, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        count, rows, channels = inputs.shape[:3]
        # With each example's channels as channels of their own, torch's backward pass keeps the
        # examples apart, and needs no temporaries.
        x, s = (
            tensor.movedim(1, 0).contiguous().view(rows, count * channels, -1)
            for tensor in (inputs, gradients)
        )
        mean, variance = (t.to(x).repeat(count) for t in (self.mean, self.variance))
        _, gain, bias = torch.ops.aten.native_batch_norm_backward(
            s,
            x,
            torch.ones_like(mean),
            mean,
            variance,
            mean,
            (variance + self.eps).rsqrt(),
            False,
            self.eps,
            [False, True, True],
        )
        return gain.view(count, channels), bias.view(count, channels)


def batch_norm(
    is_weight: IsWeight,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> LayerCall | None:
    if training or running_mean is None or running_var is None:
        return None
    return BatchNormCall(input, weight, bias, running_mean, running_var, eps)
