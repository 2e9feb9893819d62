"""Wording that errors and warnings share."""

import inspect
import math
import operator
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class Refusal(ValueError, TypeError):
    """What this library raises on purpose, with the cause and a way out. Anything else is a bug."""


class MissingFileError(FileNotFoundError, Refusal):
    """A refusal that can also be caught as FileNotFoundError."""


def warn(message: str) -> None:
    """Warns at the user's line that called into this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def listed(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    items = [repr(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more if items else "none"


def joined(items: Iterable[str]) -> str:
    """As a sentence lists them: "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def require_choice(what: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Refusal(f"{what} is {value!r}. Use one of: {listed(choices, len(choices))}.")
    return value


def require_number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    below: float | None = None,
    infinite: bool = False,
) -> float:
    """`value` as a float, which must be at least 0 or `above`. It may be a one-element tensor."""
    try:
        number = math.nan if isinstance(value, bool | str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(f"{name} must be a number, not {value!r:.80}.") from error
    is_high_enough = number >= 0 if above is None else number > above
    if not (is_high_enough and (infinite or number < (math.inf if below is None else below))):
        least = "of at least 0" if above is None else f"above {above}"
        most = "" if below is None else f" and below {below}"
        kind = "number" if infinite or most else "finite number"
        raise Refusal(f"{name} must be a {kind} {least}{most}, not {value!r}.")
    return number


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise Refusal(f"{name} must be True or False, not {value!r}.")
    return value


def require_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise Refusal(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise Refusal(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)
