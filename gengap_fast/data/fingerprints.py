"""Tells whether examples are the same as in another read, another call or another rank."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.digests import TensorDigest, digest, raw_bytes
from gengap_fast.data.batches import Batch
from gengap_fast.data.trees import (
    Bundle,
    attributes,
    has_rows,
    leaves,
    map_leaves,
    tensors_in,
)
from gengap_fast.ecosystems.geometric import is_graph


def checksums(batch: Batch) -> NDArray[np.uint32]:
    """A checksum per example: the sum of its leaves' CRC-32, in any order. Indexes store it."""
    sums = np.zeros(len(batch), np.uint32)
    for leaf in filter(has_rows, leaves((batch.inputs, batch.targets))):
        sums += np.fromiter(map(zlib.crc32, _row_bytes(leaf)), np.uint32)
    return sums


def input_digests(batch: Batch) -> list[bytes]:
    """A digest of each example's inputs, long enough that no two of millions agree by chance."""
    inputs = batch.inputs
    inputs = (
        tuple(inputs[k] for k in sorted(inputs, key=str)) if isinstance(inputs, dict) else inputs
    )
    digests = [hashlib.sha256() for _ in range(len(batch))]
    for leaf in filter(has_rows, leaves(inputs)):
        shape = repr(tuple(leaf.shape[1:])).encode()
        for own, row in zip(digests, _row_bytes(leaf), strict=True):
            own.update(shape)
            own.update(row)
    return [own.digest()[:16] for own in digests]


def _row_bytes(leaf: Any) -> Iterable[Any]:
    if isinstance(leaf, Tensor):
        return raw_bytes(leaf).reshape(len(leaf), leaf.nbytes // len(leaf))
    return (ascii(_described(row)).encode() for row in leaf)


class RunDigest:
    """A digest of `count` consecutive examples of one shape, however batched. Files store it."""

    def __init__(self, first: Batch, count: int) -> None:
        def start(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.ndim:
                return TensorDigest(leaf.dtype, (count, *leaf.shape[1:]))
            return [] if has_rows(leaf) else _described(leaf, is_opened=False)

        self._tree = map_leaves(start, (first.inputs, first.targets))

    @classmethod
    def of(cls, batches: Iterator[Batch], count: int) -> "RunDigest":
        found = cls(first := next(batches), count)
        for batch in itertools.chain([first], batches):
            found.add(batch)
        return found

    def add(self, batch: Batch) -> None:
        def extend(leaf: Any, state: Any) -> None:
            if has_rows(leaf):
                state.extend(leaf if isinstance(leaf, Tensor) else _described(leaf))

        map_leaves(extend, (batch.inputs, batch.targets), self._tree)

    def result(self) -> Any:
        return map_leaves(lambda x: x.result() if isinstance(x, TensorDigest) else x, self._tree)


def fingerprint(count: int, runs: Iterable[RunDigest]) -> str:
    return f"{count} examples, {digest(run.result() for run in runs)}"


def _described(value: Any, is_opened: bool = True) -> Any:
    """A JSON description of `value`, for hashing.

    Only an example's own object has its attributes read: one it refers to may be a whole data set.
    """
    if isinstance(value, Tensor):
        return digest([value])
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_described(item, is_opened) for item in value.flat]
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, bytes | os.PathLike):
        return hashlib.sha256(os.fsencode(value)).hexdigest()
    if hasattr(value, "__array_interface__"):
        return hashlib.sha256(np.ascontiguousarray(value).tobytes()).hexdigest()
    if isinstance(value, Bundle):
        return _described(value.value)
    if isinstance(value, Mapping):
        return [[str(key), _described(item, is_opened)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_described(item, is_opened) for item in value]
    if isinstance(value, Set):
        return sorted(ascii(_described(item, is_opened)) for item in value)
    if isinstance(value, date | time | timedelta | Number | range):
        return repr(value)
    if is_graph(value):
        return _described(value.to_dict())
    if is_dataclass(value) and not isinstance(value, type):
        return [_described(getattr(value, one.name), is_opened) for one in fields(value)]
    if is_opened and not callable(value) and attributes(value):
        return _described(attributes(value), is_opened=False)
    # Another object's repr may hold its address.
    return digest(tensors) if (tensors := tensors_in(value)) else type(value).__name__
