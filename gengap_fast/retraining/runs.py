"""Takes the runs of `retrain`, whatever trains them: its control runs, repeats and resuming."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.common import tolerances
from gengap_fast.common.memory import require_room
from gengap_fast.common.progress import Advance
from gengap_fast.common.tensors import is_wrapper
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.units import by_rows
from gengap_fast.retraining.results import Retraining
from gengap_fast.retraining.resuming import require_replayed
from gengap_fast.storage.records import Tensors

# They follow the user's runs: one on all the examples, and others that differ from it by chance.
CONTROLS = 4
_SUMS = 32


@dataclass(frozen=True)
class Runs:
    """A cell's rows are runs, and its column is a repeat."""

    keep: Tensor
    repeats: int
    control: bool
    test_count: int

    @property
    def count(self) -> int:
        return len(self.keep) + CONTROLS * self.control

    @property
    def nbytes(self) -> int:
        return 8 * self.repeats * (len(self.keep) + CONTROLS) * self.test_count

    def taken(
        self,
        context: CallContext,
        start: nn.Module,
        train: Callable[[nn.Module, Cell, Advance], Tensors],
        together: int = 1,
        steps: int = 1,
    ) -> Retraining:
        """`train` gives each run's `outcome`, and counts `steps` for each."""
        count, cpu = len(self.keep), torch.device("cpu")
        what = f"The {[count, self.test_count]} result"
        require_room(what, 2 * self.nbytes, cpu, "Use fewer test examples or repeats.")
        context.ranks.require_same("repeats and control", (self.repeats, self.control))
        # One that leaves a few examples out shows the most, such as a last batch that is dropped.
        kept = [*(self.keep.count_nonzero(1) % self.keep.shape[1]).tolist(), *[0.5] * CONTROLS]
        cell = max(context.store.finished(), key=lambda one: kept[one.rows[0]], default=None)
        rounding = tolerances.REPLAYED_RUN * torch.finfo(context.runner.model_dtype).eps
        require_replayed(context, start, cell, lambda m, c: train(m, c, lambda _: None), rounding)

        size = count + CONTROLS, self.repeats, self.test_count
        values = torch.zeros(size, dtype=torch.float64, device=cpu)
        shape, own = (
            (self.count, self.repeats),
            functools.partial(train, start),
        )
        for cell, tensors in by_rows("Retraining", context, shape, together, own, steps):
            values[cell.rows, cell.columns.start] = tensors["values"]
        means = values.mean(1)
        # With one repeat this is 0 / 0.
        spread = (values - means[:, None])[:count].square().sum(1) / (self.repeats - 1)
        stderr = (spread / self.repeats).sqrt()
        if not self.control:
            return Retraining(self.keep, means[:count], stderr)
        noise = (means[count + 1 :] - means[count]).square().mean(0).sqrt()
        return Retraining(self.keep, means[:count], stderr, noise, means[count])


def outcome(model: nn.Module, values: Tensor) -> Tensors:
    """One run's row. Sums of its weights tell recipes apart where accuracy would not."""
    sums = []
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not is_wrapper(tensor):
            flat = F.pad(tensor.detach().to_dense().flatten(), (0, -tensor.numel() % _SUMS))
            sums.append(flat.nan_to_num(0, 0, 0).view(-1, _SUMS).sum(0, dtype=torch.float64).cpu())
    return {"values": values[None], "weights": torch.stack(sums).sum(0)[None]}
