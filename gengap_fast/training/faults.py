"""Turns errors in users' probes and loggers into warnings, so that a long run goes on."""

import traceback
from collections.abc import Callable

from gengap_fast.common.messages import warn


class Faults:
    def __init__(self) -> None:
        self._reported: set[str] = set()

    def warn_once(self, message: str, key: str = "") -> None:
        if (key or message) not in self._reported:
            self._reported.add(key or message)
            warn(message)

    def attempt(self, what: str, step: int, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self.warn_once(
                f"{what} failed at step {step} with {type(error).__name__}: {error}\n"
                "Training goes on. It is tried again, with no more warnings of this kind.\n"
                + "".join(traceback.format_tb(error.__traceback__)[1:]),
                key=f"{what} {type(error)}",
            )
