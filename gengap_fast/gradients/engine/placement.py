"""Where the large tensors of each parameter are summed and kept: its factors, bases and weights.

They lie on the parameter's own device or, for a sharded model, on one rank. Either way a reader
gets a tensor on the call's device, which is lazy if the values lie elsewhere.
"""

import contextlib
import functools
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gengap_fast.common.lazy import Lazy, Source, at_home, whole
from gengap_fast.gradients.engine.link import Link, Remote
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.storage.records import Record, Tensors

Value = TypeVar("Value")
# Takes gradients by parameter, each with a method `to`, and any other arguments.
Take = Callable[..., None]
# Reads a record, lazily if asked to.
Read = Callable[[bool], Record | None]

# A wider side has no basis.
_WIDEST = 8192


class Placement:
    """For a model that each rank has whole, on one device or several."""

    def __init__(
        self, ranks: Ranks, device: torch.device, parameters: Mapping[str, Tensor]
    ) -> None:
        self._ranks, self._device = ranks, device
        self._devices = {name: p.device for name, p in parameters.items() if p.device != device}
        self.peers = ranks  # those that each have a term of what this rank sums

    def device_of(self, name: str) -> torch.device:
        return self._devices.get(name, self._device)

    def place_of(self, name: str) -> object:
        """Equal for parameters whose tensors share a memory."""
        return self.device_of(name)

    def holds(self, name: str) -> bool:
        return True

    def completed(self, table: Tensor) -> Tensor:
        """Fills in the zeros that stand for what this rank does not hold."""
        return table

    @contextlib.contextmanager
    def collecting(self, take: Take) -> Iterator[Take]:
        """Yields a function that has `take` run where each parameter's tensors are."""

        def send(parts: Mapping[str, Any], *more: Any) -> None:
            for device, own in self._by_place(parts).items():
                take({name: part.to(device) for name, part in own.items()}, *more)

        yield send if self._devices else take

    def each(self, compute: Callable[[str], Value], names: Iterable[str]) -> dict[str, Value]:
        """Computes each value wherever it is to be held."""
        return {name: self._served(compute(name)) for name in names}

    def once(
        self, compute: Callable[[str], Tensors], names: Collection[str]
    ) -> Iterator[tuple[str, Tensors]]:
        """As `each`, for values that would differ if several ranks computed them."""
        for name, found in self._ranks.map(compute, list(names)):
            yield name, self._served({k: x.to(self.device_of(name)) for k, x in found.items()})

    def beside(self, compute: Callable[[str, Tensor], Value], tensors: Tensors) -> dict[str, Value]:
        """Computes a value from each tensor, where that is held."""
        return {name: self._served(compute(name, at_home(x))) for name, x in tensors.items()}

    def placed(self, record: Record) -> Record:
        """Moves each tensor whose key ends in "/" and a parameter's name to that one's place."""

        def place(key: str) -> Tensor:
            tensor = record.tensors[key]
            plain = whole(tensor) if _is_remote(tensor) else at_home(tensor)
            return plain.to(self.device_of(_name_in(key)))

        return record._replace(tensors=self.each(place, record.tensors))

    def read(self, read: Read, *, on_first: bool) -> Record | None:
        """A stored record. With `on_first`, only rank 0 sees the file, and the record is placed."""
        if not on_first:
            return read(False)
        record = self._ranks.from_first(lambda: read(False))
        return record and self.placed(record)

    def _by_place(self, parts: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
        found: dict[Any, dict[str, Any]] = defaultdict(dict)
        for name, part in parts.items():
            found[self.place_of(name)][name] = part
        return found

    def _served(self, value: Value) -> Value:
        def served(x: Tensor) -> Tensor:
            if x.device == self._device:
                return x
            return Lazy(
                Source(x.shape, x.dtype, self._device, functools.partial(x.to, self._device), x)
            )

        return tree_map_only(Tensor, served, value) if self._devices else value


class Spread(Placement):
    """For a sharded model. A parameter's tensors belong to one rank, which gets its gradients."""

    def __init__(self, link: Link, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(link.ranks, link.device, {})
        self._link, self.peers = link, Ranks()
        self._owners = self._dealt({name: _size(p.shape) for name, p in parameters.items()})

    def place_of(self, name: str) -> int:
        return self._owners.get(name, zlib.crc32(name.encode()) % self._ranks.size)

    def holds(self, name: str) -> bool:
        return self.place_of(name) == self._ranks.rank

    def completed(self, table: Tensor) -> Tensor:
        return self._ranks.sum_(table)

    @contextlib.contextmanager
    def collecting(self, take: Take) -> Iterator[Take]:
        with self._link.taking(take) as post:

            def send(parts: Mapping[str, Any], *more: Any) -> None:
                if own := self._by_place(parts):
                    post([(own[k], *more) if k in own else None for k in range(self._ranks.size)])

            yield send

    def each(self, compute: Callable[[str], Value], names: Iterable[str]) -> dict[str, Value]:
        names = list(names)
        return self._link.shared({name: compute(name) for name in names if self.holds(name)}, names)

    def once(
        self, compute: Callable[[str], Tensors], names: Collection[str]
    ) -> Iterator[tuple[str, Tensors]]:
        return iter(self.each(compute, names).items())

    def beside(self, compute: Callable[[str, Tensor], Value], tensors: Tensors) -> dict[str, Value]:
        homes = {name: at_home(tensor) for name, tensor in tensors.items()}
        own = {name: compute(name, x) for name, x in homes.items() if not isinstance(x, Lazy)}
        return self._link.shared(own, tensors)

    def placed(self, record: Record) -> Record:
        others = {key: x for key, x in record.tensors.items() if not _is_remote(x)}
        return record._replace(tensors=record.tensors | self._taken(others))

    def read(self, read: Read, *, on_first: bool) -> Record | None:
        """Rank 0 reads one tensor at a time, for its owner."""
        own = {} if self._ranks.rank else {"file": read(True)}
        record: Record | None = self._link.shared(own, ["file"], are_read_in_turn=False)["file"]
        if record and not self._owners:
            sizes: dict[str, int] = defaultdict(int)
            for key, tensor in record.tensors.items():
                sizes[_name_in(key)] += tensor.nbytes
            self._owners = self._dealt(sizes)
        return record and record._replace(tensors=self._taken(record.tensors))

    def _taken(self, tensors: Tensors) -> Tensors:
        owned = sorted(filter(_name_in, tensors), key=lambda key: _turn(key, tensors[key]))
        found = {
            key: whole(tensor).to(self._device)
            for key, tensor in tensors.items()
            if not _name_in(key) or self.holds(_name_in(key))
        }
        return found | self._link.shared({key: found[key] for key in owned if key in found}, owned)

    def _dealt(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The largest first, each to the rank that has least so far."""
        loads, owners = [0] * self._ranks.size, {}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            owners[name] = rank = loads.index(min(loads))
            loads[rank] += sizes[name]
        return owners


def placement_of(ranks: Ranks, device: torch.device, parameters: Mapping[str, Tensor]) -> Placement:
    return Spread(ranks.link, parameters) if ranks.link else Placement(ranks, device, parameters)


def is_spread(record: Record) -> bool:
    return any(map(_is_remote, record.tensors.values()))


def _is_remote(tensor: Tensor) -> bool:
    return isinstance(tensor, Lazy) and isinstance(tensor.source, Remote)


def _name_in(key: str) -> str:
    return key.partition("/")[2]


def _turn(key: str, tensor: Tensor) -> Any:
    """Sorts the tensors of one kind by layer, as they are read."""
    return tensor.itemsize, re.sub(r"\d+", lambda digits: digits[0].zfill(9), _name_in(key))


def _size(shape: torch.Size) -> int:
    """About how many values a parameter's bases and eigenvalues have."""
    sides = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else ()
    return shape.numel() + sum(side * side for side in sides if side <= _WIDEST)
