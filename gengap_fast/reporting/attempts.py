"""A part of a report may not apply, or may fail. Either way, the rest is still written."""

import dis
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Missing(NamedTuple):
    reason: str
    fault: Exception | None  # None if the part does not apply


def attempted(measure: Callable[[], T]) -> T | Missing:
    try:
        return measure()
    except Exception as error:
        if is_refusal(error):
            return Missing(str(error), None)
        # The error's text may quote the data, so it stays out of the page.
        return Missing(f"It met an unexpected {type(error).__name__}.", error)


def is_refusal(error: Exception) -> bool:
    """Whether this library raised `error` on purpose, with a `raise` statement.

    The type cannot tell, as NumPy raises ValueError for bugs too.
    """
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    if place is None or not isinstance(error, ValueError | TypeError):
        return False
    is_ours = place.tb_frame.f_globals.get("__name__", "").startswith("gengap_fast.")
    return is_ours and dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
