"""Reduces tiles of scores to class means, so that the whole matrix of scores never exists."""

import torch
from torch import Tensor

from gengap_fast.data.groups import Groups
from gengap_fast.gradients.engine.cells import Place, grid
from gengap_fast.storage.records import Tensors


class ClassSums:
    """Sums over tiles, in float64 on the CPU, where `index_add_` keeps a fixed order."""

    def __init__(self, train: Groups, test: Groups, with_spread: bool) -> None:
        self._train, self._test = train, test
        self._counts = train.sizes[:, None].double(), test.sizes[None].double()
        rows, columns = len(train.members), len(test.members)
        cells = len(train.names), len(test.names)
        self._absolute, self._signed = _zeros(*cells), _zeros(*cells)
        self.largest = _zeros()
        self._row_totals = _zeros(rows)
        self._with_spread = with_spread
        if with_spread:
            self._squares = _zeros(*cells)
            self._by_row, self._by_column = _zeros(rows, cells[1]), _zeros(cells[0], columns)

    def summarize(self, place: Place, values: Tensor) -> Tensors:
        """One tile's sums. Their class axes hold only the classes present in the tile."""
        rows, columns, _ = place

        def by_test_class(values: Tensor) -> Tensor:
            return self._test.sums(values, columns, 1)

        def by_train_class(values: Tensor) -> Tensor:
            return self._train.sums(values, rows, 0)

        scores = values.cpu()
        summary = {"signed": by_train_class(by_test_class(scores))}
        by_row = by_test_class(scores.abs_())
        summary |= {"absolute": by_train_class(by_row), "largest": scores.max()}
        if not self._with_spread:
            return summary | {"row_totals": by_row.sum(1)}
        summary |= {"by_row": by_row, "by_column": by_train_class(scores)}
        return summary | {"squares": by_train_class(by_test_class(scores.square_()))}

    def add(self, place: Place, summary: Tensors) -> None:
        rows, columns, _ = place
        train_classes, test_classes = self._train.present(rows), self._test.present(columns)
        cells = train_classes[:, None], test_classes
        self._signed[cells] += summary["signed"]
        self._absolute[cells] += summary["absolute"]
        self.largest = torch.maximum(self.largest, summary["largest"])
        if self._with_spread:
            self._by_row[grid(rows, test_classes)] += summary["by_row"]
            self._by_column[grid(train_classes, columns)] += summary["by_column"]
            self._squares[cells] += summary["squares"]
        else:
            self._row_totals[rows] += summary["row_totals"]

    @property
    def absolute_means(self) -> Tensor:
        return self._absolute / (self._counts[0] * self._counts[1])

    @property
    def signed_means(self) -> Tensor:
        return self._signed / (self._counts[0] * self._counts[1])

    def row_means(self, test_sizes: Tensor) -> Tensor:
        """Each row's mean |score| over the whole test set, whose classes have these sizes."""
        if not self._with_spread:
            return self._row_totals / test_sizes.sum()
        return (self._by_row / self._counts[1]) @ (test_sizes.double() / test_sizes.sum())

    def standard_errors(self, train_sizes: Tensor, test_sizes: Tensor) -> Tensor:
        """The standard errors of `absolute_means`, sampled without replacement from these sizes.

        Scores in one row, or in one column, are not independent, so this is the variance of a
        two-way design: f_r·s²_rows/r + f_c·s²_columns/c − f_r·f_c·s²_residual/(r·c).
        """
        means = self.absolute_means
        if not self._with_spread:
            return torch.zeros_like(means)
        r, c = self._counts
        rows, columns = self._train.members, self._test.members
        row_squares = _zeros(*means.shape).index_add_(
            0, rows, (self._by_row / c - means[rows]) ** 2
        )
        column_squares = _zeros(*means.shape).index_add_(
            1, columns, (self._by_column / r - means[:, columns]) ** 2
        )
        residual_squares = self._squares - r * c * means**2 - c * row_squares - r * column_squares
        # Each is a share left unsampled, over the count and its degrees of freedom.
        row_factor = (1 - r / train_sizes[:, None]) / (r * (r - 1).clamp_min(1))
        column_factor = (1 - c / test_sizes[None]) / (c * (c - 1).clamp_min(1))
        by_rows, by_columns = row_factor * row_squares, column_factor * column_squares
        variance = by_rows + by_columns - row_factor * column_factor * residual_squares
        # The unbiased estimate can fall below zero. The true variance is at least either part.
        return torch.maximum(variance, torch.maximum(by_rows, by_columns)).sqrt()


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")
