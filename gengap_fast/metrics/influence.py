"""Influence scores of single examples: all of them, the largest, their means, and their own."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import INFLUENCE
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import require_flag, require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.curvature.driver.request import Request, run_request
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.reductions import TopOfColumns, WholeMatrix
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.neighbours import TopInfluences, checked_count

__all__ = ["influence_scores", "mean_influence", "self_influence", "top_influences"]


@documented(INFLUENCE)
def influence_scores(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    curvature: str | Curvature = "ekfac",
    damping: float | None = None,
    of: Of | None = "loss",
    normalize: bool = False,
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
) -> Tensor:
    """Estimates how each training example sways each test example.

    The score s(i, z) = g_zᵀ(H + λI)⁻¹g_i / n estimates the rise in test example z's loss if
    training example i were left out, so a positive score means that i helps. g is an example's
    gradient, H the curvature of the mean training loss, and n the size of `train`.

    For a network, the scores rank examples well, and their size can be far off. Under
    `curvature="kernel"` they estimate the change itself. `retrain` checks them.

    Returns:
        The scores, `[n_train, n_test]`.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.constant_(model.weight, 2.0)  # the mean of the targets
        >>> train = torch.ones(2, 1), torch.tensor([[1.0], [3.0]])
        >>> test = torch.ones(1, 1), torch.tensor([[5.0]])
        >>> influence_scores(model, train, test, curvature="hessian", damping=0, loss=nn.MSELoss())
        tensor([[-3.],
                [ 3.]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(request: Request) -> Tensor:
        context = request.context
        rows, columns = context.read(train, "train"), context.read(test, "test")
        shape = [len(rows), len(columns)]
        advice = "top_influences, mean_influence and class_sensitivity never hold all the scores."
        size = len(rows) * len(columns) * context.dtype.itemsize
        require_room(f"The {shape} result", size, context.device, advice)
        asked = Asked(of, normalize, n_train)
        scorer = request.scorer("influence_scores", rows, columns, asked, result_bytes=size)
        scores = torch.zeros(shape, dtype=context.dtype, device=context.device)
        scorer.reduce_pairs("Influence scores", rows, columns, WholeMatrix(scores, scorer.divisor))
        return scorer.finished(scores) if normalize else scores

    return run_request(work, model, options, curvature, damping, loss, resume_dir)


@documented(INFLUENCE)
def top_influences(
    model: nn.Module,
    train: Data,
    test: Data,
    k: int,
    *,
    curvature: str | Curvature = "ekfac",
    damping: float | None = None,
    largest: bool = True,
    of: Of | None = "loss",
    normalize: bool = False,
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
) -> TopInfluences:
    """Finds the training examples that sway each test example most.

    It gives the `k` highest of each column of `influence_scores`, and never holds the others. Of
    equal scores, the earlier example comes first.

    Returns:
        A `TopInfluences`, with `[n_test, k]` indices and scores.

    Example:
        >>> x, y = torch.eye(4), torch.tensor([0, 1, 0, 1])
        >>> top_influences(nn.Linear(4, 2, bias=False), (x, y), (x[2:], y[2:]), 1).indices
        tensor([[2],
                [3]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(request: Request) -> TopInfluences:
        context, asked = request.context, Asked(of, normalize, n_train)
        require_integer("k", k, 1)
        require_flag("largest", largest)
        rows, columns = context.read(train, "train"), context.read(test, "test")
        count = checked_count(k, len(rows), "train", len(columns), context.device)
        scorer = request.scorer("top_influences", rows, columns, asked, k=count, largest=largest)
        top = TopOfColumns(len(columns), count, largest, context.device)
        scorer.reduce_pairs("Top influences", rows, columns, top)
        return TopInfluences(top.rows, scorer.finished(top.values))

    return run_request(work, model, options, curvature, damping, loss, resume_dir)


@documented(INFLUENCE)
def mean_influence(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    curvature: str | Curvature = "ekfac",
    damping: float | None = None,
    of: Of | None = "loss",
    normalize: bool = False,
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
) -> Tensor:
    """Estimates how much each training example helps a whole test set.

    It is the mean of `influence_scores` over `test`: ḡᵀ(H + λI)⁻¹g_i / n, with ḡ the mean test
    gradient. That takes one pass over each side, and no pairs, unless the curvature is a kernel.

    Returns:
        The mean scores, `[n_train]`.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.constant_(model.weight, 2.0)  # the mean of the targets
        >>> train = torch.ones(2, 1), torch.tensor([[1.0], [3.0]])
        >>> test = torch.ones(1, 1), torch.tensor([[5.0]])
        >>> mean_influence(model, train, test, curvature="hessian", damping=0, loss=nn.MSELoss())
        tensor([-3.,  3.])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(request: Request) -> Tensor:
        rows, columns = request.context.read(train, "train"), request.context.read(test, "test")
        scorer = request.scorer("mean_influence", rows, columns, Asked(of, normalize, n_train))
        return scorer.means(rows, columns)

    return run_request(work, model, options, curvature, damping, loss, resume_dir)


@documented(INFLUENCE)
def self_influence(
    model: nn.Module,
    train: Data,
    *,
    curvature: str | Curvature = "ekfac",
    damping: float | None = None,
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
) -> Tensor:
    """Estimates how much each training example's fit depends on that example itself.

    s(i, i) = g_iᵀ(H + λI)⁻¹g_i / n is the rise in its own loss if it were left out. It is high for
    unusual examples, and for wrong labels. Under `curvature="kernel"` it is the example's
    memorization: its loss had it been left out, less its loss now.

    Returns:
        The scores, `[n_train]`.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.constant_(model.weight, 2.0)  # the mean of the targets
        >>> train = torch.ones(4, 1), torch.tensor([[1.0], [1.0], [1.0], [5.0]])
        >>> self_influence(model, train, curvature="hessian", damping=0, loss=nn.MSELoss())
        tensor([0.5000, 0.5000, 0.5000, 4.5000])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(request: Request) -> Tensor:
        rows = request.context.read(train, "train")
        return request.scorer("self_influence", rows, asked=Asked(n_train=n_train)).own_scores(rows)

    return run_request(work, model, options, curvature, damping, loss, resume_dir)
