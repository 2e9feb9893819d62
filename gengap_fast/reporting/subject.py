"""The model and data of a report, and the measurements that several sections share."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gengap_fast.bounds.starts import read_start
from gengap_fast.common.messages import warn
from gengap_fast.common.naming import Selector
from gengap_fast.curvature.fitted import Curvature, fit_curvature
from gengap_fast.experiments.binary import as_classes, gives_probability, with_integer_labels
from gengap_fast.gradients.batches import Examples
from gengap_fast.gradients.capture import require_finite
from gengap_fast.gradients.data import Data, read_sample
from gengap_fast.gradients.job import Job, Options, open_job
from gengap_fast.gradients.losses import Loss
from gengap_fast.gradients.objectives import Scalar
from gengap_fast.gradients.parameters import require_module
from gengap_fast.gradients.restarts import Lessons
from gengap_fast.gradients.state import seed_all
from gengap_fast.gradients.streams import Stream
from gengap_fast.gradients.team import joined
from gengap_fast.metrics.distance import LayerGeometry, layer_geometry
from gengap_fast.metrics.sensitivity import ClassSensitivity, class_sensitivity
from gengap_fast.training.monitor import Monitor
from gengap_fast.weights.sources import Weights

T = TypeVar("T")


class Settings(NamedTuple):
    start: Weights | None
    monitor: Monitor | None
    train_batch_size: int | None
    layers: Selector | None
    class_names: dict[int, str] | None
    show_inputs: bool
    max_examples: int
    damping: float | None
    seed: int
    loss: Loss | None
    options: Options


class Side(NamedTuple):
    """The sample of train or of test. The tensors are on the CPU, with one entry an example."""

    examples: Examples
    total: int  # before sampling
    losses: Tensor | ValueError  # or why there are none
    labels: Tensor | None = None
    predictions: Tensor | None = None

    @property
    def is_sampled(self) -> bool:
        return len(self.examples) < self.total

    def labelled(self, loss: Loss | None) -> Examples:
        """With integer labels in place of the floats of a binary loss."""
        return Examples(with_integer_labels(part, loss) for part in self.examples.segments)

    def require_losses(self) -> Tensor:
        if isinstance(self.losses, ValueError):
            raise self.losses
        return self.losses

    def require_classes(self) -> tuple[Tensor, Tensor]:
        """The labels and the predictions."""
        self.require_losses()
        if self.labels is None or self.predictions is None:
            raise ValueError(
                "This needs a classifier, with one integer label from 0 for each example."
            )
        return self.labels, self.predictions


def _once(measure: Callable[["Subject"], T]) -> Callable[["Subject"], T]:
    """Keeps the result, or the error: a failure can cost as much as a success."""

    @functools.wraps(measure)
    def remembered(subject: "Subject") -> T:
        if measure not in subject.outcomes:
            try:
                subject.outcomes[measure] = measure(subject)
            except Exception as error:
                subject.outcomes[measure] = error
        outcome: T | Exception = subject.outcomes[measure]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return remembered


class Subject:
    """Making one raises for whatever is a mistake in the call, and no limit of a section."""

    def __init__(self, model: nn.Module, train: Data, test: Data, settings: Settings) -> None:
        require_module(model)
        if settings.options.params is None and not any(p.requires_grad for p in model.parameters()):
            every = settings.options._replace(params=lambda _, p: p.is_floating_point())
            settings = settings._replace(options=every)
        self.model, self.settings = model, settings
        self.outcomes: dict[object, Any] = {}
        self.shared: dict[str, Any] = settings.options._asdict() | {"loss": settings.loss}
        # In the user's layout, and with no gradients to check, nothing can ask for a restart.
        options, lessons = settings.options, Lessons(keeps_layout=True)
        with (
            joined(model, options.distributed) as team,
            open_job(model, options, team, lessons) as job,
        ):
            _require_own_monitor(settings.monitor, model)
            self.geometry = _geometry(model, settings)
            self.differentiated = sum(p.numel() for p in job.capture.parameters.values())
            # For random augmentation. The job puts the random state back.
            seed_all(settings.seed % 2**32, job.device)
            self.train = _read_side(job, train, "train", settings)
            self.test = _read_side(job, test, "test", settings)
        for side in (self.train, self.test):
            for labels in (side.labels, side.predictions):
                self.names([] if labels is None else labels.unique())

    def names(self, classes: Any) -> tuple[str, ...]:
        """For a tensor or a list of labels."""
        labels, given = list(map(int, classes)), self.settings.class_names
        if given is None:
            return tuple(map(str, labels))
        if missing := [label for label in labels if label not in given]:
            raise ValueError(f"class_names has no name for the label {missing[0]}.")
        return tuple(given[label] for label in labels)

    @_once
    def curvature(self) -> Curvature:
        self.train.require_losses()
        return fit_curvature(
            self.model, self.train.examples, seed=self.settings.seed, **self.shared
        )

    def influence_options(self) -> dict[str, Any]:
        return self.shared | {"curvature": self.curvature(), "damping": self.settings.damping}

    @property
    def score_scale(self) -> float:
        """A score holds 1/n, which should be that of the whole training set."""
        return len(self.train.examples) / self.train.total

    @_once
    def sensitivity(self) -> ClassSensitivity:
        for side in (self.train, self.test):
            side.require_classes()
        sides = self.train.examples, self.test.examples
        found = class_sensitivity(self.model, *sides, **self.influence_options())
        scores = "matrix", "signed", "sup_beta", "sup_mean_beta"
        scaled = {name: getattr(found, name).cpu() * self.score_scale for name in scores}
        return replace(found, n_train=self.train.total, **scaled)


def _geometry(model: nn.Module, settings: Settings) -> LayerGeometry | None:
    if settings.start is None:
        return None
    read_start(model, settings.start)
    try:
        return layer_geometry(model, settings.start, layers=settings.layers)
    except ValueError as error:
        raise ValueError(f"The model (a) and start (b) cannot be compared. {error}") from error


def _require_own_monitor(monitor: Monitor | None, model: nn.Module) -> None:
    if monitor is None:
        return
    if not isinstance(monitor, Monitor):
        raise TypeError(
            f"monitor is a {type(monitor).__name__}. Pass a Monitor, or a callback's .monitor."
        )
    if set(map(id, monitor._watched.weights)).isdisjoint(map(id, model.parameters())):
        raise ValueError(
            "monitor watches another model. For a copy or a checkpoint of that model, make a "
            "Monitor on it and call load_state_dict(monitor.state_dict())."
        )


def _read_side(job: Job, data: Data, name: str, settings: Settings) -> Side:
    seed, objective = (settings.seed, name == "test"), Scalar("loss", settings.loss)
    examples, total = read_sample(data, name, settings.max_examples, seed)
    losses, parts = [], []
    try:
        stream = Stream(job.apart(), examples, objective)
        stream.verify_outputs()
        for batch in examples.batches(stream.batch_size):
            prediction = stream.predict(batch)
            losses.append(stream.scalars(prediction, batch).detach().cpu().double())
            require_finite([("loss", losses[-1])], "{}", batch)
            is_probable = gives_probability(prediction.output, settings.loss)
            parts.append(as_classes(prediction, batch, settings.loss, is_probable))
    except ValueError as error:
        warn(f"The report has no loss on {name}, and leaves out what needs one. {error}")
        return Side(examples, total, error)
    side = Side(examples, total, torch.cat(losses))
    if len(classes := [part for part in parts if part is not None]) < len(parts):
        return side
    logits = torch.cat([part.logits[:, 0] for part in classes]).cpu()
    return side._replace(
        labels=torch.cat([part.labels[:, 0] for part in classes]).cpu(),
        predictions=logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long(),
    )
