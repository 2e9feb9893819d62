"""How much of the examples' gradients they share, and how much is noise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.messages import Refusal
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.algebra.contractions import add_moments
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["GradientNoise", "gradient_noise"]


@dataclass(frozen=True, eq=False, repr=False)
class GradientNoise(Result):
    """The signal and noise in the examples' loss gradients g, from `gradient_noise`.

    All tensors are float64.

    Attributes:
        signal: The mean of g_i·g_j over i ≠ j, which estimates the true gradient's squared norm.
            On few examples it may be negative.
        noise: The mean of ‖g_i‖² less `signal`, which estimates the gradients' total variance.
        scale: `noise / signal`, the batch size at which a batch's gradient is as much noise as
            signal. It is infinite where the signal is not positive.
        coherence: `signal / (signal + noise)`: 1 if all gradients are equal, and near 0 if they
            are unrelated.
        names: The parameters.
        layer_signal: Each parameter's part of `signal`.
        layer_noise: Each parameter's part of `noise`.
    """

    signal: Tensor
    noise: Tensor
    scale: Tensor
    coherence: Tensor
    names: list[str]
    layer_signal: Tensor
    layer_noise: Tensor

    def __repr__(self) -> str:
        numbers = ("signal", "noise", "scale", "coherence")
        return f"GradientNoise({', '.join(f'{k}={getattr(self, k):.4g}' for k in numbers)})"

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each parameter's signal and noise. A signal that is not positive has no bar.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.plots import plot_by_layer

        values = {"signal": self.layer_signal.clamp_min(0), "noise": self.layer_noise}
        ax = plot_by_layer(self.names, values, "squared norm", "Gradient noise by layer", ax)
        if self.noise > 0:
            ax.set_xscale("log")
        return ax


@documented()
def gradient_noise(
    model: nn.Module,
    data: Data,
    *,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> GradientNoise:
    """Measures how far the examples' loss gradients agree, in one pass and with no pairs.

    Returns:
        A `GradientNoise`, whose `.scale` is the gradient noise scale.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> data = torch.ones(2, 1), torch.tensor([[0.5], [1.5]])  # the gradients are -1 and -3
        >>> gradient_noise(model, data, loss=nn.MSELoss())
        GradientNoise(signal=3, noise=2, scale=0.6667, coherence=0.6)
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> GradientNoise:
        examples, names = context.read(data, "data"), list(context.parameters)
        if (count := len(examples)) < 2:
            raise Refusal("data has one example, and the signal is a mean over pairs of them.")
        placement = context.placement
        # Each parameter's sum of gradients, and after it the sum of their squared norms.
        totals = {
            name: torch.zeros(p.numel() + 1, dtype=torch.float64, device=placement.device_of(name))
            for name, p in context.parameters.items()
            if placement.holds(name)
        }
        by_name = [{name: x[part] for name, x in totals.items()} for part in (slice(-1), -1)]

        def take(parts: dict[str, Gradients]) -> None:
            for gradients in parts.values():
                add_moments(by_name[0], by_name[1], gradients, context.scratch_bytes)

        live = live_gradients(context, examples, Scalar("loss", loss), lambda gradients: gradients)
        with placement.collecting(take) as send:
            for _, (gradients,) in live.each("Gradient noise"):
                send(gradients.by_name(gradients.names()))
        table = torch.zeros(len(names), 2, dtype=torch.float64, device=context.device)
        for row, total in zip(table, map(totals.get, names), strict=True):
            if total is not None:
                placement.peers.sum_(total)
                row.copy_(torch.stack([total[:-1].dot(total[:-1]), total[-1]]))
        summed, squares = placement.completed(table).T
        if not squares.isfinite().all():
            raise Refusal(
                f"The squared gradients are not finite in {context.dtype}. Check the scale of the "
                "data, or use model.double()."
            )
        signals = (summed - squares) / (count * (count - 1))
        # Only rounding can make a variance negative.
        noises = (squares / count - signals).clamp_min(0)
        signal, noise = signals.sum(), noises.sum()
        scale = (noise / signal).where(signal > 0, torch.inf)
        return GradientNoise(
            signal, noise, scale, signal / (signal + noise), names, signals, noises
        )

    return run_call(model, options, work)
