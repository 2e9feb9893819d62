"""Swaps other tensors into a model for a while."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, nn


class Places:
    """Finds where a model holds some parameters and buffers, to swap others in for a while."""

    def __init__(self, model: nn.Module, tensors: Sequence[Tensor]) -> None:
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        holders = (held for m in model.modules() for held in (m._parameters, m._buffers))
        self._places = [
            (holder, name, numbers[id(tensor)])
            for holder in holders
            for name, tensor in holder.items()
            if id(tensor) in numbers
        ]
        self.tensors = list(tensors)

    @contextlib.contextmanager
    def holding(self, others: Sequence[Tensor]) -> Iterator[None]:
        self._put(others)
        try:
            yield
        finally:
            self._put(self.tensors)

    def _put(self, tensors: Sequence[Tensor]) -> None:
        for holder, name, number in self._places:
            holder[name] = tensors[number]  # type: ignore[assignment]
