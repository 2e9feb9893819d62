"""Checks and times the contenders of each workload, and lays out the closing table."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import floors
from benchmarks.timing import Timing, interleaved, timed, with_peak_memory
from gengap_fast import active_backend, use_backend
from gengap_fast.common.memory import size_text
from gengap_fast.common.results import table
from gengap_fast.kernels import cpu

OURS, PLAIN, BEST = "ours", "plain torch", "best torch"


@dataclass
class Row:
    name: str
    timings: dict[str, Timing]
    memory: dict[str, int | None]
    wrong: dict[str, float]
    floor: float


@dataclass
class Overhead:
    """Times of a whole training step, and of what the monitor or plain torch adds to one."""

    name: str
    step: Timing
    monitored_step: Timing
    monitor: Timing
    plain: Timing


class Board:
    def __init__(self, device):
        self.device = device
        self.flops = floors.peak_flops(device)
        self.bandwidth = floors.read_bandwidth(device)
        self.rows = []
        self.overheads = []
        self.notes = []

    def race(
        self,
        name,
        ours,
        *,
        plain,
        tolerance,
        rounds,
        floor,
        passes=None,
        plain_once=False,
        peers=None,
    ):
        """`floor` is in seconds, and the time of `passes` is added to it.

        Of a list of functions as `plain`, the fastest races. `peers`, by name, are timed once.
        """
        if isinstance(plain, list):
            seconds = {function: timed(function, self.device)[0] for function in plain}
            plain = min(plain, key=seconds.get)
            times = ", ".join(map(_seconds, seconds.values()))
            self.notes.append(f"{name}: the ways of plain torch took {times}.")

        def best():
            with use_backend("reference"):
                return ours()

        contenders = {BEST: best, OURS: ours, **({PLAIN: plain} if plain else {}), **(peers or {})}
        memory, results, first_seconds = {}, {}, {}
        for label, function in contenders.items():
            memory[label], (first_seconds[label], results[label]) = with_peak_memory(
                lambda function=function: timed(function, self.device), self.device
            )
        errors = {
            label: float((result - results[BEST]).norm() / results[BEST].norm())
            for label, result in results.items()
        }
        assert errors[OURS] <= tolerance
        # Plain torch sums in float32 throughout, so it is held to less.
        wrong = {label: error for label, error in errors.items() if not error <= 1e-2}

        once = [*(peers or ()), *([PLAIN] if plain and plain_once else [])]
        skipped = {*wrong, *once}
        functions = {label: f for label, f in contenders.items() if label not in skipped}
        timings = interleaved(
            functions | ({"passes": passes} if passes else {}), rounds, self.device
        )
        timings |= {label: Timing([first_seconds[label]]) for label in once if label not in wrong}
        floor += timings.pop("passes").median if passes else 0
        self.rows.append(Row(name, timings, memory, wrong, floor))

    def report(self):
        header = ["", OURS, PLAIN, BEST, "floor", "plain/ours", "best/ours", "ours/floor"]
        lines = [[*header, "memory", "of plain"]]
        for row in self.rows:
            ours = row.timings[OURS].median
            times = [_time_cell(row, label) for label in (OURS, PLAIN, BEST)]
            ratios = [
                f"{row.timings[label].median / ours:.2f}x" if label in row.timings else "-"
                for label in (PLAIN, BEST)
            ]
            memory = [row.memory.get(label) for label in (OURS, PLAIN)]
            memory = ["-" if size is None else size_text(size) for size in memory]
            floor = [_seconds(row.floor), f"{ours / row.floor:.2f}x"]
            lines.append([row.name, *times, floor[0], *ratios, floor[1], *memory])
        tables = [lines] if self.rows else []
        if peers := [cells for row in self.rows for cells in _peer_cells(row)]:
            tables.append([["", "peer", "its time", "peer/ours", "its memory"], *peers])
        if self.overheads:
            header = ["", "step", "monitor", "monitor/step", "plain torch/step", "with/without"]
            tables.append([header, *map(_overhead_cells, self.overheads)])
        return f"{self._machine()}\n" + "\n\n".join([*map(table, tables), *self.notes])

    def _machine(self):
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            hardware = f"{_processor()}, {cpu.instruction_set()}, {cpu.thread_count()} threads"
        return (
            f"{hardware}; torch {torch.__version__}; back end {active_backend(self.device)}; "
            f"peak {self.flops / 1e9:.0f} GFLOP/s; reads {self.bandwidth / 1e9:.1f} GB/s"
        )


def _processor():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def _seconds(value):
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def _peer_cells(row):
    for label, size in row.memory.items():
        if label not in (OURS, PLAIN, BEST):
            timing = row.timings.get(label)
            ratio = f"{timing.median / row.timings[OURS].median:.2f}x" if timing else "-"
            yield [row.name, label, _time_cell(row, label), ratio, size_text(size) if size else "-"]


def _overhead_cells(row):
    times = [f"{_seconds(t.median)} ±{t.spread:.0%}" for t in (row.step, row.monitor)]
    shares = [f"{added.median / row.step.median:.2%}" for added in (row.monitor, row.plain)]
    return [row.name, *times, *shares, f"{row.monitored_step.median / row.step.median:.3f}x"]


def _time_cell(row, label):
    if label in row.wrong:
        return f"wrong by {row.wrong[label]:.0e}"
    if label not in row.timings:
        return "-"
    timing = row.timings[label]
    return _seconds(timing.median) + (
        " once" if timing.spread is None else f" ±{timing.spread:.0%}"
    )
