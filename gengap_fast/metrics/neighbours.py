"""The training examples that sway each question most."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gengap_fast.common.docstrings import documented
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal, require_integer
from gengap_fast.common.results import Result, table
from gengap_fast.common.tokenizers import Tokenizer
from gengap_fast.data.reading import Data

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["TopInfluences"]

_PRINTED_ROWS, _PRINTED_COLUMNS = 10, 5


@dataclass(frozen=True, eq=False, repr=False)
class TopInfluences(Result):
    """For each test example, the training examples that sway it most, the strongest first.

    Attributes:
        indices: `[n_test, k]`: their places in the training set.
        scores: `[n_test, k]`: their scores.
    """

    indices: Tensor
    scores: Tensor

    def __repr__(self) -> str:
        count, k = self.indices.shape
        shown = (x[:_PRINTED_ROWS, :_PRINTED_COLUMNS].tolist() for x in (self.indices, self.scores))
        rows = [
            [f"test {z}", *(f"{i} ({s:.2e})" for i, s in zip(*row, strict=True))]
            for z, row in enumerate(zip(*shown, strict=True))
        ]
        return f"TopInfluences, [{count}, {k}]: training example (score)\n{table(rows)}"

    @documented()
    def plot(
        self,
        ax: Axes | None = None,
        *,
        train: Data | None = None,
        test: Data | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> Axes:
        """Draws the first few test examples beside their neighbours, or with no data, their scores.

        Args:
            train: The training set, as images, a list of texts or token ids. Only what is shown is
                read.
            test: The test examples, in the same form.
            tokenizer: Turns token ids into text.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.neighbour_plots import plot_neighbours

        return plot_neighbours(self.indices.cpu(), self.scores.cpu(), ax, train, test, tokenizer)


def checked_count(k: int, rows: int, source: str, columns: int, device: torch.device) -> int:
    """Returns `k`, after checking that `source` has that many rows and that the result fits."""
    if (count := require_integer("k", k, 1)) > rows:
        raise Refusal(f"k is {k}, and {source} has {rows} examples.")
    require_room(f"The {[columns, count]} result", 32 * columns * count, device, "Use a smaller k.")
    return count
