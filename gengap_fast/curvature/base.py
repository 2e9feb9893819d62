"""The interface behind every kind of curvature."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from gengap_fast.gradients.tiling import Prepare


class Inverse(NamedTuple):
    """(H + λI)⁻¹ as a change of basis and a diagonal: gᵀ(H + λI)⁻¹h = Σ g̃ · weights · h̃."""

    prepare: Prepare  # g → g̃
    weights: Mapping[str, Tensor]  # 1 where there is no entry


class Operator(Protocol):
    @property
    def diagonal(self) -> tuple[str, ...]:
        """The parameters that got a diagonal factor."""

    def inverse(self, damping: float | None) -> Inverse: ...
