"""A callback for Lightning's Trainer."""

import functools
from typing import Any

import torch

from gengap_fast.integrations.base import TrainerMonitor, checked_options
from gengap_fast.training.monitor import Monitor

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    error.add_note('Install Lightning with `pip install "gengap_fast[lightning]"`.')
    raise

__all__ = ["MonitorCallback"]


class MonitorCallback(Callback):
    """Runs a `Monitor` with these options during `fit`, and logs its values under "gengap/"."""

    def __init__(self, **monitor_options: Any) -> None:
        self._options = checked_options(monitor_options)
        self._monitor: TrainerMonitor | None = None
        self._loaded: dict[str, Any] | None = None
        # The latest record's step, and the trainer's own at that time.
        self._latest: tuple[int | None, int] = None, 0

    @property
    def monitor(self) -> Monitor | None:
        """None until training starts."""
        return self._monitor

    @property
    def state_key(self) -> str:
        return "gengap_fast.MonitorCallback"

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None or self._monitor is None:
            return self._loaded or {}
        return self._monitor.checkpoint_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # An earlier `test(ckpt_path=...)` loads a state too.
        self._loaded = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A second `fit` of one trainer goes on from the first.
        state, self._loaded = self._loaded, None
        if state is None and self._monitor is not None and trainer.global_step:
            state = self._monitor.state_dict()
        write = functools.partial(_write, trainer)
        self._monitor = TrainerMonitor(pl_module, trainer.optimizers, write, **self._options)
        self._monitor.resume(state if trainer.global_step else None, trainer.global_step)
        self._latest = None, 0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._monitor is not None and self._monitor.unlogged_step != self._latest[0]:
            self._latest = self._monitor.unlogged_step, _logging_step(trainer)
        if _is_time_to_log(trainer):
            self._log_record(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_record(trainer)
        self._close()

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._close()

    def _log_record(self, trainer: Trainer) -> None:
        if self._monitor is not None and (values := self._monitor.take_record()):
            step = self._latest[1]
            self._monitor.guarded("The trainer's logger", lambda: _write(trainer, values, step))

    def _close(self) -> None:
        if self._monitor is not None:
            self._monitor.close()


def _logging_step(trainer: Trainer) -> int:
    """What `self.log` uses. `global_step` runs ahead of it with several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _is_time_to_log(trainer: Trainer) -> bool:
    """Every `log_every_n_steps`, and at the end of an epoch, where other callbacks look."""
    is_due = trainer._logger_connector.should_update_logs or trainer.is_last_batch
    return is_due and not trainer.fit_loop._should_accumulate()


def _write(trainer: Trainer, values: dict[str, float], step: int | None = None) -> None:
    # For early stopping and checkpoints to follow.
    trainer.callback_metrics.update(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    )
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(values), _logging_step(trainer) if step is None else step)
            if not trainer.training:
                logger.save()
