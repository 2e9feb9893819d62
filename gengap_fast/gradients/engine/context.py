"""What one call of a gradient metric works with."""

import contextlib
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gengap_fast.common.memory import memory_budget
from gengap_fast.common.messages import require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.common.progress import Advance, progress_bar
from gengap_fast.data.batches import Examples
from gengap_fast.data.reading import Data, read_examples
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.checks.verification import Verifier
from gengap_fast.gradients.engine.ranks import Ranks, joined
from gengap_fast.gradients.engine.restarts import Lessons, until_settled
from gengap_fast.gradients.engine.resume import ResumeStore
from gengap_fast.gradients.model.parameters import choose_parameters
from gengap_fast.gradients.model.runner import Forward, ModelRunner
from gengap_fast.gradients.model.state import evaluating
from gengap_fast.storage.fingerprints import (
    data_fingerprint,
    weights_difference,
    weights_fingerprint,
)

Result = TypeVar("Result")

_SCRATCH_SHARE = 8


class Options(NamedTuple):
    """The keywords that gradient metrics share, but for the loss."""

    forward: Forward | None
    params: Selector | None
    batch_size: int | None
    max_memory: float | str | None
    progress: bool | None
    distributed: bool


@dataclass(frozen=True)
class CallContext:
    capture: Capture
    verifier: Verifier
    budget: int  # bytes of working memory
    batch_size: int | None
    progress: bool | None
    ranks: Ranks
    store: ResumeStore = field(default_factory=ResumeStore)

    @property
    def device(self) -> torch.device:
        return self.capture.runner.device

    @property
    def dtype(self) -> torch.dtype:
        return self.capture.runner.dtype

    @property
    def scratch_bytes(self) -> int:
        """The share of the budget for gradients that are formed a block at a time."""
        return self.budget // _SCRATCH_SHARE

    def alone(self) -> "CallContext":
        """For a piece of work that one rank does by itself, with no bar."""
        return replace(self.without_store(), progress=False, ranks=Ranks())

    def without_store(self) -> "CallContext":
        """For tiles that are not the call's own."""
        return replace(self, store=ResumeStore())

    def apart(self) -> "CallContext":
        """For passes that must have no say in how later ones capture gradients."""
        own = self.capture
        return replace(self, capture=Capture(own.runner, own.parameters, own.lessons))

    def read(self, data: Data, name: str) -> Examples:
        read = self.capture.lessons.examples
        examples = read[name] = read_examples(read.get(name, data), name)
        if self.ranks.size > 1:
            advice = "Pass all of it on each, and seed any random augmentation alike."
            self.ranks.require_same(f"data as {name}", data_fingerprint(examples), advice)
        return examples

    @contextlib.contextmanager
    def progress_bar(self, label: str, total: float) -> Iterator[Advance]:
        """Rank 0 shows it, and counts its own share of the work for every rank."""
        with progress_bar(label, total, False if self.ranks.rank else self.progress) as advance:
            yield lambda amount: advance(amount * self.ranks.size)


def run_call(model: nn.Module, options: Options, work: Callable[[CallContext], Result]) -> Result:
    """`work` starts again if a check changes how gradients are captured.

    Arguments are best checked inside it, where an error reaches the other ranks.
    """

    def attempt(lessons: Lessons) -> Result:
        with open_context(model, options, ranks, lessons) as context:
            return work(context)

    with joined(model, options.distributed) as ranks:
        return until_settled(ranks, attempt)


@contextlib.contextmanager
def open_context(
    model: nn.Module,
    options: Options,
    ranks: Ranks,
    lessons: Lessons,
    original: nn.Module | None = None,
) -> Iterator[CallContext]:
    """Checks the shared keywords, and holds the model in eval mode. It may be a copy."""
    parameters = choose_parameters(model, options.params)
    runner = ModelRunner(model, options.forward)
    batch_size = options.batch_size
    if batch_size is not None:
        batch_size = require_integer("batch_size", batch_size, 1)
    budget = memory_budget(options.max_memory, runner.device)
    with evaluating(model, parameters.values()):
        if ranks.size > 1:
            budget = _common_budget(ranks, budget, runner.device, options.max_memory is None)
            ranks.require_same("params", list(parameters))
            wrapper = model if original is None else original
            wrapper = getattr(wrapper, "_orig_mod", wrapper)
            if isinstance(wrapper, DistributedDataParallel) and wrapper.broadcast_buffers:
                _take_first_buffers(ranks, model)
            _require_one_model(ranks, model)
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        verifier = Verifier(parameters, weight_bytes, lessons, budget // _SCRATCH_SHARE)
        capture = Capture(runner, parameters, lessons)
        try:
            yield CallContext(capture, verifier, budget, batch_size, options.progress, ranks)
        finally:
            runner.caches.restore()
            runner.write_guard.restore()


def _common_budget(ranks: Ranks, budget: int, device: torch.device, is_default: bool) -> int:
    """The least of all, as ranks must cut their tiles alike."""
    place = platform.node(), str(device)
    neighbours = ranks.gather(place).count(place)
    return min(ranks.gather(budget >> (neighbours - 1).bit_length() if is_default else budget))


def _take_first_buffers(ranks: Ranks, model: nn.Module) -> None:
    """As DDP does before each pass. They are put back with the rest of the model's state."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set and buffer.layout == torch.strided:
                ranks.copy_first_(buffer.data)


def _require_one_model(ranks: Ranks, model: nn.Module) -> None:
    first, *others = ranks.gather(weights_fingerprint(model))
    for rank, other in enumerate(others, 1):
        if difference := weights_difference(first, other):
            raise ValueError(
                "With distributed=True, every rank must have the same weights and buffers. "
                f"Between ranks 0 and {rank}, {difference}. Under DDP, batch norm's statistics "
                "differ by rank: pass the DDP model itself, or broadcast them first."
            )
