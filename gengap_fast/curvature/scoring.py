"""What the influence calls share: their checks, the curvature, and the loop over pairs."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from gengap_fast.common.messages import require_choice, require_integer, require_number
from gengap_fast.curvature import kinds
from gengap_fast.curvature.base import Inverse
from gengap_fast.curvature.fitted import Curvature, contents, fitted_examples, require_own_model
from gengap_fast.curvature.rounding import require_above_rounding
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.calls import resumable
from gengap_fast.gradients.engine.context import CallContext, Options, attempts_at, open_context
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.engine.tiling import Reduction, reduce_tiles
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.parameters import choose_parameters
from gengap_fast.storage.fingerprints import weights_fingerprint

Folder = str | os.PathLike[str]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Scorer:
    """Its products are n times the scores."""

    context: CallContext
    objective: Objective  # of the training examples
    test_objective: Objective
    inverse: Inverse
    diagonal: tuple[str, ...]

    def live(self, train: Examples) -> LiveGradients:
        return live_gradients(self.context, train, self.objective, self.inverse.prepare)

    def reduce_pairs(self, label: str, train: Examples, test: Examples, into: Reduction) -> None:
        prepare, weights, solver, _ = self.inverse
        sides = self.live(train), live_gradients(self.context, test, self.test_objective, prepare)
        reduce_tiles(label, *sides, into, weights, solver)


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
        **settings: Any,
    ) -> Scorer:
        """`settings` are the call's own arguments that decide its result."""
        context, objective = self.context, Scalar("loss", self.loss)
        asked = train if test is None else test, test_objective or objective
        sides = {"train": train} if test is None else {"train": train, "test": test}
        settings = {"call": call, "curvature": None, "damping": self.damping, **settings}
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
            record = kinds.fit(
                context, train, kinds.FitSettings.of(kind, seed=self.seed), self.loss, self.damping
            )
        inverse = kinds.operator(context, record, kind, examples, self.loss).inverse(self.damping)
        require_above_rounding(context, inverse, (train, objective), asked)
        return Scorer(context, objective, asked[1], inverse, kinds.diagonal(record))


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
