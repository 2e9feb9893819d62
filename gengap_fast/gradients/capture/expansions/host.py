"""What an expansion may ask of the recorder that it runs under."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor


class Host(Protocol):
    def is_weight(self, value: Any) -> bool:
        """Whether it is a parameter, or is made from parameters and constants alone."""

    def is_part_of_parameter(self, value: Any) -> bool:
        """Whether it is a view of one, whose gradient can stay factored."""

    def steps(self) -> AbstractContextManager[None]:
        """Calls inside are steps of one layer, on inputs that only the expansion holds."""

    def unwatched(self, run: Callable[[], list[Tensor]], size: int) -> list[Tensor]:
        """Work on data that uses no parameter and makes `size` bytes, at torch's own speed."""
