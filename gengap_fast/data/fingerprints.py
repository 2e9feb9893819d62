"""Tells whether examples are the same as in another read, another call or another rank."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.digests import TensorDigest, digest, raw_bytes
from gengap_fast.data.batches import Batch
from gengap_fast.data.trees import Bundle, has_rows, leaves, map_leaves, tensors_in


def checksums(batch: Batch) -> NDArray[np.uint32]:
    """One for each example."""
    sums = [0] * len(batch)
    for leaf in filter(has_rows, leaves((batch.inputs, batch.targets))):
        if isinstance(leaf, Tensor):
            rows: Iterable[Any] = raw_bytes(leaf).reshape(len(leaf), leaf.nbytes // len(leaf))
        else:
            rows = (ascii(_described(row)).encode() for row in leaf)
        sums = list(map(zlib.crc32, rows, sums))
    return np.array(sums, dtype=np.uint32)


class RunDigest:
    """Of `count` neighbours of one shape, as if they were joined. Stored files hold these."""

    def __init__(self, first: Batch, count: int) -> None:
        def start(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.ndim:
                return TensorDigest(leaf.dtype, (count, *leaf.shape[1:]))
            return [] if has_rows(leaf) else _described(leaf)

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


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return digest([value])
    if isinstance(value, np.ndarray):
        return [_described(item) for item in value.flat]
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, bytes | os.PathLike):
        return hashlib.sha256(os.fsencode(value)).hexdigest()
    if hasattr(value, "__array_interface__"):
        return hashlib.sha256(np.ascontiguousarray(value).tobytes()).hexdigest()
    tensors = tensors_in(value.value if isinstance(value, Bundle) else value)
    # Another object's repr may hold its address.
    return digest(tensors) if tensors else type(value).__name__
