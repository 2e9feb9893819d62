"""What the callbacks share: a monitor that starts with the trainer, and logs through it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from gengap_fast.common.messages import warn
from gengap_fast.training.monitor import Monitor
from gengap_fast.training.results import scalars


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """So that a misspelt option fails where it is written, and not when training starts."""
    try:
        inspect.signature(Monitor).bind(None, None, **options)
    except TypeError as error:
        raise TypeError(f"MonitorCallback takes the keyword options of Monitor: {error}.") from None
    return options


class TrainerMonitor(Monitor):
    """Probes are logged as they run. Records wait for the trainer's next log."""

    def __init__(
        self, model: Any, optimizer: Any, write: Callable[[dict[str, float]], None], **options: Any
    ) -> None:
        super().__init__(model, optimizer, **options)
        self._write = write
        self.unlogged_step: int | None = None

    def resume(self, state: Mapping[str, Any] | None, trainer_step: int) -> None:
        if state is not None:
            try:
                self.load_state_dict(state)
            except ValueError:
                self.close()
                raise
        elif trainer_step:
            self._step = trainer_step
            start = ', and "start" is the weights as they are now'
            is_start = self._reference is not None and self._reference.is_start
            warn(
                "The checkpoint holds no monitor state, so the history begins at step "
                f"{trainer_step}{start if is_start else ''}."
            )

    def checkpoint_state(self) -> dict[str, Any]:
        """Every rank must call this. Rank 0's result serves them all."""
        return self._state(gather=True)

    def take_record(self) -> dict[str, float]:
        """The latest record, unless it has been taken already."""
        step, self.unlogged_step = self.unlogged_step, None
        return {} if step is None else _prefixed({**self._history.latest(), "step": float(step)})

    def guarded(self, what: str, action: Callable[[], object]) -> None:
        with self._faults.caught(what, self._step):
            action()

    def _publish(self, step: int, recorded: bool, probed: Mapping[str, Any]) -> None:
        super()._publish(step, recorded, probed)
        if recorded:
            self.unlogged_step = step
        if values := scalars(probed):
            self.guarded("The trainer's logger", lambda: self._write(_prefixed(values)))


def _prefixed(values: Mapping[str, float]) -> dict[str, float]:
    return {f"gengap/{name}": value for name, value in values.items()}
