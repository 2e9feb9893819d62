"""How much memory there is, and how much a call may use."""

import math
import numbers
import re

import psutil
import torch

_PREFIXES = "KMGT"
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def memory_budget(max_memory: float | str | None, device: torch.device) -> int:
    """`max_memory` in bytes. The default is between a quarter and a half of what is free."""
    if max_memory is None:
        # A power of two, so that the tiles, and with them the last bits, are the same next time.
        return 1 << (free_memory(device).bit_length() - 2)
    size = math.nan
    if isinstance(max_memory, str):
        if match := _SIZE.fullmatch(max_memory):
            power = _PREFIXES.index(match[2].upper()) + 1 if match[2] else 0
            size = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(max_memory, numbers.Real):
        size = float(max_memory)
    if not 1 <= size < math.inf:
        raise ValueError(f'max_memory is {max_memory!r}. Give bytes, or text such as "2GiB".')
    return int(size)


def size_text(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1024)), len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{size:.0f} bytes"


def require_room(what: str, size: int, device: torch.device, alternative: str) -> None:
    """Refuses a result that cannot fit, before any work is spent on it."""
    if size > (free := free_memory(device)):
        raise ValueError(
            f"{what} needs {size_text(size)}, and {device} has {size_text(free)} free. "
            + alternative
        )
