"""The exact derivative of test values in each example's weight, through a whole training run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from gengap_fast.common import tolerances
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import TRAINING
from gengap_fast.common.memory import require_room, size_text
from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.curvature.exact.second_order import graph_bytes
from gengap_fast.data.collating import Collate
from gengap_fast.data.groups import read_groups
from gengap_fast.data.labels import Labels
from gengap_fast.data.reading import Data
from gengap_fast.ecosystems.transformers import turn_checkpointing_off
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.engine.units import by_rows
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.retraining.course import Course, run_course
from gengap_fast.retraining.differences import DerivativeCheck
from gengap_fast.retraining.replay import Replay, require_repeatable
from gengap_fast.retraining.results import TrainingInfluence
from gengap_fast.retraining.resuming import require_replayed
from gengap_fast.retraining.reverse import ReversePass
from gengap_fast.retraining.taped import TapedRun
from gengap_fast.storage.records import Tensors
from gengap_fast.trainer.recipe import (
    Globs,
    MakeOptimizer,
    MakeScheduler,
    Recipe,
)
from gengap_fast.trainer.run import Run

__all__ = ["training_influence"]

# No example's removal moves a test value by so many times the size that such values have.
_BLOWN_UP = 20
# What a step's graph takes beside its tensors, for each parameter.
_NODE_BYTES = 16 << 10
_MOST_QUESTIONS_TOGETHER = 32
_TRIED_STEPS, _SHORT_RUN = 3, 12


@documented(TRAINING)
def training_influence(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    optimizer: MakeOptimizer,
    epochs: int,
    batch_size: int,
    scheduler: MakeScheduler | None = None,
    scheduler_step: Literal["batch", "epoch"] | None = None,
    clip: float | None = None,
    stay_in_eval: Globs | None = None,
    of: Of | None = "loss",
    test_groups: Labels | None = None,
    seed: int = 0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    progress: bool | None = None,
    max_memory: float | str | None = None,
    resume_dir: Folder | None = None,
    distributed: bool = False,
) -> TrainingInfluence:
    """Measures how each training example sways each test example, through a whole training run.

    A weight w_i scales training example i's share of its batch's loss. The score is the exact
    derivative −∂(test value)/∂w_i at w = 1, in the run that `retrain` takes. So it has the sign and
    scale of `influence_scores`. Each test example costs a few training runs, and so does checking
    the result against a finite difference.

    Args:
        optimizer: A function from the parameters to torch's SGD, Adam or AdamW.
        test_groups: One integer or text label for each test example. A column is then a group's
            mean, in ascending order, and costs as much as one example.

    Returns:
        A `TrainingInfluence`, with `.scores` as `[n_train, n_test]`, and the trained `.model`.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> train, test = (torch.ones(2, 1), torch.tensor([[1.0], [3.0]])), torch.ones(1, 1)
        >>> run = {"optimizer": lambda p: torch.optim.SGD(p, 0.5), "epochs": 1, "batch_size": 2}
        >>> training_influence(model, train, test, of="output", loss=nn.MSELoss(), **run).scores
        tensor([[-0.5000],
                [-1.5000]], dtype=torch.float64)
    """
    options = Options(forward, None, None, max_memory, progress, distributed, collate_fn)

    def work(course: Course) -> TrainingInfluence:
        examples, groups = course.questions.examples, None
        if test_groups is not None:
            groups = read_groups(examples, test_groups, "test", "test_groups")
        shape = len(groups.names if groups else examples), len(course.train)
        cpu = torch.device("cpu")
        require_room(
            f"The {list(shape[::-1])} result", 16 * shape[0] * shape[1], cpu, "Use test_groups."
        )
        if (dtype := course.context.runner.model_dtype).itemsize < 4:
            raise Refusal(f"A run in {dtype} is too coarse to differentiate. Use model.float().")
        # It only saves memory, and would recompute from a later step's weights.
        turn_checkpointing_off(course.start)
        shares = _shares(course)
        _try_first_steps(course)
        settings = {"call": "training_influence", "test_groups": groups and groups.fingerprint()}
        context = course.kept_in(resume_dir, 8 * shape[0] * shape[1], **settings)
        passes = _Passes(course, Replay(course, shares.steps, shares.checkpoints))

        def questions(rows: range) -> list[Tensor]:
            if groups is None:
                return [torch.tensor([k], device=cpu) for k in rows]
            return [(groups.members == k).nonzero().flatten() for k in rows]

        def again(start: nn.Module, cell: Cell) -> Tensors:
            _, slopes = _derivative(replace(course, start=start), questions(cell.rows[:1]))
            return {"slopes": slopes}

        def differentiated(cell: Cell, advance: Advance) -> Tensors:
            is_tried = course.step_count > _SHORT_RUN
            with contextlib.nullcontext() if is_tried else _needing_second_derivatives(course):
                return {"slopes": passes.slopes(questions(cell.rows), advance)}

        stored = next(iter(context.store.finished()), None)
        require_replayed(context, course.start, stored, again, tolerances.REPLAYED_SLOPES[dtype])
        slopes = torch.zeros(shape, dtype=torch.float64, device=cpu)
        most, steps = min(context.ranks.gather(shares.questions)), 2 * course.step_count
        for cell, tensors in by_rows(
            "Training influence", context, (shape[0], 1), most, differentiated, steps
        ):
            slopes[cell.rows] = tensors["slopes"]
        with context.ranks.apart():
            return TrainingInfluence(slopes.T.neg().contiguous(), passes.trained_model())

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
    return run_course(work, recipe, options, train, test, of)


def _derivative(
    course: Course,
    questions: Sequence[Tensor],
    replay: Replay | None = None,
    at_the_end: Callable[[TapedRun], None] = lambda run: None,
    advance: Advance = lambda amount: None,
) -> tuple[Tensor, Tensor]:
    """The questions' values after the run, and their slopes in the examples' weights."""
    if replay is None:
        # Halved, as the run may be a float64 copy.
        steps, checkpoints, _ = _shares(course)
        replay = Replay(course, -(-steps // 2), -(-checkpoints // 2))
    reverse, run = (
        ReversePass(course, list(map(course.questions.examples.select, questions))),
        replay.run,
    )

    def turn() -> None:
        at_the_end(run)
        reverse.start(run)

    for step in replay.backwards(turn, advance):
        reverse.undo(step)
        advance(1)
    return reverse.values, reverse.slopes.cpu()


def _try_first_steps(course: Course) -> None:
    """Refuses at once what the first few steps show. A short run shows it soon enough."""
    short = replace(course, step_count=min(course.step_count, _TRIED_STEPS))
    question = [torch.zeros(1, dtype=torch.int64, device="cpu")]
    with _needing_second_derivatives(short):
        require_repeatable(short)
        if course.step_count > _SHORT_RUN:
            DerivativeCheck(short, _derivative).require(question, *_derivative(short, question))


@contextlib.contextmanager
def _needing_second_derivatives(course: Course) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # What a plain run meets too is the model's own fault.
        course.run().take(course.steps())
        raise Refusal(
            "training_influence needs second derivatives, in float64 too, and torch has none for "
            f"this model ({str(error).partition(chr(10))[0].rstrip('.')}). Use retrain."
        ) from error


class _Passes:
    def __init__(self, course: Course, replay: Replay) -> None:
        self._course, self._replay = course, replay
        self._scale = self._largest_value(course.run())
        self._check = DerivativeCheck(course, _derivative)
        self._end: Any = None

    def slopes(self, questions: Sequence[Tensor], advance: Advance) -> Tensor:
        values, slopes = _derivative(
            self._course,
            questions,
            self._replay,
            self._note_end,
            lambda n: advance(n * len(questions)),
        )
        if not (largest := slopes.abs().max()) <= _BLOWN_UP * self._scale:
            raise Refusal(
                f"The derivative blows up: it reaches {largest:.1e}, and the values are at most "
                f"{self._scale:.3g}. Training is chaotic here, so a derivative says nothing about "
                "leaving an example out. Lower the learning rate, raise Adam's eps, or use retrain."
            )
        self._check.require(questions, values, slopes)
        return slopes

    def trained_model(self) -> nn.Module:
        run = self._replay.run
        if self._end is None:
            run.taped(self._course.steps(), lambda amount: None, keeps=False)
        else:
            run.restore(self._end)
        run.model.zero_grad()
        return run.model.eval()

    def _largest_value(self, run: Run) -> float:
        """The largest absolute test scalar, which is the scale for detecting a blow-up.

        A few training examples count too, as a question's value may be near zero by chance.
        """
        course = self._course
        sample = next(iter(course.train.by_shape().batches(course.questions.batch_size)))
        sides = course.all_values(run), course.values(run, sample).detach()
        return max(float(values.abs().max()) for values in sides)

    def _note_end(self, run: TapedRun) -> None:
        if self._end is None:
            self._scale = max(self._scale, self._largest_value(run))
            self._end = run.saved()


class _Shares(NamedTuple):
    steps: int  # whose graphs are held together
    checkpoints: int
    questions: int


def _shares(course: Course) -> _Shares:
    """How many steps, checkpoints and questions fit, each in a quarter of the memory budget.

    The rest is for the data and the allocator.
    """
    run, budget = TapedRun(course), course.context.budget
    weights = sum(parameter.nbytes for parameter in run.trained())
    state = weights * (2 if isinstance(run.optimizer, torch.optim.SGD) else 4)
    graph = 3 * min(course.recipe.batch_size, len(course.train)) * graph_bytes(course.losses)
    step = graph + weights + state + _NODE_BYTES * len(run.trained())
    checkpoint = state + sum(buffer.nbytes for buffer in run.model.buffers())
    question = graph + 2 * state + 8 * len(course.train)
    if (needed := step + 3 * checkpoint + question) > budget:
        raise Refusal(
            f"Differentiating one step needs about {size_text(needed)}, and max_memory allows "
            f"{size_text(budget)}. Raise max_memory, or use a smaller batch_size."
        )
    steps, checkpoints, questions = (
        max(1, budget // 4 // size) for size in (step, checkpoint, question)
    )
    return _Shares(steps, checkpoints, min(questions, _MOST_QUESTIONS_TOGETHER))
