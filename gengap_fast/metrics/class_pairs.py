"""Means over the pairs of different examples of one data set, for each pair of classes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.exact.flat import parameter_count
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.groups import Groups, read_groups
from gengap_fast.data.reading import Data
from gengap_fast.gradients.algebra.contractions import add_sums, own_products
from gengap_fast.gradients.engine.cells import Place
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.engine.tiling import reduce_tiles, squared_norms
from gengap_fast.gradients.losses.per_example import Loss, ignored_label
from gengap_fast.storage.records import Tensors

# From a tile of products to what is summed.
Measure = Callable[[Place, Tensor], Tensor]

# With fewer examples in a class, its pairs cost less than its summed gradient.
_LARGE_CLASS = 32
# A class's pairs are lost to rounding below this share of its examples' products with themselves.
_CANCELLED = 0.1


def with_a_class(
    context: CallContext, examples: Examples, groups: Any, loss: Loss | None
) -> Examples:
    """The examples but for those whose label the loss ignores, unless `groups` gives them one."""
    if groups is not None or not is_labels(labels := examples.labels()):
        return examples
    runner, first, ignored = context.runner, examples.first(1), IGNORED_LABEL
    with_labels = loss is None and runner.takes_labels(first)
    if with_labels or loss is not None:
        runner.caches.note(runner.model)
        ignored = ignored_label(loss, runner.predict(first, with_labels))
    if not (counted := labels.flatten().long() != ignored).any():
        raise Refusal(f"The loss ignores every label of {examples.source}, so it has no classes.")
    return examples if counted.all() else examples.select(counted)


def read_classes(
    context: CallContext, data: Data, groups: Any, loss: Loss | None
) -> tuple[Examples, Groups]:
    examples = with_a_class(context, context.read(data, "data"), groups, loss)
    classes = read_groups(examples, groups, "data", "groups")
    context.ranks.require_same("groups", classes.fingerprint())
    count, cpu = len(classes.names), torch.device("cpu")
    require_room(f"The [{count}, {count}] result", 32 * count**2, cpu, "Use fewer groups.")
    return examples, classes


def pair_totals(
    label: str, live: LiveGradients, classes: Groups, measure: Measure = lambda _, values: values
) -> Tensor:
    """The sum of `measure` for each pair of classes, over both orders: float64, on the CPU."""
    reduce_tiles(label, live, live, totals := _ClassTotals(classes, measure))
    return totals.sums + totals.sums.T


def product_totals(
    label: str, live: LiveGradients, classes: Groups, of_cosines: bool = False
) -> Tensor:
    """`pair_totals` of the products or the cosines. Large classes take one pass, and no pairs."""

    def by_pairs(live: LiveGradients, classes: Groups) -> Tensor:
        if not of_cosines:
            return pair_totals(label, live, classes)
        own = squared_norms(live)
        return pair_totals(
            label, live, classes, lambda at, x: cosines(x, own[at.rows], own[at.columns])
        )

    context, examples, count = live.context, live.examples, len(classes.names)
    fits = 8 * count * parameter_count(context) <= context.budget // 3
    if not fits or not len(examples.whole) == len(examples) >= _LARGE_CLASS * count:
        return by_pairs(live, classes)
    totals, squares = _from_sums(label, live, classes, of_cosines)
    if not torch.cat([totals.flatten(), squares]).to(context.dtype).isfinite().all():
        # The pass over pairs raises an error that names the examples at fault.
        return by_pairs(live, classes)
    is_lost = (totals.diagonal().abs() < _CANCELLED * squares) & (classes.sizes > 1)
    for group in is_lost.nonzero()[:, 0].tolist():
        is_member = classes.members == group
        members = replace(classes, members=classes.members[is_member])
        alone = replace(live, examples=examples.select(is_member))
        totals[group, group] = by_pairs(alone, members)[group, group]
    return totals


def cosines(products: Tensor, row_squares: Tensor, column_squares: Tensor) -> Tensor:
    norms = row_squares.double().sqrt().outer(column_squares.double().sqrt())
    return (products / norms).masked_fill_(norms == 0, 0).clamp_(-1, 1)


def pair_means(context: CallContext, totals: Tensor, classes: Groups) -> Tensor:
    """The mean for each pair of classes. NaN for a class of one example with itself."""
    pairs = classes.sizes.outer(classes.sizes) - classes.sizes.diag()
    return (totals / pairs).masked_fill(pairs == 0, torch.nan).to(context.device, context.dtype)


def _from_sums(
    label: str, live: LiveGradients, classes: Groups, of_cosines: bool
) -> tuple[Tensor, Tensor]:
    """The products of the class sums, less those of each example with itself. And the latter."""
    context, count = live.context, len(classes.names)
    sizes = [parameter.numel() for parameter in context.parameters.values()]
    sums = torch.zeros(count, sum(sizes), dtype=torch.float64, device=context.device)
    squares = sums.new_zeros(count)

    def groups(batch: Batch) -> Tensor:
        return classes.members[live.examples.positions_of(batch)]

    batches = context.share(live.examples, live.batch_size, label)
    in_order = (b.take(groups(b).argsort(stable=True).numpy()) for b in batches)
    for batch, (gradients,) in live.of(in_order):
        own, first = own_products(gradients, {}, context.scratch_bytes).to(squares), 0
        if of_cosines:
            scales = own.rsqrt().masked_fill(own == 0, 0)
            gradients, own = gradients.scaled(scales), own * scales.square()
        present, counts = groups(batch).unique_consecutive(return_counts=True)
        for group, size in zip(present.tolist(), counts.tolist(), strict=True):
            part, first = slice(first, first + size), first + size
            by_name = dict(zip(context.parameters, sums[group].split(sizes), strict=True))
            add_sums(by_name, gradients.part(part))
            squares[group] += own[part].sum()
    totals, sums = sums.new_zeros(count, count), context.ranks.sum_(sums)
    kernels.dense_gram(totals, sums, sums)
    squares = context.ranks.sum_(squares).cpu()
    return totals.cpu() - squares.diag(), squares


class _ClassTotals:
    """Sums `measure` by pair of classes, counting each pair of examples once."""

    def __init__(self, classes: Groups, measure: Measure) -> None:
        self._classes, self._measure = classes, measure
        self.sums = torch.zeros((len(classes.names),) * 2, dtype=torch.float64, device="cpu")

    def summarize(self, place: Place, values: Tensor) -> Tensors:
        rows, columns, is_diagonal = place
        values = self._measure(place, values)
        values = (values.triu(1) if is_diagonal else values).cpu()
        return {"sums": self._classes.sums(self._classes.sums(values, columns, 1), rows, 0)}

    def add(self, place: Place, summary: Tensors) -> None:
        rows, columns = map(self._classes.present, place[:2])
        self.sums[rows[:, None], columns] += summary["sums"]
