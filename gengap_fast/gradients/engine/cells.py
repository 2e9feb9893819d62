"""Where a tile of pairs lies."""

from typing import NamedTuple

from torch import Tensor


class Cell(NamedTuple):
    """In the order in which the examples are worked on, which a resume folder records."""

    rows: range
    columns: range


class Place(NamedTuple):
    """The positions of a tile's examples in their data sets. They are a slice if they can be."""

    rows: slice | Tensor
    columns: slice | Tensor
    is_diagonal: bool  # whether the two are the same examples, in the same order


def grid(rows: slice | Tensor, columns: slice | Tensor) -> tuple[slice | Tensor, slice | Tensor]:
    """An index for every pair of them."""
    return rows[:, None] if isinstance(rows, Tensor) and isinstance(
        columns, Tensor
    ) else rows, columns
