"""Computes influence scores with the inverse of a fitted curvature."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gengap_fast.curvature.base import Inverse, Pairs
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.contractions import add_sums, as_one
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients, compacted
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.engine.tiling import Reduction, example_values, reduce_tiles
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.storage.records import Record

# The divisor of the memory budget for the smaller side's gradients, once they are preconditioned.
_SOLVED_SHARE = 12


@dataclass(frozen=True)
class Scorer:
    """Its raw products are `divisor` × scores."""

    context: CallContext
    objective: Objective  # of the training examples
    test_objective: Objective
    inverse: Inverse
    diagonal: tuple[str, ...]
    shared: LiveGradients | None  # holds the training gradients kept from the fit's pass
    normalize: bool
    n_train: int
    damping: float | None  # unless each block has its own
    calibration: str | None
    kind: str
    rank: int | None

    @property
    def divisor(self) -> int:
        return 1 if self.normalize else self.n_train

    def prepare(self, gradients: Gradients) -> Gradients:
        prepared = self.inverse.prepare(gradients)
        if not self.normalize:
            return prepared
        return prepared.scaled(self.inverse.unit_scales(self.context, prepared))

    def finished(self, products: Tensor) -> Tensor:
        """Turns raw products into scores. It may overwrite `products`."""
        scores = products.clamp_(-1, 1) if self.normalize else products.div_(self.n_train)
        return scores.to(self.context.dtype)

    def live(self, train: Examples) -> LiveGradients:
        live = live_gradients(self.context, train, self.objective, self.prepare)
        return replace(live, kept=self.shared.kept, ride=self.shared.ride) if self.shared else live

    def reduce_pairs(self, label: str, train: Examples, test: Examples, into: Reduction) -> None:
        many = (train, self.objective) if len(test) <= len(train) else (test, self.test_objective)
        few, room = min(len(train), len(test)), self.context.budget // _SOLVED_SHARE
        scorer = self._arranged(few, *many, room)
        inverse = scorer.inverse
        columns = live_gradients(self.context, test, self.test_objective, scorer.prepare)
        reduce_tiles(label, scorer.live(train), columns, into, inverse.weights, inverse.solver)

    def means(self, train: Examples, test: Examples) -> Tensor:
        """Each training example's mean score."""
        scorer = self._arranged(1, train, self.objective, math.inf)
        context, vector = self.context, _solved_mean(scorer, test, self.inverse.solver is not None)
        multiplier = Products(context.scratch_bytes, scorer.inverse.weights)

        def measure(gradients: Gradients) -> Tensor:
            out = torch.zeros(gradients.count, 1, dtype=torch.float64, device=context.device)
            multiplier.add(out, gradients, vector, lambda share: None)
            return out[:, 0]

        return self.finished(example_values("Mean influence", scorer.live(train), measure))

    def own_scores(self, train: Examples) -> Tensor:
        measure = functools.partial(self.inverse.own_products, self.context)
        most = self.inverse.solver.most if self.inverse.solver else 0
        return self.finished(example_values("Self-influence", self.live(train), measure, most))

    def _arranged(self, few: int, many: Examples, objective: Objective, room: float) -> "Scorer":
        # Normalizing needs the gradients of both sides rotated into the bases.
        if self.inverse.arranged is None or self.normalize:
            return self
        sample = compacted(self.context.plan(many, objective).sample.part(slice(None)))
        return replace(self, inverse=self.inverse.arranged(Pairs(few, len(many), sample, room)))


def _solved_mean(scorer: Scorer, test: Examples, is_slow: bool) -> Gradients:
    """The mean test gradient, prepared and solved. Slow stages are stored for resuming."""
    context, inverse = scorer.context, scorer.inverse

    def weighted(gradients: Gradients) -> Gradients:
        if not scorer.normalize:
            return gradients
        prepared = inverse.prepare(gradients.part(slice(None)))
        return gradients.scaled(inverse.unit_scales(context, prepared))

    live = live_gradients(context, test, scorer.test_objective, weighted)

    def formed_mean() -> Record:
        sums = {
            name: torch.zeros(parameter.numel(), dtype=torch.float64, device=context.device)
            for name, parameter in context.parameters.items()
        }
        for _, (gradients,) in live.each("Test gradients"):
            add_sums(sums, gradients)
        means = {name: context.mean_(total, test) for name, total in sums.items()}
        return Record({}, {name: mean.to(context.dtype)[None] for name, mean in means.items()})

    if len(test) <= min(live.batch_size, live.panel_size) and not is_slow:
        # As factors, a few examples take half the work to precondition.
        mean = as_one(live.panel(range(len(test)), lambda amount: None)[0], 1 / len(test))
    else:
        mean = Gradients(1, dense=context.store.stage("test-gradient", formed_mean).tensors)
    mean = inverse.prepare(mean)
    if (solver := inverse.solver) is None:
        return mean
    if not is_slow:
        return solver.solve(context, mean)
    solved = context.store.stage("solution", lambda: Record({}, solver.solve(context, mean).dense))
    return Gradients(1, dense=solved.tensors)
