"""What one call of a gradient metric works with."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from gengap_fast.common.memory import memory_budget
from gengap_fast.common.messages import require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.gradients.capture import Capture
from gengap_fast.gradients.forward import Forward, Predictor
from gengap_fast.gradients.parameters import choose_parameters
from gengap_fast.gradients.state import evaluating

Advance = Callable[[float], object]


@dataclass(frozen=True)
class Job:
    capture: Capture
    budget: int  # bytes of working memory
    batch_size: int | None
    progress: bool | None

    @property
    def device(self) -> torch.device:
        return self.capture.predictor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.capture.predictor.dtype

    @property
    def scratch_bytes(self) -> int:
        """The share of the budget for gradients that are formed a block at a time."""
        return self.budget // 8

    @contextlib.contextmanager
    def progress_bar(self, label: str, total: float) -> Iterator[Advance]:
        """By default it shows after a second, and only on a terminal or in a notebook."""
        if self.progress is False:
            yield lambda amount: None
            return
        from tqdm.auto import tqdm

        with tqdm(
            desc=label,
            total=total,
            disable=False if self.progress else None,
            delay=0 if self.progress else 1,
            leave=False,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        ) as bar:
            yield lambda amount: bar.update(min(amount, total - bar.n))


@contextlib.contextmanager
def start_job(
    model: nn.Module,
    forward: Forward | None,
    params: Selector | None,
    batch_size: int | None,
    max_memory: float | str | None,
    progress: bool | None,
) -> Iterator[Job]:
    """Checks the keywords that gradient metrics share, and holds the model in eval mode."""
    parameters = choose_parameters(model, params)
    predictor = Predictor(model, forward)
    if batch_size is not None:
        batch_size = require_integer("batch_size", batch_size, 1)
    budget = memory_budget(max_memory, predictor.device)
    with evaluating(model, parameters.values()):
        try:
            yield Job(Capture(predictor, parameters), budget, batch_size, progress)
        finally:
            predictor.write_guard.restore()
