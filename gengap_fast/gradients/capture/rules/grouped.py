"""`torch._grouped_mm`, in which each expert of a stack takes a run of the rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gengap_fast.gradients.algebra.stacks import StackRows
from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall


@dataclass
class GroupedCall(LayerCall):
    input: Tensor
    weight: Tensor  # [members, inputs, outputs]
    ends: Tensor  # of each member's rows

    @property
    def output_size(self) -> int:
        return len(self.input) * self.weight.shape[2]

    def input_rows(self) -> Tensor:
        """Each row ends in its member's number, which so goes with it to its example."""
        rows = torch.arange(len(self.input), dtype=self.ends.dtype, device=self.ends.device)
        members = torch.searchsorted(self.ends, rows, right=True)[:, None]
        return torch.cat([self.input.detach(), members.float()], 1)

    def terms(self, inputs: Tensor, gradients: Tensor) -> tuple[StackRows, None]:
        return StackRows.of(
            inputs[..., :-1], gradients, inputs[..., -1].long(), len(self.weight)
        ), None


def grouped_mm(
    is_weight: IsWeight,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: Any = None,
) -> LayerCall | None:
    if offs is None or bias is not None or (input.ndim, mat2.ndim) != (2, 3):
        return None
    return GroupedCall(input, mat2, None, offs.clone()) if is_weight(mat2) else None
