"""The tables of results, as text and as JSON. A cell's type says how it is printed."""

import json

from benchmarks.timing import Timing
from gengap_fast.common.memory import size_text
from gengap_fast.common.results import table


class Seconds(float):
    def __str__(self):
        return f"{self:.3g} s" if self >= 0.9995 else f"{self * 1e3:.3g} ms"


class Ratio(float):
    def __str__(self):
        return f"{self:.2f}x"


class Passes(float):
    def __str__(self):
        return f"{self:.2f}"


class Share(float):
    def __str__(self):
        return f"{self:.1%}"


class Bytes(int):
    @classmethod
    def of(cls, size):
        return None if size is None else cls(size)

    def __str__(self):
        return size_text(int(self))


def as_text(machine, tables):
    return "\n\n".join([machine, *(table(_shown(title, rows)) for title, rows in tables.items())])


def as_json(machine, tables):
    """Times are in seconds, sizes in bytes, and shares between 0 and 1. "shown" is the text."""

    def timing(value):
        return {"median": value.median, "spread": value.spread, "calls": len(value.seconds)}

    shown = {title: _shown(title, rows) for title, rows in tables.items()}
    return json.dumps(
        {"machine": machine, "tables": tables, "shown": shown}, default=timing, indent=1
    )


def _shown(title, rows):
    _, *columns = rows[0]
    return [[title, *columns], *([_text(cell) for cell in row.values()] for row in rows)]


def _text(cell):
    if isinstance(cell, Timing):
        return f"{Seconds(cell.median)} " + (
            "once" if cell.spread is None else f"±{cell.spread:.0%}"
        )
    return "-" if cell is None else str(cell)
