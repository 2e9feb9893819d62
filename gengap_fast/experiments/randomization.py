"""The randomization test: can this model and recipe fit data that has no structure?"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.bounds.result import checked_batch_size
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import TRAINING
from gengap_fast.common.messages import Refusal, require_choice, require_integer, require_number
from gengap_fast.common.progress import Advance, progress_bar
from gengap_fast.common.results import Result, table
from gengap_fast.common.tensors import sent
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.experiments.corruption import corrupt_labels
from gengap_fast.experiments.pixels import PIXELS, with_pixels
from gengap_fast.gradients.losses.binary import with_integer_labels
from gengap_fast.gradients.losses.per_example import Loss, ignored_label
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.trainer.recipe import (
    Globs,
    MakeOptimizer,
    MakeScheduler,
    Recipe,
    set_modes,
    starting_point,
)
from gengap_fast.trainer.run import Run
from gengap_fast.trainer.scoring import require_usable, score
from gengap_fast.trainer.steps import Sampler, reading, shuffled_evenly

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["RandomizationTest", "randomization_test"]

_MOST_PADDED_EPOCHS = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class RandomizationTest(Result):
    """How readily a model fits noise, from `randomization_test`.

    The tensors are float64 on the CPU, with one entry for each case.

    Attributes:
        cases: The name of each kind of noise.
        epochs_to_fit: How long each took to fit, or NaN if it was not fitted.
        train_error: The last error on the labels that it was trained on.
        test_error: The last error on the true test labels.
        curve: `[cases, epochs]`: the training error, and NaN once training has stopped.
        rademacher: 1 − 2 · (the least training error on coin flips), or None with no draws. Near 1,
            no bound from Rademacher complexity can explain why the model generalizes.
    """

    cases: tuple[str, ...]
    epochs_to_fit: Tensor
    train_error: Tensor
    test_error: Tensor
    curve: Tensor
    rademacher: Tensor | None

    def __repr__(self) -> str:
        columns = (
            values.tolist() for values in (self.epochs_to_fit, self.train_error, self.test_error)
        )
        rows = [
            [case, "not fitted" if math.isnan(epochs) else f"{epochs:.0f}", f"{a:.3f}", f"{b:.3f}"]
            for case, epochs, a, b in zip(self.cases, *columns, strict=True)
        ]
        text = table([["case", "epochs_to_fit", "train_error", "test_error"], *rows])
        last = "" if self.rademacher is None else f"\nrademacher = {self.rademacher:.3f}"
        return f"RandomizationTest\n{text}{last}"

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each case's training error by epoch.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.experiment_plots import plot_randomization_test

        return plot_randomization_test(self.cases, self.curve, self.test_error, ax)


class _Case(NamedTuple):
    name: str
    make: Callable[[], tuple[Examples, Examples]]


@documented(TRAINING)
def randomization_test(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    optimizer: MakeOptimizer,
    epochs: int,
    batch_size: int,
    rates: Sequence[float] = (0.0, 0.5, 1.0),
    pixels: str | Sequence[str] = (),
    scheduler: MakeScheduler | None = None,
    scheduler_step: Literal["batch", "epoch"] | None = None,
    clip: float | None = None,
    stay_in_eval: Globs | None = None,
    fit_error: float = 0.0,
    rademacher_draws: int = 1,
    seed: int = 0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    progress: bool | None = None,
) -> RandomizationTest:
    """Tests whether a model can memorize noise, by training it on spoilt labels and pixels.

    Args:
        test: Examples with true labels, for the test error.
        epochs: The most epochs that a run may take to fit.
        rates: The shares of labels to draw again at random. Each gets a run.
        pixels: Ways to spoil the inputs, each with a run: `"shuffled"` (one permutation for all
            examples), `"random"` (one for each) and `"gaussian"`.
        fit_error: A run stops once its training error is at most this.
        rademacher_draws: How many further runs to train on coin flips.

    Returns:
        A `RandomizationTest`, with one entry for each rate and each of `pixels`.

    Example:
        >>> data = torch.eye(8), torch.arange(8) % 2
        >>> run = {"optimizer": lambda p: torch.optim.SGD(p, 2), "epochs": 50, "batch_size": 8}
        >>> randomization_test(nn.Linear(8, 2), data, data, **run).rademacher
        tensor(1., dtype=torch.float64)
    """
    draws = require_integer("rademacher_draws", rademacher_draws, 0)
    fit_error = require_number("fit_error", fit_error, below=1)
    recipe = Recipe(
        model,
        optimizer,
        epochs,
        batch_size,
        scheduler,
        scheduler_step,
        clip,
        stay_in_eval,
        seed,
        loss,
        forward,
    )
    with starting_point(recipe) as start, reading(train, test, "test", collate_fn) as (rows, spare):
        set_modes(recipe, start, rows)
        given, _ = _labels(rows, loss), _labels(spare, loss)
        checked_batch_size(batch_size, len(rows))
        trial, first = Run(recipe, start), rows.first(1)
        # Try the test data now, so that a fault in it costs no training.
        _error(trial, spare)
        with trial.in_eval_mode():
            ignored = ignored_label(loss, trial.predict(first, loss is None))
        labels = _Labels(given, given.long() == ignored)
        cases = _cases(rows, spare, labels, rates, pixels, seed)
        if not cases and not draws:
            raise Refusal("There is nothing to train: give rates, pixels or rademacher_draws.")
        require_usable(trial, rows)
        curves, test_errors = [], []
        with progress_bar("Randomization test", (len(cases) + draws) * epochs, progress) as advance:
            for case in cases:
                run, (fitted, scored) = Run(recipe, start), case.make()
                curves.append(_fit(run, fitted, fit_error, advance))
                test_errors.append(_error(run, scored))
            least = [
                min(_fit(Run(recipe, start), flips, 0, advance))
                for flips in (_coin_flips(rows, labels, seed, draw) for draw in range(draws))
            ]

    # A huge `epochs` means "until fitted", so the curves are not padded to that length.
    width = epochs if epochs <= _MOST_PADDED_EPOCHS else max(map(len, curves), default=1)

    def tensor(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    return RandomizationTest(
        cases=tuple(case.name for case in cases),
        epochs_to_fit=tensor([len(c) if c[-1] <= fit_error else math.nan for c in curves]),
        train_error=tensor([curve[-1] for curve in curves]),
        test_error=tensor(test_errors),
        curve=tensor([c + [math.nan] * (width - len(c)) for c in curves]).view(-1, width),
        rademacher=tensor(1 - 2 * sum(least) / draws) if draws else None,
    )


class _Labels(NamedTuple):
    values: Tensor
    is_ignored: Tensor  # by the loss. Those stay as they are, and are no class to draw.

    def replaced(self, others: Tensor) -> Tensor:
        return self.values.where(self.is_ignored, others.to(self.values.dtype))


def _labels(examples: Examples, loss: Loss | None) -> Tensor:
    labels = examples.labels()
    whole = Batch(None, labels, torch.arange(len(examples), device="cpu"), examples.source)
    if labels is None or not is_labels(with_integer_labels(whole, loss).targets):
        raise Refusal(f"{examples.source} needs one integer label for each example.")
    return labels


def _relabelled(examples: Examples, labels: Tensor) -> Examples:
    def relabel(batch: Batch) -> Batch:
        own = batch.targets
        return replace(
            batch, targets=sent(labels[batch.rows].view(own.shape), own.device, own.dtype)
        )

    return examples.changed(relabel)


def _cases(
    train: Examples,
    test: Examples,
    labels: _Labels,
    rates: Sequence[float],
    pixels: str | Sequence[str],
    seed: int,
) -> list[_Case]:
    def noisy(rate: float) -> _Case:
        counted = labels.values.long().masked_fill(labels.is_ignored, IGNORED_LABEL)
        noise = labels.replaced(corrupt_labels(counted, rate, seed=seed))
        return _Case(f"label noise {rate:g}", lambda: (_relabelled(train, noise), test))

    def spoilt(kind: str) -> _Case:
        require_choice("pixels", kind, PIXELS)
        for side in (train, test):
            inputs, first = side.first(1).inputs, train.first(1).inputs
            if not (
                side.has_one_shape and isinstance(inputs, Tensor) and inputs.shape == first.shape
            ):
                raise Refusal("pixels needs inputs that are one tensor, of one shape in both.")
            if kind == "gaussian" and not inputs.is_floating_point():
                raise Refusal("Gaussian pixels need floating-point inputs.")
        return _Case(f"{kind} pixels", lambda: with_pixels(kind, train, test, seed))

    kinds = [pixels] if isinstance(pixels, str) else pixels
    return [*map(noisy, np.ravel(rates).tolist()), *map(spoilt, kinds)]


def _coin_flips(train: Examples, labels: _Labels, seed: int, draw: int) -> Examples:
    flips = np.random.default_rng([seed, 1, draw]).integers(2, size=labels.values.shape)
    return _relabelled(train, labels.replaced(torch.from_numpy(flips)))


def _fit(run: Run, train: Examples, fit_error: float, advance: Advance) -> list[float]:
    """The training error after each epoch."""
    # Near-equal batches, as batch norm cannot train on a last one of a single example.
    sampler = Sampler(train, run.recipe.batch_size, (run.recipe.seed, 2), shuffled_evenly)
    epochs, count, errors = run.recipe.epochs, sampler.steps_per_epoch, []
    for epoch in range(epochs):
        run.take(sampler.steps(range(epoch * count, (epoch + 1) * count)))
        errors.append(_error(run, train))
        advance(1)
        if errors[-1] <= fit_error:
            break
    advance(epochs - len(errors))
    return errors


def _error(run: Run, data: Examples) -> float:
    if (error := score(run, data).error) is None:
        raise Refusal(f"The model's output is not one logit for each class of {data.source}.")
    return error
