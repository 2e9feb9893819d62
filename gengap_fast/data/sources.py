"""Reads examples from users' data, the same way each time: by index, or from the start."""

import contextlib
import functools
import itertools
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from gengap_fast.common.messages import Refusal
from gengap_fast.common.randomness import drawing_from, keeping_random_state, seed_all
from gengap_fast.data.batches import Batch, Positions, joined
from gengap_fast.data.collating import ByIndex
from gengap_fast.data.draws import Draws
from gengap_fast.data.trees import leaves
from gengap_fast.ecosystems.datasets import is_plain_table

_RUN_BYTES = 16 << 10
_LARGEST_CHUNK = 32


class DataSource(Protocol):
    @property
    def count(self) -> int | None:
        """The number of examples, or None if only reading them would tell."""

    @property
    def padded(self) -> "DataSource | None":
        """A loader's own padded batches, if any, to match fingerprints in version 1 files."""

    def read(self, positions: Positions | None, room: int) -> Iterator[Batch]:
        """Yields the examples at `positions`, or all, reading at most `room` bytes ahead.

        The batches may have any size.
        """

    def close(self) -> None:
        """Stops any worker processes. The source can still be read afterwards."""


@dataclass
class Items(Dataset[Any]):
    """A data set that maps a chunk of positions to collated batches. Each worker has a copy.

    Positions past the end start again, with another random draw on each lap.
    """

    dataset: Any
    indices: range | Positions  # of the data set, by position
    collation: Callable[[list[Any]], list[Batch]]
    name: str
    draws: Draws
    fetch: Callable[[Any, int], Any] = operator.getitem
    _is_random: bool = False

    def __post_init__(self) -> None:
        self._places = self.draws.places(self.dataset, self.indices)

    def __getitem__(self, positions: Positions) -> list[Batch] | bytes:
        with keeping_random_state():
            batches = self._batches(positions.tolist())
        runs, done = [], 0
        for _, alike in itertools.groupby(batches, Batch.layout):
            run = joined(list(alike))
            runs.append(
                replace(
                    run,
                    rows=torch.from_numpy(positions[done : done + len(run)] % len(self.indices)),
                )
            )
            done += len(run)
        if get_worker_info() is None:
            return runs
        # A worker sends each tensor through a file descriptor, and those are limited. So anything
        # but one plain batch is pickled.
        is_few = len(runs) == 1 and not any(
            isinstance(x, np.ndarray) for x in leaves((run.inputs, run.targets))
        )
        return runs if is_few else pickle.dumps(runs)

    def _batches(self, positions: list[int]) -> list[Batch]:
        """Reads and collates. Seeding each example is slow, so that starts once anything draws."""
        # The loop below meets any error again, and says where.
        with contextlib.suppress(Exception):
            if not self._is_random:
                batches, self._is_random = drawing_from(
                    self._seed_for(positions[0]), lambda: self._collated(positions)
                )
                if not self._is_random or len(positions) == 1:
                    return batches
        batches = []
        for position in positions:
            seed_all(self._seed_for(position))
            try:
                batches += self._collated([position])
            except Exception as error:
                error.add_note(
                    f"That was in reading example {position % len(self.indices)} of {self.name}."
                )
                raise
        return batches

    def _seed_for(self, position: int) -> int:
        draw, own = divmod(position, len(self.indices))
        return self.draws.seed_for(own if self._places is None else int(self._places[own]), draw)

    def _collated(self, positions: list[int]) -> list[Batch]:
        indices = [int(self.indices[position % len(self.indices)]) for position in positions]
        if self.fetch is not by_index and is_plain_table(self.dataset):
            return self.collation(self.dataset.__getitems__(indices))
        return self.collation([self.fetch(self.dataset, index) for index in indices])


def by_index(dataset: Any, index: int) -> ByIndex:
    return ByIndex(dataset.__getitem__, index)


