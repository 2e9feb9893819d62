"""A part of a report may not apply, or may fail. Either way, the rest is still written."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from gengap_fast.common.messages import Refusal

T = TypeVar("T")


class Missing(NamedTuple):
    reason: str
    fault: Exception | None  # None if the part does not apply


def attempted(measure: Callable[[], T]) -> T | Missing:
    try:
        return measure()
    except Refusal as error:
        return Missing(str(error), None)
    except Exception as error:
        # The error's text may quote the data, so it stays out of the page.
        return Missing(f"It met an unexpected {type(error).__name__}.", error)
