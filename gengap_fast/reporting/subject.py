"""The model and data of a report, and the measurements that several sections share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.bounds.starts import read_start
from gengap_fast.common.memory import more_memory, size_text
from gengap_fast.common.messages import Refusal, warn
from gengap_fast.common.naming import Selector
from gengap_fast.curvature.driver.request import run_request
from gengap_fast.curvature.exact.dense import bytes_if_over_budget
from gengap_fast.curvature.fitted import (
    Curvature,
    chosen_part,
    fit_curvature,
    model_difference,
    names_in,
    part_of,
)
from gengap_fast.curvature.kinds import AUTO, EXACT
from gengap_fast.curvature.likelihoods import NoLikelihoodError
from gengap_fast.data.batches import require_finite
from gengap_fast.data.classes import Classified, predicted_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import (
    CallContext,
    Options,
    attempts_at,
    open_context,
    run_call,
)
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.binary import as_classes, with_integer_labels
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss, as_read_by
from gengap_fast.gradients.model.parameters import require_module
from gengap_fast.metrics.distance import LayerGeometry, layer_geometry
from gengap_fast.metrics.sensitivity import ClassSensitivity, sensitivity_of
from gengap_fast.reporting.attempts import Missing, attempted
from gengap_fast.reporting.copies import Copies, find_copies
from gengap_fast.reporting.label_gradients import cross_entropy_options, is_cross_entropy_of
from gengap_fast.reporting.votes import Doubts, doubts
from gengap_fast.training.examples import ExampleHistory
from gengap_fast.training.findings import RunFindings
from gengap_fast.training.monitor import Monitor, examples_of, findings_of, require_watching
from gengap_fast.weights.sources import Weights

T = TypeVar("T")

# About how many products with the curvature its iterative solves take for each training example.
_PRODUCTS_AN_EXAMPLE = 50
_ALWAYS_NAMED = "doubtful_labels", "duplicates", "leaks", "class_sensitivity"
_NAMES = {"ekfac": "EK-FAC", "kfac": "K-FAC", "identity": "plain gradient products"}


class Settings(NamedTuple):
    start: Weights | None
    monitor: Monitor | None
    train_batch_size: int | None
    layers: Selector | None
    class_names: dict[int, str] | None
    show_inputs: bool
    tokenizer: Any
    max_examples: int
    curvature: str | Curvature
    damping: float | None
    seed: int
    loss: Loss | None
    options: Options


class MeasuredData(NamedTuple):
    """The train or test set with its losses and classes: CPU tensors, one entry an example."""

    examples: Examples
    losses: Tensor | Refusal  # or why there are none
    labels: Tensor | None = None
    predictions: Tensor | None = None
    # For a classifier with another loss: the keywords that give it cross-entropy.
    as_cross_entropy: dict[str, Any] | None = None

    def sample(self, most: int, seed: Sequence[int]) -> "MeasuredData":
        count = len(self.examples)
        kept = torch.from_numpy(np.random.default_rng(seed).permutation(count) < most)
        return self.only(kept) if count > most else self

    def only(self, kept: Tensor) -> "MeasuredData":
        parts: list[Any] = [x[kept] if isinstance(x, Tensor) else x for x in self[1:]]
        return MeasuredData(self.examples.select(kept), *parts)

    def labelled(self, loss: Loss | None) -> Examples:
        """The examples, with integer labels in place of the floats of a binary loss."""
        return self.examples.changed(functools.partial(with_integer_labels, loss=loss))

    def require_losses(self) -> Tensor:
        if isinstance(self.losses, Refusal):
            raise self.losses
        return self.losses

    def errors(self) -> Tensor:
        """1 for each example that is classified wrongly, and else 0."""
        return torch.ne(*self.require_classes()).double()

    def require_classes(self) -> tuple[Tensor, Tensor]:
        """The labels and the predictions."""
        self.require_losses()
        if self.labels is None or self.predictions is None:
            raise Refusal(
                "This needs a classifier, with one integer label from 0 for each example, and "
                "none that the loss ignores."
            )
        return self.labels, self.predictions


def _once(measure: Callable[["Subject"], T]) -> Callable[["Subject"], T]:
    """Caches a method's result or its error, as a failure can cost as much as a success."""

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
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        require_module(model)
        if isinstance(given := settings.curvature, Curvature):
            if difference := model_difference(given, model):
                raise Refusal(f"curvature was fitted on other weights: {difference}.")
            part = part_of(given, chosen_part(given, model, settings.options.params))
            names = set(names_in(part, model).values())
            own = settings.options._replace(params=lambda name, _: name in names)
            settings = settings._replace(options=own)
        elif settings.options.params is None and not any(
            p.requires_grad for p in model.parameters()
        ):
            every = settings.options._replace(params=lambda _, p: p.is_floating_point())
            settings = settings._replace(options=every)
        self.model, self.settings = model, settings
        self.outcomes: dict[object, Any] = {}
        self.results: dict[str, Any] = dict.fromkeys(_ALWAYS_NAMED)
        self.faults: list[Exception] = []
        self.shared: dict[str, Any] = settings.options._asdict() | {"loss": settings.loss}

    def measure(self, train: Data, test: Data, needs_curvature: bool) -> None:
        """Reads the data and takes the shared measurements.

        Raises for a mistake in the call, but not for what only stops a section from applying.
        """
        model, settings, options = self.model, self.settings, self.settings.options
        with (
            attempts_at(model, options) as attempts,
            open_context(model, options, attempts) as context,
        ):
            # In the user's layout, and with no gradients to check, nothing can ask for a restart.
            attempts.lessons.keeps_layout = True
            if settings.monitor is not None:
                require_watching(settings.monitor, model)
            self.geometry = _geometry(model, settings)
            self.differentiated = sum(p.numel() for p in context.parameters.values())
            self.train = _read_side(context, train, "train", settings)
            self.test = _read_side(context, test, "test", settings)
            if needs_curvature and settings.curvature in EXACT:
                self._require_room_for_matrix(context)
        given, count = settings.curvature, len(self.train.examples)
        if isinstance(given, Curvature) and given.kind != "identity" and count < given.n_train:
            raise Refusal(
                f"train has {count} examples, and the curvature was fitted on {given.n_train}. "
                "Pass the whole training set, or leave curvature= out."
            )
        # Samples, for the sections that compare pairs of examples.
        self.train_sample = self.train.sample(settings.max_examples, (settings.seed, 0))
        self.test_sample = self.test.sample(settings.max_examples, (settings.seed, 1))
        for side in (self.train, self.test):
            for labels in (side.labels, side.predictions):
                self.names([] if labels is None else labels.unique())

    def _require_room_for_matrix(self, context: CallContext) -> None:
        """Raises if `max_memory` would turn one fit into several solves for each example."""
        kind, count = self.settings.curvature, len(self.train.examples)
        needed = bytes_if_over_budget(context)
        if needed and _PRODUCTS_AN_EXAMPLE * count > self.differentiated:
            raise Refusal(
                f"The {kind!r} of {self.differentiated:,} parameters needs {size_text(needed)} as "
                f"a matrix, and max_memory allows {size_text(context.budget)}. Without the matrix, "
                f"the report takes several iterative solves for each of the {count:,} training "
                f"examples, which is far slower. Pass {more_memory(needed)} or "
                'curvature="ekfac". To wait for the solves, pass curvature=fit_curvature(model, '
                f'train, kind="{kind}", solver="iterative"), with the same loss.'
            )

    def names(self, classes: Any) -> tuple[str, ...]:
        """The class names for a tensor or a list of labels."""
        labels, given = list(map(int, classes)), self.settings.class_names
        if given is None:
            return tuple(map(str, labels))
        if missing := [label for label in labels if label not in given]:
            raise Refusal(f"class_names has no name for the label {missing[0]}.")
        return tuple(given[label] for label in labels)

    def attempt(self, measure: Callable[[], T]) -> T | Missing:
        found = attempted(measure)
        if isinstance(found, Missing) and found.fault:
            self.faults.append(found.fault)
        return found

    @_once
    def curvature(self) -> Curvature:
        """That of the rankings and neighbours."""
        self.train.require_losses()
        given = self.settings.curvature
        if getattr(given, "kind", given) in (AUTO, "kernel"):
            return self._fitted("ekfac", self.shared)
        return given if isinstance(given, Curvature) else self._fitted(given, self.shared)

    def _fitted(self, kind: str, options: dict[str, Any]) -> Curvature:
        fit = functools.partial(
            fit_curvature, self.model, self.train.examples, kind=kind, **options
        )
        try:
            return fit(seed=self.settings.seed)
        except NoLikelihoodError:
            return fit(fisher="empirical")

    def caveat(self) -> str:
        kind = self.curvature().kind
        return (
            f"The scores come from {_NAMES.get(kind, f'the exact {kind!r}')}. They rank examples, "
            "and do not give the size of an effect: the real change in loss can be far smaller or "
            "larger."
        )

    @_once
    def history(self) -> ExampleHistory | None:
        """The monitor's record of its examples, if their labels show them to be train's."""
        found = self.settings.monitor and examples_of(self.settings.monitor)
        if not found or not found.seen.any():
            return None
        labels, count = self.train.labels, len(self.train.examples)
        if len(found) != count:
            # A sampler may have drawn a part of the loader's data set.
            found = ExampleHistory(*(column[found.seen > 0] for column in vars(found).values()))
        is_known = found.labels >= 0
        if len(found) != count or (labels is not None and (found.labels != labels)[is_known].any()):
            warn(
                "The monitor tracked other examples than train, or in another order, so the "
                "report leaves them out. Pass the tracked loader, or its data set, as train."
            )
            return None
        return found

    @_once
    def run_findings(self) -> RunFindings:
        if (monitor := self.settings.monitor) is None:
            raise Refusal("Train with a Monitor, and pass it as monitor=.")
        found = findings_of(monitor, self.history(), self.names)
        self.results["run_findings"] = found.sentences
        return found

    @_once
    def doubtful(self) -> Doubts:
        (labels, _), history = self.train.require_classes(), self.history()
        if len(labels.unique()) < 2:
            raise Refusal("All of train has one label.")
        losses = None if history is None else history.mean_loss
        work = functools.partial(
            doubts, train=self.train.examples, loss=self.settings.loss, labels=labels, losses=losses
        )
        found = run_call(self.model, self.settings.options, work)
        self.results |= {"doubtful_labels": found.rows, "label_doubts": found.scores}
        return found

    @_once
    def copies(self) -> Copies:
        found = find_copies(self.train.examples, self.test.examples)
        self.results |= {"duplicates": found.duplicates, "leaks": found.leaks}
        return found

    def unleaked(self) -> MeasuredData | None:
        """The test examples that train does not hold, if that is some and not all."""
        is_kept = torch.ones(len(self.test.examples), dtype=torch.bool, device="cpu")
        is_kept[self.copies().leaks[:, 1]] = False
        return self.test.only(is_kept) if is_kept.any() and not is_kept.all() else None

    def influence_options(self) -> dict[str, Any]:
        return self.shared | {"curvature": self.curvature(), "damping": self.settings.damping}

    @_once
    def cosine_options(self) -> dict[str, Any]:
        """As `influence_options`, but with a classifier's loss replaced by cross-entropy."""
        if (replaced := self.train.as_cross_entropy) is None:
            return self.influence_options()
        # A curvature and its damping serve one loss, so this one gets its own.
        given, options = self.settings.curvature, self.shared | replaced
        kind = "identity" if getattr(given, "kind", given) == "identity" else "ekfac"
        return options | {"curvature": self._fitted(kind, options)}

    @property
    def is_sampled(self) -> bool:
        return self.train_sample is not self.train or self.test_sample is not self.test

    @_once
    def sensitivity(self) -> ClassSensitivity:
        for side in (self.train, self.test):
            side.require_classes()
        settings, given = self.settings, self.settings.curvature
        sides = self.train.examples, self.test.examples
        parts = self.train_sample.examples, self.test_sample.examples

        work = functools.partial(sensitivity_of, sides=sides, parts=parts)
        curvature = given if getattr(given, "kind", given) == "kernel" else self.curvature()
        shared = settings.options, curvature, settings.damping, settings.loss
        found = run_request(work, self.model, *shared, None, is_auto=given == AUTO)
        self.results["class_sensitivity"] = found
        return found


