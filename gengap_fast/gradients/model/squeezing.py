"""`squeeze()` on a batch of one drops the axis of examples, which code for batches needs."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SqueezeGuard(TorchFunctionMode):
    """Keeps a first axis of size 1, unless it is squeezed by name."""

    def __init__(self) -> None:
        super().__init__()
        self.was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.squeeze, torch.squeeze) and args and args[0].shape[:1] == (1,):
            tensor, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
            if axis in (None, -tensor.ndim):
                self.was_needed = True
                return tensor.squeeze(tuple(range(1, tensor.ndim)) if axis is None else ())
        return func(*args, **kwargs)
