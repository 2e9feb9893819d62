"""Twin runs: how far training moves when one example is replaced."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.bounds.result import Bound, checked_batch_size, checked_delta, product
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import TRAINING
from gengap_fast.common.messages import Refusal, require_integer, require_number
from gengap_fast.common.progress import Advance, progress_bar
from gengap_fast.common.results import Result, printable, table
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.experiments.coupling import coupled_epochs, first_step_with, nudged
from gengap_fast.experiments.twin_bounds import (
    PairEnd,
    chain_or_reason,
    evaluated,
    radius_of,
    twin_bounds,
)
from gengap_fast.experiments.twin_readings import StepWatch, euclidean_distance, layer_distances
from gengap_fast.gradients.losses.binary import is_cross_entropy, with_integer_labels
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.trainer.determinism import deterministically
from gengap_fast.trainer.recipe import (
    Globs,
    MakeOptimizer,
    MakeScheduler,
    Recipe,
    set_modes,
    starting_point,
)
from gengap_fast.trainer.run import Run
from gengap_fast.trainer.scoring import require_usable, score
from gengap_fast.trainer.steps import Sampler, reading, with_replacement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["TwinRuns", "twin_runs"]


@dataclass(frozen=True, eq=False, repr=False)
class TwinRuns(Result):
    """How far training moves when one example is replaced, from `twin_runs`.

    The curves are float64 `[pairs, epochs]` on the CPU. Losses in the bounds are in bits.

    Attributes:
        distance: d(f, g) between the twins.
        euclidean: Their Euclidean distance, over all parameters.
        zeta: The mean ζ of each epoch, with τ = 1. This and the next two are of the run on `train`
            as it is.
        held_out_loss: The mean loss on `held_out`.
        held_out_error: The error there, or None if the targets are no class labels.
        control_distance: d(f, g) to the control run, or None with no `control`.
        swaps: `[pairs, 2]`: the row of `train`, and the row of `held_out` that replaced it.
        first_draw: `[pairs]`: the first step that drew that row, or −1.
        reason: Why the fields below are None, as they are unless the model is a homogeneous
            classifier.
        epsilon: The stability: L·R·α^l times the mean of the last d(f, g).
        direct: The mean change of the normalized loss on the example that was swapped in.
        bound: The bound on test error that follows from `epsilon`.
        euclidean_bound: The same kind of bound, from the Euclidean distance and the plain loss.
        alphas: Values of α, from a quarter of the one given to 64 times it.
        bound_by_alpha: The value of `bound` at each of them.
    """

    distance: Tensor
    euclidean: Tensor
    zeta: Tensor
    held_out_loss: Tensor
    held_out_error: Tensor | None
    control_distance: Tensor | None
    swaps: Tensor
    first_draw: Tensor
    reason: str | None
    epsilon: Tensor | None = None
    direct: Tensor | None = None
    bound: Bound | None = None
    euclidean_bound: Bound | None = None
    alphas: Tensor | None = None
    bound_by_alpha: Tensor | None = None

    def __repr__(self) -> str:
        names = "distance", "control_distance", "euclidean", "zeta", "held_out_error"
        curves = ((name, getattr(self, name)) for name in names)
        rows = [[name, f"{v[:, -1].mean():.4g}"] for name, v in curves if v is not None]
        rows += [] if self.direct is None else [["direct", f"{self.direct:.4g}"]]
        if unused := int((self.first_draw < 0).sum()):
            rows.append(["pairs that never drew the example", str(unused)])
        pairs, epochs = self.distance.shape
        bounds = (
            f"{self.bound}\n{self.euclidean_bound}"
            if self.bound
            else printable(f"No bound. {self.reason}")
        )
        return f"TwinRuns: means of {pairs} after epoch {epochs}\n{table(rows)}\n{bounds}"

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the distances by epoch: each pair faintly, and their mean.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.experiment_plots import plot_twin_runs

        return plot_twin_runs(self.distance, self.euclidean, self.control_distance, ax)


@documented(TRAINING)
def twin_runs(
    model: nn.Module,
    train: Data,
    held_out: Data,
    *,
    optimizer: MakeOptimizer,
    epochs: int,
    batch_size: int,
    scheduler: MakeScheduler | None = None,
    scheduler_step: Literal["batch", "epoch"] | None = None,
    clip: float | None = None,
    stay_in_eval: Globs | None = None,
    pairs: int = 1,
    alpha: float = 1.0,
    delta: float = 0.05,
    seed: int = 0,
    swaps: Sequence[tuple[int, int]] | Tensor | None = None,
    control: float | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    progress: bool | None = None,
) -> TwinRuns:
    """Measures how stable training is, by training twice with one example replaced.

    The twins have the same batches, drawn with replacement, and the same dropout masks. So the
    distance d(f, g) between them comes from that one example.

    Args:
        held_out: Examples that are not in `train`. Replacements come from here, and it gives the
            held-out loss.
        pairs: How many pairs to train, each with another random example replaced.
        alpha: α, the norm to which each layer's weight is scaled in the bound.
        swaps: For each pair, `(row of train, row of held_out)`, in place of random ones.
        control: Adds a third run, in which this amount is added to the example's inputs instead. If
            that moves training as far, the distance shows chaos, and not that example.

    Returns:
        A `TwinRuns`, with curves of shape `[pairs, epochs]`.

    Example:
        >>> data = torch.randn(20, 4), torch.arange(20) % 2
        >>> run = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 5}
        >>> twin_runs(nn.Linear(4, 2), data, data, swaps=[(3, 3)], **run).distance
        tensor([[0., 0.]], dtype=torch.float64)
    """
    alpha, delta = require_number("alpha", alpha, above=0), checked_delta(delta)
    control = None if control is None else require_number("control", control, above=0)
    recipe = Recipe(
        model,
        optimizer,
        epochs,
        batch_size,
        scheduler,
        scheduler_step,
        clip,
        stay_in_eval,
        seed,
        loss,
        forward,
    )
    labelled = functools.partial(with_integer_labels, loss=loss)
    with (
        starting_point(recipe) as start,
        reading(train, held_out, "held_out", collate_fn) as (rows, spare),
    ):
        _require_alike(rows, spare)
        checked_batch_size(batch_size, require_integer("The size of train", len(rows), 2))
        chosen = _chosen_swaps(swaps, require_integer("pairs", pairs, 1), rows, spare, seed)
        set_modes(recipe, start, rows)
        for data in (rows, spare):
            require_usable(Run(recipe, start), data)
        # From epoch 1, as the swaps have taken the draws of 0.
        samplers = [
            Sampler(rows, batch_size, (seed, k), with_replacement, 1) for k in range(len(chosen))
        ]
        sample = labelled(rows.first(2))
        chain, reason = chain_or_reason(start, forward, Examples.of(sample))
        curves: dict[str, list[Any]] = defaultdict(list)
        ends: list[PairEnd] = []

        def run_pairs(advance: Advance) -> None:
            curves.clear()
            ends.clear()
            for (row, other), sampler in zip(chosen, samplers, strict=True):
                run, variants = Run(recipe, start), [spare.select([other])]
                if control:
                    nudge = functools.partial(nudged, amount=control, dtype=run.runner.model_dtype)
                    variants.append(rows.select([row]).changed(nudge))
                watch = StepWatch(run, chain is not None)
                for forks in coupled_epochs(run, sampler, row, variants, watch):
                    curves["distances"].append(layer_distances(run, forks, chain and sample))
                    curves["euclidean"].append(euclidean_distance(run, forks[0]))
                    curves["zeta"].append(watch.end_epoch())
                    curves["scores"].append(score(run, spare))
                    advance(1)
                if chain:
                    swapped = Examples.of(labelled(variants[0].first(1)))
                    first = evaluated(run.model, forward, [swapped, rows.changed(labelled)])
                    second = evaluated(forks[0].model, forward, [swapped])
                    last = curves["distances"][-1][0], curves["euclidean"][-1]
                    largest = watch.largest_loss, watch.largest_gradient
                    ends.append(PairEnd(first, second, *last, *largest))

        with progress_bar("Twin runs", len(chosen) * epochs, progress) as advance:
            deterministically(lambda: run_pairs(advance))

    def by_pair(values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.float64)).view(len(chosen), epochs)

    distances = np.array(curves["distances"])
    if chain and any(link.degree > 1 for link in chain.links):
        distances = product((distances, 1), (chain.tau(alpha, radius_of(ends)), 1))
    losses, errors = zip(*curves["scores"], strict=True)
    has_other_loss = not is_cross_entropy(loss)
    firsts = [first_step_with(s, row, epochs) for s, (row, _) in zip(samplers, chosen, strict=True)]
    return TwinRuns(
        distance=by_pair(distances[:, 0].sum(1)),
        euclidean=by_pair(curves["euclidean"]),
        zeta=by_pair(curves["zeta"]),
        held_out_loss=by_pair(losses),
        held_out_error=None if None in errors else by_pair(errors),
        control_distance=by_pair(distances[:, 1].sum(1)) if control else None,
        swaps=torch.tensor(chosen),
        first_draw=torch.tensor(firsts),
        reason=reason,
        **(twin_bounds(ends, chain, alpha, delta, has_other_loss) if chain else {}),
    )


def _require_alike(train: Examples, held_out: Examples) -> None:
    if (
        train.has_one_shape
        and held_out.has_one_shape
        and train.first(1).layout() != held_out.first(1).layout()
    ):
        raise Refusal(
            "An example of held_out takes the place of one of train, so the two need the same "
            "parts, shapes, dtypes and device."
        )


def _chosen_swaps(
    swaps: Any, pairs: int, train: Examples, held_out: Examples, seed: int
) -> list[tuple[int, int]]:
    sizes = len(train), len(held_out)
    if swaps is None:
        swaps = [np.random.default_rng([seed, pair]).integers(sizes) for pair in range(pairs)]
    rows = np.asarray(swaps.cpu() if isinstance(swaps, Tensor) else swaps)
    is_table = rows.dtype.kind in "iu" and rows.shape[1:] == (2,) and len(rows)
    if not is_table or not ((rows >= 0) & (rows < sizes)).all():
        raise Refusal(
            f"swaps must list pairs of a row of train (0 to {sizes[0] - 1}) and a row of held_out "
            f"(0 to {sizes[1] - 1})."
        )
    if pairs not in (1, len(rows)):
        raise Refusal(f"pairs is {pairs}, and swaps lists {len(rows)}. Leave pairs out.")
    return [(row, other) for row, other in rows.tolist()]
