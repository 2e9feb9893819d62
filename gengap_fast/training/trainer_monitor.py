"""A monitor that a trainer drives: it resumes with the trainer, and logs through it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch import nn
from typing_extensions import override

from gengap_fast.common.messages import Refusal, listed, warn
from gengap_fast.training.monitor import Monitor
from gengap_fast.training.results import scalars
from gengap_fast.training.tracking.feed import Feed
from gengap_fast.training.watched import DefaultLayers

PREFIX = "gengap/"

Write = Callable[[dict[str, float]], None]


class TrainerMonitor(Monitor):
    """Probe results go to `write` at once, and step records wait for the trainer's next log."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Any], write: Write, **options: Any
    ) -> None:
        super().__init__(model, optimizers, **options)
        self._write = write
        self._optimizers = list(optimizers)
        # For each optimizer, the row of its latest record.
        self._rows: dict[int, int] = {}
        self.records = 0
        self._logged = 0

    @classmethod
    def resumed(
        cls,
        model: nn.Module,
        optimizers: Sequence[Any],
        options: Mapping[str, Any],
        *,
        state: Mapping[str, Any] | None,
        trainer_step: int,
        write: Write,
    ) -> Self:
        """A monitor that goes on from the `state` in the trainer's checkpoint, if there is one."""
        monitor = cls(model, optimizers, write, **options)
        if state is None:
            if trainer_step:
                monitor._step = trainer_step
                is_start = monitor._reference is not None and monitor._reference.is_start
                start = ', and "start" is the weights as they are now' if is_start else ""
                warn(
                    "The checkpoint holds no monitor state, so the history begins at step "
                    f"{trainer_step}{start}."
                )
            return monitor
        stored = state.get("layer_names", ())
        if options.get("layers") is None and set() < set(stored) < set(monitor.layer_names):
            added = listed(name for name in monitor.layer_names if name not in stored)
            warn(f"The run began without these layers, so zeta still leaves them out: {added}.")
            monitor.close()
            monitor = cls(model, optimizers, write, **{**options, "layers": DefaultLayers(stored)})
        try:
            monitor.load_state_dict(state)
        except Refusal:
            monitor.close()
            raise
        return monitor

    def track_with(self, feed: Feed, loader: Any, options: Mapping[str, Any]) -> None:
        """Follows the batches of `feed`, which may have been given out before this existed."""
        try:
            self._track(loader, feed, **options)
        except Refusal:
            self.close()
            raise

    def end_batch(self) -> None:
        self._tracking.flush()

    def follow(self, optimizers: Sequence[Any]) -> None:
        """Moves the monitor to `optimizers` if the trainer has replaced its own in mid-run."""
        if list(optimizers) != self._optimizers:
            self._optimizers, self._rows = list(optimizers), {}
            self._attach(optimizers)

    def rewind(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)
        self._rows = {}

    def checkpoint_state(self) -> dict[str, Any]:
        """The monitor's state for a checkpoint.

        Every rank must call this, and the result of a node's first rank serves them all.
        """
        return self._state(gather=True)

    def latest(self) -> dict[str, float]:
        """The latest record. Several optimizers each give their share of ζ, which adds up."""
        if not self._rows:
            return {}
        history = self._history
        values = history.row(max(self._rows.values()))
        if len(self._optimizers) > 1:
            rows = {index: history.row(row) for index, row in sorted(self._rows.items())}
            values["zeta"] = sum(row["zeta"] for row in rows.values())
            values["lr"] = rows[min(rows)]["lr"]
            values |= {f"zeta_{index}": row["zeta"] for index, row in rows.items()}
        return _prefixed(values)

    def take_record(self) -> dict[str, float]:
        """As `latest`, but empty if there is no new record since the last call."""
        is_new, self._logged = self._logged < self.records, self.records
        return self.latest() if is_new else {}

    def attempt(self, what: str, action: Callable[[], object]) -> None:
        self._faults.attempt(what, self._step, action)

    @override
    def _publish(self, step: int, recorded_by: int | None, probed: Mapping[str, Any]) -> None:
        if recorded_by is not None:
            self._rows[recorded_by] = len(self._history) - 1
            self.records += 1
        if values := scalars(probed):
            self.attempt("The trainer's logger", lambda: self._write(_prefixed(values)))
        super()._publish(step, recorded_by, probed)


def _prefixed(values: Mapping[str, float]) -> dict[str, float]:
    return {PREFIX + name: value for name, value in values.items()}
