"""Trains again with some examples left out or reweighted."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.digests import digest
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import TRAINING
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal, require_integer
from gengap_fast.common.progress import Advance
from gengap_fast.common.tensors import Numbers, from_array, require_unmasked
from gengap_fast.curvature.scoring import Folder
from gengap_fast.data.batches import split_evenly
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.experiments.run import MakeOptimizer, MakeScheduler, Recipe
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.tiling import unfinished
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.retraining.batched import MISFITS, BatchedRuns, runs_together
from gengap_fast.retraining.course import Course, run_course
from gengap_fast.retraining.results import Retraining
from gengap_fast.retraining.weighted import WeightedRun
from gengap_fast.storage.records import Tensors

__all__ = ["retrain"]


@documented(TRAINING)
def retrain(
    model: nn.Module,
    train: Data,
    test: Data,
    keep: Numbers,
    *,
    optimizer: MakeOptimizer,
    epochs: int,
    batch_size: int,
    scheduler: MakeScheduler | None = None,
    of: Of | None = "loss",
    repeats: int = 1,
    seed: int = 0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    progress: bool | None = None,
    max_memory: float | str | None = None,
    resume_dir: Folder | None = None,
    distributed: bool = False,
) -> Retraining:
    """Measures what really changes when examples are left out, by training again without them.

    Each run gives training example i a weight w_i, and a batch's loss is the mean of w_i · l_i. All
    runs have the same batches and dropout masks, so they differ by those weights alone.

    Args:
        keep: `[runs, n_train]`: each run's weights, as booleans or numbers. An example with 0 is
            left out of the loss, but still enters batch norm's statistics.
        repeats: How many seeds, from `seed` on, each value is the mean over.

    Returns:
        A `Retraining`, whose `.values` are `[runs, n_test]`.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> train, test = (torch.ones(2, 1), torch.tensor([[1.0], [3.0]])), torch.ones(1, 1)
        >>> run = {"optimizer": lambda p: torch.optim.SGD(p, 0.5), "epochs": 1, "batch_size": 2}
        >>> keep = [[1, 1], [1, 0]]
        >>> retrain(model, train, test, keep, of="output", loss=nn.MSELoss(), **run).values
        tensor([[2.0000],
                [0.5000]], dtype=torch.float64)
    """
    options = Options(forward, None, None, max_memory, progress, distributed, collate_fn)

    def work(course: Course) -> Retraining:
        weights, count = _checked(keep, len(course.train)), require_integer("repeats", repeats, 1)
        shape = len(weights), len(course.questions.examples)
        require_room(
            f"The {list(shape)} result",
            8 * shape[0] * shape[1],
            torch.device("cpu"),
            "Use fewer test examples.",
        )
        # The stored settings leave out `repeats`, so a later call may add more.
        size = 8 * count * shape[0] * shape[1]
        context = course.kept_in(resume_dir, size, call="retrain", keep=digest([weights.double()]))
        context.ranks.require_same("repeats", count)
        totals, finished = (
            torch.zeros(shape, dtype=torch.float64, device="cpu"),
            context.store.finished(),
        )
        together = min(context.ranks.gather(runs_together(course, weights)))
        groups = split_evenly(range(len(weights)), together, context.ranks.size)
        cells = []
        for repeat in (range(k, k + 1) for k in range(count)):
            done = [cell for cell in finished if cell.columns == repeat]
            for cell in done:
                totals[cell.rows] += context.store.read(cell)["values"]
            left = unfinished(groups, [cell._replace(columns=range(1)) for cell in done])
            cells += [Cell(runs, repeat) for runs in left]

        steps = course.step_count * sum(len(cell.rows) for cell in cells)
        with context.progress_bar("Retraining", steps) as advance:

            def trained(cell: Cell) -> Tensors:
                own = weights[cell.rows.start : cell.rows.stop]
                return {"values": _values(course, own, cell.columns.start, advance)}

            for cell, tensors in context.ranks.map(trained, cells):
                context.store.write(cell, tensors)
                totals[cell.rows] += tensors["values"]
        return Retraining(weights, totals / count)

    recipe = Recipe(model, optimizer, scheduler, loss, forward, batch_size)
    return run_course(work, recipe, options, train, test, of, epochs, seed)


def _checked(keep: Any, count: int) -> Tensor:
    """`keep` as a checked `[runs, n_train]` tensor, copied to the CPU."""
    require_unmasked(keep, "keep")
    try:
        if isinstance(keep, list | tuple) and keep and isinstance(keep[0], Tensor):
            keep = torch.stack(keep)
        weights = (keep if isinstance(keep, Tensor) else from_array(np.asarray(keep))).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal("keep must be a table of booleans or numbers, [runs, n_train].") from error
    if weights.ndim != 2 or weights.shape[1] != count or not len(weights):
        raise Refusal(
            f"keep has the shape {list(weights.shape)}, and must be [runs, {count}]: a weight for "
            "each training example in each run."
        )
    if weights.is_complex() or not weights.isfinite().all():
        raise Refusal("keep must hold finite real numbers.")
    return weights.to("cpu", copy=True)


def _values(course: Course, weights: Tensor, repeat: int, advance: Advance) -> Tensor:
    if len(weights) > 1:
        # If batching fails, the plain loop below takes over, and meets any real error again.
        with contextlib.suppress(*MISFITS):
            runs = BatchedRuns(course, weights)
            runs.take(course.steps(repeat=repeat), lambda amount: advance(amount * len(weights)))
            return runs.all_values()
    values = []
    for own in weights:
        (run := WeightedRun(course, own)).take(course.steps(repeat=repeat), advance)
        values.append(course.all_values(run))
    return torch.stack(values)
