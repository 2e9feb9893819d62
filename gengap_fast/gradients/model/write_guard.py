"""Undoes what a forward pass writes to the model's weights, as a max-norm constraint does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class WriteGuard(TorchFunctionMode):
    """Copies a parameter just before it is first written, so that the others cost no memory."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._unwritten: dict[int, list[Tensor]] = {}
        for parameter in model.parameters():
            if address := _storage_address(parameter):
                self._unwritten.setdefault(address, []).append(parameter.data)
        self._copies: list[tuple[Tensor, Tensor]] = []

    def restore(self) -> None:
        for values, copy in self._copies:
            values.copy_(copy)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if in_place and args else kwargs.get("out", kwargs.get("tensor"))
        if isinstance(target, Tensor):
            for values in self._unwritten.pop(_storage_address(target), ()):
                self._copies.append((values, values.clone()))
        return func(*args, **kwargs)


def _storage_address(tensor: Tensor) -> int:
    """The same for a parameter, its `.data` and their views. 0 if there is no storage."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else 0
