"""A data set as the engine sees it: a length, and batches by position."""

import contextlib
import functools
import itertools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions, split_evenly
from gengap_fast.data.fingerprints import RunDigest, checksums, fingerprint
from gengap_fast.data.padding import Lengths, lengths_of
from gengap_fast.data.sources import DataSource, Indexed, Sequential, Subset
from gengap_fast.data.survey import Survey
from gengap_fast.ecosystems.pandas import Axes

_DIGESTED_BYTES, _READ_TOGETHER = 4 << 20, 16


class Origin(NamedTuple):
    """What the form of a user's data tells, beside its examples."""

    underlying: Any = None  # the object under any wrappers and Subsets
    axes: Axes = Axes()
    is_weighted: bool = False  # whether a loader draws some examples more often than others
    doubtful_entry: Batch | None = None  # a list's first batch as one example, if it could be one
    # Opens the data with the random draws that release 0.2 gave it, if those may differ.
    with_old_draws: Callable[[], DataSource | Batch] | None = None


@dataclass(eq=False)
class _DataSet:
    source: DataSource
    room: int
    name: str
    origin: Origin

    @functools.cached_property
    def survey(self) -> Survey:
        (survey := Survey(self.source, self.name, self.room)).run()
        return survey

    def redrawn(self, positions: Positions, draw: int) -> Iterator[Batch]:
        source = self.source
        if isinstance(source, Indexed):
            return source.read(positions + draw * source.count, self.room)
        is_stream = isinstance(source, Sequential) and not source.is_one_shot
        batches = list(source.redrawn(draw)) if is_stream else []  # type: ignore[attr-defined]
        # Other data has one draw, as has an iterable that one pass uses up.
        examples = Examples.of(*batches) if batches else Examples(self)
        return examples.select(positions).batches(len(positions))

    @functools.cached_property
    def is_augmented(self) -> bool:
        if isinstance(self.source, _Given):
            return False
        positions = np.arange(len(examples := Examples(self)))
        first = itertools.chain.from_iterable(map(checksums, examples.batches(_READ_TOGETHER)))
        return any(map(operator.ne, first, examples.checksums(positions, 1)))


