"""For transformers: a callback for its Trainer, and examples made of prompts and answers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from typing_extensions import override

from gengap_fast.common.messages import Refusal
from gengap_fast.integrations.base import checked_options, checked_track
from gengap_fast.integrations.completions import completions
from gengap_fast.storage.files import replacing
from gengap_fast.training.monitor import Monitor
from gengap_fast.training.tracking.feed import Feed
from gengap_fast.training.trainer_monitor import TrainerMonitor
from gengap_fast.weights.files.checkpoints import load_whole

try:
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
except ModuleNotFoundError as error:
    error.add_note('Install transformers with `pip install "gengap_fast[transformers]"`.')
    raise

__all__ = ["MonitorCallback", "completions"]

_STATE_FILE = "gengap_monitor.pt"


class MonitorCallback(TrainerCallback):
    """Runs a `Monitor` during `Trainer.train`, and logs its values under "gengap/".

    Each checkpoint folder gets the monitor's state, so a resumed run keeps its history.

    Args:
        track: Whether to follow each training example, as `Monitor.track` does. A dict passes that
            method's keywords too, such as `{"validation": data}`.
        **monitor_options: The keywords of `Monitor`, such as `reference="start"`.
    """

    def __init__(self, *, track: bool | Mapping[str, Any] = False, **monitor_options: Any) -> None:
        self._options, self._track = checked_options(monitor_options), checked_track(track)
        self._run: TrainerMonitor | None = None
        self._run_folder = Path()
        self._saved: Path | None = None

    @property
    def monitor(self) -> Monitor | None:
        """The monitor, or None until training starts."""
        return self._run

    def attach(self, trainer: Trainer) -> Self:
        """Adds the callback ahead of the trainer's loggers, so that they get its values.

        Args:
            trainer: The `Trainer`, before it trains.

        Returns:
            The callback itself.
        """
        others = [other for other in trainer.callback_handler.callbacks if other is not self]
        if any(isinstance(other, MonitorCallback) for other in others):
            raise Refusal(
                "The trainer has a MonitorCallback already. Remove it first, with "
                "trainer.remove_callback(MonitorCallback)."
            )
        # A new list, as the trainer may be walking the old one.
        trainer.callback_handler.callbacks = [self, *others]
        return self

    @override
    def on_train_begin(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close()
        call = _training_call()
        trainer = call["self"]
        self.attach(trainer)
        if not isinstance(trainer.save_model, _SaveModel):
            trainer.save_model = _SaveModel(trainer)
        self._run_folder = Path(trainer._get_output_dir(call.get("trial")))
        stored = None
        if folder := call["resume_from_checkpoint"]:
            path = Path(folder, _STATE_FILE)
            stored = load_whole(path) if path.exists() else None
        self._run = TrainerMonitor.resumed(
            kwargs["model"],
            [kwargs["optimizer"]],
            self._options,
            state=stored,
            trainer_step=state.global_step,
            write=functools.partial(_write, trainer),
        )
        if self._track is not None:
            self._run.track_with(feed := Feed(), kwargs["train_dataloader"], self._track)
            vars(trainer)["get_batch_samples"] = functools.partial(_batch_samples, trainer, feed)

    @override
    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.end_batch()

    @override
    def on_log(
        self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        if self._run and ("loss" in logs or "train_loss" in logs):
            values = self._run.take_record()
            logs.update(values)
            # The trainer has already put a copy of `logs` in its history.
            state.log_history[-1].update(values)

    @override
    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # For a subclass that writes its checkpoints without `save_model`.
        folder = self._run_folder / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if self._saved != folder:
            self._save(folder, args)
        self._saved = None

    def _save(self, folder: Path, args: Any) -> None:
        """Writes the monitor's state into a checkpoint folder. Every rank must call this."""
        if self._run:
            stored, self._saved = self._run.checkpoint_state(), folder
            # Rotation may have deleted the folder already.
            if args.should_save and folder.is_dir():
                self._run.attempt("Saving the monitor's state", lambda: _store(stored, folder))

    @override
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._run:
            self._run.close()


class _SaveModel:
    """Takes the place of a trainer's `save_model`, with which it starts every checkpoint.

    Callbacks hear of a checkpoint only after it has been uploaded, and not at all of the one
    that is written on SIGTERM or for Ray Tune.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._save_model = trainer, trainer.save_model

    def __call__(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = self._save_model(output_dir, *args, **kwargs)
        # The folder of a finished model is often published, so the state stays out of it.
        if Path(output_dir or "").name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
            for callback in self._trainer.callback_handler.callbacks:
                if isinstance(callback, MonitorCallback):
                    callback._save(Path(output_dir), self._trainer.args)
        return result


def _batch_samples(trainer: Trainer, feed: Feed, batches: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of a trainer's `get_batch_samples`, which meets each epoch's loader.

    To resume in mid-epoch it makes another, of which no callback hears.
    """
    if inspect.isgenerator(batches) and inspect.getgeneratorstate(batches) == inspect.GEN_CREATED:
        feed.watch(inspect.getgeneratorlocals(batches)["self"])
    return type(trainer).get_batch_samples(trainer, batches, *args, **kwargs)


def _training_call() -> Mapping[str, Any]:
    """The arguments of the running `train`. Callbacks are not told which checkpoint it resumes."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        names = frame.f_code.co_varnames
        if "resume_from_checkpoint" in names and isinstance(frame.f_locals.get("self"), Trainer):
            return dict(frame.f_locals)
    raise Refusal("MonitorCallback works only in Trainer.train. In another loop, use Monitor.")


def _write(trainer: Trainer, values: dict[str, float]) -> None:
    # Logging clears this flag, which would make the trainer skip its own log.
    should_log = trainer.control.should_log
    # A subclass may empty its running means whenever its own `log` is called.
    Trainer.log(trainer, values)
    trainer.control.should_log = should_log


def _store(state: Mapping[str, Any], folder: Path) -> None:
    with replacing(folder / _STATE_FILE, RuntimeError) as partial:
        torch.save(state, partial)
