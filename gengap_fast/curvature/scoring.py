"""What the influence calls share: their checks, the curvature, and the loop over pairs."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from gengap_fast.common.messages import (
    Refusal,
    require_choice,
    require_flag,
    require_integer,
    require_number,
)
from gengap_fast.curvature import kinds
from gengap_fast.curvature.base import Inverse, Pairs
from gengap_fast.curvature.fitted import (
    Curvature,
    chosen_part,
    fitted_examples,
    names_in,
    part_of,
    record_of,
    require_own_model,
    with_curvature,
)
from gengap_fast.curvature.rounding import require_above_rounding
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import Gradients, compacted
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.context import CallContext, Options, attempts_at, open_context
from gengap_fast.gradients.engine.kept import KeptGradients
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.engine.tiling import Reduction, reduce_tiles
from gengap_fast.gradients.losses.objectives import LossDirection, Objective, Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.fingerprints import weights_fingerprint

Folder = str | os.PathLike[str]
Result = TypeVar("Result")

# Divisors of the memory budget: for the training gradients kept from a fit's pass, and for the
# smaller side's gradients once they are preconditioned.
_KEPT_SHARE, _SOLVED_SHARE = 8, 12


class Asked(NamedTuple):
    """The keywords that say what a score is."""

    of: Of | None = "loss"
    normalize: bool = False
    n_train: int | None = None

    def objective(self, loss: Loss | None) -> Objective:
        is_direction = require_flag("normalize", self.normalize) and self.is_loss
        return LossDirection(loss) if is_direction else Scalar(self.of, loss)

    @property
    def is_loss(self) -> bool:
        return isinstance(self.of, str) and self.of == "loss"

    def size(self, train: Examples, curvature: str | Curvature) -> int:
        """The training set size n that a score is divided by."""
        count = len(train) if self.n_train is None else require_integer("n_train", self.n_train, 1)
        if count < len(train):
            raise Refusal(
                f"n_train is {count}, and train has {len(train)} examples. It is the size of the "
                "training set that train is a part of."
            )
        if getattr(curvature, "kind", curvature) == "identity":
            return count
        if not isinstance(curvature, Curvature) and count > len(train):
            raise Refusal(
                f"n_train is {count}, so train's {len(train)} examples are only a part of the "
                "training set, and the call would fit its curvature on that part. Pass "
                "curvature=fit_curvature(model, whole), with the whole set or a large sample of it."
            )
        if isinstance(curvature, Curvature) and self.n_train is None and count < curvature.n_train:
            raise Refusal(
                f"train has {count} examples, and the curvature was fitted on {curvature.n_train}. "
                "Scores are divided by the size of the whole training set, so pass that as "
                f"n_train: n_train={curvature.n_train} if the fit had all of it."
            )
        return count

    def settings(self) -> dict[str, Any]:
        """These keywords as plain JSON. A default is None, as older resume folders omit it."""
        of = None if self.is_loss else "a function" if callable(self.of) else str(self.of)
        count = self.n_train and int(self.n_train)
        return {"of": of, "normalize": self.normalize or None, "n_train": count}


@dataclass(frozen=True)
class Scorer:
    """Computes influence scores with a fitted inverse. Its raw products are `divisor` × scores."""

    context: CallContext
    objective: Objective  # of the training examples
    test_objective: Objective
    inverse: Inverse
    diagonal: tuple[str, ...]
    rider: LiveGradients | None  # holds the training gradients kept from the fit's pass
    normalize: bool
    n_train: int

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
        return replace(live, kept=self.rider.kept, ride=self.rider.ride) if self.rider else live

    def for_one_vector(self, train: Examples) -> "Scorer":
        return self._arranged(1, train, self.objective, math.inf)

    def reduce_pairs(self, label: str, train: Examples, test: Examples, into: Reduction) -> None:
        many = (train, self.objective) if len(test) <= len(train) else (test, self.test_objective)
        few, room = min(len(train), len(test)), self.context.budget // _SOLVED_SHARE
        scorer = self._arranged(few, *many, room)
        inverse = scorer.inverse
        columns = live_gradients(self.context, test, self.test_objective, scorer.prepare)
        reduce_tiles(label, scorer.live(train), columns, into, inverse.weights, inverse.solver)

    def _arranged(self, few: int, many: Examples, objective: Objective, room: float) -> "Scorer":
        # Normalizing needs the gradients of both sides rotated into the bases.
        if self.inverse.arranged is None or self.normalize:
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
    part: list[str]  # the parameters that are chosen of a fitted curvature, if those are not all

    def scorer(
        self,
        call: str,
        train: Examples,
        test: Examples | None = None,
        asked: Asked = Asked(),  # noqa: B008
        *,
        scores_all_train: bool = True,
        result_bytes: int = 0,
        **settings: Any,
    ) -> Scorer:
        """Fits or checks the curvature, and returns its `Scorer`.

        `settings` are the call's own arguments that decide its result. `result_bytes` is the size
        of a result that a resume folder holds whole.
        """
        context, count = self.context, asked.size(train, self.curvature)
        objective = Asked(normalize=asked.normalize).objective(self.loss)
        questions = train if test is None else test, asked.objective(self.loss)
        sides = {"train": train} if test is None else {"train": train, "test": test}
        settings = {"call": call, "curvature": self.curvature, "damping": self.damping, **settings}
        own, rider = (
            Call(self.weights, sides, settings | asked.settings(), self.loss, asked.of),
            None,
        )
        if isinstance(self.curvature, Curvature):
            kind, own = self.curvature.kind, with_curvature(own, self.curvature)
            examples = fitted_examples(self.curvature, context, train, objective, self.loss)
            record = record_of(part_of(self.curvature, self.part))
            context = resumable(context.narrowed(self.part), self.resume_dir, own, result_bytes)
        else:
            kind, examples = self.curvature, train
            if test is not None:
                # Bad test data should not wait for the fit to end.
                live_gradients(context.alone(), *questions)
            context = resumable(context, self.resume_dir, own, result_bytes)
            recipe = kinds.FitSettings.of(kind, seed=self.seed)
            if scores_all_train and kind in kinds.FACTORED:
                fisher = recipe.fisher_of(self.loss).gradients(context, train)
                rider = _rider(fisher, live_gradients(context, train, objective))
            record = kinds.fit(context, train, recipe, self.loss, self.damping, rider)
            if rider and context.ranks.size > 1:
                _share(rider)
        inverse = kinds.operator(context, record, kind, examples, self.loss).inverse(self.damping)
        require_above_rounding(context, inverse, (train, objective), questions)
        diagonal = kinds.diagonal(record)
        return Scorer(
            context, objective, questions[1], inverse, diagonal, rider, asked.normalize, count
        )


def _rider(fisher: LiveGradients, rider: LiveGradients) -> LiveGradients | None:
    """`rider`, set up to keep its training gradients from the fit's pass. None if they do not fit.

    The model then runs once for both the fit and the scores.
    """
    context = rider.context
    sample, room = compacted(rider.plan.sample.part(slice(None))), context.budget // _KEPT_SHARE
    rider.kept = KeptGradients.if_room(sample, len(rider.examples), room)
    if not all(context.ranks.gather(rider.kept is not None)):
        return None
    # A call that resumes after the fit recomputes the gradients from the same batches, and so gets
    # the same bits.
    return replace(rider, ride=functools.partial(_ride, fisher, rider))


def _share(rider: LiveGradients) -> None:
    """Gives every rank all the kept training gradients, before the loop over tiles starts.

    Ranks take different tiles, so they could not make that pass together later.
    """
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
    """As `run_call`, but checks the shared influence arguments and gives `work` a `Request`."""
    with attempts_at(model, options) as attempts:
        damping = None if damping is None else require_number("damping", damping)
        seed = require_integer("seed", seed, 0)
        params, is_fitted = options.params, isinstance(curvature, Curvature)
        if isinstance(curvature, Curvature):
            names = names_in(curvature, model)
            # Another model is refused below, with a better message than that of params=.
            own = set(names.values())
            chosen = (lambda name, _: name in own) if own else "*"
            options = options._replace(params=chosen)
        elif isinstance(curvature, os.PathLike) or str(curvature).lower().endswith(".safetensors"):
            raise Refusal("curvature is a path. Open it with load_curvature(path, model).")
        else:
            require_choice("curvature", curvature, kinds.KINDS)

        def attempt() -> Result:
            with open_context(model, options, attempts) as context:
                # Take the fingerprint before any pass, which may write to the weights.
                weights = weights_fingerprint(model) if is_fitted or resume_dir is not None else {}
                part = []
                if isinstance(curvature, Curvature):
                    require_own_model(curvature, weights)
                    part = chosen_part(curvature, model, params)
                    context.ranks.require_same("params", part)
                    context = context.renamed(names)
                settings = curvature, damping, seed, loss, resume_dir, weights, part
                return work(Request(context, *settings))

        return attempts.until_settled(attempt)
