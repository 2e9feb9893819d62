"""The mean of S_ker for each pair of classes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gengap_fast import kernels
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import ELASTICITY
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.curvature.exact.flat import parameter_count
from gengap_fast.data.batches import Batch
from gengap_fast.data.collating import Collate
from gengap_fast.data.groups import Groups, class_table
from gengap_fast.data.labels import Labels, Names
from gengap_fast.data.reading import Data
from gengap_fast.gradients.algebra.contractions import add_sums, own_products
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.class_pairs import pair_means, pair_totals, read_classes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["ClassSimilarity", "class_similarity"]

_LABEL = "Class similarity"
# With fewer examples in a class, its pairs cost less than its summed gradient.
_LARGE_CLASS = 32
# A class's pairs are lost to rounding below this share of its examples' products with themselves.
_CANCELLED = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class ClassSimilarity(Result):
    """How much learning one class changes the predictions for another, from `class_similarity`.

    Attributes:
        matrix: `[classes, classes]`: the mean S_ker over pairs of different examples, or NaN where
            there is no such pair.
        classes: The classes that are present, ascending.
    """

    matrix: Tensor
    classes: Names

    def __repr__(self) -> str:
        return "ClassSimilarity\n" + class_table(
            self.matrix, self.classes, self.classes, "class", ".3g"
        )

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws `matrix` as a heat map.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.plots import plot_class_means

        return plot_class_means(self.matrix, self.classes, _LABEL, "mean S_ker", ax)


@documented(ELASTICITY)
def class_similarity(
    model: nn.Module,
    data: Data,
    *,
    of: Of | None = None,
    groups: Labels | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> ClassSimilarity:
    """Shows whether what is learned from a class stays in that class.

    A cell is the mean `kernelized_similarity`, ⟨∇f(i), ∇f(j)⟩, over the examples i of one class and
    j of another, without the pairs (i, i). The matrix of pairs is never held.

    Returns:
        A `ClassSimilarity`, whose `.matrix` is `[classes, classes]`.

    Example:
        >>> x, y = torch.tensor([[1.0, 0], [2, 0], [0, 1], [1, 3]]), torch.tensor([0, 0, 1, 1])
        >>> class_similarity(nn.Linear(2, 1, bias=False), (x, y)).matrix
        tensor([[2.0000, 0.7500],
                [0.7500, 3.0000]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> ClassSimilarity:
        objective = Scalar(of, loss)
        examples, classes = read_classes(context, data, groups, loss)
        live, count = live_gradients(context, examples, objective), len(classes.names)
        fits = 8 * count * parameter_count(context) <= context.budget // 3
        if fits and len(examples.whole) == len(examples) >= _LARGE_CLASS * count:
            totals = _from_sums(live, classes)
        else:
            totals = pair_totals(_LABEL, live, classes)
        return ClassSimilarity(
            pair_means(context, totals, classes), classes.names_on(context.device)
        )

    return run_call(model, options, work)


def _from_sums(live: LiveGradients, classes: Groups) -> Tensor:
    """`pair_totals` in one pass, as the sum of the products is the product of the class sums."""
    context, count = live.context, len(classes.names)
    sizes = [parameter.numel() for parameter in context.parameters.values()]
    sums = torch.zeros(count, sum(sizes), dtype=torch.float64, device=context.device)
    squares = sums.new_zeros(count)

    def groups(batch: Batch) -> Tensor:
        return classes.members[live.examples.positions_of(batch)]

    batches = context.share(live.examples, live.batch_size, _LABEL)
    in_order = (b.take(groups(b).argsort(stable=True).numpy()) for b in batches)
    for batch, (gradients,) in live.of(in_order):
        own, first = own_products(gradients, {}, context.scratch_bytes).to(squares), 0
        present, counts = groups(batch).unique(return_counts=True)
        for group, size in zip(present.tolist(), counts.tolist(), strict=True):
            part, first = slice(first, first + size), first + size
            by_name = dict(zip(context.parameters, sums[group].split(sizes), strict=True))
            add_sums(by_name, gradients.part(part))
            squares[group] += own[part].sum()
    totals, sums = sums.new_zeros(count, count), context.ranks.sum_(sums)
    kernels.dense_gram(totals, sums, sums)
    totals, squares = totals.cpu(), context.ranks.sum_(squares).cpu()
    del sums
    totals.diagonal().sub_(squares)
    if not totals.to(context.dtype).isfinite().all():
        # The pass over pairs raises an error that names the examples at fault.
        return pair_totals(_LABEL, live, classes)
    is_lost = (totals.diagonal().abs() < _CANCELLED * squares) & (classes.sizes > 1)
    for group in is_lost.nonzero()[:, 0].tolist():
        is_member = classes.members == group
        alone = replace(live, examples=live.examples.select(is_member))
        members = replace(classes, members=classes.members[is_member])
        totals[group, group] = pair_totals(_LABEL, alone, members)[group, group]
    return totals
