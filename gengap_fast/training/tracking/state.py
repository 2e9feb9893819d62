"""A monitor's record of its examples: kept across restarts, and the same on every rank."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from gengap_fast.common.messages import warn
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.ranks import all_ranks_come
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.noise import GradientNoise
from gengap_fast.training.examples import ExampleHistory, Ledger
from gengap_fast.training.faults import Faults
from gengap_fast.training.findings import LOSS, NOISE
from gengap_fast.training.probes import Probe
from gengap_fast.training.tracking.feed import Feed, require_count
from gengap_fast.training.tracking.measures import Measures, require_arguments
from gengap_fast.training.tracking.tracker import TRIAL_STEPS, Tracker


class Stored(NamedTuple):
    ledger: Ledger | None
    batch_sizes: dict[int, int]


class Tracking:
    def __init__(self, model: nn.Module, faults: Faults) -> None:
        self._model, self._faults = model, faults
        self.feed = Feed()
        self.batch_sizes: dict[int, int] = {}  # of the steps whose noise was read, over all ranks
        self._tracker: Tracker | None = None
        self._measures: Measures | None = None
        self._ledger: Ledger | None = None
        self._is_joint: bool | None = None  # whether ranks pool their notes, once that is known
        self._is_probed = False
        self._before: dict[str, Tensor] | None = None

    def probes(self, validation: Data | None, loss: Loss | None, forward: Any) -> dict[str, Probe]:
        require_arguments(validation, loss, forward)
        own: dict[str, Probe] = {}
        if validation is not None:
            own[LOSS] = lambda _: self._measures and self._measures.loss(validation)
        return own | {NOISE: lambda _: self._noise()}

    def start(self, loader: Any, feed: Feed, loss: Loss | None, forward: Forward | None) -> None:
        feed.watch(loader, len(self._ledger) if self._ledger else None)
        self.feed, self._ledger = feed, self._ledger or Ledger(feed.count)
        if self._tracker is None:
            self._tracker = Tracker(self._model, feed, loss, forward, self._faults)
            self._measures = Measures(self._model, self._tracker)
        self._tracker.loss, self._tracker.forward = loss, forward

    def close(self, step: int) -> None:
        if self._tracker is not None:
            self._ledger = self._current(step)
            self._tracker.close()

    def flush(self) -> None:
        if self._tracker is not None:
            self._tracker.passes.flush()

    def end_step(self, step: int) -> None:
        if self._tracker is None or self._ledger is None:
            return
        size = self._tracker.end_step(step)
        if self._is_joint is None:
            self._is_joint = _ranks() > 1 and self.feed.is_shared and _all_ranks_come()
        found = self._tracker.hand_over(at_once=self._is_joint or self._before is not None)
        own = found, self._tracker.has_met_mixing, size, self.feed.shown
        every = [own] * _ranks() if self._is_joint else [own]
        if self._is_joint:
            dist.all_gather_object(every, own)
        notes, mixed, sizes, shown = zip(*every, strict=True)
        if self._tracker.steps == 1:
            self._before = self._ledger.state()
        if self._before is not None and any(mixed):
            self._ledger, self._before = Ledger.from_state(self._before), None
        elif min(self._tracker.steps, *shown) >= TRIAL_STEPS:
            self._before = None
        for note in itertools.chain(*notes):
            self._ledger.add(note)
        if self._is_probed:
            self.batch_sizes[step] = sum(sizes) * _ranks() // len(sizes)
            self._is_probed = False

    def history(self, step: int) -> ExampleHistory | None:
        return None if (ledger := self._current(step)) is None else ledger.history()

    @property
    def has_tracked(self) -> bool:
        return self._ledger is not None

    @property
    def is_by_rank(self) -> bool:
        """Whether each rank has a data set of its own, and so its own examples."""
        return self._tracker is not None and _ranks() > 1 and not self.feed.is_shared

    def state(self, step: int) -> dict[str, Any] | None:
        if (ledger := self._current(step)) is None:
            return None
        rank = dist.get_rank() if self.is_by_rank else None
        return {"columns": ledger.state(), "batch_sizes": dict(self.batch_sizes), "rank": rank}

    def decode(self, state: Mapping[str, Any] | None) -> Stored:
        if state is None:
            return Stored(None, {})
        if state["rank"] not in (None, dist.get_rank() if _ranks() > 1 else state["rank"]):
            warn(f"The state has the examples of rank {state['rank']}, so this rank's begin anew.")
            return Stored(None, dict(state["batch_sizes"]))
        ledger = Ledger.from_state(state["columns"])
        if self._tracker is not None:
            require_count(len(ledger), self.feed.count)
        return Stored(ledger, dict(state["batch_sizes"]))

    def restore(self, stored: Stored) -> None:
        self._ledger, self.batch_sizes = stored
        if self._tracker is not None:
            self._ledger = self._ledger or Ledger(self.feed.count)
            self._tracker.forget()

    def _current(self, step: int) -> Ledger | None:
        """With the passes since the last step, unless those wait for the other ranks."""
        is_alone = not (self.feed.is_shared and _ranks() > 1)
        notes = self._tracker.notes(step if is_alone else None) if self._tracker else []
        if self._ledger is None or not notes:
            return self._ledger
        ledger = Ledger.from_state(self._ledger.state())
        for note in notes:
            ledger.add(note)
        return ledger

    def _noise(self) -> GradientNoise | None:
        found = None if self._measures is None else self._measures.noise()
        self._is_probed = found is not None
        return found


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _all_ranks_come() -> bool:
    if not (have_come := all_ranks_come()):
        warn(
            "Not every rank tracks its loader, so the monitor's examples have only this rank's "
            "batches. Make the monitor and call track on all of them."
        )
    return have_come
