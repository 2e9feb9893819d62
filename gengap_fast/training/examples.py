"""What a tracked run has shown of each training example."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.docstrings import documented
from gengap_fast.common.results import Result
from gengap_fast.data.batches import Positions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["ExampleHistory"]

NO_LABEL = -1


@dataclass(frozen=True, eq=False, repr=False)
class ExampleHistory(Result):
    """A monitor's `.examples`: CPU tensors with one entry for each example of the data set.

    They come from training itself, with its augmentation and dropout. An example is right if its
    label's logit is above all others. One with several labels takes the mean over them.

    Attributes:
        seen: How often it was trained on.
        mean_loss: Its mean loss over those times, or NaN if there were none.
        mean_margin: Its mean margin: the label's logit less the log-sum-exp of the others. NaN if
            the model is no classifier.
        learned_at: The step from which it has been right each time, or −1.
        forgotten: How often it went from right to wrong.
        labels: Its class, or −1 if it has none or several, or has not been seen.
    """

    seen: Tensor
    mean_loss: Tensor
    mean_margin: Tensor
    learned_at: Tensor
    forgotten: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.seen)

    def __repr__(self) -> str:
        counts = {"seen": self.seen, "learned": self.learned_at >= 0, "forgotten": self.forgotten}
        parts = (f"{int(values.count_nonzero()):,} {name}" for name, values in counts.items())
        return f"ExampleHistory({len(self):,} examples: {', '.join(parts)})"

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each example's mean loss against the step at which it was learned.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.history import plot_examples

        own = self.seen > 0
        return plot_examples(self.learned_at[own], self.mean_loss[own], self.forgotten[own], ax)


class Note(NamedTuple):
    """What some forward passes showed, in the order of their steps."""

    steps: Positions
    rows: Positions
    values: NDArray[np.float64]  # `[rows, 4]`: the loss, the margin, the gap and the label


class Ledger:
    """The running sums behind an `ExampleHistory`."""

    def __init__(self, count: int) -> None:
        self._columns: dict[str, NDArray[Any]] = {
            "seen": np.zeros(count, np.int64),
            "losses": np.zeros(count),
            "margins": np.zeros(count),
            "learned_at": np.full(count, -1, np.int64),
            "forgotten": np.zeros(count, np.int64),
            "labels": np.full(count, NO_LABEL, np.int64),
        }

    def __len__(self) -> int:
        return len(self._columns["seen"])

    def add(self, note: Note) -> None:
        steps, rows, values = note
        seen, losses, margins, learned_at, forgotten, labels = self._columns.values()
        while len(rows):
            # An example may come several times, and each counts in turn.
            own, firsts = np.unique(rows, return_index=True)
            loss, margin, gap, labels[own] = values[firsts].T
            was_right, is_right = learned_at[own] >= 0, gap > 0
            seen[own] += 1
            losses[own] += loss
            margins[own] += margin
            forgotten[own] += was_right & ~is_right
            since = np.where(was_right, learned_at[own], steps[firsts])
            learned_at[own] = np.where(is_right, since, -1)
            rest = np.delete(np.arange(len(rows)), firsts)
            steps, rows, values = steps[rest], rows[rest], values[rest]

    def history(self) -> ExampleHistory:
        seen, losses, margins, *others = self.state().values()
        return ExampleHistory(seen, losses / seen, margins / seen, *others)

    def state(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(column.copy()) for name, column in self._columns.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Ledger:
        ledger = cls(len(state["seen"]))
        for name, column in ledger._columns.items():
            column[:] = state[name].cpu().numpy()
        return ledger
