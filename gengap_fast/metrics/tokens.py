"""Influence scores, split over the labels of each training example."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import INFLUENCE
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal
from gengap_fast.common.naming import Selector
from gengap_fast.common.progress import Advance
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.curvature.driver.request import Request, run_request
from gengap_fast.curvature.driver.scorer import Scorer
from gengap_fast.curvature.exact.flat import parameter_count
from gengap_fast.curvature.exact.label_slopes import LabelSlopes
from gengap_fast.curvature.exact.second_order import checked_batch_size
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.data.batches import Batch
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.engine.panels import LivePanels
from gengap_fast.gradients.engine.reductions import WholeMatrix
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.engine.tiling import Solver, run_tiles
from gengap_fast.gradients.losses.by_label import label_losses, most_labels
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward

__all__ = ["token_influence"]

_BATCHES_A_TILE = 4


@documented(INFLUENCE)
def token_influence(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    curvature: str | Curvature = "ekfac",
    damping: float | None = None,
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
) -> Tensor:
    """Shows which tokens of a training example carry its influence.

    Entry t is g_zᵀ(H + λI)⁻¹g_it / n, where g_it is the part of example i's gradient that comes
    from its label t. So the last axis sums to `influence_scores`.

    Each test example costs a pass over `train`. So pass the few rows that `top_influences` has
    found. They keep their scores only with the whole set's fitted `curvature`, and its `n_train`.

    Returns:
        `[n_train, n_test, T]`, with T the longest example's length. An entry is 0 where the label
        is ignored, as −100 is, or the example has ended.

    Example:
        >>> tagger = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5))
        >>> data = torch.tensor([[1, 2, 3]]), torch.tensor([[4, -100, 0]])
        >>> token_influence(tagger, data, data) != 0
        tensor([[[ True, False,  True]]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(request: Request) -> Tensor:
        if request.kind == "kernel":
            raise Refusal(
                'A "kernel" score is of a whole example, and does not split by label. Use '
                'curvature="ekfac".'
            )
        context = request.context
        rows, columns = context.read(train, "train"), context.read(test, "test")
        length = most_labels(rows)
        shape = [len(rows), len(columns), length]
        size, advice = math.prod(shape) * context.dtype.itemsize, "Pass fewer examples."
        require_room(f"The {shape} result", size, context.device, advice)
        # Fail before the fit if the loss cannot be split by label.
        label_losses(
            loss, live_gradients(context, rows, Scalar("loss", loss)).predict, rows.first(1)
        )

        asked = Asked(of, n_train=n_train)
        scorer = request.inverse_scorer(
            "token_influence", rows, columns, asked, scores_all_train=False, result_bytes=size
        )
        context, solver = scorer.context, _solver(scorer)
        live = live_gradients(context, rows, scorer.objective)
        questions = LivePanels.of(live_gradients(context, columns, scorer.test_objective))
        pairs = max(1, context.budget // 16 // (16 * length * min(solver.most, len(columns))))
        batch = min(context.ranks.gather(checked_batch_size(live)))
        live = replace(live, batch_size=batch, panel_size=min(pairs, _BATCHES_A_TILE * batch))
        scores = torch.zeros(shape, dtype=context.dtype, device=context.device)
        slopes, whole = (
            functools.partial(_slopes, live, loss, length),
            WholeMatrix(scores, scorer.n_train),
        )
        run_tiles(
            "Token influence", context, _Batches.of(live), questions, slopes, whole, solver=solver
        )
        return scores

    return run_request(work, model, options, curvature, damping, loss, resume_dir)


class _Batches(LivePanels):
    """Panels of training batches, not of gradients: they run against each panel of questions."""

    def panel(self, span: range, advance: Advance) -> Iterator[Batch]:
        for batch in self.live.examples.batches(self.live.batch_size, span):
            self.live.context.attempts.at_once = len(batch)
            yield batch
            advance(2 * len(batch))


def _solver(scorer: Scorer) -> Solver:
    context, own = scorer.context, scorer.inverse.solver
    # The factor 3 leaves room for intermediate results.
    most = max(1, context.budget // 6 // (3 * parameter_count(context) * context.dtype.itemsize))
    return Solver(scorer.inverse.applied, min(most, own.most) if own else most)


def _slopes(
    live: LiveGradients,
    loss: Loss | None,
    length: int,
    batches: Iterator[Batch],
    solved: list[Gradients],
    advance: Advance,
) -> Tensor:
    parts = map(LabelSlopes(live, loss, *solved).of, batches)
    return torch.cat([F.pad(part, (0, length - part.shape[2])) for part in parts])
