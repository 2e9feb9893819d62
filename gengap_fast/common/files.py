"""Paths from users, and writing a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Of the folder in which a file is written before it takes its place.
PARTIAL_PREFIX = ".gengap-partial-"


def checked_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"{name} must be a path, not {path!r}.")
    return Path(path).expanduser()


@contextlib.contextmanager
def replacing(path: Path, failure: type[Exception] = OSError) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. `failure` is the writer's error."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as folder:
            partial = Path(folder, "file")
            # A writer may make its file private, whatever the umask.
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except (failure, OSError) as error:
        raise OSError(
            f"{path} could not be written, and what was stored before is intact: {error}"
        ) from error
