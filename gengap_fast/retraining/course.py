"""What `retrain` and `training_influence` share: the recipe, the batches and the test values."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.curvature.exact.twice import plain_attention
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_batch import batch_loss, rows_read
from gengap_fast.retraining.values import require_fixed_values, values_by_row
from gengap_fast.storage.fingerprints import weights_fingerprint
from gengap_fast.trainer.determinism import deterministically
from gengap_fast.trainer.recipe import Recipe, set_modes, starting_point
from gengap_fast.trainer.run import Run, has_batch_norm
from gengap_fast.trainer.scoring import require_usable
from gengap_fast.trainer.steps import Sampler, Step, require_trainable, singles

Result = TypeVar("Result")

MOST_EPOCHS = 1_000_000
_TRIED_TOGETHER = 8


@dataclass(frozen=True)
class Course:
    context: CallContext
    recipe: Recipe
    start: nn.Module
    losses: LiveGradients  # of the training set, in eval mode
    questions: LiveGradients
    of: Of | None
    step_count: int
    is_one_at_a_time: bool = False  # whether a batch's examples have their shares only alone

    @property
    def train(self) -> Examples:
        return self.losses.examples

    def run(self, weights: Tensor | None = None) -> Run:
        return Run(self.recipe, self.start, weights)

    def steps(self, span: range | None = None, repeat: int = 0) -> Iterator[Step]:
        sampler = Sampler(self.train, self.recipe.batch_size, (self.recipe.seed + repeat, 3))
        for step in sampler.steps(range(self.step_count) if span is None else span):
            if self.is_one_at_a_time:
                step = step._replace(parts=[one for part in step.parts for one in singles(part)])
            yield step

    def values(self, run: Run, batch: Batch) -> Tensor:
        """The test scalar of each example, in eval mode."""
        with self.recipe.mode():
            with run.in_eval_mode():
                prediction = run.predict(batch, self.questions.objective.offers_labels)
            return self.questions.scalars(prediction, batch)

    def all_values(self, run: Run, test: Examples | None = None) -> Tensor:
        test = self.questions.examples if test is None else test
        batches = test.by_shape().batches(self.questions.batch_size)
        return values_by_row(batches, lambda batch: self.values(run, batch))

    def kept_in(self, resume_dir: Folder | None, size: int, **settings: Any) -> CallContext:
        """The context, with a store for this call. `require_replayed` checks the rest."""
        context, recipe = self.context, self.recipe
        if resume_dir is None and context.ranks.size == 1:
            return context
        settings |= {k: getattr(recipe, k) for k in ("epochs", "batch_size", "seed", "clip")}
        # These are None wherever a run is as release 0.2 took it.
        settings["scheduler_step"] = "batch" if recipe.scheduler_step == "batch" else None
        settings["augmentation"] = "new in each epoch" if self.train.is_augmented else None
        settings["a batch's loss"] = None if self._is_mean_loss() else "no mean of its examples'"
        if context.ranks.size > 1:
            self._require_one_recipe()
        sides = {"train": self.train, "test": self.questions.examples}
        settings |= Asked(self.of).settings()
        call = Call(weights_fingerprint(self.start), sides, settings, recipe.loss, self.of)
        return resumable(context, resume_dir, call, size)

    def _is_mean_loss(self) -> bool:
        batch = self.train.first(min(self.recipe.batch_size, self.losses.batch_size))
        prediction = self.losses.predict(batch)
        own = batch_loss(self.recipe.loss, [prediction], [batch])
        return _are_close(own, self.losses.scalars(prediction, batch).mean(), self.context)

    def _require_one_recipe(self) -> None:
        (run := self.run()).take(self.steps(range(min(self.step_count, 2))))
        pairs = zip(run.parameters(), self.run().parameters(), strict=True)
        moved = torch.stack([(new - old).detach().double().norm() for new, old in pairs]).norm()
        first, *others = self.context.ranks.gather(moved.cpu())
        if not all(other.isclose(first, tolerances.OTHER_MACHINES_STEPS, 0) for other in others):
            raise Refusal(
                "With distributed=True, every rank must pass the same optimizer and scheduler, "
                "and the first steps of these ranks differ."
            )


def run_course(
    work: Callable[[Course], Result],
    recipe: Recipe,
    options: Options,
    train: Data,
    test: Data,
    of: Of | None,
) -> Result:
    """As `run_call`, but gives `work` a `Course`.

    `retrain` and `training_influence` run the same kernels, so that they draw the same dropout
    masks.
    """
    if recipe.epochs > MOST_EPOCHS:
        raise Refusal(f"epochs is {recipe.epochs:,}, and can be at most {MOST_EPOCHS:,}.")

    def checked(context: CallContext) -> Result:
        # Under DDP, the call has just given the model rank 0's buffers.
        for kept, taken in zip(start.buffers(), context.runner.model.buffers(), strict=True):
            kept.copy_(taken)
        require_trainable(rows := context.read(train, "train"))
        # The plan refuses a loss under which an example has no loss of its own to weigh.
        losses = live_gradients(context, rows, Scalar("loss", recipe.loss))
        questions = live_gradients(context, context.read(test, "test"), Scalar(of, recipe.loss))
        require_fixed_values(questions)
        set_modes(recipe, start, rows)
        count = recipe.epochs * -(-len(rows) // recipe.batch_size)
        own = replace(recipe, length_axis=context.runner.length_axis)
        course = Course(context, own, start, losses, questions, of, count)
        require_usable(course.run(), rows)
        course = replace(course, is_one_at_a_time=_has_shares_only_alone(course))
        with plain_attention():
            return deterministically(lambda: work(course))

    with starting_point(recipe) as start:
        alone = options._replace(batch_size=1) if recipe.batch_size == 1 else options
        return run_call(recipe.original, alone, checked)


def _with_other_label_count(examples: Examples, first: Batch) -> int | None:
    """The place of an example with another number of labels, if all in `first` have one number."""
    if not is_labels(first.targets) or first.targets.ndim < 2:
        return None
    batches = examples.batches(len(first))
    counts = torch.cat([b.targets.ne(IGNORED_LABEL).flatten(1).sum(1).cpu() for b in batches])
    others = (counts != counts[0]).nonzero()[:, 0]
    return int(others[0]) if len(others) and others[0] >= len(first) else None


def _has_shares_only_alone(course: Course) -> bool:
    """Whether examples must run alone to be weighted. Raises if that would change the loss."""
    losses, size = course.losses, min(course.recipe.batch_size, _TRIED_TOGETHER)
    parts = singles(batch := (largest := next(course.train.shapes())).first(size))
    predict, own_loss = losses.predict, losses.predict(parts[0]).own_loss
    if own_loss is None or len(batch) == 1:
        return losses.plan.one_at_a_time
    whole = predict(batch)
    is_split = not (whole.own_loss and whole.own_loss.call) or not losses.plan.one_at_a_time
    if is_split and rows_read(None, whole) is not None:
        # It may have another term in train mode, as from an auxiliary head.
        predict = functools.partial(course.run().predict, offers_labels=True)
        if (whole := predict(batch)).own_loss is None or rows_read(None, whole) is not None:
            return False
    if (odd := _with_other_label_count(largest, batch)) is not None:
        # With equal counts, a mean over examples looks like one over labels.
        parts = singles(batch := largest.batch([*range(len(batch) - 1), odd]))
        whole = predict(batch)
    if has_batch_norm(course.start):
        fault = "batch norm keeps them from running alone"
    elif not _are_close(
        batch_loss(None, list(map(predict, parts)), parts),
        batch_loss(None, [whole], [batch]),
        course.context,
    ):
        fault = "cannot be shown to be a mean of their losses alone"
    else:
        return True
    raise Refusal(
        f"The model's own loss does not read its examples through the logits alone, and {fault}. "
        "So they cannot be weighted. Give retrain your own loop as fit=."
    )


def _are_close(first: Tensor, second: Tensor, context: CallContext) -> bool:
    tolerance = tolerances.BATCH_LOSS.of(context.runner.model_dtype)
    return torch.allclose(first.double(), second.double(), tolerance, 0)
