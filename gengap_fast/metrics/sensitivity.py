"""Class sensitivity: how much training examples of one class sway test examples of another."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import listed, require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.curvature.scoring import Asked, Folder, Request, run_request
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.groups import Groups, class_table, read_groups
from gengap_fast.data.labels import Names, require_one_spelling
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.class_sums import ClassSums

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ClassSensitivity(Result):
    """Means and suprema of the influence scores s(i, z) of training example i on test example z."""

    matrix: Tensor  # [train class, test class]: the mean of |s|
    signed: Tensor  # the mean of s
    stderr: Tensor  # of `matrix`, from sampling under `per_class`
    train_classes: Names
    test_classes: Names
    sup_beta: Tensor  # the largest |s|
    sup_mean_beta: Tensor  # the largest, over i, of the mean of |s| over z
    ratio: Tensor  # sup_beta / sup_mean_beta
    n_train: int
    suprema_are_underestimates: bool  # whether `per_class` left examples out
    diagonal: tuple[str, ...]  # the parameters whose curvature has a diagonal factor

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
        return "\n".join(lines)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws `matrix` as a heat map, with the test classes on the vertical axis."""
        from gengap_fast.plotting.plots import plot_class_sensitivity

        return plot_class_sensitivity(self, ax)


def class_sensitivity(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    curvature: str | Curvature = "ekfac",
    damping: float | None = None,
    train_groups: Any = None,
    test_groups: Any = None,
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
    """The mean of |s(i, z)| for each pair of classes, with s(i, z) = g_zᵀ(H + λI)⁻¹g_i / n.

    s estimates the rise in test example z's loss when training example i is removed. H is
    `curvature`: a fitted one, or a kind to fit on `train`. The default, EK-FAC, is an
    approximation. λ is `damping`, by default a tenth of each block's mean eigenvalue. `per_class`
    scores only that many random examples of each class on each side. `of` and `n_train` are as in
    `influence_scores`.

    >>> data = torch.randn(30, 4), torch.arange(30) % 3
    >>> class_sensitivity(nn.Linear(4, 3), data, data).matrix.shape
    torch.Size([3, 3])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(request: Request) -> ClassSensitivity:
        context = request.context
        # A standard error needs two.
        most = None if per_class is None else require_integer("per_class", per_class, 2)
        train_examples, test_examples = context.read(train, "train"), context.read(test, "test")
        train_classes = read_groups(train_examples, train_groups, "train", "train_groups")
        test_classes = read_groups(test_examples, test_groups, "test", "test_groups")
        names = {"train_groups": train_classes.names, "test_groups": test_classes.names}
        require_one_spelling(names)
        shape = len(train_classes.names), len(test_classes.names)
        cpu = torch.device("cpu")
        require_room(f"The {list(shape)} result", 48 * math.prod(shape), cpu, "Use fewer groups.")

        generator = np.random.default_rng(request.seed)
        rows, row_classes = _sample(train_examples, train_classes, most, generator)
        columns, column_classes = _sample(test_examples, test_classes, most, generator)
        sampled = len(rows) < len(train_examples) or len(columns) < len(test_examples)
        sums = ClassSums(row_classes, column_classes, with_spread=sampled)
        scorer = request.scorer(
            "class_sensitivity",
            train_examples,
            test_examples,
            Asked(of, n_train=n_train),
            scores_all_train=len(rows) == len(train_examples),
            seed=request.seed,
            per_class=most,
            train_groups=train_classes.fingerprint(),
            test_groups=test_classes.fingerprint(),
        )
        scorer.reduce_pairs("Class sensitivity", rows, columns, sums)

        def scaled(values: Tensor) -> Tensor:
            return (values / scorer.n_train).to(context.device, context.dtype)

        largest_mean = sums.row_means(test_classes.sizes).max()
        # With no influence at all, every example has the same.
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
            suprema_are_underestimates=sampled,
            diagonal=scorer.diagonal,
        )

    return run_request(work, model, options, curvature, damping, loss, resume_dir, seed)


def _sample(
    examples: Examples, groups: Groups, per_class: int | None, generator: np.random.Generator
) -> tuple[Examples, Groups]:
    if per_class is None:
        return examples, groups
    kept = groups.sample(per_class, generator)
    return examples.select(kept), replace(groups, members=groups.members[kept])
