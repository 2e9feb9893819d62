"""Trains on a data set and on variants of one of its examples, with the same batches and masks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal, warn
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import has_rows, leaves, map_leaves
from gengap_fast.experiments.run import Run
from gengap_fast.experiments.steps import read_steps
from gengap_fast.gradients.model.runner import Prediction


class Draws(NamedTuple):
    """The batches of one pair of runs, drawn with replacement."""

    seed: int
    pair: int
    examples: int
    batch_size: int
    epochs: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.batch_size)

    def epoch(self, epoch: int) -> tuple[NDArray[np.int64], list[int]]:
        """The example numbers of each step in an epoch, and each step's seed."""
        generator = np.random.default_rng([self.seed, self.pair, epoch + 1])
        rows = generator.integers(self.examples, size=(self.steps_per_epoch, self.batch_size))
        return rows, generator.integers(1 << 32, size=self.steps_per_epoch).tolist()

    def first_step_with(self, row: int) -> int:
        """The first step whose batch holds `row`, or -1 if it is never drawn."""
        for epoch in range(self.epochs):
            if len(steps := np.flatnonzero((self.epoch(epoch)[0] == row).any(1))):
                return epoch * self.steps_per_epoch + int(steps[0])
        return -1


def coupled_epochs(
    run: Run,
    train: Examples,
    row: int,
    variants: Sequence[Batch],
    draws: Draws,
    observe: Callable[[list[Prediction]], None],
) -> Iterator[list[Run]]:
    """Trains `run`, and after each epoch yields the runs that have each variant in place of `row`.

    Until that row is drawn they are `run` itself. They are forked a step early, to check that equal
    steps give equal bits.
    """
    first = draws.first_step_with(row)
    forks: list[Run] = []
    own = train.batch([row])
    # An example of another shape is a part by itself in all runs, or the masks would differ.
    is_apart = not train.has_one_shape or any(v.layout() != own.layout() for v in variants)

    def with_example(parts: list[Batch], where: NDArray[np.bool_], example: Batch) -> list[Batch]:
        if is_apart:
            return parts + [example] * int(where.sum())
        return parts if example is own else [_with_example(parts[0], where, example)]

    for epoch in range(draws.epochs):
        drawn, seeds = draws.epoch(epoch)
        read = read_steps(train, [rows[rows != row] if is_apart else rows for rows in drawn])
        steps = zip(drawn == row, read, seeds, strict=True)
        for step, (where, parts, seed) in enumerate(steps, epoch * draws.steps_per_epoch):
            if first >= 0 and step == max(first - 1, 0):
                forks = [run.fork() for _ in variants]
            run.step(with_example(parts, where, own), seed, observe)
            for fork, variant in zip(forks, variants, strict=False):
                fork.step(with_example(parts, where, variant), seed)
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


def _with_example(batch: Batch, where: NDArray[np.bool_], example: Batch) -> Batch:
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
