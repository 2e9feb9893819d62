"""The largest eigenvalues of the loss's curvature."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.messages import Refusal, require_choice, require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.curvature.exact.second_order import ExactCurvature
from gengap_fast.curvature.exact.spectrum import largest_eigenpairs
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Sharpness", "sharpness"]


@dataclass(frozen=True, eq=False, repr=False)
class Sharpness(Result):
    """How sharply the mean loss curves, from `sharpness`.

    Attributes:
        eigenvalues: The k largest, in descending order, as float64.
        names: The parameters.
        shares: Each parameter's share of the first eigenvector's squared norm. They add up to 1.
    """

    eigenvalues: Tensor
    names: list[str]
    shares: Tensor

    def __repr__(self) -> str:
        values = ", ".join(f"{value:.4g}" for value in self.eigenvalues.tolist())
        top = int(self.shares.argmax())
        return f"Sharpness([{values}], the first {self.shares[top]:.0%} in {self.names[top]!r})"

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each parameter's share of the first eigenvector.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.plots import plot_by_layer

        title = f"The sharpest direction, of eigenvalue {self.eigenvalues[0]:.4g}"
        return plot_by_layer(self.names, {"share": self.shares}, "share", title, ax)


@documented()
def sharpness(
    model: nn.Module,
    data: Data,
    *,
    k: int = 1,
    kind: str = "hessian",
    seed: int = 0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> Sharpness:
    """Finds the directions in which the mean loss curves most, without forming a matrix.

    Each eigenvalue is within a thousandth of its size. The call takes some tens of passes.

    Args:
        k: How many eigenvalues to find. One that is repeated counts as often as it occurs.
        kind: `"hessian"`, or `"ggn"` for the Gauss-Newton matrix, which leaves out the network's
            own second derivatives.
        seed: Sets the vector that the search starts from.

    Returns:
        A `Sharpness`, with the `.eigenvalues`.

    Example:
        >>> data = torch.tensor([[3.0, 0.0], [0.0, 1.0]]), torch.zeros(2, 1)
        >>> sharpness(nn.Linear(2, 1, bias=False), data, k=2, loss=nn.MSELoss())
        Sharpness([9, 1], the first 100% in 'weight')
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> Sharpness:
        require_choice("kind", kind, ("hessian", "ggn"))
        count, start = require_integer("k", k, 1), require_integer("seed", seed, 0)
        context.ranks.require_same("k, kind and seed", (count, kind, start))
        sizes = [parameter.numel() for parameter in context.parameters.values()]
        if count > sum(sizes):
            raise Refusal(f"k is {count}, and there are only {sum(sizes)} parameters.")
        if (dtype := context.runner.model_dtype).itemsize < 4:
            raise Refusal(f"Second derivatives are too coarse in {dtype}. Use model.float().")
        curvature = ExactCurvature.checked(context, context.read(data, "data"), kind, loss)
        values, vectors = largest_eigenpairs(context, curvature, count, start)
        shares = torch.stack([part.square().sum() for part in vectors[0].split(sizes)])
        return Sharpness(
            values.to(context.device), list(context.parameters), shares.to(context.device)
        )

    return run_call(model, options, work)
