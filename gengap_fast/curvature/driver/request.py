"""Opens an influence call: checks its arguments, and fits or checks its curvature."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from gengap_fast.common.messages import (
    Refusal,
    require_choice,
    require_integer,
    require_number,
)
from gengap_fast.curvature import kinds
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.curvature.driver.scorer import Scorer
from gengap_fast.curvature.driver.shared_pass import fit_and_keep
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
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.context import CallContext, Options, attempts_at, open_context
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.fingerprints import weights_fingerprint

Result = TypeVar("Result")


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
        own = Call(self.weights, sides, settings | asked.settings(), self.loss, asked.of)
        shared = None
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
                record, shared = fit_and_keep(
                    context, train, recipe, self.loss, self.damping, objective
                )
            else:
                record = kinds.fit(context, train, recipe, self.loss, self.damping)
        inverse = kinds.operator(context, record, kind, examples, self.loss).inverse(self.damping)
        require_above_rounding(context, inverse, (train, objective), questions)
        diagonal = kinds.diagonal(record)
        return Scorer(
            context, objective, questions[1], inverse, diagonal, shared, asked.normalize, count
        )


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
