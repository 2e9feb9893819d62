"""Trains on a data set and on variants of one of its examples, with the same batches and masks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal, warn
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import has_rows, leaves, map_leaves
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.trainer.run import Run
from gengap_fast.trainer.steps import Sampler, read_steps


def first_step_with(sampler: Sampler, row: int, epochs: int) -> int:
    """The first step whose batch holds `row`, or -1 if it is never drawn."""
    steps = (rows for number in range(epochs) for rows in sampler.epoch(number).rows)
    return next((step for step, rows in enumerate(steps) if row in rows), -1)


def coupled_epochs(
    run: Run,
    sampler: Sampler,
    row: int,
    variants: Sequence[Examples],
    observe: Callable[[list[Prediction]], None],
) -> Iterator[list[Run]]:
    """Trains `run`, and after each epoch yields the runs that have each variant in place of `row`.

    Until that row is drawn they are `run` itself. They are forked a step early, to check that equal
    steps give equal bits.
    """
    train, first = sampler.train, first_step_with(sampler, row, run.recipe.epochs)
    forks: list[Run] = []
    for epoch in range(run.recipe.epochs):
        drawn, seeds, draw = sampler.epoch(epoch)
        own, *others = (
            next(read_steps(one, [np.zeros(1, np.int64)], draw))[0]
            for one in (train.select([row]), *variants)
        )
        # An example of another shape is a part by itself in all runs, or the masks would differ.
        is_apart = not train.has_one_shape or any(x.layout() != own.layout() for x in others)
        read = read_steps(train, [rows[rows != row] if is_apart else rows for rows in drawn], draw)
        steps = zip(drawn, read, seeds, strict=True)
        for step, (rows, parts, seed) in enumerate(steps, epoch * sampler.steps_per_epoch):
            if first >= 0 and step == max(first - 1, 0):
                forks = [run.fork() for _ in variants]
            apart = int((rows == row).sum()) * is_apart
            run.step(parts + [own] * apart, seed, observe)
            for fork, other in zip(forks, others, strict=False):
                fork.step([_swapped(part, row, other) for part in parts] + [other] * apart, seed)
            if step == first - 1:
                _warn_unless_equal(run, forks[0])
        for each in (run, *forks):
            each.end_epoch()
        yield forks or [run] * len(variants)


def nudged(example: Batch, amount: float, dtype: torch.dtype) -> Batch:
    """The example with `amount` added to its float inputs. Raises if `dtype` rounds that away."""

    def is_real(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and has_rows(leaf) and leaf.is_floating_point()

    if not any(map(is_real, leaves(example.inputs))):
        raise Refusal("control is added to floating-point inputs, and train has none.")
    inputs = map_leaves(lambda leaf: leaf + amount if is_real(leaf) else leaf, example.inputs)
    for old, new in zip(leaves(example.inputs), leaves(inputs), strict=True):
        if is_real(old) and (new.to(dtype) == old.to(dtype)).double().mean() > 0.5:
            raise Refusal(
                f"control={amount} is lost to rounding on most of the inputs of {example.name(0)}. "
                "Pass a larger one, or use a wider dtype."
            )
    return replace(example, inputs=inputs)


def _swapped(batch: Batch, row: int, example: Batch) -> Batch:
    where = batch.rows.numpy() == row

    def put(leaf: Any, new: Any) -> Any:
        if has_rows(leaf):
            leaf = leaf.clone() if isinstance(leaf, Tensor) else leaf.copy()
            leaf[np.flatnonzero(where)] = new
        return leaf

    if not where.any():
        return batch
    parts = (batch.inputs, batch.targets), (example.inputs, example.targets)
    inputs, targets = map_leaves(put, *parts)
    return replace(batch, inputs=inputs, targets=targets)


def _warn_unless_equal(run: Run, fork: Run) -> None:
    pairs = zip(run.parameters(), fork.parameters(), strict=True)
    if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs):
        warn(
            "Two equal steps gave different weights, so the distances include noise that does not "
            "come from the replaced example. Keep no state or random generator outside the model "
            "and the optimizer. torch.use_deterministic_algorithms(True) names any operation that "
            "has no repeatable kernel."
        )
