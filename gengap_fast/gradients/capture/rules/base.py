"""The base class and the types of the fast rules, which give a layer's per-example gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gengap_fast.gradients.algebra.stacks import StackRows
from gengap_fast.gradients.algebra.terms import FactoredGradient, Lookup

# Whether an argument is a parameter, or is made from parameters and constants alone.
IsWeight = Callable[[Any], bool]
# One argument's gradient for each example. A tensor is `[n, elements]`.
Term = FactoredGradient | Lookup | StackRows | Tensor
Sizes = int | Sequence[int]


@dataclass
class LayerCall(ABC):
    """One call of a layer function, which maps each row of its input to a row of its output.

    A rule takes an `IsWeight` and then the layer function's arguments. It returns a LayerCall, or
    None for a call that it does not cover, whose parameters then take the fallback.
    """

    input: Tensor | None  # None if the gradients do not depend on it
    weight: Tensor | None
    bias: Tensor | None

    @property
    def row_shape(self) -> Sequence[int]:
        """The sizes of the axes that count rows."""
        assert self.input is not None
        return self.input.shape[:1]

    @property
    def output_size(self) -> int:
        """The output's element count if it may be far larger than the input, and else 0."""
        return 0

    def by_row(self, tensor: Tensor) -> Tensor:
        """Reshapes the input or the output's gradient to `[rows, *one row]`."""
        return tensor.reshape(-1, *tensor.shape[len(self.row_shape) :])

    def input_rows(self) -> Tensor | None:
        return None if self.input is None else self.by_row(self.input.detach())

    @abstractmethod
    def terms(
        self, inputs: Any, gradients: Tensor
    ) -> FactoredGradient | tuple[Term | None, Tensor | None]:
        """The weight's and the bias's gradients. A lone FactoredGradient stands for both.

        The input and the output's gradient come as `[n, rows of an example, *one row]`.
        """


def by_axis(sizes: Sizes, axes: int) -> list[int]:
    values = list(map(int, sizes)) if hasattr(sizes, "__iter__") else [int(sizes)]
    return values * axes if len(values) == 1 else values
