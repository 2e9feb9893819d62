"""Paths from users, and writing a file whole or not at all."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gengap_fast.common.memory import size_text
from gengap_fast.common.messages import Refusal

# The name prefix of the folder in which a file is written before it is moved into place.
PARTIAL_PREFIX = ".gengap-partial-"


class FullDiskError(OSError, Refusal):
    """A refusal that can also be caught as OSError, as a failed write is."""


def checked_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise Refusal(f"{name} must be a path, not {path!r}.")
    return Path(path).expanduser()


def require_replaceable(path: Path) -> None:
    if path.is_dir():
        raise Refusal(f"{path} is a folder. Give the path of a file.")
    if path.exists() and not path.is_file():
        raise Refusal(f"{path} is a device, a pipe or a socket. Give the path of a regular file.")


def require_not_among(inputs: Iterable[Path], path: Path, name: str, input_name: str) -> None:
    """Raises if the output `path` is one of the `inputs`, under any name or link."""
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise Refusal(
            f"{name} is {str(path)!r}, which holds {input_name}. Writing there would destroy it, "
            "so give another path."
        )


def require_disk(what: str, size: int, folder: Path, advice: str, has_part: bool = True) -> None:
    """Refuses `size` bytes that cannot fit in `folder`, before any work is spent on them.

    With `has_part`, the files that an earlier call has written there are a part of them.
    """
    if has_part:
        size -= sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    folder = folder.resolve()
    disk = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    # Some network file systems state no size at all.
    if disk.total and size > disk.free:
        raise FullDiskError(
            f"{what} needs {size_text(size)}, and the disk of {folder} has {size_text(disk.free)} "
            f"free. {advice}"
        )


@contextlib.contextmanager
def replacing(path: Path, failure: type[Exception] = OSError) -> Iterator[Path]:
    """Yields a temporary file that then replaces `path`. `failure` is the writer's error type."""
    require_replaceable(path)
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as folder:
            partial = Path(folder, "file")
            # A writer may make its file private, whatever the umask.
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)
            if path.exists():
                _copy_permissions(path, partial)
            partial.replace(path)
    except (failure, OSError) as error:
        raise OSError(
            f"{path} could not be written, and what was stored before is intact: {error}"
        ) from error


def _copy_permissions(old: Path, new: Path) -> None:
    """Copies the mode and access lists, and the owner and group as far as this user may."""
    status = old.stat()
    shutil.copystat(old, new)
    os.utime(new)
    if not hasattr(os, "chown"):  # Windows
        return
    for owners in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, *owners)
    if new.stat().st_gid != status.st_gid:
        # A different group must not gain the old group's rights.
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
