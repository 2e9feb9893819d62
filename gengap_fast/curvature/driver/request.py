"""Opens an influence call: checks its arguments, and fits or checks its curvature."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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
from gengap_fast.curvature.driver.kernel_scorer import KernelScorer, require_served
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
    require_scale_holds,
    with_curvature,
)
from gengap_fast.curvature.held_out import counted_losses
from gengap_fast.curvature.kernel.costs import Counts, affordable_rank
from gengap_fast.curvature.kernel.curves import NoKernelError
from gengap_fast.curvature.kernel.fit import (
    HeldOut,
    checked_damping,
    fit_kernel,
    fitted_objective,
    require_fit_for_kernel,
    stored_bytes,
)
from gengap_fast.curvature.kernel.reading import read_curves
from gengap_fast.curvature.kernel.steps import stored_steps
from gengap_fast.curvature.rounding import require_above_rounding
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.context import CallContext, Options, attempts_at, open_context
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.fingerprints import weights_fingerprint

Result = TypeVar("Result")

# A memorized example's loss rises far more than its slope says. The scale that would make up for
# that is much too large for other examples' losses, so "auto" stops at this.
_MOST_SCALE = 2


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
    is_auto: bool  # whether `curvature` is only what to take where no kernel suits
    choice: dict[str, int | None]  # that of "auto", which outlasts a restart with another plan
    checks: list[Callable[[], None]] = field(default_factory=list)  # to run before it returns

    @property
    def kind(self) -> str:
        return self.curvature.kind if isinstance(self.curvature, Curvature) else self.curvature

    def scorer(
        self,
        call: str,
        train: Examples,
        test: Examples | None = None,
        asked: Asked = Asked(),  # noqa: B008
        *,
        scored: tuple[int, int] | None = None,
        result_bytes: int = 0,
        **settings: Any,
    ) -> Scorer | KernelScorer:
        """Fits or checks the curvature, and returns what scores with it.

        `settings` are the call's own arguments that decide its result. `result_bytes` is the size
        of a result that a resume folder holds whole. `scored` is how many examples of each side
        will be scored, and makes `test` the held-out data of a kernel or of "auto".
        """
        is_held_out, rank = bool(scored) and self._calibrates(test, asked), None
        if self.is_auto and scored and asked.n_train is None:
            sample = self.context.plan(train, Scalar("loss", self.loss)).sample
            found = affordable_rank(sample, Counts(len(train), *scored), train.mean_share())
            settings["landmarks"] = rank = self.choice.setdefault("landmarks", found)
        if rank or self.kind == "kernel":
            own = self._call(call, train, test, asked, settings)
            sides = train, train if test is None else test
            try:
                return self._kernel_scorer(own, *sides, is_held_out, rank, asked, result_bytes)
            except NoKernelError:
                if not self.is_auto:
                    raise
        return self.inverse_scorer(
            call,
            train,
            test,
            asked,
            scores_all_train=not scored or scored[0] == len(train),
            held_out=test if self.is_auto and is_held_out else None,
            result_bytes=result_bytes,
            **settings,
        )

    def inverse_scorer(
        self,
        call: str,
        train: Examples,
        test: Examples | None,
        asked: Asked,
        *,
        scores_all_train: bool = True,
        held_out: Examples | None = None,
        result_bytes: int = 0,
        **settings: Any,
    ) -> Scorer:
        """As `scorer`, for a curvature that is not a kernel."""
        context, count = self.context, asked.size(train, self.curvature)
        objective = Asked(normalize=asked.normalize).objective(self.loss)
        questions = train if test is None else test, asked.objective(self.loss)
        kind, own, shared = self.kind, self._call(call, train, test, asked, settings), None
        if isinstance(self.curvature, Curvature):
            if not asked.normalize:
                require_scale_holds(self.curvature, count, self.damping)
            later = None if self.part or self.resume_dir is not None else self.checks
            examples = fitted_examples(self.curvature, context, train, objective, self.loss, later)
            record = record_of(part_of(self.curvature, self.part))
            context = resumable(context.narrowed(self.part), self.resume_dir, own, result_bytes)
        else:
            examples = train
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
        if held_out is not None:
            record = kinds.scaled(context, record, train, held_out, self.loss, _MOST_SCALE)
        inverse = kinds.operator(context, record, kind, examples, self.loss).inverse(self.damping)
        require_above_rounding(context, inverse, (train, objective), questions)
        return Scorer(
            context,
            objective,
            questions[1],
            inverse,
            kinds.diagonal(record),
            shared,
            asked.normalize,
            count,
            None if kind == "identity" else self.damping,
            kinds.calibration(record, self.damping),
            kind,
            record.fields.get("rank"),
        )

    def _calibrates(self, test: Examples | None, asked: Asked) -> bool:
        """Not under a given damping, nor if `test` has no loss and is not asked for one."""
        if test is None or self.damping is not None:
            return False
        try:
            return asked.is_loss or len(counted_losses(self.context, test, self.loss)) > 0
        except Refusal:
            return False

    def _kernel_scorer(
        self,
        call: Call,
        train: Examples,
        test: Examples,
        is_held_out: bool,
        rank: int | None,
        asked: Asked,
        size: int,
    ) -> KernelScorer:
        context, loss, record = self.context, self.loss, None
        questions: Objective = asked.objective(loss)
        require_served(asked, train)
        if self.damping == 0:
            raise NoKernelError('"kernel" needs a damping above 0. Leave it out to calibrate it.')
        if isinstance(self.curvature, Curvature) and not self.is_auto:
            record = record_of(part_of(self.curvature, self.part))
            fitted_examples(self.curvature, context, train, Scalar("loss", loss), loss)
        else:
            # "auto" must not depend on max_memory, which does not cover EK-FAC's factors either.
            require_fit_for_kernel(context, len(train), rank, within_budget=not self.is_auto)
            context, size = context.narrowed(self.part), size + stored_bytes(len(train), rank)
        # A folder may change the data's random draws, so it comes before the data is read.
        context = resumable(context, self.resume_dir, call, size)
        curves = read_curves(context, test, loss) if asked.is_loss else None
        questions = questions if curves is None else curves.objective
        if record is None:
            # Bad test data should not wait for the fit to end.
            live_gradients(context.alone(), test, questions)
            read = functools.partial(counted_losses, context, test, loss)
            held = HeldOut(curves.counted_losses if curves else read, test) if is_held_out else None
            record = fit_kernel(
                context, train, rank, loss, held, self.damping is None, self.is_auto
            )
        return KernelScorer(
            context,
            stored_steps(record.to(context.device).tensors),
            checked_damping(context, record, self.damping),
            kinds.calibration(record, self.damping),
            record.fields.get("rank"),
            train,
            fitted_objective(record, loss),
            test,
            questions,
            curves,
        )

    def _call(
        self,
        call: str,
        train: Examples,
        test: Examples | None,
        asked: Asked,
        settings: Mapping[str, Any],
    ) -> Call:
        sides = {"train": train} if test is None else {"train": train, "test": test}
        curvature = kinds.AUTO if self.is_auto else self.curvature
        settings = {"call": call, "curvature": curvature, "damping": self.damping, **settings}
        own = Call(self.weights, sides, settings | asked.settings(), self.loss, asked.of)
        return with_curvature(own, self.curvature) if isinstance(self.curvature, Curvature) else own


def run_request(
    work: Callable[[Request], Result],
    model: nn.Module,
    options: Options,
    curvature: str | Curvature,
    damping: float | None,
    loss: Loss | None,
    resume_dir: Folder | None,
    seed: int = 0,
    is_auto: bool = False,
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

        choice: dict[str, int | None] = {}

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
                settings = (
                    curvature,
                    damping,
                    seed,
                    loss,
                    resume_dir,
                    weights,
                    part,
                    is_auto,
                    choice,
                )
                result = work(request := Request(context, *settings))
                for check in request.checks:
                    check()
                return result

        return attempts.until_settled(attempt)
