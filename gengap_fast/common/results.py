"""The base of the result classes."""

import dataclasses
import math
import unicodedata
from pathlib import Path
from typing import Any

from torch import Tensor


class Result:
    """A base class that gives a dataclass of tensors a `to_dict` method."""

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain JSON types. NaN and infinity, which JSON lacks, become None."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {f.name: plain_json(getattr(self, f.name)) for f in fields if f.name[0] != "_"}


def plain_json(value: Any) -> Any:
    """`value` in plain JSON types: tensors become lists, and NaN and infinity become None."""
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, dict):
        return {key: plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def displayable(text: str) -> str:
    """Escapes only what a page or a picture cannot hold. Joiners and wide spaces stay."""
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" else c
        for c in text
    )


def table(rows: list[list[str]]) -> str:
    """Aligned text: the first column to the left, the others to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
