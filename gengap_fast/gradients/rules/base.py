"""What a rule is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from gengap_fast.gradients.terms import Outer


@dataclass
class LayerCall(ABC):
    """One call of a layer function, which maps each row of its input to a row of its output.

    A rule is a function with the layer function's signature. It returns a LayerCall, or None for
    a call that it does not cover, whose parameters then take the fallback.
    """

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None

    @property
    def row_axes(self) -> int:
        """How many leading axes of the input and the output count rows."""
        return 1

    @abstractmethod
    def terms(self, inputs: Tensor, gradients: Tensor) -> Outer | tuple[Tensor, Tensor]:
        """The examples' gradients: factored, or the weight's and the bias's as `[n, elements]`.

        The input and the output's gradient come as `[n, rows of an example, *one row]`.
        """
