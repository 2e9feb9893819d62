"""Reads a data set once to learn its shapes and labels, and keeps it if there is room."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.memory import Tidier, size_text
from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions, joined
from gengap_fast.data.fingerprints import RunDigest, checksums, fingerprint
from gengap_fast.data.padding import Lengths, lengths_of, outline_of
from gengap_fast.data.shuffling import Opening, require_fixed_order
from gengap_fast.data.sources import DataSource, Sequential

# What a tensor takes beside its values, which counts for small examples that come one by one.
_BATCH_OVERHEAD = 512
_TRIED_AGAIN = 8


class Shape(NamedTuple):
    example_bytes: int
    runs_alone: bool
    columns: frozenset[str]  # the names of its inputs, if they have any
    outline: Hashable
    lengths: Lengths


class Survey:
    """One pass over a data set, which records each example's shape and label.

    It takes about 20 bytes an example, beside the examples that it keeps.
    """

    def __init__(self, source: DataSource, name: str, room: int) -> None:
        self.source, self._name, self._room = source, name, room
        self._tidy = Tidier(2 * room)
        self.shapes: list[Shape] = []
        self.shape_numbers = np.empty(0, np.int64)  # each example's
        self.labels: Tensor | None = None  # the targets, if each is one number
        self.kept: list[Batch] | None = None  # all the examples of each shape
        self.fingerprint: str | None = None  # if they are not kept, and it came for free

    def run(self) -> None:
        known: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        numbers, counts, labels = [], [], []
        sums: list[NDArray[np.uint32]] = []
        waiting: list[Batch] = []
        size, whole = 0, None
        stream = self.source if isinstance(self.source, Sequential) else None
        opening = Opening() if stream and stream.may_shuffle else None
        for batch in self.source.read(None, self._room):
            numbers.append(number := known[batch.layout()])
            counts.append(len(batch))
            if opening:
                opening.add(batch)
            size += (own := batch.nbytes()) + _BATCH_OVERHEAD
            if number == len(self.shapes):
                columns = frozenset(batch.inputs if isinstance(batch.inputs, dict) else ())
                sizes = outline_of(batch), lengths_of(batch)
                self.shapes.append(Shape(own // len(batch), batch.runs_alone, columns, *sizes))
            if isinstance(batch.targets, Tensor) and batch.targets.numel() == len(batch):
                labels.append(batch.targets.to("cpu", copy=True))
            waiting.append(batch)
            if size <= self._room:
                continue
            if is_first := not sums:
                whole = RunDigest(waiting[0], self.source.count) if self.source.count else None
            for batch in waiting:
                sums.append(checksums(batch))
                if whole and len(known) == 1:
                    whole.add(batch)
            waiting.clear()
            self._tidy()
            if is_first:
                self._require_replayable(np.concatenate(sums))
        if not counts:
            raise Refusal(f"{self._name} is empty. It needs at least one example.")
        if stream and opening:
            require_fixed_order(opening, map(stream.redrawn, itertools.count(1)), self._name)
        self.shape_numbers = np.repeat(numbers, counts)
        if len(labels) == len(counts):
            shape = (-1,) if all(part.ndim == 1 for part in labels) else (-1, 1)
            self.labels = torch.cat([part.reshape(shape) for part in labels])
        if sums:
            self._checksums = np.concatenate(sums)
            self.fingerprint = (
                fingerprint(sum(counts), [whole]) if whole and len(known) == 1 else None
            )
            return
        by_shape: list[list[Batch]] = [[] for _ in known]
        for number, batch in zip(numbers, waiting, strict=True):
            by_shape[number].append(batch)
        self.kept = list(map(joined, by_shape))
        self._places = np.empty(sum(counts), np.int64)
        order = self.shape_numbers.argsort(kind="stable")
        self._places[order] = np.concatenate([np.arange(len(batch)) for batch in self.kept])

    def read(self, cuts: Sequence[Positions]) -> Iterator[Batch]:
        """A batch for each cut, whose examples have one shape."""
        if self.kept is None:
            yield from self._read_again(cuts)
            return
        for cut in cuts:
            places = self._places[cut]
            is_slice = places[-1] - places[0] == len(cut) - 1 and (np.diff(places) == 1).all()
            which = slice(places[0], places[-1] + 1) if is_slice else places
            yield self.kept[self.shape_numbers[cut[0]]].take(which)

    def _read_again(self, cuts: Sequence[Positions]) -> Iterator[Batch]:
        runs = self.source.read(np.concatenate(cuts), self._room) if cuts else iter(())
        rest = None
        for cut in cuts:
            parts, missing = [], len(cut)
            while missing:
                run = rest or next(runs, None)
                if run is None or (run is not rest and not self._is_as_before(run)):
                    raise self._not_replayable()
                parts.append(run.take(slice(missing)))
                rest, missing = run.take(slice(missing, None)), missing - len(parts[-1])
            self._tidy()
            yield joined(parts)

    def _is_as_before(self, batch: Batch) -> bool:
        return np.array_equal(checksums(batch), self._checksums[batch.rows.numpy()])

    def _require_replayable(self, sums: NDArray[np.uint32]) -> None:
        """Raises early if data that is too large to hold would not be the same when read again.

        A stream is not tried again here, as a second pass could spoil the one in progress.
        """
        self._checksums, first = sums, np.arange(min(len(sums), _TRIED_AGAIN))
        if isinstance(self.source, Sequential):
            if self.source.is_one_shot:
                raise self._not_replayable()
        elif not all(map(self._is_as_before, self.source.read(first, self._room))):
            raise self._not_replayable()

    def _not_replayable(self) -> Refusal:
        return Refusal(
            f"{self._name} is larger than the {size_text(self._room)} that max_memory leaves for "
            "it, so it must be read again, and it does not give the same examples twice. Pass a "
            "Dataset or a DataLoader that keeps its order and draws only from the global "
            "generators of torch, NumPy and Python. Or raise max_memory."
        )
