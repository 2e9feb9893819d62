"""Where a tile of pairs lies."""

from typing import NamedTuple

from torch import Tensor


class Cell(NamedTuple):
    """A tile's ranges in the order in which examples are worked on, as a resume folder stores."""

    rows: range
    columns: range


class Place(NamedTuple):
    """The positions of a tile's examples in their data sets. They are a slice if they can be."""

    rows: slice | Tensor
    columns: slice | Tensor
    is_diagonal: bool  # whether the two are the same examples, in the same order


def grid(rows: slice | Tensor, columns: slice | Tensor) -> tuple[slice | Tensor, slice | Tensor]:
    """An index that selects every (row, column) pair of a matrix."""
    return rows[:, None] if isinstance(rows, Tensor) and isinstance(
        columns, Tensor
    ) else rows, columns
