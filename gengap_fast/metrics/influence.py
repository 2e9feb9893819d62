"""Influence scores of single examples: all of them, the largest, their means, and their own."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import INFLUENCE
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import require_flag, require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.curvature.scoring import Asked, Folder, Request, Scorer, run_request
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.algebra.contractions import add_sums, as_one
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.reductions import TopOfColumns, WholeMatrix
from gengap_fast.gradients.engine.tiling import example_values
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.neighbours import TopInfluences, checked_count
from gengap_fast.storage.records import Record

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

    For a network, the scores rank examples well, and their size can be far off. `retrain` checks
    them.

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
    gradient. That takes one pass over each side, and no pairs.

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
        is_solved_slowly, scorer = scorer.inverse.solver is not None, scorer.for_one_vector(rows)
        context, vector = scorer.context, _solved_mean(scorer, columns, is_solved_slowly)
        multiplier = Products(context.scratch_bytes, scorer.inverse.weights)

        def measure(gradients: Gradients) -> Tensor:
            out = torch.zeros(gradients.count, 1, dtype=torch.float64, device=context.device)
            multiplier.add(out, gradients, vector, lambda share: None)
            return out[:, 0]

        products = example_values("Mean influence", scorer.live(rows), measure)
        return scorer.finished(products)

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
    unusual examples, and for wrong labels.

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
        scorer = request.scorer("self_influence", rows, asked=Asked(n_train=n_train))
        measure = functools.partial(scorer.inverse.own_products, scorer.context)
        most = scorer.inverse.solver.most if scorer.inverse.solver else 0
        products = example_values("Self-influence", scorer.live(rows), measure, most)
        return scorer.finished(products)

    return run_request(work, model, options, curvature, damping, loss, resume_dir)


def _solved_mean(scorer: Scorer, test: Examples, is_slow: bool) -> Gradients:
    """The mean test gradient, prepared and solved. Slow stages are stored for resuming."""
    context, inverse = scorer.context, scorer.inverse

    def weighted(gradients: Gradients) -> Gradients:
        if not scorer.normalize:
            return gradients
        prepared = inverse.prepare(gradients.part(slice(None)))
        return gradients.scaled(inverse.unit_scales(context, prepared))

    live = live_gradients(context, test, scorer.test_objective, weighted)

    def formed_mean() -> Record:
        sums = {
            name: torch.zeros(parameter.numel(), dtype=torch.float64, device=context.device)
            for name, parameter in context.parameters.items()
        }
        for _, (gradients,) in live.each("Test gradients"):
            add_sums(sums, gradients)
        means = {name: context.mean_(total, test) for name, total in sums.items()}
        return Record({}, {name: mean.to(context.dtype)[None] for name, mean in means.items()})

    if len(test) <= min(live.batch_size, live.panel_size) and not is_slow:
        # As factors, a few examples take half the work to precondition.
        mean = as_one(live.panel(range(len(test)), lambda amount: None)[0], 1 / len(test))
    else:
        mean = Gradients(1, dense=context.store.stage("test-gradient", formed_mean).tensors)
    mean = inverse.prepare(mean)
    if (solver := inverse.solver) is None:
        return mean
    if not is_slow:
        return solver.solve(context, mean)
    solved = context.store.stage("solution", lambda: Record({}, solver.solve(context, mean).dense))
    return Gradients(1, dense=solved.tensors)
