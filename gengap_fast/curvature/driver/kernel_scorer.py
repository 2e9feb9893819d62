"""Computes leave-one-out scores with a fitted kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.curvature.kernel.curves import Curves, NoKernelError
from gengap_fast.curvature.kernel.steps import ExactSteps, Steps
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.algebra.tiles import summed_products
from gengap_fast.gradients.engine.cells import Cell, Place
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.panels import LivePanels
from gengap_fast.gradients.engine.reductions import RowSums
from gengap_fast.gradients.engine.tiling import Reduction
from gengap_fast.gradients.engine.units import by_rows
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.storage.records import Tensors

# The divisor of the memory budget for a tile. It takes bytes for each Gram entry, and more for each
# score: the steps of the solve, and what the loss makes of it.
_TILE_SHARE, _BYTES_AN_ENTRY, _BYTES_A_SCORE = 4, 24, 72


def require_served(asked: Asked, train: Examples) -> None:
    """Refuses the keywords that have no meaning for a kernel."""
    if asked.normalize:
        raise NoKernelError(
            'A "kernel" score is a change in the test scalar, and has no cosine. For '
            'normalize=True, use curvature="ekfac".'
        )
    if not (asked.of is None or asked.of in ("loss", "margin", "output")):
        raise NoKernelError(
            '"kernel" serves of="loss", "margin" and "output". For another scalar, use '
            'curvature="ekfac".'
        )
    if asked.n_train is not None and asked.n_train != len(train):
        raise NoKernelError(
            f'n_train is {asked.n_train}, and train has {len(train)} examples, but "kernel" needs '
            "the whole training set. Pass that as train and leave n_train out, or use a fitted "
            '"ekfac".'
        )


@dataclass(frozen=True)
class KernelScorer:
    """Its tiles hold finished scores, each for all the training examples and some questions."""

    context: CallContext
    steps: Steps
    damping: float
    calibration: str | None
    rank: int | None
    train: Examples  # of the fit
    objective: Objective  # which gives their numbers
    test: Examples
    test_objective: Objective
    curves: Curves | None  # the test losses, unless the numbers themselves are asked about
    diagonal: tuple[str, ...] = ()
    divisor: int = 1
    kind: str = "kernel"

    @property
    def n_train(self) -> int:
        return len(self.train)

    @property
    def _spanning(self) -> Examples:
        if isinstance(self.steps, ExactSteps):
            return self.train
        return self.train.select(self.steps.landmarks.cpu())

    def finished(self, scores: Tensor) -> Tensor:
        return scores.to(self.context.dtype)

    def reduce_pairs(self, label: str, train: Examples, test: Examples, into: Reduction) -> None:
        """`train` and `test` may be selections from the scorer's own."""
        context, rows = self.context, train.places_in(self.train)
        is_whole = torch.equal(rows, torch.arange(self.n_train, device=rows.device))
        changes = self.steps.changes(self.damping, None if is_whole else rows)
        places = test.places_in(self.test)
        questions = LivePanels.of(live_gradients(context, test, self.test_objective))
        gram = self._gram_columns()

        def place(cell: Cell) -> Place:
            return Place(slice(0, len(train)), questions.positions(cell.rows), False)

        def summary(cell: Cell, advance: Advance) -> Tensors:
            asked = questions.panel(cell.rows, lambda amount: None)
            scores = changes(gram(asked, lambda done: advance(done * len(cell.rows))))
            if self.curves is not None:
                scores = self.curves.part(places[place(cell).columns]).rises(scores)
            return into.summarize(place(cell), self._checked(scores))

        size = _BYTES_AN_ENTRY * (count := len(self._spanning)) + _BYTES_A_SCORE * len(train)
        fitting = context.budget // _TILE_SHARE // size
        most = max(1, min(questions.live.panel_size, fitting >> context.attempts.lessons.halvings))
        for cell, tensors in by_rows(label, context, (len(test), 1), most, summary, count):
            into.add(place(cell), tensors)

    def means(self, train: Examples, test: Examples) -> Tensor:
        # A loss is not linear in its number, so the questions cannot be averaged first.
        self.reduce_pairs("Mean influence", train, test, sums := RowSums(len(train)))
        return self.finished(sums.values.to(self.context.device) / len(test))

    def own_scores(self, train: Examples) -> Tensor:
        assert self.curves is not None
        rises = self._checked(self.curves.rises(self.steps.own_changes(self.damping)))
        return self.finished(self.context.ranks.copy_first_(rises))

    def _gram_columns(self) -> Callable[[list[Gradients], Advance], Tensor]:
        """Multiplies a panel of questions with every training example or landmark, on one rank."""
        context = self.context
        panels = LivePanels.of(live_gradients(context, self._spanning, self.objective))
        products, spans = Products(context.scratch_bytes), panels.spans()

        def panel(span: range) -> list[Gradients]:
            found: list[Gradients] = panels.panel(span, lambda amount: None)
            return found

        held = functools.cache(panel) if len(spans) == 1 else panel

        def columns(asked: list[Gradients], advance: Advance) -> Tensor:
            gram = self.steps.roots.new_empty(len(panels), asked[0].count)
            for span in spans:
                gram[panels.positions(span)] = summed_products(
                    context.device, products, held(span), asked, lambda share: None
                )
                advance(len(span))
            return gram

        return columns

    def _checked(self, scores: Tensor) -> Tensor:
        if not (scores.abs() <= torch.finfo(dtype := self.context.dtype).max).all():
            raise Refusal(
                f"A score is not finite in {dtype}, or the loss is not defined where the step "
                'takes an output. Raise damping, or ask for of="output" or "margin".'
            )
        return scores