def _start_worker(users: Callable[[int], None] | None, number: int) -> None:
    """Puts the user's data set in the frozen worker info, then calls their `worker_init_fn`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users:
        users(number)


class _Requests:
    """A sampler that is told, before each pass, what to ask for."""

    chunks: Iterator[Positions]

    def __iter__(self) -> Iterator[Positions]:
        return self.chunks


class Indexed:
    def __init__(
        self, items: Items, workers: Mapping[str, Any], padded: DataSource | None = None
    ) -> None:
        """`workers` are keywords of a DataLoader."""
        self.padded = padded
        self._items, self._workers, self.count = items, workers, len(items.indices)
        self._idle: list[DataLoader[Any]] = []
        self._example_bytes = 0

    def read(self, positions: Positions | None, room: int) -> Iterator[Batch]:
        wanted = np.arange(len(self._items.indices)) if positions is None else positions
        ahead = 2 * self._workers.get("num_workers", 0) + 2

        def chunks() -> Iterator[Positions]:
            done = 0
            while done < len(wanted):
                fitting = room // ahead // self._example_bytes if self._example_bytes else 1
                yield (chunk := wanted[done : done + min(max(fitting, 1), _LARGEST_CHUNK)])
                done += len(chunk)

        for batch in itertools.chain.from_iterable(self._fetched(chunks())):
            self._example_bytes = max(self._example_bytes, batch.nbytes() // len(batch), 1)
            yield batch

    def close(self) -> None:
        self._idle.clear()

    def _fetched(self, chunks: Iterator[Positions]) -> Iterator[Any]:
        if not self._workers.get("num_workers"):
            yield from map(self._items.__getitem__, chunks)
            return
        options: dict[str, Any] = {
            "collate_fn": as_it_is,
            "generator": torch.Generator(),
            "persistent_workers": True,
            **self._workers,
            "worker_init_fn": functools.partial(_start_worker, self._workers["worker_init_fn"]),
        }
        # Workers are slow to start, so they are kept. A read inside another gets its own.
        loader = (
            self._idle.pop()
            if self._idle
            else DataLoader(self._items, None, sampler=_Requests(), **options)
        )
        loader.sampler.chunks = chunks  # type: ignore[attr-defined]
        try:
            for runs in loader:
                # Copying releases the file descriptor that the worker sent.
                yield (
                    pickle.loads(runs)
                    if isinstance(runs, bytes)
                    else [runs[0].take(np.arange(len(runs[0])))]
                )
        finally:
            self._idle.append(loader)


def as_it_is(value: Any) -> Any:
    return value


class Sequential:
    """A source that can only be iterated from the start. `split` turns its values into batches."""

    count = padded = None

    def __init__(
        self,
        data: Iterable[Any],
        split: Callable[[Any], Iterable[Batch]],
        draws: Draws,
        may_shuffle: bool = True,
    ) -> None:
        self._data, self._split, self._draws = data, split, draws
        self.is_one_shot = isinstance(data, Iterator)
        self.may_shuffle = may_shuffle and not self.is_one_shot
        self._paused: tuple[Iterator[Batch], Batch] | None = None

    def read(self, positions: Positions | None, room: int) -> Iterator[Batch]:
        if positions is None:
            yield from self._from_the_start(self._draws)
            return
        (rest, batch), self._paused = self._paused or (iter(()), None), None
        while len(positions):
            if batch is None or positions[0] < batch.rows[0]:
                rest = self._from_the_start(self._draws)
            if batch is None or not batch.rows[0] <= positions[0] <= batch.rows[-1]:
                batch = next((later for later in rest if positions[0] <= later.rows[-1]), None)
            if batch is None:
                return
            places = positions[: len(batch)] - int(batch.rows[0])
            inside = np.logical_and.accumulate((places >= 0) & (places < len(batch)))
            positions = positions[inside.sum() :]
            # Saved before the yield, as the caller may not resume this generator.
            self._paused = None if len(positions) else (rest, batch)
            yield batch.take(places[inside])

    def close(self) -> None:
        self._paused = None

    def redrawn(self, draw: int) -> Iterator[Batch]:
        """A pass under other seeds."""
        return self._from_the_start(self._draws._replace(seed=self._draws.seed + draw))

    def _from_the_start(self, draws: Draws) -> Iterator[Batch]:
        count, values, end = 0, None, object()
        value, most = None, 1
        while value is not end:
            batches, size = list[Batch](), 0
            # Saving the generators takes longer than a small item, so a growing run shares that.
            with contextlib.nullcontext() if self.is_one_shot else keeping_random_state():
                while len(batches) < most and size < _RUN_BYTES:
                    # A one-shot iterator is never read again, so it keeps the caller's seeding.
                    if not self.is_one_shot:
                        seed_all(draws.seed_for(count))
                    values = iter(self._data) if values is None else values
                    if (value := next(values, end)) is end:
                        break
                    for batch in filter(len, self._split(value)):
                        batches.append(replace(batch, rows=batch.rows + count))
                        count, size = count + len(batch), size + batch.nbytes()
            yield from batches
            most = 1 if self.is_one_shot else 1 + count // 8


@dataclass
class Subset:
    """Some examples of a source, numbered anew. Each keeps its own random draws."""

    source: DataSource
    positions: Positions  # ascending
    name: str
    padded = None

    @property
    def count(self) -> int:
        return len(self.positions)

    def read(self, positions: Positions | None, room: int) -> Iterator[Batch]:
        wanted, done = np.arange(self.count) if positions is None else positions, 0
        for batch in self.source.read(self.positions[wanted], room):
            yield replace(batch, rows=torch.from_numpy(wanted[done : done + len(batch)].copy()))
            done += len(batch)
        if done < len(wanted):
            raise Refusal(f"{self.name} ends before example {self.positions[wanted[done]]}.")

    def close(self) -> None:
        self.source.close()
