"""The mean of S_ker for each pair of classes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import ELASTICITY
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.data.collating import Collate
from gengap_fast.data.groups import class_table
from gengap_fast.data.labels import Labels, Names
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.class_pairs import pair_means, product_totals, read_classes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["ClassSimilarity", "class_similarity"]

_LABEL = "Class similarity"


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
        totals = product_totals(_LABEL, live_gradients(context, examples, objective), classes)
        return ClassSimilarity(
            pair_means(context, totals, classes), classes.names_on(context.device)
        )

    return run_call(model, options, work)
