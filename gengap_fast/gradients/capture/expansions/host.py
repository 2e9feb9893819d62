"""What an expansion may ask of the recorder that it runs under."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor


class Host(Protocol):
    def is_weight(self, value: Any) -> bool:
        """Whether `value` is a parameter, or is made from parameters and constants alone."""

    def is_part_of_parameter(self, value: Any) -> bool:
        """Whether `value` is a view of a parameter, so that its gradient can stay factored."""

    def steps(self) -> AbstractContextManager[None]:
        """Marks the calls inside as time steps of one layer, on inputs the model cannot touch."""

    def unwatched(self, run: Callable[[], list[Tensor]], size: int) -> list[Tensor]:
        """Calls `run` without interception. It must use no parameter, and makes `size` bytes."""
