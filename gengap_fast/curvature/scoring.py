"""What the influence calls share: their checks, the curvature, and the loop over pairs."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from gengap_fast.common.messages import require_choice, require_integer, require_number
from gengap_fast.curvature import kinds
from gengap_fast.curvature.base import Inverse, Pairs
from gengap_fast.curvature.fitted import Curvature, contents, fitted_examples, require_own_model
from gengap_fast.curvature.rounding import require_above_rounding
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import compacted
from gengap_fast.gradients.engine.calls import resumable
from gengap_fast.gradients.engine.context import CallContext, Options, attempts_at, open_context
from gengap_fast.gradients.engine.kept import KeptGradients
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.engine.tiling import Reduction, reduce_tiles
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.parameters import choose_parameters
from gengap_fast.storage.fingerprints import weights_fingerprint

Folder = str | os.PathLike[str]
Result = TypeVar("Result")

# Of the budget: for the training gradients that a fit's pass leaves, and for the smaller side's
# once they are preconditioned.
_KEPT_SHARE, _SOLVED_SHARE = 8, 12


@dataclass(frozen=True)
class Scorer:
    """Its products are n times the scores."""

    context: CallContext
    objective: Objective  # of the training examples
    test_objective: Objective
    inverse: Inverse
    diagonal: tuple[str, ...]
    rider: LiveGradients | None  # which has the training gradients from the fit's pass

    def live(self, train: Examples) -> LiveGradients:
        live = live_gradients(self.context, train, self.objective, self.inverse.prepare)
        return replace(live, kept=self.rider.kept, ride=self.rider.ride) if self.rider else live

    def for_one_vector(self, train: Examples) -> "Scorer":
        return self._arranged(1, train, self.objective, math.inf)

    def reduce_pairs(self, label: str, train: Examples, test: Examples, into: Reduction) -> None:
        many = (train, self.objective) if len(test) <= len(train) else (test, self.test_objective)
        few, room = min(len(train), len(test)), self.context.budget // _SOLVED_SHARE
        scorer = self._arranged(few, *many, room)
        inverse = scorer.inverse
        columns = live_gradients(self.context, test, self.test_objective, inverse.prepare)
        reduce_tiles(label, scorer.live(train), columns, into, inverse.weights, inverse.solver)

    def _arranged(self, few: int, many: Examples, objective: Objective, room: float) -> "Scorer":
        if self.inverse.arranged is None:
            return self
        sample = compacted(self.context.plan(many, objective).sample.part(slice(None)))
        return replace(self, inverse=self.inverse.arranged(Pairs(few, len(many), sample, room)))


@dataclass(frozen=True)
class Request:
    """A call whose shared arguments are checked, and whose curvature is yet to be fitted."""

    context: CallContext
    curvature: str | Curvature
    damping: float | None
    seed: int
    loss: Loss | None
    resume_dir: Folder | None
    weights: Mapping[str, str]

    def scorer(
        self,
        call: str,
        train: Examples,
        test: Examples | None = None,
        test_objective: Objective | None = None,
        *,
        scores_all_train: bool = True,
        **settings: Any,
    ) -> Scorer:
        """`settings` are the call's own arguments that decide its result."""
        context, objective = self.context, Scalar("loss", self.loss)
        asked = train if test is None else test, test_objective or objective
        sides = {"train": train} if test is None else {"train": train, "test": test}
        settings = {"call": call, "curvature": None, "damping": self.damping, **settings}
        rider = None
        if isinstance(self.curvature, Curvature):
            kind = self.curvature.kind
            examples = fitted_examples(self.curvature, context, train, self.loss)
            record, origin, more = contents(self.curvature)
            settings |= origin
            context = resumable(
                context, self.resume_dir, self.weights, sides, settings, self.loss, more
            )
        else:
            kind, examples = self.curvature, train
            if test is not None:
                # Bad test data should not wait for the fit to end.
                live_gradients(context.alone(), *asked)
            settings["curvature"] = kind
            context = resumable(context, self.resume_dir, self.weights, sides, settings, self.loss)
            recipe = kinds.FitSettings.of(kind, seed=self.seed)
            if scores_all_train and kind in kinds.FACTORED:
                rider = _rider(context, train, recipe, self.loss)
            record = kinds.fit(context, train, recipe, self.loss, self.damping, rider)
            if rider and context.ranks.size > 1:
                _share(rider)
        inverse = kinds.operator(context, record, kind, examples, self.loss).inverse(self.damping)
        require_above_rounding(context, inverse, (train, objective), asked)
        return Scorer(context, objective, asked[1], inverse, kinds.diagonal(record), rider)


def _rider(
    context: CallContext, train: Examples, recipe: kinds.FitSettings, loss: Loss | None
) -> LiveGradients | None:
    """The training gradients, if they can be kept from the fit's pass. The model then runs once."""
    fisher = recipe.fisher_of(loss).gradients(context, train)
    rider = live_gradients(context, train, Scalar("loss", loss))
    sample, room = compacted(rider.plan.sample.part(slice(None))), context.budget // _KEPT_SHARE
    rider.kept = KeptGradients.if_room(sample, len(train), room)
    if not all(context.ranks.gather(rider.kept is not None)):
        return None
    # A call that resumes after the fit takes them from the same batches, and so with the same bits.
    return replace(rider, ride=functools.partial(_ride, fisher, rider))


def _share(rider: LiveGradients) -> None:
    """Ranks take different tiles, so they cannot wait for the first one to make a pass together."""
    kept, context = rider.kept, rider.context
    assert kept is not None
    assert rider.ride is not None
    if all(context.ranks.gather(kept.is_whole and not kept.examples)):
        rider.ride()
    kept.join(context.ranks, context.device)


def _ride(fisher: LiveGradients, rider: LiveGradients) -> None:
    for _, components in fisher.each(None, rider):
        next(components)


def run_request(
    work: Callable[[Request], Result],
    model: nn.Module,
    options: Options,
    curvature: str | Curvature,
    damping: float | None,
    loss: Loss | None,
    resume_dir: Folder | None,
    seed: int = 0,
) -> Result:
    """As `run_call`."""
    with attempts_at(model, options) as attempts:
        damping = None if damping is None else require_number("damping", damping)
        seed = require_integer("seed", seed, 0)
        params, is_fitted = options.params, isinstance(curvature, Curvature)
        if isinstance(curvature, Curvature):
            names = set(curvature.params)
            # Another model is refused below, with a better message than that of params=.
            if names.issubset(choose_parameters(model, lambda _, p: p.is_floating_point())):
                options = options._replace(params=lambda name, _: name in names)
        elif isinstance(curvature, os.PathLike) or str(curvature).endswith(".safetensors"):
            raise ValueError("curvature is a path. Open it with load_curvature(path, model).")
        else:
            require_choice("curvature", curvature, kinds.KINDS)

        def attempt() -> Result:
            with open_context(model, options, attempts) as context:
                # Before any pass, which may write to the weights.
                weights = weights_fingerprint(model) if is_fitted or resume_dir is not None else {}
                if isinstance(curvature, Curvature):
                    require_own_model(curvature, model, weights, params)
                return work(Request(context, curvature, damping, seed, loss, resume_dir, weights))

        return attempts.until_settled(attempt)
