"""A recorded call, and the arguments of it that stand for parameters."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from gengap_fast.gradients.capture.rules.base import LayerCall


class View(NamedTuple):
    """An operand that is one parameter, reshaped or transposed, or a part of one."""

    name: str
    transposed: bool = False
    rows_around: tuple[int, int] = (0, 0)  # before and after a block of its rows
    member: tuple[int, int] | None = None  # which of how many equal parts, if it is a stack


@dataclass(eq=False)
class Operand:
    """A tensor that is made from parameters and constants alone."""

    edge: Any  # its GradientEdge. A parameter itself needs none.
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    leaves: tuple[str, ...]  # the parameters under it, apart from those of `lookups`
    lookups: tuple["Use", ...] = ()  # of constant indices, such as positions
    view: View | None = None

    @property
    def names(self) -> list[str]:
        return [*self.leaves, *(name for use in self.lookups for name in use.names)]


@dataclass(eq=False)
class Use:
    call: LayerCall
    weight: Operand | None
    bias: Operand | None
    output: GradientEdge
    output_shape: torch.Size
    upstream: list[GradientEdge]  # of its other arguments
    input_version: int | None
    is_step: bool  # whether it is one of a recurrent layer's, which all count as one call
    # Set for a call on constants whose rows are assumed to be per-example, until that is tested.
    guessed_site: Hashable = None
    is_batch_first: bool = False  # as far as following the examples through the pass shows

    @property
    def names(self) -> list[str]:
        """The names of the parameters that this call gives gradients for."""
        return [name for one in (self.weight, self.bias) if one for name in one.names]

    @property
    def rows(self) -> int:
        return math.prod(self.call.row_shape)
