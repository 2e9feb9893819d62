"""One part of a report may fail, and the rest is still written."""

from collections.abc import Callable
from typing import TypeVar

from gengap_fast.common.messages import warn

T = TypeVar("T")


def attempted(name: str, measure: Callable[[], T]) -> T | str:
    """The result, or why there is none. Anything but a refusal warns too."""
    try:
        return measure()
    except ValueError as error:
        return str(error)
    except Exception as error:
        reason = f"It failed with {type(error).__name__}: {error}"
        warn(f"The report leaves out {name!r}. {reason}")
        return reason
