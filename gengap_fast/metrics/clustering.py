"""Finds subclasses by local elasticity (Algorithm 1 of He and Su, arXiv 1910.06943)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.messages import Refusal, require_choice, require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.data.batches import Batch
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options
from gengap_fast.gradients.engine.pairs import Sides, empty_result, gram_matrix
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.real_steps import Stepper, checked_rate, relative, run_on_float64_copy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Clustering", "elasticity_clustering"]

_SIMILARITIES = ("kernelized", "relative")


@dataclass(frozen=True, eq=False, repr=False)
class Clustering(Result):
    """Subclasses among n examples, from `elasticity_clustering`.

    Attributes:
        labels: `[n]`: each primary example's cluster, numbered in the order of first appearance.
        similarity: `[n, n]`: (S + Sᵀ) / 2.
        order: The order in which SGD took the examples. Numbers from n on are auxiliary ones.
    """

    labels: Tensor
    similarity: Tensor
    order: Tensor

    def __repr__(self) -> str:
        return f"Clustering of {len(self.labels)} examples, sizes {self.labels.bincount().tolist()}"

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws `similarity`, with the examples in the order of their clusters.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.plots import plot_clustering

        return plot_clustering(self.similarity, self.labels, ax)


@documented()
def elasticity_clustering(
    model: nn.Module,
    primary: Data,
    auxiliary: Data,
    *,
    n_clusters: int,
    lr: float,
    similarity: str = "kernelized",
    seed: int = 0,
    restart: bool = False,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> Clustering:
    """Finds subclasses within a class, by how an SGD step on one example moves the others.

    A copy of the model takes one pass of SGD, with the target +1 for `primary` and −1 for
    `auxiliary`. Each step on a primary example fills its row of a similarity matrix S, which
    k-means then clusters.

    Args:
        model: A network with one output. It is not itself trained.
        primary: The n examples to cluster, in any form of data. Their targets are not used.
        auxiliary: Examples of some other class, to train against.
        n_clusters: How many subclasses to find.
        lr: The rate of each step.
        similarity: `"kernelized"` for S_ker, or `"relative"` for S_rel.
        seed: Sets the order of the steps, and k-means.
        restart: Whether every step starts from the model's own weights. Train the model on the two
            sets first, as `auxiliary` then has no effect.
        loss: A function `(output, target) -> loss`. By default, squared error.

    Returns:
        A `Clustering`, whose `.labels` are `[n]`.

    Example:
        >>> primary = torch.tensor([[1.0, 0.1], [0.1, 1.0], [0.9, 0.0], [0.0, 0.9]])
        >>> elasticity_clustering(nn.Linear(2, 1), primary, -primary, n_clusters=2, lr=0.01).labels
        tensor([0, 1, 0, 1])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> tuple[Tensor, Tensor]:
        rate, first = checked_rate(lr), require_integer("seed", seed, 0)
        require_integer("n_clusters", n_clusters, 1)
        require_choice("similarity", similarity, _SIMILARITIES)
        context.ranks.require_same("seed and restart", (first, restart))
        wanted = _labelled(context, context.read(primary, "primary"), 1)
        others = _labelled(
            context, context.read(auxiliary, "auxiliary"), 0 if _is_binary(loss) else -1
        )
        if n_clusters > len(wanted):
            raise Refusal(f"n_clusters is {n_clusters}, and primary has {len(wanted)} examples.")
        order = np.random.default_rng(first).permutation(len(wanted) + len(others))
        changes = _one_pass(
            context, wanted, others, order.tolist(), loss or nn.MSELoss(), rate, restart
        )
        if similarity == "relative":
            changes = relative(changes, changes.diagonal().clone(), wanted)
        return (changes + changes.T) / 2, torch.from_numpy(order).to(context.device)

    (symmetric, order), dtype = run_on_float64_copy(model, options, work)
    points = symmetric if similarity == "relative" else _embedded(symmetric)
    labels = _k_means(points, int(n_clusters), int(seed))
    return Clustering(labels.to(order.device), symmetric.to(dtype), order)


def _is_binary(loss: Loss | None) -> bool:
    functions = F.binary_cross_entropy, F.binary_cross_entropy_with_logits
    return isinstance(loss, nn.BCELoss | nn.BCEWithLogitsLoss) or loss in functions


def _labelled(context: CallContext, examples: Examples, target: float) -> Examples:
    """The examples with `target` in place of any targets that they have."""
    first = examples.first(min(2, context.options.batch_size or 2))
    shape = context.runner.predict(first).output.shape[1:]
    if shape.numel() != 1:
        raise Refusal(
            f"The model has {shape.numel()} outputs, and clustering needs one, for primary against "
            "auxiliary. Pass forward= to reduce them to one."
        )

    def labelled(batch: Batch) -> Batch:
        return replace(
            batch, targets=torch.full((len(batch), *shape), float(target)), label_key=None
        )

    return examples.changed(labelled)


def _one_pass(
    context: CallContext,
    primary: Examples,
    auxiliary: Examples,
    order: list[int],
    loss: Loss,
    rate: float,
    restart: bool,
) -> Tensor:
    """Runs one pass of SGD. Gives S_ker, with a row for each step on a primary example."""
    changes = empty_result(context, Sides(primary, primary))
    stepper = Stepper.checked(context, primary, loss, rate)

    def example(index: int) -> Batch:
        return (
            primary.batch([index])
            if index < len(primary)
            else auxiliary.batch([index - len(primary)])
        )

    measured = [step for step, index in enumerate(order) if index < len(primary)]
    taken = 0
    with context.progress_bar("SGD steps", len(measured)) as advance:
        for step in context.ranks.share(measured):
            # Auxiliary examples, and those that other ranks measure.
            for index in () if restart else order[taken:step]:
                stepper.train(example(index))
            index, taken = order[step], step + 1
            if effect := stepper.step(example(index), index, undo=restart):
                changes[index] = effect.columns
            else:
                sides = Sides(primary.select([index]), primary)
                changes[index] = gram_matrix(context.alone(), stepper.scalar, sides)[0]
            advance(1)
    return context.ranks.sum_(changes)


def _embedded(kernel: Tensor) -> Tensor:
    """Points whose inner products are the kernel's positive part."""
    values, vectors = torch.linalg.eigh(kernel)
    kept = values > 1e-12 * values.abs().max()
    points: Tensor = vectors[:, kept] * values[kept].sqrt() if kept.any() else 0 * kernel
    return points


def _k_means(points: Tensor, count: int, seed: int) -> Tensor:
    from sklearn.cluster import KMeans

    labels = KMeans(count, n_init=10, random_state=seed % 2**32).fit_predict(points.cpu().numpy())
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.tolist()))}
    return torch.tensor([numbers[label] for label in labels.tolist()], device="cpu")