def _geometry(model: nn.Module, settings: Settings) -> LayerGeometry | None:
    if settings.start is None:
        return None
    read_start(model, settings.start)
    try:
        return layer_geometry(model, settings.start, layers=settings.layers)
    except Refusal as error:
        raise Refusal(f"The model (a) and start (b) cannot be compared. {error}") from error


def _read_side(context: CallContext, data: Data, name: str, settings: Settings) -> MeasuredData:
    examples, objective = context.read(data, name, settings.seed), Scalar("loss", settings.loss)
    examples.first(1)  # Data that cannot be read is a mistake in the call.
    losses, parts, gaps, rows = [], [], [], []
    is_cross_entropy = are_probabilities = True
    try:
        live = live_gradients(context, examples, objective)
        for batch, prediction in live.predictions(examples.by_shape().batches(live.batch_size)):
            rows.append(batch.rows)
            losses.append(live.scalars(prediction, batch).detach().cpu().double())
            require_finite([("loss", losses[-1])], "{}", batch)
            if (found := as_classes(prediction, batch, settings.loss)) and found.weights.all():
                parts.append(_labels_and_predictions(found))
                gaps.append(found.gaps().cpu())
                is_binary = found.logits.shape[2] == 1
                is_cross_entropy &= is_cross_entropy_of(losses[-1], found)
                is_squashed = as_read_by(settings.loss, prediction).probabilities is not None
                are_probabilities &= is_squashed and bool((prediction.output >= 0).all())
    except Refusal as error:
        warn(f"The report has no loss on {name}, and leaves out what needs one. {error}")
        return MeasuredData(examples, error)
    side = MeasuredData(examples, torch.cat(losses)[order := torch.cat(rows).argsort()])
    if len(parts) < len(rows):
        return side
    labels, predictions = torch.cat(parts, 1)[:, order]
    side = side._replace(labels=labels, predictions=predictions)
    if is_cross_entropy:
        return side
    forward = settings.options.forward
    options = cross_entropy_options(forward, are_probabilities, is_binary, torch.cat(gaps))
    return side._replace(as_cross_entropy=options)


def _labels_and_predictions(classes: Classified) -> Tensor:
    return torch.stack([classes.labels[:, 0], predicted_labels(classes.logits[:, 0])]).cpu()
