"""The gradient of a stack of matrices, such as experts, whose members each get their own rows."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gengap_fast.gradients.algebra.terms import FactoredGradient


class StackRows(NamedTuple):
    """The rows that have a gradient. A cell is one example's member, and has a slot for each."""

    inputs: Tensor  # [rows, p]
    gradients: Tensor  # [rows, q]
    cells: Tensor
    slots: Tensor
    shape: tuple[int, int, int]  # examples, members, and the most slots
    transposed: bool = True  # whether a member is stored as p × q

    @classmethod
    def of(cls, inputs: Tensor, gradients: Tensor, members: Tensor, count: int) -> Self:
        """From `[n, rows, features]` and each row's member. One past the last stands for none."""
        examples, rows = ((gradients.abs().amax(2) != 0) & (members < count)).nonzero().unbind(1)
        cells, order = (examples * count + members[examples, rows]).sort(stable=True)
        slots = torch.arange(len(cells), device=cells.device) - torch.searchsorted(cells, cells)
        at, most = (examples[order], rows[order]), int(slots.max()) + 1 if len(slots) else 1
        return cls(inputs[at], gradients[at], cells, slots, (len(inputs), count, most))

    @property
    def factored_bytes(self) -> int:
        return math.prod(self.shape) * self._features * self.inputs.itemsize

    @property
    def is_smaller_formed(self) -> bool:
        """Whether the gradient is smaller formed than as factors that are mostly padding."""
        return math.prod(self.shape) > 2 * len(self.cells) and self.shape[2] > self._even

    def factored(self, first: int = 0, most: int | None = None) -> FactoredGradient:
        """The term of `most` slots from `first` on, or of all. Zeros fill the empty ones."""
        count, members, width = self.shape
        width, rows = min(most or width, width - first), slice(None)
        if width < self.shape[2]:
            rows = ((self.slots >= first) & (self.slots < first + width)).nonzero()[:, 0]  # type: ignore[assignment]
        places = self.cells[rows] * width + self.slots[rows] - first
        inputs, gradients = (
            side.new_zeros(count * members * width, side.shape[1])
            .index_copy_(0, places, side[rows])
            .view(count, members, width, -1)
            .mT
            for side in (self.inputs, self.gradients)
        )
        return FactoredGradient(inputs, gradients, transposed=self.transposed)

    def formed(self) -> Tensor:
        """`[n, elements]`, from runs of slots that are no larger than that."""
        step = max(1, self._even)
        total = self.factored(0, step).formed()
        for first in range(step, self.shape[2], step):
            total += self.factored(first, step).formed()
        return total

    @property
    def _features(self) -> int:
        return self.inputs.shape[1] + self.gradients.shape[1]

    @property
    def _even(self) -> int:
        """How many rows take the memory of a member's formed gradient."""
        return self.inputs.shape[1] * self.gradients.shape[1] // self._features
