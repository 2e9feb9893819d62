"""The exact derivative of test values in each example's weight, through a whole training run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import TRAINING
from gengap_fast.common.memory import require_room, size_text
from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.curvature.exact.derivatives import SecondDerivatives
from gengap_fast.curvature.exact.second_order import graph_bytes
from gengap_fast.curvature.scoring import Folder
from gengap_fast.data.batches import split_evenly
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.groups import read_groups
from gengap_fast.data.labels import Labels
from gengap_fast.data.reading import Data
from gengap_fast.experiments.run import MakeOptimizer, MakeScheduler, Recipe, Run
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.engine.tiling import ONE_COLUMN, unfinished
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.retraining.course import Course, run_course
from gengap_fast.retraining.replay import (
    Replay,
    require_only_statistics_changed,
    require_repeatable,
)
from gengap_fast.retraining.results import TrainingInfluence
from gengap_fast.retraining.reverse import ReversePass
from gengap_fast.retraining.taped import TapedRun
from gengap_fast.storage.records import Tensors

__all__ = ["training_influence"]

# No example's removal moves a test value by so many times the size that such values have.
_BLOWN_UP = 20
# What a step's graph takes beside its tensors, for each parameter.
_NODE_BYTES = 16 << 10
_MOST_QUESTIONS_TOGETHER = 32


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

    Training example i has a weight w_i in its batch's loss. The score is the exact derivative
    −∂(test value)/∂w_i at w = 1, in the run that `retrain` takes. So it has the sign and scale of
    `influence_scores`. Each test example costs a few training runs.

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
        _require_second_derivatives(course)
        require_repeatable(course)
        settings = {"call": "training_influence", "test_groups": groups and groups.fingerprint()}
        context = course.kept_in(resume_dir, 8 * shape[0] * shape[1], **settings)
        shares = _shares(course)
        slopes, finished = (
            torch.zeros(shape, dtype=torch.float64, device=cpu),
            context.store.finished(),
        )
        for cell in finished:
            slopes[cell.rows] = context.store.read(cell)["slopes"]
        together = min(context.ranks.gather(shares.questions))
        spans = unfinished(split_evenly(range(shape[0]), together, context.ranks.size), finished)
        passes = _Passes(course, Replay(course, shares.steps, shares.checkpoints))

        with context.progress_bar(
            "Training influence", 2 * course.step_count * len(spans)
        ) as advance:

            def differentiated(span: range) -> Tensors:
                members = ([k] if groups is None else groups.members == k for k in span)
                return {"slopes": passes.slopes(list(map(examples.select, members)), advance)}

            for span, tensors in context.ranks.map(differentiated, spans):
                context.store.write(Cell(span, ONE_COLUMN), tensors)
                slopes[span] = tensors["slopes"]
        return TrainingInfluence(slopes.T.neg().contiguous(), passes.trained_model())

    recipe = Recipe(model, optimizer, scheduler, loss, forward, batch_size)
    return run_course(work, recipe, options, train, test, of, epochs, seed)


class _Passes:
    def __init__(self, course: Course, replay: Replay) -> None:
        self._course, self._replay = course, replay
        self._scale = self._largest_value(Run(course.recipe, course.start))
        self._end: Any = None

    def slopes(self, questions: Sequence[Examples], advance: Advance) -> Tensor:
        reverse, run = ReversePass(self._course, questions), self._replay.run

        def at_the_end() -> None:
            self._note_end(run)
            reverse.start(run)

        for step in self._replay.backwards(at_the_end, advance):
            reverse.undo(step)
            advance(1)
        slopes = reverse.slopes.cpu()
        if not (largest := slopes.abs().max()) <= _BLOWN_UP * self._scale:
            raise Refusal(
                f"The derivative blows up: it reaches {largest:.1e}, and the values are at most "
                f"{self._scale:.3g}. Training is chaotic here, so a derivative says nothing about "
                "leaving an example out. Lower the learning rate, raise Adam's eps, or use retrain."
            )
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
            require_only_statistics_changed(self._course, run)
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


def _require_second_derivatives(course: Course) -> None:
    context = course.context
    if (dtype := context.runner.model_dtype).itemsize < 4:
        raise Refusal(f"A run in {dtype} is too coarse to differentiate. Use model.float().")
    if fault := SecondDerivatives(context, course.losses, course.recipe.loss, False).find_fault():
        raise Refusal(f"training_influence needs second derivatives, and {fault}. Use retrain.")
