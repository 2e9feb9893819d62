"""Where a monitor's numbers go: a callable, a TensorBoard writer, or a JSON Lines file."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

from gengap_fast.common.messages import Refusal
from gengap_fast.common.results import plain_json

Writer = Callable[[dict[str, float], int], object]


class ScalarWriter(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


Log = Writer | ScalarWriter | str | os.PathLike[str]


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def writer_for(log: Any) -> Writer:
    if isinstance(log, str | os.PathLike):
        return _JsonLines(Path(log).expanduser().absolute())
    if hasattr(log, "add_scalar"):
        return lambda values, step: [log.add_scalar(*entry, step) for entry in values.items()]
    if not callable(log):
        raise Refusal(
            "log must be a callable (values, step), a TensorBoard writer, or a path for JSON "
            f"Lines, not a {type(log).__name__}."
        )
    writer: Writer = log
    return writer


class _JsonLines:
    """Appends each line in one system call, so that a kill leaves only whole lines."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if is_first_rank():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.open("ab").close()
            except OSError as error:
                raise Refusal(f"Cannot write the log {str(path)!r}: {error}.") from error

    def __call__(self, values: dict[str, float], step: int) -> None:
        line = f"{json.dumps(plain_json({'step': step, **values}))}\n".encode()
        with self._path.open("ab", buffering=0) as file:
            size = file.tell() if file.seekable() else 0
            if size and not self._ends_a_line():
                line = b"\n" + line
            if file.write(line) != len(line):
                file.truncate(size)
                raise OSError(f"There is no room for another line in {str(self._path)!r}.")

    def _ends_a_line(self) -> bool:
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"
