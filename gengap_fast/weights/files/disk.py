"""Reads parts of a file that another process may rewrite at any moment.

Files are not mapped into memory: reading a map of a file that has shrunk kills the process.
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from gengap_fast.common.messages import MissingFileError, Refusal
from gengap_fast.weights.deferred import Deferred, Rows, new_slab, rows_of

# How long a file system's clock may stand still: a kernel's tick, or two whole seconds.
_FINE_TICK, _COARSE_TICK = 0.011, 2.0


def unreadable(path: Path, cause: str) -> Refusal:
    return Refusal(f"Cannot read {str(path)!r}: {cause}")


class File:
    """A file as it is when this is made. Once it has changed, every read raises."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
        except FileNotFoundError:
            raise MissingFileError(f"Cannot read {str(path)!r}: there is no such file.") from None
        except OSError as error:
            raise unreadable(path, f"{error.strerror}.") from error
        if not stat.S_ISREG(status.st_mode):
            raise unreadable(path, "it is not a regular file.")
        self.size, self.stamp = status.st_size, _stamp(status)
        # A write in the same tick as the last one would leave the stamp as it is.
        tick = _FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
        if abs(age := time.time() - status.st_ctime) < tick:
            time.sleep(tick - age)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Opens the file for one read, so that a thousand checkpoints hold no descriptors."""
        try:
            with self.path.open("rb") as stream:
                yield stream
        except Exception as error:
            self.require_unchanged()
            if isinstance(error, OSError) and error.strerror:
                raise unreadable(self.path, f"{error.strerror}.") from error
            raise
        self.require_unchanged()

    def require_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if _stamp(self.path.stat()) == self.stamp:
                return
        raise unreadable(
            self.path, "it changed during the call. Compare a copy that nothing is writing to."
        )

    def read(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        values = new_slab([count], dtype, torch.device("cpu"))
        with self.opened() as stream:
            stream.seek(offset)
            if stream.readinto(values.view(torch.uint8).numpy()) != values.nbytes:  # type: ignore[attr-defined]
                raise unreadable(self.path, "it is cut off.")
        return values


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a tensor spans, from its first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def on_disk(file: File, offset: int, layout: Tensor) -> Deferred:
    """The tensor at a byte of a file. `layout` is a meta tensor of its shape, strides and dtype."""
    dtype, shape, strides = layout.dtype, layout.shape or (1,), layout.stride() or (1,)

    def read(rows: slice) -> Tensor:
        start, stop, _ = rows.indices(shape[0])
        part = stop - start, *shape[1:]
        first = offset + start * strides[0] * dtype.itemsize
        return file.read(first, extent(part, strides), dtype).as_strided(part, strides)

    def open() -> Rows:
        # A transposed tensor's rows lie among each other.
        are_apart = shape[0] == 1 or strides[0] >= extent(shape[1:], strides[1:])
        return read if are_apart else rows_of(read(slice(None)))

    tensor = Deferred(layout.shape, open, dtype)
    if layout.numel():
        tensor.origin = file.stamp, offset, dtype, layout.shape, strides
    return tensor
