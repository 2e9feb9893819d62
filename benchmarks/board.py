"""Checks and times the contenders of each workload, and keeps the tables of results."""

import platform
import re
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import floors
from benchmarks.report import Bytes, Ratio
from benchmarks.timing import Timing, interleaved, timed, with_peak_memory
from gengap_fast import active_backend, use_backend
from gengap_fast.kernels import cpu

OURS, PLAIN, REFERENCE = "ours", "plain torch", "reference"
# A contender whose first call takes longer than this is not called again.
LONGEST_REPEATED = 8


class Peer(NamedTuple):
    run: Callable
    expected: Callable | None = None  # if it cannot be asked for the workload's own result
    set_up: Callable = lambda: None  # which is not timed


class Board:
    def __init__(self, device):
        self.device = device
        self.flops = floors.peak_flops(device)
        self.bandwidth = floors.read_bandwidth(device)
        self.tables = defaultdict(list)

    def add(self, title, name, cells):
        self.tables[title].append({"name": name, **cells})

    def race(self, name, ours, *, plain, tolerances, rounds, floor=None, passes=(), peers=None):
        """`floor` is in seconds, and the time of the fastest of `passes` is added to it.

        `plain` is a list of ways, of which the fastest counts. `peers` are by name.
        `tolerances` are ours and the rivals', who sum in float32 and so are held to less.
        """

        def reference():
            with use_backend("reference"):
                return ours()

        racing, timings, faults = {REFERENCE: reference, OURS: ours}, {}, {}
        plain_seconds, expected = timed(reference, self.device)
        memory, (seconds, result) = with_peak_memory(lambda: timed(ours, self.device), self.device)
        assert _error(result, expected) <= tolerances[0]
        if seconds > LONGEST_REPEATED:
            racing, timings = {}, {REFERENCE: Timing([plain_seconds]), OURS: Timing([seconds])}

        ways = {f"{PLAIN} {number}": Peer(way) for number, way in enumerate(plain)}
        for label, (run, own_expected, set_up) in (ways | (peers or {})).items():
            try:
                set_up()
                seconds, result = timed(run, self.device)
            except ImportError:
                faults[label] = "not installed"
                continue
            except Exception as error:
                faults[label] = f"raises {type(error).__name__}"
                traceback.print_exc()
                continue
            error = _error(result, own_expected() if own_expected else expected)
            if not error <= tolerances[1]:
                faults[label] = f"wrong by {error:.0e}"
            elif seconds > LONGEST_REPEATED:
                timings[label] = Timing([seconds])
            else:
                racing[label] = run
        assert not faults.keys() & ways.keys()
        timings |= interleaved(racing | dict(enumerate(passes)), rounds, self.device)
        if passes:
            floor += min(timings[way].median for way in range(len(passes)))

        def over_ours(label):
            return Ratio(timings[label].median / timings[OURS].median) if label in timings else None

        fastest = min(ways, key=lambda label: timings[label].median, default=None)
        cells = {
            OURS: timings[OURS],
            "plain/ours": over_ours(fastest),
            "reference/ours": over_ours(REFERENCE),
            "ours/floor": floor and Ratio(timings[OURS].median / floor),
            "memory": Bytes.of(memory),
        }
        self.add("Workloads", name, cells)
        for label in peers or ():
            cells = {"peer": label, "time": faults.get(label) or timings[label]}
            self.add("Peers", name, cells | {"peer/ours": over_ours(label)})

    def machine(self):
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            hardware = f"{_processor()}, {cpu.instruction_set()}, {cpu.thread_count()} threads"
        return (
            f"{hardware}; torch {torch.__version__}; back end {active_backend(self.device)}; "
            f"peak {self.flops / 1e9:.0f} GFLOP/s; reads {self.bandwidth / 1e9:.1f} GB/s"
        )


def _error(result, expected):
    return float((result - expected).norm() / expected.norm())


def _processor():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