@dataclass(frozen=True, eq=False)
class Examples:
    """A data set, or a selection from one, that gives batches by position.

    Nothing is read before it is needed. Callers do not see whether it is held or read again.
    """

    _data: _DataSet
    _chosen: Positions | None = None  # of the data set's examples, in this order
    _change: Callable[[Batch], Batch] | None = None

    @classmethod
    def from_source(
        cls, source: DataSource | Batch, name: str, room: int, origin: Origin | None = None
    ) -> "Examples":
        """The examples of `source`, held in memory if they take at most `room` bytes."""
        if isinstance(source, Batch):
            source, room = _Given([source]), sys.maxsize
        return cls(_DataSet(source, room, name, origin or Origin()))

    @classmethod
    def of(cls, *batches: Batch) -> "Examples":
        """Examples made of existing batches, which stay in memory and keep their row numbers."""
        return cls.from_source(_Given(batches), batches[0].source, sys.maxsize)

    def __len__(self) -> int:
        if self._chosen is not None:
            return len(self._chosen)
        return self._data.source.count or len(self._data.survey.shape_numbers)

    @property
    def source(self) -> str:
        """The name of the argument that the data came from."""
        return self._data.name

    @property
    def origin(self) -> Origin:
        return self._data.origin

    @property
    def whole(self) -> "Examples":
        """The data set that these were chosen from."""
        return replace(self, _chosen=None)

    @property
    def identity(self) -> object:
        """A key that is equal for all selections from one data set with the same `changed` step."""
        return self._data, self._change

    @functools.cached_property
    def has_one_shape(self) -> bool:
        return len(shapes := self._data.survey.shapes) == 1 and not shapes[0].runs_alone

    @property
    def takes_any_order(self) -> bool:
        """Whether any order can be read without going back to the start again and again."""
        source = self._data.source
        source = source.source if isinstance(source, Subset) else source
        return self._data.survey.kept is not None or not isinstance(source, Sequential)

    def name(self, position: int) -> str:
        return self.batch([position]).name(0)

    def labels(self) -> Tensor | None:
        """The targets that the data set has, on the CPU, if each is one number."""
        labels = self._data.survey.labels
        return labels if labels is None or self._chosen is None else labels[self._chosen]

    def select(self, positions: Sequence[int] | NDArray[Any] | Tensor) -> "Examples":
        """The examples at `positions`, which may also be a boolean mask."""
        index = np.asarray(positions)
        return replace(self, _chosen=self._positions[index if len(index) else slice(0)])

    def positions_of(self, batch: Batch) -> Tensor:
        """Where a batch's examples lie among these. Its `rows` count in the whole data set."""
        return batch.rows if self._chosen is None else self._places[batch.rows]

    def places_in(self, other: "Examples") -> Tensor:
        """Where these examples lie among `other`, from which they were chosen."""
        return other._places[torch.from_numpy(self._positions)]

    def part(self, positions: Positions) -> "Examples":
        """As `select` with positions that ascend, but the other examples are never read.

        A stream is read as far as the last of them.
        """
        source, name, room = self._data.source, self._data.name, self._data.room
        if source.count is not None and positions[-1] >= source.count:
            raise Refusal(f"{name} has {source.count} examples, and no example {positions[-1]}.")
        if isinstance(source, _Given) or self._chosen is not None or self._change is not None:
            return self.select(positions)
        numbers = torch.from_numpy(positions)
        subset = Examples.from_source(Subset(source, positions, name), name, room)
        return subset.changed(lambda batch: replace(batch, rows=numbers[batch.rows]))

    @property
    def stated_length(self) -> int | None:
        """The number of examples, or None if only reading them would tell."""
        return self._data.source.count if self._chosen is None else len(self)

    def sample(self, most: int) -> "Examples":
        """A random selection of at most `most` examples, which is the same each time."""
        return self.select(np.random.RandomState(0).permutation(len(self)) < most)

    def order_by_shape(self, by_size: bool = True) -> Positions | None:
        """The positions, with those of one shape together. None if they are so already.

        The shapes go from small to large, or else in the order in which they first appear.
        """
        survey = self._data.survey
        numbers = survey.shape_numbers[self._positions]
        if by_size and len(survey.shapes) > 1:
            sizes = np.array([shape.example_bytes for shape in survey.shapes])
            numbers = sizes.argsort(kind="stable").argsort()[numbers]
        return None if (np.diff(numbers) >= 0).all() else numbers.argsort(kind="stable")

    def by_shape(self) -> "Examples":
        """The examples grouped by shape for fuller batches, if they can be read in any order."""
        order = self.order_by_shape() if self.takes_any_order else None
        return self if order is None else self.select(order)

    def short_and_longest(self, fewest: int) -> tuple[Batch, Lengths] | None:
        """A short example and the greatest lengths, if `fewest` shapes differ only in length."""
        survey = self._data.survey
        outline, count = Counter(shape.outline for shape in survey.shapes).most_common(1)[0]
        if count < fewest:
            return None
        numbers = [k for k, shape in enumerate(survey.shapes) if shape.outline == outline]
        lengths = np.array([survey.shapes[k].lengths for k in numbers])
        longest = lengths.max(0)
        # Each tensor that varies must get some padding. The very shortest may have no label.
        short = np.flatnonzero(((lengths < longest) | (lengths.min(0) == longest)).all(1))
        if not len(short):
            return None
        chosen = numbers[short[lengths[short].sum(1).argsort(kind="stable")[len(short) // 4]]]
        example = self.whole.batch([int((survey.shape_numbers == chosen).argmax())])
        is_as_read = lengths_of(example) == survey.shapes[chosen].lengths
        return (example, tuple(longest.tolist())) if is_as_read else None

    def shapes(self) -> Iterator["Examples"]:
        """One selection for each shape of example, the largest shape first."""
        survey = self._data.survey
        numbers = survey.shape_numbers[self._positions]
        for number in sorted(np.unique(numbers), key=lambda k: -survey.shapes[k].example_bytes):
            yield self.select(numbers == number)

    def mean_share(self) -> float:
        """The mean size of an example, over that of the largest."""
        survey = self._data.survey
        sizes = np.array([shape.example_bytes or 1 for shape in survey.shapes])
        return float(sizes[survey.shape_numbers[self._positions]].mean() / sizes.max())

    def one_with_each_set_of_columns(self) -> Iterator[Batch]:
        survey, seen = self._data.survey, set()
        numbers, firsts = np.unique(survey.shape_numbers[self._positions], return_index=True)
        shapes = zip(map(survey.shapes.__getitem__, numbers), firsts, strict=True)
        for shape, first in sorted(shapes, key=lambda pair: -pair[0].example_bytes):
            if shape.columns not in seen:
                seen.add(shape.columns)
                yield self.batch([first])

    def one_of_each_shape(self) -> "Examples":
        """The first example of each shape, in order, so that one pass over a stream reads them.

        Examples that run alone count as one shape whatever their sizes, so they are all taken.
        """
        survey = self._data.survey
        numbers = survey.shape_numbers[self._positions]
        chosen = np.array([shape.runs_alone for shape in survey.shapes])[numbers]
        chosen[np.unique(numbers, return_index=True)[1]] = True
        return self.select(chosen)

    def changed(self, change: Callable[[Batch], Batch], keep: bool = False) -> "Examples":
        """The examples with `change` applied to each batch as it is read.

        With `keep`, data that is held in memory is changed once, and the result is held.
        """
        before = self._change
        found = replace(self, _change=change if before is None else lambda b: change(before(b)))
        is_kept = keep and self._data.survey.kept is not None and not self.is_augmented
        return Examples.of(*found.batches(len(self))) if is_kept else found

    def cuts(self, size: int, span: range | None = None, parts: int = 1) -> list[Positions]:
        """The positions in `span`, as near-equal batches of one shape and at most `size`."""
        positions = np.arange(len(self)) if span is None else np.arange(span.start, span.stop)
        survey, runs = self._data.survey, self._runs(positions)
        cuts = []
        for run in runs:
            is_alone = survey.shapes[survey.shape_numbers[self._positions[run[0]]]].runs_alone
            pieces = split_evenly(
                range(len(run)), 1 if is_alone else size, parts if len(runs) < parts else 1
            )
            cuts += [run[piece.start : piece.stop] for piece in pieces]
        return cuts

    def cuts_of(self, positions: Positions) -> list[Positions]:
        """Groups `positions` into as few batches as their shapes allow."""
        if self.has_one_shape or not len(positions):
            return [positions][: len(positions)]
        # Not by size: a training step's random draws follow this order, and stored runs replay it.
        order = (chosen := self.select(positions)).order_by_shape(by_size=False)
        order = np.arange(len(chosen)) if order is None else order
        return [positions[order[cut]] for cut in chosen.select(order).cuts(len(chosen))]

    def read(self, cuts: Iterable[Positions]) -> Iterator[Batch]:
        batches = self._data.survey.read([self._positions[cut] for cut in cuts])
        return batches if self._change is None else map(self._change, batches)

    @property
    def is_augmented(self) -> bool:
        """Whether the examples are others under other seeds. The first call reads them again."""
        return self._data.is_augmented

    def redrawn(self, positions: Positions, draw: int) -> Iterator[Batch]:
        """The examples at `positions` with another draw of augmentation, in any batches."""
        batches = self._data.redrawn(self._positions[positions], draw)
        return batches if self._change is None else map(self._change, batches)

    def checksums(self, positions: Positions, draw: int) -> Iterator[int]:
        return itertools.chain.from_iterable(map(checksums, self.redrawn(positions, draw)))

    def batches(self, size: int, span: range | None = None) -> Iterator[Batch]:
        return self.read(self.cuts(size, span))

    def batch(self, positions: Sequence[int] | Positions) -> Batch:
        """One batch of as many of `positions`, from the first on, as can run together."""
        chosen = self.select(positions)
        return next(chosen.read(chosen.cuts(len(chosen))[:1]))

    def first(self, most: int) -> Batch:
        return self.batch(range(min(most, len(self))))

    def fingerprint(self) -> str:
        survey = self._data.survey
        if survey.fingerprint and self._chosen is None and self._change is None:
            return survey.fingerprint
        size = max(1, _DIGESTED_BYTES // max(1, *(shape.example_bytes for shape in survey.shapes)))
        lengths = map(len, self._runs(np.arange(len(self))))
        runs = itertools.groupby(self.batches(size), Batch.layout)
        return fingerprint(len(self), map(RunDigest.of, (run for _, run in runs), lengths))

    def as_stored(self, stored: str) -> bool:
        """Whether `stored` is this data's fingerprint, now or as an earlier release read it.

        If it has other random draws, the data set takes those from now on. Version 1 files hashed
        a loader's own batches, with their padding.
        """
        if not stored.startswith(f"{len(self)} "):
            return False
        if stored == self.fingerprint():
            return True
        if (old := self.with_old_draws()) is not None and stored == old.fingerprint():
            self.close()
            vars(self._data).update(vars(old._data))
            return True
        if self._chosen is None and (padded := self._data.source.padded):
            with contextlib.suppress(Refusal):
                whole = Examples.from_source(padded, self.source, self._data.room)
                return stored == whole.fingerprint()
        return False

    def with_old_draws(self) -> "Examples | None":
        """These examples as release 0.2 augmented them, or None if that is as now."""
        if (reopen := self.origin.with_old_draws) is None:
            return None
        origin = self.origin._replace(with_old_draws=None)
        old = Examples.from_source(reopen(), self.source, self._data.room, origin)
        return replace(self, _data=old._data)

    def close(self) -> None:
        self._data.source.close()

    @functools.cached_property
    def _positions(self) -> Positions:
        return np.arange(len(self)) if self._chosen is None else self._chosen

    @functools.cached_property
    def _places(self) -> Tensor:
        places = np.full(len(self.whole), -1)
        places[self._positions] = np.arange(len(self))
        return torch.from_numpy(places)

    def _runs(self, positions: Positions) -> list[Positions]:
        numbers = self._data.survey.shape_numbers[self._positions[positions]]
        return np.split(positions, np.flatnonzero(np.diff(numbers)) + 1) if len(positions) else []


@dataclass
class _Given:
    batches: Sequence[Batch]
    padded = None

    @property
    def count(self) -> int:
        return sum(map(len, self.batches))

    def read(self, positions: Positions | None, room: int) -> Iterator[Batch]:
        return filter(len, self.batches)

    def close(self) -> None:
        pass
