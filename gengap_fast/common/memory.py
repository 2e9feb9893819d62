"""How much memory there is, and how much a call may use."""

import ctypes
import math
import numbers
import re
import sys

import psutil
import torch

from gengap_fast.common.limits import left_by_limits
from gengap_fast.common.messages import Refusal

_LEAST_DATA, _LEAST_SLACK = 256 << 10, 8 << 20
_PREFIXES = "KMGT"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return max(min([psutil.virtual_memory().available, *left_by_limits()]), 0)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def memory_budget(max_memory: float | str | None, device: torch.device) -> int:
    """`max_memory` in bytes. The default is between a quarter and a half of what is free."""
    if max_memory is None:
        # A power of two, so that the tiles, and with them the last bits, are the same next time.
        return 1 << max(free_memory(device).bit_length() - 2, 0)
    size = math.nan
    if isinstance(max_memory, str):
        if match := _SIZE.fullmatch(max_memory):
            power = _PREFIXES.index(match[2].upper()) + 1 if match[2] else 0
            size = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(max_memory, numbers.Real):
        size = float(max_memory)
    if not 1 <= size < math.inf:
        raise Refusal(f'max_memory is {max_memory!r}. Give bytes, or text such as "2GiB".')
    return int(size)


def room_for_data(max_memory: float | str | None, is_one_shot: bool) -> int:
    """The bytes of a data set that may stay in memory. A one-shot iterator gets more."""
    share = (2 if max_memory is None else 8) // (4 if is_one_shot else 1)
    return max(memory_budget(max_memory, torch.device("cpu")) // max(share, 1), _LEAST_DATA)


class Tidier:
    """Hands freed memory back to the system once the process has grown by `slack` bytes.

    glibc reuses torch's aligned blocks badly, so a loop that frees all it takes can still grow.
    """

    def __init__(self, slack: int) -> None:
        self._slack = max(slack, _LEAST_SLACK)
        self._ceiling = _resident_bytes() + self._slack

    def __call__(self) -> None:
        if sys.platform == "linux" and _resident_bytes() > self._ceiling:
            getattr(ctypes.pythonapi, "malloc_trim", int)(0)
            self._ceiling = _resident_bytes() + self._slack


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def size_text(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1024)), len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{size:.0f} bytes"


def more_memory(size: int) -> str:
    """The keyword that allows `size` bytes."""
    return f'max_memory="{-(-size // 10**6)}MB"'


def require_room(what: str, size: int, device: torch.device, alternative: str) -> None:
    """Refuses a result that cannot fit, before any work is spent on it."""
    if size > (free := free_memory(device)):
        raise Refusal(
            f"{what} needs {size_text(size)}, and {device} has {size_text(free)} free. "
            + alternative
        )
