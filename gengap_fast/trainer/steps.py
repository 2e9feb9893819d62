"""The examples of each training step. Those of several shapes run as several parts."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions, joined
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data, read_examples


def shuffled(generator: Generator, count: int, size: int) -> Sequence[Positions]:
    """One pass, whose last batch may be short."""
    return np.split(generator.permutation(count), range(size, count, size))


def shuffled_evenly(generator: Generator, count: int, size: int) -> Sequence[Positions]:
    return np.array_split(generator.permutation(count), -(-count // size))


def with_replacement(generator: Generator, count: int, size: int) -> Sequence[Positions]:
    return list(generator.integers(count, size=(-(-count // size), size)))


class Epoch(NamedTuple):
    rows: Sequence[Positions]  # of each step
    seeds: list[int]  # each step has its own, so that runs draw the same masks
    draw: int  # of the augmentation


class Step(NamedTuple):
    parts: list[Batch]
    seed: int
    ends_epoch: bool


@dataclass(frozen=True)
class Sampler:
    """The batches of a run, which depend on `key` alone. Stored runs rely on them."""

    train: Examples
    batch_size: int
    key: tuple[int, ...]
    cut: Callable[[Generator, int, int], Sequence[Positions]] = shuffled
    first_epoch: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.train) // self.batch_size)

    def epoch(self, number: int) -> Epoch:
        generator = np.random.default_rng([*self.key, self.first_epoch + number])
        rows = self.cut(generator, len(self.train), self.batch_size)
        seeds = generator.integers(1 << 32, size=len(rows)).tolist()
        return Epoch(rows, seeds, int(generator.integers(1, 1 << 24)))

    def steps(self, span: range) -> Iterator[Step]:
        count = self.steps_per_epoch
        for number in range(span.start // count, -(-span.stop // count)):
            rows, seeds, draw = self.epoch(number)
            own = range(max(span.start - number * count, 0), min(span.stop - number * count, count))
            read = read_steps(self.train, rows[own.start : own.stop], draw)
            for k, parts in zip(own, read, strict=True):
                yield Step(parts, seeds[k], k == count - 1)


def read_steps(examples: Examples, steps: Sequence[Positions], draw: int) -> Iterator[list[Batch]]:
    """Yields each step's batches, one for each shape. One pass reads all, so workers read ahead."""
    if not examples.is_augmented:
        cuts = [examples.cuts_of(rows) for rows in steps]
        batches = examples.read(itertools.chain.from_iterable(cuts))
        yield from (list(itertools.islice(batches, len(own))) for own in cuts)
        return
    # A new draw may have a new shape.
    batches, rest = examples.redrawn(np.concatenate(steps), draw), None
    for rows in steps:
        shapes, missing = defaultdict(list), len(rows)
        while missing:
            run = rest or next(batches)
            part, rest = run.take(slice(missing)), run.take(slice(missing, None))
            shapes[part.layout()].append(part)
            missing -= len(part)
        parts = list(map(joined, shapes.values()))
        yield [one for part in parts for one in (singles(part) if part.runs_alone else [part])]


def singles(batch: Batch) -> list[Batch]:
    return [batch.take(slice(row, row + 1)) for row in range(len(batch))]


@contextlib.contextmanager
def reading(
    train: Data, other: Data, name: str, collate_fn: Collate | None
) -> Iterator[tuple[Examples, Examples]]:
    first = read_examples(train, "train", collate_fn)
    sides = first, read_examples(other, name, collate_fn, beside=[first])
    with contextlib.closing(sides[0]), contextlib.closing(sides[1]):
        require_trainable(sides[0])
        yield sides


def require_trainable(train: Examples) -> None:
    if not train.takes_any_order:
        raise Refusal(
            "train is too large to hold, and has no index, so random batches cannot be drawn "
            "from it. Pass a Dataset with __getitem__ and __len__."
        )
    if train.origin.is_weighted:
        raise Refusal(
            "train has a weighted sampler, and the built-in loop draws all examples alike. Give "
            "retrain your own loop as fit=, or pass train.dataset to train without the weights."
        )
    # All are compared, as only some classes may be augmented.
    rows = np.arange(len(train))
    if train.is_augmented and list(train.checksums(rows, 1)) != list(train.checksums(rows, 1)):
        raise Refusal(
            "The augmentation of train has a random generator or a state of its own, so runs "
            "cannot be given the same draws. Have it draw from the global generators of torch, "
            "NumPy or Python, or give retrain your own loop as fit=."
        )
