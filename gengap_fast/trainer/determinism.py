"""Asks torch for kernels that give the same bits each time, as training magnifies any noise."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.deterministic

Result = TypeVar("Result")

_STRICT = 2


def deterministically(work: Callable[[], Result]) -> Result:
    """Runs `work` with torch's strict deterministic mode, as attention obeys nothing less.

    If an operation has no deterministic kernel, `work` runs again in warn-only mode.
    """
    mode = torch.get_deterministic_debug_mode()
    if mode == _STRICT:
        return work()
    memory: Any = torch.utils.deterministic
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, mode > 0, warn_only=mode > 0)
        stack.callback(
            setattr, memory, "fill_uninitialized_memory", memory.fill_uninitialized_memory
        )
        torch.use_deterministic_algorithms(True)
        # Filling new memory only slows down code that writes memory before reading it.
        memory.fill_uninitialized_memory = False
        try:
            return work()
        except RuntimeError as error:
            if "use_deterministic_algorithms" not in str(error):
                raise
        torch.use_deterministic_algorithms(True, warn_only=True)
        # The runs compare their own bits, and warn if those do differ.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*deterministic implementation")
        return work()
