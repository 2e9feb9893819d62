"""y = x · Wᵀ + b, on any number of leading axes."""

from torch import Tensor

from gengap_fast.gradients.rules.base import LayerCall
from gengap_fast.gradients.terms import Outer


class LinearCall(LayerCall):
    @property
    def row_axes(self) -> int:
        return self.input.ndim - 1

    def terms(self, inputs: Tensor, gradients: Tensor) -> Outer:
        return Outer(inputs.mT[:, None], gradients.mT[:, None])


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LayerCall | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return LinearCall(input, weight, bias)
