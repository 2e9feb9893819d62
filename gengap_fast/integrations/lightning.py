"""A callback for Lightning's Trainer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from typing_extensions import override

from gengap_fast.common.messages import Refusal
from gengap_fast.integrations.base import checked_options, checked_track
from gengap_fast.training.monitor import Monitor
from gengap_fast.training.tracking.feed import Feed
from gengap_fast.training.trainer_monitor import PREFIX, TrainerMonitor

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    error.add_note('Install Lightning with `pip install "gengap_fast[lightning]"`.')
    raise

__all__ = ["MonitorCallback"]


class MonitorCallback(Callback):
    """Runs a `Monitor` during Lightning's `fit`, and logs its values under "gengap/".

    The trainer's checkpoints hold the monitor's state, so a resumed run keeps its history.

    Args:
        track: Whether to follow each training example, as `Monitor.track` does. A dict passes that
            method's keywords too, such as `{"validation": data}`.
        **monitor_options: The keywords of `Monitor`, such as `reference="start"`.
    """

    def __init__(self, *, track: bool | Mapping[str, Any] = False, **monitor_options: Any) -> None:
        self._options, self._track = checked_options(monitor_options), checked_track(track)
        self._loaders: _Loaders | None = None
        self._run: TrainerMonitor | None = None
        self._is_training = False
        self._loaded: dict[str, Any] | None = None
        self._records = 0
        self._step_of_record = 0

    @property
    def monitor(self) -> Monitor | None:
        """The monitor, or None until training starts."""
        return self._run

    @property
    @override
    def state_key(self) -> str:
        return "gengap_fast.MonitorCallback"

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._run.checkpoint_state() if self._run else {})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._run and self._is_training:
            # A learning-rate finder takes its trial steps back.
            self._run.rewind(state_dict)
        else:
            self._loaded = state_dict

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # An earlier `test(ckpt_path=...)` loads a state too.
        self._loaded = None
        if self._track is not None and stage == "fit":
            self._loaders = _Loaders(trainer)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self._loaded
        if self._run and trainer.global_step and not trainer.ckpt_path:
            # A second `fit` of one trainer goes on from the first.
            state = self._run.state_dict()
        self._run = TrainerMonitor.resumed(
            pl_module,
            trainer.optimizers,
            self._options,
            state=state if trainer.global_step else None,
            trainer_step=trainer.global_step,
            write=functools.partial(_write, trainer),
        )
        self._loaded, self._is_training, self._records = None, True, 0
        if self._loaders and self._track is not None:
            loader = trainer.train_dataloader
            if isinstance(loader, list | tuple | Mapping):
                raise Refusal("track needs one training DataLoader, and the trainer has several.")
            self._run.track_with(self._loaders.feed, loader, self._track)

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.follow(trainer.optimizers)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if run := self._run:
            run.end_batch()
            run.attempt("The trainer's logger", lambda: self._after_batch(trainer, run))

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._run:
            run.attempt("The trainer's logger", lambda: self._log_record(trainer, run))
        self._close()

    @override
    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._close()

    def _after_batch(self, trainer: Trainer, run: TrainerMonitor) -> None:
        if run.records > self._records:
            self._records, self._step_of_record = run.records, _logging_step(trainer)
            if _is_followed(trainer):
                _show_to_callbacks(trainer, run.latest())
        is_due = trainer._logger_connector.should_update_logs or trainer.is_last_batch
        if is_due and not trainer.fit_loop._should_accumulate():
            self._log_record(trainer, run)

    def _log_record(self, trainer: Trainer, run: TrainerMonitor) -> None:
        if values := run.take_record():
            _write(trainer, values, self._step_of_record)

    def _close(self) -> None:
        self._is_training = False
        if self._run:
            self._run.close()
        if self._loaders:
            self._loaders.close()
            self._loaders = None


class _Loaders:
    """Takes the place of a strategy's `process_dataloader`, which gets every loader in the end.

    Lightning makes the first epoch's iterator before any callback hears that training starts.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._process, self.feed = (
            trainer,
            trainer.strategy.process_dataloader,
            Feed(),
        )
        vars(trainer.strategy)["process_dataloader"] = self
        # A second `fit` keeps the loader of the first.
        if isinstance(trainer.train_dataloader, torch.utils.data.DataLoader):
            self.feed.watch(trainer.train_dataloader)

    def __call__(self, loader: Any) -> Any:
        loader = self._process(loader)
        if self._trainer.training:
            self.feed.watch(loader)
        return loader

    def close(self) -> None:
        vars(self._trainer.strategy).pop("process_dataloader", None)


def _logging_step(trainer: Trainer) -> int:
    """The step that `self.log` uses. With several optimizers, `global_step` runs ahead of it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _is_followed(trainer: Trainer) -> bool:
    """Whether a checkpoint or early-stopping callback watches one of our metrics.

    Only then is each record worth a wait for the GPU.
    """
    followers = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
    return any(str(getattr(one, "monitor", "")).startswith(PREFIX) for one in followers)


def _show_to_callbacks(trainer: Trainer, values: dict[str, float]) -> None:
    for name, value in values.items():
        trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)


def _write(trainer: Trainer, values: dict[str, float], step: int | None = None) -> None:
    _show_to_callbacks(trainer, values)
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(values), _logging_step(trainer) if step is None else step)
            if not trainer.training:
                logger.save()
