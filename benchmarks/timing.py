"""Times contenders in turn, in one process."""

import ctypes
import gc
import re
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Timing:
    seconds: list[float]

    @property
    def median(self):
        return statistics.median(self.seconds)

    @property
    def spread(self):
        """Half the range between the quartiles, over the median."""
        if len(self.seconds) < 2:
            return None
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2 / self.median


def timed(function, device):
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    result = function()
    synchronize()
    return time.perf_counter() - start, result


def interleaved(functions, rounds, device):
    """A round runs each function in turn: a short one several times, to even out the noise."""
    timings = {name: Timing([]) for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            deadline = time.perf_counter() + 0.5
            while time.perf_counter() < deadline:
                timings[name].seconds.append(timed(function, device)[0])
    return timings


def with_peak_memory(function, device):
    """Returns the most memory that the call added, or None where that cannot be read."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = function()
        return torch.cuda.max_memory_allocated() - before, result
    if sys.platform != "linux":
        return None, function()
    # Memory that was freed but kept by the allocator would hide what the call needs.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak_resident_bytes()
    result = function()
    return _peak_resident_bytes() - before, result


def _peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
