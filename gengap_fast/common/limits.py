"""The limits on this process's memory that the machine's free memory does not show."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 62
# For cgroup v2 and v1: the subfolder, the limit's file, the usage's file, and the prefix of the
# keys in memory.stat.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def left_by_limits() -> Iterator[int]:
    """The bytes left under each limit: `ulimit`'s, and a container's or a Slurm job's."""
    if sys.platform != "linux":
        return
    import resource

    for kind, use in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - getattr(psutil.Process().memory_info(), use)
    for group, names in _limited_groups(_MEMBERSHIPS, _GROUPS):
        with contextlib.suppress(OSError, ValueError):
            yield _left_in(group, *names)


@functools.cache
def _limited_groups(memberships: Path, root: Path) -> list[tuple[Path, list[str]]]:
    """The control groups that limit this process. Cached, as the search would slow small calls."""
    groups = []
    with contextlib.suppress(OSError):
        for line in memberships.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            for version in _VERSIONS.keys() & controllers.split(","):
                folder, *names = _VERSIONS[version]
                # Any group above may set the limit, and a container may see its own as the root.
                for group in (
                    root / folder / p.relative_to("/") for p in (Path(own), *Path(own).parents)
                ):
                    with contextlib.suppress(OSError, ValueError):
                        if int((group / names[0]).read_text()) < _NO_LIMIT:
                            groups.append((group, names))
    return groups


def _left_in(group: Path, limit: str, use: str, prefix: str) -> int:
    """The bytes left in a control group. Cached files count as free, as the system drops them."""
    left = int((group / limit).read_text()) - int((group / use).read_text())
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return left + sum(int(counts.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
