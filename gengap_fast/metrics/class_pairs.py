"""Means over the pairs of different examples of one data set, for each pair of classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal
from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.groups import Groups, read_groups
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.cells import Place
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.engine.tiling import reduce_tiles
from gengap_fast.gradients.losses.per_example import Loss, ignored_label
from gengap_fast.storage.records import Tensors

# From a tile of products to what is summed.
Measure = Callable[[Place, Tensor], Tensor]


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


def pair_means(context: CallContext, totals: Tensor, classes: Groups) -> Tensor:
    """The mean for each pair of classes. NaN for a class of one example with itself."""
    pairs = classes.sizes.outer(classes.sizes) - classes.sizes.diag()
    return (totals / pairs).masked_fill(pairs == 0, torch.nan).to(context.device, context.dtype)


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
