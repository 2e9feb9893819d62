"""Batch norm's running statistics, which carry training into eval mode and have no autograd."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Averaged(NamedTuple):
    """buffer ← (1 − share) · buffer + share · value."""

    buffer: int  # its id
    share: float
    value: Tensor  # with its graph


class NotingStatistics(TorchFunctionMode):
    """In training, notes what each batch norm adds to its running statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.noted: list[Averaged] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"] and args[1] is not None:
            variance, mean = torch.var_mean(args[0], [0, *range(2, args[0].ndim)])
            for buffer, value in zip(args[1:], (mean, variance), strict=True):
                self.noted.append(Averaged(id(buffer), kwargs["momentum"], value))
        return func(*args, **(kwargs or {}))


class ThroughStatistics(TorchFunctionMode):
    """In eval mode, gives batch norm a gradient in `leaves`, which stand for its buffers, by id."""

    def __init__(self, leaves: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._leaves = leaves

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm or kwargs["training"] or id(args[1]) not in self._leaves:
            return func(*args, **(kwargs or {}))
        values, shape = args[0], (-1, *[1] * (args[0].ndim - 2))
        mean, variance = (self._leaves[id(buffer)].view(shape) for buffer in args[1:])
        values = (values - mean) * (variance + kwargs["eps"]).rsqrt()
        if kwargs["weight"] is not None:
            values = values * kwargs["weight"].view(shape)
        return values if kwargs["bias"] is None else values + kwargs["bias"].view(shape)
