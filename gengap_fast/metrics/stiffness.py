"""Stiffness: whether the loss gradients of two examples point the same way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import ELASTICITY
from gengap_fast.common.messages import require_choice
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.data.collating import Collate
from gengap_fast.data.groups import class_table
from gengap_fast.data.labels import Labels, Names
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.pairs import (
    gradient_squares,
    gram_matrix,
    gram_with_norms,
    read_sides,
)
from gengap_fast.gradients.losses.objectives import LossDirection
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.class_pairs import (
    cosines,
    pair_means,
    pair_totals,
    product_totals,
    read_classes,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["ClassStiffness", "class_stiffness", "stiffness"]

_LABEL = "Class stiffness"
_KINDS = ("cosine", "sign")


@dataclass(frozen=True, eq=False, repr=False)
class ClassStiffness(Result):
    """Whether a step on one class helps or harms another, from `class_stiffness`.

    Attributes:
        matrix: `[classes, classes]`: the mean stiffness over pairs of different examples, or NaN
            where there is no such pair.
        classes: The classes that are present, ascending.
    """

    matrix: Tensor
    classes: Names

    def __repr__(self) -> str:
        return "ClassStiffness\n" + class_table(
            self.matrix, self.classes, self.classes, "class", ".3f"
        )

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws `matrix` as a heat map.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.plots import plot_class_means

        return plot_class_means(self.matrix, self.classes, _LABEL, "mean stiffness", ax)


@documented(ELASTICITY)
def stiffness(
    model: nn.Module,
    data: Data,
    other: Data | None = None,
    *,
    kind: str = "cosine",
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> Tensor:
    """Measures whether a step on one example lowers the loss of another, or raises it.

    It is ⟨g_i, g_j⟩ / (‖g_i‖ · ‖g_j‖), the cosine between the loss gradients of data[i] and
    other[j]. A gradient of zero gives 0.

    Returns:
        `[n, m]`, from −1 to 1.

    Example:
        >>> x, y = torch.tensor([[1.0, 0.0], [3.0, 4.0]]), torch.tensor([0, 1])
        >>> stiffness(nn.Linear(2, 1, bias=False), (x, y))
        tensor([[ 1.0000, -0.6000],
                [-0.6000,  1.0000]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> Tensor:
        context.ranks.require_same("kind", require_choice("kind", kind, _KINDS))
        objective = LossDirection(loss)
        sides = read_sides(context, data, other)
        if kind == "sign":
            return gram_matrix(context, objective, sides).sign_()
        gram, rows = gram_with_norms(context, objective, sides)
        columns = (
            rows if sides.is_symmetric else gradient_squares(context, objective, sides.columns)
        )
        # In blocks, so that no float64 copy of the whole result is made.
        for block, squares in zip(gram.split(256), rows.split(256), strict=True):
            block.copy_(cosines(block, squares, columns))
        return gram

    return run_call(model, options, work)


@documented(ELASTICITY)
def class_stiffness(
    model: nn.Module,
    data: Data,
    *,
    kind: str = "cosine",
    groups: Labels | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> ClassStiffness:
    """Shows whether a step on one class helps or harms each other class.

    A cell is the mean `stiffness` over the examples i of one class and j of another, without the
    pairs (i, i). The matrix of pairs is never held.

    Returns:
        A `ClassStiffness`, whose `.matrix` is `[classes, classes]`.

    Example:
        >>> x, y = torch.tensor([[1.0, 0], [0, 1], [1, 0], [1, 0]]), torch.tensor([0, 0, 1, 1])
        >>> class_stiffness(nn.Linear(2, 1, bias=False), (x, y))
        ClassStiffness
        class       0       1
        0       0.000  -0.500
        1      -0.500   1.000
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> ClassStiffness:
        context.ranks.require_same("kind", require_choice("kind", kind, _KINDS))
        objective = LossDirection(loss)
        examples, classes = read_classes(context, data, groups, loss)
        live = live_gradients(context, examples, objective)
        if kind == "cosine":
            totals = product_totals(_LABEL, live, classes, of_cosines=True)
        else:
            totals = pair_totals(_LABEL, live, classes, lambda _, values: values.sign())
        means = pair_means(context, totals, classes)
        return ClassStiffness(means, classes.names_on(context.device))

    return run_call(model, options, work)
