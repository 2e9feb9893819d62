"""How much memory a forward pass holds, from the tensors that it makes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def saving_hooks() -> Any:
    """The active pack hook for autograd's saved tensors, as in a checkpoint, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


class Footprint:
    """Counts the bytes that a forward pass holds at once.

    Activation checkpoints drop their tensors and recompute them, so only the largest one counts.
    """

    def __init__(self, reserve: Callable[[int], None]) -> None:
        """`reserve` is told the bytes that the pass has made or is about to make."""
        self._reserve = reserve
        self._lasting = self._largest = self._inside = self._last = 0
        self._checkpoint: Any = None

    @property
    def total(self) -> int:
        return self._lasting + self._largest

    def expect(self, size: int) -> None:
        self._reserve(self.total + size)

    def add(self, size: int) -> None:
        hooks = saving_hooks()
        if not getattr(hooks, "__qualname__", "").startswith("_checkpoint_hook"):
            self._lasting += size
        else:
            if hooks is not self._checkpoint:
                # The previous checkpoint's output stays in memory.
                self._lasting += self._last
                self._checkpoint, self._inside = hooks, 0
            self._inside, self._last = self._inside + size, size
            self._largest = max(self._largest, self._inside)
        self._reserve(self.total)

    def keep(self, *tensors: Tensor | None) -> None:
        """Counts a layer's captured input and output gradient, which outlast a checkpoint."""
        if self._checkpoint is not None and saving_hooks() is self._checkpoint:
            self._lasting += sum(tensor.nbytes for tensor in tensors if tensor is not None) // 2
