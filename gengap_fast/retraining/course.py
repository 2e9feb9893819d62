"""What `retrain` and `training_influence` share: the recipe, the batches and the test scalar."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import Refusal, require_integer
from gengap_fast.curvature.exact.twice import plain_attention
from gengap_fast.curvature.scoring import Asked, Folder
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.ecosystems.peft import plain_name
from gengap_fast.experiments.determinism import deterministically
from gengap_fast.experiments.run import Recipe, Run, starting_point
from gengap_fast.experiments.steps import read_steps, require_any_order
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.storage.fingerprints import weights_fingerprint
from gengap_fast.storage.versions import former_recipe

Result = TypeVar("Result")


class Step(NamedTuple):
    parts: list[Batch]
    seed: int
    ends_epoch: bool


@dataclass(frozen=True)
class Course:
    context: CallContext
    recipe: Recipe
    start: nn.Module
    losses: LiveGradients  # of the training set, in eval mode
    questions: LiveGradients
    of: Of | None
    epochs: int
    seed: int

    @property
    def train(self) -> Examples:
        return self.losses.examples

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.train) // self.recipe.batch_size)

    @property
    def step_count(self) -> int:
        return self.epochs * self.steps_per_epoch

    def steps(self, span: range | None = None, repeat: int = 0) -> Iterator[Step]:
        """Yields the steps in `span`.

        Each epoch is a shuffled pass, whose last batch may be short.
        """
        span = range(self.step_count) if span is None else span
        size, count = self.recipe.batch_size, self.steps_per_epoch
        for epoch in range(span.start // count, -(-span.stop // count)):
            generator = np.random.default_rng([self.seed + repeat, 3, epoch])
            order, seeds = (
                generator.permutation(len(self.train)),
                generator.integers(1 << 32, size=count),
            )
            own = range(max(span.start - epoch * count, 0), min(span.stop - epoch * count, count))
            read = read_steps(self.train, [order[k * size : (k + 1) * size] for k in own])
            for k, parts in zip(own, read, strict=True):
                if self.losses.plan.one_at_a_time:
                    parts = [part.take([row]) for part in parts for row in range(len(part))]
                yield Step(parts, int(seeds[k]), k == count - 1)

    def values(self, run: Run, batch: Batch) -> Tensor:
        """The test scalar of each example, in eval mode."""
        objective = self.questions.objective
        with run.in_eval_mode():
            prediction = run.predict(batch, objective.offers_labels)
        return self.questions.scalars(prediction, batch)

    def all_values(self, run: Run) -> Tensor:
        """Every test example's scalar, as float64 `[n_test]` on the CPU."""
        test = self.questions.examples.by_shape()
        values = torch.empty(len(test), dtype=torch.float64, device="cpu")
        # The graph shows how the model's own loss splits, and what its output is.
        for batch in test.batches(self.questions.batch_size):
            values[batch.rows] = self.values(run, batch).detach().cpu().double()
        if len(odd := (~values.isfinite()).nonzero()):
            name = self.questions.examples.name(int(odd[0]))
            raise Refusal(f"The value of {name} is not finite. Check it for NaN or infinity.")
        return values

    def kept_in(self, resume_dir: Folder | None, size: int, **settings: Any) -> CallContext:
        """The context, with a store for `size` bytes that belongs to this recipe and `settings`."""
        context, sides = self.context, {"train": self.train, "test": self.questions.examples}
        if resume_dir is None and context.ranks.size == 1:
            return context
        run = Run(self.recipe, self.start)
        names = {parameter: name for name, parameter in run.model.named_parameters()}
        held = [[names[p] for p in group["params"]] for group in run.optimizer.param_groups]
        settings |= {"epochs": self.epochs, "batch_size": self.recipe.batch_size, "seed": self.seed}
        settings |= Asked(self.of).settings() | _described(self, run, held)
        call = Call(weights_fingerprint(self.start), sides, settings, self.recipe.loss, self.of)
        former = functools.partial(former_recipe, self.start, held)
        return resumable(context, resume_dir, call._replace(former_recipe=former), size)


def run_course(
    work: Callable[[Course], Result],
    recipe: Recipe,
    options: Options,
    train: Data,
    test: Data,
    of: Of | None,
    epochs: int,
    seed: int,
) -> Result:
    """As `run_call`, but gives `work` a `Course`.

    `retrain` and `training_influence` run the same kernels, so that they draw the same dropout
    masks.
    """

    def checked(context: CallContext) -> Result:
        own = recipe._replace(batch_size=require_integer("batch_size", recipe.batch_size, 1))
        length, first = require_integer("epochs", epochs, 1), require_integer("seed", seed, 0)
        # Under DDP, the call has just given the model rank 0's buffers.
        for kept, taken in zip(start.buffers(), context.runner.model.buffers(), strict=True):
            kept.copy_(taken)
        require_any_order(rows := context.read(train, "train"))
        # The plan refuses a loss under which an example has no loss of its own to weigh.
        losses = live_gradients(context, rows, Scalar("loss", own.loss))
        questions = live_gradients(context, context.read(test, "test"), Scalar(of, own.loss))
        course = Course(context, own, start, losses, questions, of, length, first)
        Run(own, start).require_usable(rows)
        with plain_attention():
            return deterministically(lambda: work(course))

    with starting_point(recipe) as start:
        alone = options._replace(batch_size=1) if recipe.batch_size == 1 else options
        return run_call(recipe.original, alone, checked)


def _described(course: Course, run: Run, held: list[list[str]]) -> dict[str, str]:
    """Digests of the optimizer, schedule and modules, to recognize a recipe when resuming.

    The user's factories cannot be compared, so the settings that they give at each step are.
    """
    settings = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lr_scheduler.step")
        for _ in range(course.epochs):
            for _ in range(course.steps_per_epoch):
                run.begin_step()
                groups = run.optimizer.param_groups
                own = [{**group, "params": len(group["params"])} for group in groups]
                settings.append(digest([repr(own)]))
            run.schedule_epoch(0.0)
    layers = [repr(module) for module in course.start.modules() if not module._modules]
    return {
        "optimizer": type(run.optimizer).__name__ + " with hooks" * run.has_hooks,
        "the optimizer's parameters": digest([list(map(plain_name, group)) for group in held]),
        "the optimizer's settings and schedule": digest(settings),
        "the modules' settings": digest([re.sub(r"0x\w+", "", repr(layers))]),
    }
