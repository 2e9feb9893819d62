"""Trains again with some examples left out or reweighted."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.digests import digest
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import TRAINING
from gengap_fast.common.messages import Refusal, listed, require_flag, require_integer
from gengap_fast.common.progress import Advance
from gengap_fast.common.tensors import Numbers, from_array, require_unmasked
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.retraining.batched import LEAST_TOGETHER, most_together, trained_together
from gengap_fast.retraining.course import Course, run_course
from gengap_fast.retraining.fit import Fit, fitted_runs
from gengap_fast.retraining.results import Retraining
from gengap_fast.retraining.runs import Runs, outcome
from gengap_fast.retraining.values import with_any_gradient
from gengap_fast.storage.records import Tensors
from gengap_fast.trainer.recipe import (
    Globs,
    MakeOptimizer,
    MakeScheduler,
    Recipe,
)

__all__ = ["retrain"]

_MOST_REPEATS = 10_000
# How far the weights of a control run are from 1.
_CONTROL_SIZE = 1e-3


@documented(TRAINING)
def retrain(
    model: nn.Module,
    train: Data,
    test: Data,
    keep: Numbers,
    *,
    fit: Fit | None = None,
    optimizer: MakeOptimizer | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    scheduler: MakeScheduler | None = None,
    scheduler_step: Literal["batch", "epoch"] | None = None,
    clip: float | None = None,
    stay_in_eval: Globs | None = None,
    of: Of | None = "loss",
    repeats: int = 1,
    control: bool = True,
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

    Give your own training as `fit`, or describe it with `optimizer`, `epochs` and `batch_size`. In
    that built-in loop, example i's share of its batch's loss is scaled by a weight w_i. All runs
    have the same batches, augmentation and dropout masks, so they differ by those weights alone.

    Args:
        keep: `[runs, n_train]`: each run's weights, as booleans or numbers. In the built-in loop,
            an example with 0 still enters batch norm's statistics. With `fit`, they are 0 or 1.
        fit: A function `(model, data, seed)` that trains a fresh copy of the model in place, or
            returns another. `data` is a data set of the kept examples, and the global generators
            have been seeded. `loss`, `forward` and `collate_fn` then serve only the test values.
        of: What to measure on a test example: its `"loss"`, `"margin"`, `"logit"` or `"output"`,
            the output with some index, or any function `(output, target) -> [n]`, such as accuracy.
        repeats: How many seeds, from `seed` on, each value is the mean over.
        control: Whether to take four more runs for each repeat, which measure `.noise`.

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

    of, repeats = with_any_gradient(of), require_integer("repeats", repeats, 1)
    if repeats > _MOST_REPEATS:
        raise Refusal(f"repeats is {repeats:,}, and can be at most {_MOST_REPEATS:,}.")

    def planned(train_count: int, test_count: int) -> Runs:
        return Runs(
            _checked(keep, train_count), repeats, require_flag("control", control), test_count
        )

    needed = {"optimizer": optimizer, "epochs": epochs, "batch_size": batch_size}
    others = {"scheduler": scheduler, "scheduler_step": scheduler_step, "clip": clip}
    loop = needed | others | {"stay_in_eval": stay_in_eval}
    if fit is not None:
        if given := [name for name, value in loop.items() if value is not None]:
            raise Refusal(f"fit= does all the training, so leave out {listed(given, len(loop))}.")
        seed = require_integer("seed", seed, 0)
        return fitted_runs(model, train, test, fit, planned, of, loss, seed, options, resume_dir)
    if optimizer is None or epochs is None or batch_size is None:
        missing = listed(name for name, value in needed.items() if value is None)
        raise Refusal(f"Pass your own training as fit=, or give the built-in loop {missing}.")

    def work(course: Course) -> Retraining:
        runs = planned(len(course.train), len(course.questions.examples))
        # The stored settings leave out `repeats` and `control`, so a later call may add runs.
        context = course.kept_in(
            resume_dir, runs.nbytes, call="retrain", keep=digest([runs.keep.double()])
        )
        together = min(context.ranks.gather(most_together(course, runs.count)))
        train_cell = functools.partial(_trained, course, runs.keep)
        return runs.taken(context, course.start, train_cell, together, course.step_count)

    recipe = Recipe(
        model,
        optimizer,
        epochs,
        batch_size,
        scheduler,
        scheduler_step,
        clip,
        stay_in_eval,
        seed,
        loss,
        forward,
    )
    return run_course(work, recipe, options, train, test, of)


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


def _weights(keep: Tensor, row: int, seed: int) -> Tensor:
    """One run's weights. Past `keep` come a full run, and then the others of the control."""
    if row < len(keep):
        return keep[row].double()
    signs = np.random.default_rng([seed, 4, row - len(keep)]).choice([-1, 1], keep.shape[1])
    return torch.from_numpy(1 + _CONTROL_SIZE * signs * (row > len(keep)))


def _trained(
    course: Course, keep: Tensor, start: nn.Module, cell: Cell, advance: Advance
) -> Tensors:
    course, (repeat,), rows = replace(course, start=start), cell.columns, []
    weights = torch.stack([_weights(keep, row, course.recipe.seed) for row in cell.rows])
    is_few = len(weights) < LEAST_TOGETHER
    runs = None if is_few else trained_together(course, weights, repeat, advance)
    for number, own in enumerate(weights):
        if runs is None:
            (run := course.run(own)).take(course.steps(repeat=repeat), advance)
            rows.append(outcome(run.model, course.all_values(run)))
        else:
            with runs.as_one(number):
                rows.append(outcome(runs.model, course.all_values(runs)))
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
