"""The interface behind every kind of curvature."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.live import Prepare
from gengap_fast.gradients.engine.tiling import Solver

_DAMPING_SHARE = 0.1
_LEAST_DAMPING = 1e-12


class Pairs(NamedTuple):
    """The work that an inverse is wanted for."""

    few: int  # examples on the smaller side
    many: int
    sample: Gradients  # of the larger side
    room: float  # bytes, for what a solver makes of the smaller side


class Inverse(NamedTuple):
    """gᵀ(H + λI)⁻¹h = Σ g̃ · weights · solve(h̃), where `prepare` turns g into g̃."""

    prepare: Prepare
    weights: Mapping[str, Tensor]  # 1 where there is no entry
    solver: Solver | None
    # The largest condition number of a block whose damping is below its default, or else 1.
    condition: float
    # The same inverse in its cheapest form for some work, if it has several.
    arranged: Callable[[Pairs], "Inverse"] | None = None


class Operator(Protocol):
    """Each is made from the `Record` that its fit returns, which is also what is stored."""

    def inverse(self, damping: float | None) -> Inverse: ...


def default_damping(mean_eigenvalue: Tensor) -> Tensor:
    return (_DAMPING_SHARE * mean_eigenvalue).clamp_min(_LEAST_DAMPING)


def exact_default_damping(mean_eigenvalue: Tensor) -> float:
    if mean_eigenvalue < -_LEAST_DAMPING:
        raise ValueError(
            f"The curvature's mean eigenvalue is negative ({mean_eigenvalue:.3g}), so it has no "
            'default damping. Pass a number as damping=, or use "ggn" with a convex loss.'
        )
    return float(default_damping(mean_eigenvalue))
