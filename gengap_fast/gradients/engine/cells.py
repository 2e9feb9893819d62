"""Where a tile of pairs lies."""

from typing import NamedTuple


class Cell(NamedTuple):
    """Where a tile lies."""

    rows: range
    columns: range

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)
