"""What is kept of each tile of pairs: all of it, its rows' sums, or its largest entries."""

import torch
from torch import Tensor

from gengap_fast.gradients.engine.cells import Place, grid
from gengap_fast.storage.records import Tensors


class WholeMatrix:
    """Adds the tiles, over `divisor`, to `out`. With `mirrored`, below the diagonal too."""

    def __init__(self, out: Tensor, divisor: int = 1, mirrored: bool = False) -> None:
        self._out, self._divisor, self._mirrored = out, divisor, mirrored

    def summarize(self, place: Place, values: Tensor) -> Tensors:
        if self._divisor != 1:
            values /= self._divisor
        return {"values": values.to(self._out.dtype)}

    def add(self, place: Place, summary: Tensors) -> None:
        values = summary["values"].to(self._out.device)
        self._out[grid(place.rows, place.columns)] += values
        if self._mirrored and not place.is_diagonal:
            mirrored = values.transpose(0, 1)
            self._out[grid(place.columns, place.rows)] += (
                mirrored.mT if values.ndim > 2 else mirrored
            )


class RowSums:
    """The sum of each row, in float64 on the CPU."""

    def __init__(self, rows: int) -> None:
        self.values = torch.zeros(rows, dtype=torch.float64, device="cpu")

    def summarize(self, place: Place, values: Tensor) -> Tensors:
        return {"values": values.sum(1)}

    def add(self, place: Place, summary: Tensors) -> None:
        self.values[place.rows] += summary["values"].cpu()


class TopOfColumns:
    """The k largest or smallest entries of each column, with their rows, as `[columns, k]`."""

    def __init__(self, columns: int, k: int, largest: bool, device: torch.device) -> None:
        self._k, self._largest = k, largest
        worst = -torch.inf if largest else torch.inf
        self.values = torch.full((columns, k), worst, dtype=torch.float64, device=device)
        self.rows = torch.full((columns, k), -1, device=device)

    def summarize(self, place: Place, values: Tensor) -> Tensors:
        if isinstance(place.rows, slice):
            kept, rows = self._best(values.T.contiguous())
            return {"values": kept, "rows": rows + place.rows.start}
        numbers, order = place.rows.to(values.device).sort()
        kept, rows = self._best(values.T[:, order])
        return {"values": kept, "rows": numbers[rows]}

    def add(self, place: Place, summary: Tensors) -> None:
        columns = place.columns
        values, rows = (
            torch.cat([kept[columns], summary[name].to(kept.device)], 1)
            for name, kept in (("values", self.values), ("rows", self.rows))
        )
        rows, by_row = rows.sort(1)
        self.values[columns], places = self._best(values.gather(1, by_row))
        self.rows[columns] = rows.gather(1, places)

    def _best(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's top k values and indices. Ties go to the first, unlike in plain `topk`."""
        k = min(self._k, values.shape[1])
        best, places = values.topk(min(k + 1, values.shape[1]), 1, self._largest)
        if (tied := (best[:, 1:] == best[:, :-1]).any(1)).any():
            order = values[tied].argsort(dim=1, descending=self._largest, stable=True)
            places[tied] = order[:, : places.shape[1]]
        return best[:, :k], places[:, :k]
