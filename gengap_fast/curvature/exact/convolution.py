"""A convolution whose second derivatives use the kernels of its first.

torch's own takes the batch for the channels in one of its terms, which is slow. This one computes
every term, so it does not serve the Gauss-Newton matrix, which needs only some.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_backward = torch.ops.aten.convolution_backward


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.shape = shape
        return torch.convolution(x, weight, bias, *shape)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> Any:
        wanted = context.needs_input_grad[:3]
        return *_Slopes.apply(slopes, *context.saved_tensors, context.shape, wanted), None


class _Slopes(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, slopes: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
        context.save_for_backward(slopes, x, weight)
        context.set_materialize_grads(False)
        context.shape, wanted = options
        found = _backward(slopes, x, weight, [len(weight)], *context.shape, wanted)
        return tuple(part if is_own else None for part, is_own in zip(found, wanted, strict=True))

    @staticmethod
    def backward(context: Any, of_x: Any, of_weight: Any, of_bias: Any) -> Any:
        (slopes, x, weight), shape = context.saved_tensors, context.shape
        pairs = [(x, of_weight)] * (of_weight is not None) + [(of_x, weight)] * (of_x is not None)
        terms = [torch.convolution(*pair, None, *shape) for pair in pairs]
        if of_bias is not None:
            terms.append(of_bias.view(-1, *[1] * (x.ndim - 2)).expand_as(slopes))
        pushed = functools.reduce(Tensor.add_, terms) if terms else None
        needs = context.needs_input_grad
        wanted = needs[1] and of_weight is not None, needs[2] and of_x is not None, False
        sides = x if of_x is None else of_x, weight if of_weight is None else of_weight
        found = _backward(slopes, *sides, None, *shape, wanted) if any(wanted) else [None] * 2
        return pushed, found[0] if wanted[0] else None, found[1] if wanted[1] else None, None, None


def _convolution(
    function: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    is_odd = isinstance(padding, str) or input.ndim != weight.ndim or input.is_complex()
    if is_odd or torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
        return function(input, weight, bias, stride, padding, dilation, groups)
    steps = [[size] if isinstance(size, int) else size for size in (stride, padding, dilation)]
    found: Tensor = _Convolution.apply(input, weight, bias, (*steps, False, [0], groups))
    return found


CONVOLUTIONS = {f: functools.partial(_convolution, f) for f in (F.conv1d, F.conv2d, F.conv3d)}
