"""Linear maps over any number of leading axes: `F.linear`, and products with a bare matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from gengap_fast.gradients.algebra.terms import FactoredGradient
from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall


@dataclass
class LinearCall(LayerCall):
    input: Tensor
    transposed: bool = False  # whether the weight is [inputs, outputs]
    by_column: bool = False  # whether it is applied to the input's columns, from the left

    @property
    def row_shape(self) -> Sequence[int]:
        return (self.input.mT if self.by_column else self.input).shape[:-1]

    @property
    def output_size(self) -> int:
        assert self.weight is not None
        width = self.weight.shape[self.transposed] if self.weight.ndim == 2 else 1
        return math.prod(self.row_shape) * width

    def by_row(self, tensor: Tensor) -> Tensor:
        # A vector as the weight leaves the output no axis of features.
        rows = self.input.numel() // self.input.shape[-2 if self.by_column else -1]
        return (tensor.mT if self.by_column else tensor).reshape(rows, -1)

    def terms(self, inputs: Tensor, gradients: Tensor) -> FactoredGradient:
        return FactoredGradient(
            inputs.mT[:, None], gradients.mT[:, None], transposed=self.transposed
        )


def linear_of_zeros(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for an all-zero input, without the product. It is recorded as a linear call."""
    if has_torch_function((input,)):
        found: Tensor = handle_torch_function(linear_of_zeros, (input,), input, weight, bias)
        return found
    # The weight stays in the graph, where the check of coverage looks for it.
    return (0 * weight[:, 0] + (0 if bias is None else bias)).expand(*input.shape[:-1], -1)


def linear(
    is_weight: IsWeight, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> LayerCall | None:
    if bias is not None and bias.shape != weight.shape[:-1]:
        return None
    return LinearCall(input, weight, bias)


def matmul(is_weight: IsWeight, input: Tensor, other: Tensor) -> LayerCall | None:
    if is_weight(other) and other.ndim in (1, 2):
        return LinearCall(input, other, None, transposed=other.ndim == 2)
    if is_weight(input) and input.ndim == 2:
        return LinearCall(other, input, None, by_column=other.ndim > 1)
    return None


def addmm(
    is_weight: IsWeight,
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> LayerCall | None:
    """The rule for `torch.addmm`, which the `Conv1D` of transformers calls."""
    if (beta, alpha) != (1, 1):
        return None
    bias = input if input.shape == mat2.shape[1:] else None
    return LinearCall(mat1, mat2, bias, transposed=True)
