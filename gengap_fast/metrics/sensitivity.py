"""Class sensitivity: how much training examples of one class sway test examples of another."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import INFLUENCE
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import listed, require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.curvature.driver.request import Request, run_request
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.curvature.held_out import sizes_note
from gengap_fast.curvature.kinds import AUTO
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.groups import Groups, class_table, read_groups
from gengap_fast.data.labels import Labels, Names, require_one_spelling
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.class_pairs import with_a_class
from gengap_fast.metrics.class_sums import ClassSums

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["ClassSensitivity", "class_sensitivity"]


@dataclass(frozen=True, eq=False, repr=False)
class ClassSensitivity(Result):
    """How strongly each class sways each other, from `class_sensitivity`.

    s(i, z) is the influence score of training example i on test example z.

    Attributes:
        matrix: `[train classes, test classes]`: the mean of abs(s).
        signed: The mean of s, in the same shape.
        stderr: The standard error of `matrix` under `per_class`, and else zeros.
        train_classes: The classes of the rows, ascending.
        test_classes: The classes of the columns, ascending.
        sup_beta: The largest abs(s), which uniform stability goes by.
        sup_mean_beta: The largest, over i, of the mean of abs(s) over z, which locally elastic
            stability goes by.
        ratio: `sup_beta / sup_mean_beta`. It is high if each example sways only a few others.
        n_train: n, the size of the training set.
        suprema_are_underestimates: Whether `per_class` or `n_train` says that examples were left
            out. Then `sup_beta` is at most that of all the data, and `sup_mean_beta` an estimate.
        diagonal: The parameters whose curvature has a diagonal factor.
        kind: That of the curvature.
        rank: Its rank, which for a kernel is the number of landmarks, or None if it is whole.
        calibration: What has set the size of the scores: `"held out"`, `"training loss"` or None.
        damping: λ, if it was given or calibrated, and else None.
    """

    matrix: Tensor
    signed: Tensor
    stderr: Tensor
    train_classes: Names
    test_classes: Names
    sup_beta: Tensor
    sup_mean_beta: Tensor
    ratio: Tensor
    n_train: int
    suprema_are_underestimates: bool
    diagonal: tuple[str, ...]
    kind: str
    rank: int | None
    calibration: str | None
    damping: float | None

    def __repr__(self) -> str:
        lines = [
            f"ClassSensitivity: mean |influence|, n_train={self.n_train}",
            class_table(self.matrix, self.train_classes, self.test_classes, "train\\test", ".2e"),
        ]
        note = " (underestimates, from a sample)" if self.suprema_are_underestimates else ""
        lines.append(
            f"sup_beta={self.sup_beta:.3g}, sup_mean_beta={self.sup_mean_beta:.3g}{note}, "
            f"ratio={self.ratio:.3g}"
        )
        if self.diagonal:
            lines.append(f"diagonal curvature for {listed(self.diagonal, 3)}")
        damping = "" if self.damping is None else f", damping={self.damping:.3g}"
        sizes = sizes_note(self.kind, self.calibration, self.rank)
        lines.append(f"curvature={self.kind!r}{damping}, {sizes}")
        return "\n".join(lines)

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws `matrix` as a heat map, with the test classes on the vertical axis.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.plots import plot_class_sensitivity

        return plot_class_sensitivity(self.matrix, self.train_classes, self.test_classes, ax)


@documented(INFLUENCE)
def class_sensitivity(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    curvature: str | Curvature = "auto",
    damping: float | None = None,
    train_groups: Labels | None = None,
    test_groups: Labels | None = None,
    per_class: int | None = None,
    seed: int = 0,
    of: Of | None = "loss",
    n_train: int | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
    resume_dir: Folder | None = None,
) -> ClassSensitivity:
    """Shows which classes interfere: how strongly each one's training examples sway each other.

    A cell is the mean of abs(s(i, z)) over one class's training examples i and another's test
    examples z, where s(i, z) is the change in z's loss when i is left out. The scores are never
    all held. Their size is calibrated on `test`, which should not have been trained on, and the
    result says how far it can be trusted.

    Args:
        curvature: `"auto"` takes `"kernel"` where that applies and is affordable, and else
            `"ekfac"`, scaled to a rough size. Or name a kind or pass a `Curvature`, as in
            `influence_scores`. Of the named kinds, only `"kernel"` is calibrated.
        train_groups: One integer or text label for each training example, to use in place of its
            class. Regression and language models need them.
        test_groups: The same for the test examples.
        per_class: Scores only this many random examples of each class on each side, which is far
            faster.
        seed: Sets that sample, and the fit.

    Returns:
        A `ClassSensitivity`, whose `.matrix` is `[train classes, test classes]`.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> data = torch.eye(2), torch.tensor([0, 1])  # two classes that share no feature
        >>> class_sensitivity(model, data, data, curvature="identity").matrix
        tensor([[0.1250, 0.0000],
                [0.0000, 0.1250]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    is_auto = isinstance(curvature, str) and curvature == AUTO

    def work(request: Request) -> ClassSensitivity:
        sides = request.context.read(train, "train"), request.context.read(test, "test")
        groups, asked = (train_groups, test_groups), Asked(of, n_train=n_train)
        return sensitivity_of(request, sides, sides, groups, per_class, asked)

    named = "ekfac" if is_auto else curvature
    return run_request(work, model, options, named, damping, loss, resume_dir, seed, is_auto)


def sensitivity_of(
    request: Request,
    sides: tuple[Examples, Examples],
    parts: tuple[Examples, Examples],
    groups: tuple[Labels | None, Labels | None] = (None, None),
    per_class: int | None = None,
    asked: Asked = Asked(),  # noqa: B008
) -> ClassSensitivity:
    """Fits and calibrates on `sides`, which are train and test, and scores `parts` of them."""
    context, (train_groups, test_groups) = request.context, groups
    # A standard error needs two examples of each class.
    most = None if per_class is None else require_integer("per_class", per_class, 2)
    all_rows = with_a_class(context, parts[0], train_groups, request.loss)
    all_columns = with_a_class(context, parts[1], test_groups, request.loss)
    train_classes = read_groups(all_rows, train_groups, "train", "train_groups")
    test_classes = read_groups(all_columns, test_groups, "test", "test_groups")
    names = {"train_groups": train_classes.names, "test_groups": test_classes.names}
    require_one_spelling(names)
    shape = len(train_classes.names), len(test_classes.names)
    cpu = torch.device("cpu")
    require_room(f"The {list(shape)} result", 48 * math.prod(shape), cpu, "Use fewer groups.")

    generator = np.random.default_rng(request.seed)
    rows, row_classes = _sample(all_rows, train_classes, most, generator)
    columns, column_classes = _sample(all_columns, test_classes, most, generator)
    sampled = len(rows) < len(all_rows) or len(columns) < len(all_columns)
    sums = ClassSums(row_classes, column_classes, with_spread=sampled)
    scorer = request.scorer(
        "class_sensitivity",
        *sides,
        asked,
        scored=(len(rows), len(columns)),
        seed=request.seed,
        per_class=most,
        train_groups=train_classes.fingerprint(),
        test_groups=test_classes.fingerprint(),
    )
    scorer.reduce_pairs("Class sensitivity", rows, columns, sums)

    is_part = len(parts[0]) < scorer.n_train or len(parts[1]) < len(sides[1])

    def scaled(values: Tensor) -> Tensor:
        return (values / scorer.divisor).to(context.device, context.dtype)

    largest_mean = sums.row_means(test_classes.sizes).max()
    # If all scores are zero, the largest equals the largest mean, so the ratio is 1.
    ratio = (sums.largest / largest_mean).nan_to_num(nan=1.0)
    return ClassSensitivity(
        matrix=scaled(sums.absolute_means),
        signed=scaled(sums.signed_means),
        stderr=scaled(sums.standard_errors(train_classes.sizes, test_classes.sizes)),
        train_classes=train_classes.names_on(context.device),
        test_classes=test_classes.names_on(context.device),
        sup_beta=scaled(sums.largest),
        sup_mean_beta=scaled(largest_mean),
        ratio=ratio.to(context.device, context.dtype),
        n_train=scorer.n_train,
        suprema_are_underestimates=sampled or is_part,
        diagonal=scorer.diagonal,
        kind=scorer.kind,
        rank=scorer.rank,
        calibration=scorer.calibration,
        damping=scorer.damping,
    )


def _sample(
    examples: Examples, groups: Groups, per_class: int | None, generator: np.random.Generator
) -> tuple[Examples, Groups]:
    if per_class is None:
        return examples, groups
    kept = groups.sample(per_class, generator)
    return examples.select(kept), replace(groups, members=groups.members[kept])
