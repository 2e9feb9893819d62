"""From the name of a kind to a fitted record, and from a record to its operator."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.base import Operator
from gengap_fast.curvature.exact.dense import Dense, fit_dense, require_room_for_dense, suits_dense
from gengap_fast.curvature.exact.iterative import Iterative
from gengap_fast.curvature.exact.second_order import ExactCurvature
from gengap_fast.curvature.held_out import HELD_OUT, counted_losses, scale_for, usable_gap
from gengap_fast.curvature.identity import Identity
from gengap_fast.curvature.kernel.fit import HeldOut, fit_kernel
from gengap_fast.curvature.kronecker.fit import Fisher, fit_kronecker
from gengap_fast.curvature.kronecker.inverse import Kronecker
from gengap_fast.curvature.kronecker.moments import Detail, factor_dtype
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.records import Record
from gengap_fast.storage.versions import current_operator

FACTORED = ("kfac", "ekfac")
EXACT = ("ggn", "hessian")
KINDS = ("identity", *FACTORED, *EXACT, "kernel")
AUTO = "auto"  # a kernel where one applies and is affordable, and else EK-FAC
SOLVERS = ("auto", "dense", "iterative")


class FitSettings(NamedTuple):
    kind: str
    fisher: str | None  # only a factored kind has these three
    seed: int | None
    rank: int | None  # which a kernel has too
    solver: str | None  # and only an exact one has this

    @staticmethod
    def of(
        kind: str,
        fisher: str = "sampled",
        seed: int = 0,
        rank: int | None = None,
        solver: str = "auto",
    ) -> "FitSettings":
        if kind in FACTORED:
            return FitSettings(kind, fisher, seed if fisher == "sampled" else None, rank, None)
        return FitSettings(kind, None, None, rank, solver if kind in EXACT else None)

    def fisher_of(self, loss: Loss | None) -> Fisher:
        return Fisher(self.fisher or "", self.seed or 0, loss)


def fit(
    context: CallContext,
    examples: Examples,
    recipe: FitSettings,
    loss: Loss | None,
    damping: float | None = None,
    rider: LiveGradients | None = None,
    held_out: Examples | None = None,
) -> Record:
    """Fits a curvature, or takes it from the resume folder.

    `damping` is the user's, if known yet, and a number turns calibration off. `rider` has its
    gradients computed in the first pass.
    """
    kept, held_out = context.store, held_out if damping is None else None
    if recipe.kind == "kernel":
        read = functools.partial(counted_losses, context, loss=loss)
        losses = None if held_out is None else HeldOut(functools.partial(read, held_out))
        return fit_kernel(context, examples, recipe.rank, loss, losses, damping is None)
    if kept.version == 1 and recipe.kind in FACTORED and not kept.kept("curvature"):
        # Current factors differ from those of format version 1, and the two must not be mixed.
        bases = kept.kept("bases")
        if bases is None or bases.version == 1:
            context.attempts.start_over()
    record = kept.stage("curvature", lambda: _fit(context, examples, recipe, loss, damping, rider))
    record = current_operator(record, recipe.fisher, "Use a new resume_dir to fit again.")
    return record if held_out is None else scaled(context, record, examples, held_out, loss)


def scaled(
    context: CallContext,
    record: Record,
    train: Examples,
    held_out: Examples,
    loss: Loss | None,
    most: float = math.inf,
) -> Record:
    """A Kronecker curvature with its scale, up to `most`. As it is, if the gap is of no use."""

    def fields() -> Record:
        losses = (counted_losses(context, examples, loss) for examples in (train, held_out))
        if (gap := usable_gap(context, *losses)) is None:
            return Record({}, {})
        inverse = Kronecker(record, context).inverse(None)
        scale = scale_for(context, inverse, train, loss, gap)
        return Record({"scale": min(scale, most), "calibration": HELD_OUT} if scale else {}, {})

    return record._replace(fields=record.fields | context.store.stage("scale", fields).fields)


def calibration(record: Record, damping: float | None = None) -> str | None:
    """What has set the size of the scores, in a call with this damping."""
    found: str | None = record.fields.get("calibration")
    return found if damping is None else None


def _fit(
    context: CallContext,
    examples: Examples,
    recipe: FitSettings,
    loss: Loss | None,
    damping: float | None,
    rider: LiveGradients | None,
) -> Record:
    kind, solver = recipe.kind, recipe.solver
    if kind == "identity":
        return Record({"form": "identity"}, {})
    if kind in FACTORED:
        detail = Detail(factor_dtype(context.device, context.dtype, damping), recipe.rank)
        return fit_kronecker(
            context, examples, recipe.fisher_of(loss), kind == "ekfac", detail, rider
        )
    if solver == "iterative" or (solver == "auto" and not suits_dense(context)):
        return Record({"form": "iterative"}, {})
    require_room_for_dense(context)
    return fit_dense(context, ExactCurvature.checked(context, examples, kind, loss))


def diagonal(record: Record) -> tuple[str, ...]:
    """The parameters that got a diagonal factor."""
    return tuple(record.fields.get("diagonal", ()))


def restricted(record: Record, names: Collection[str]) -> Record:
    """The record with only the blocks of the parameters `names`."""
    if (form := record.fields["form"]) == "identity":
        return record
    if form != "kronecker":
        raise Refusal(
            f"{'A kernel' if form == 'kernel' else 'An exact curvature'} is one block, and params= "
            "chooses a part of it. Leave params= out, fit again on those parameters, or fit "
            '"ekfac", which has a block for each layer.'
        )
    for block in record.fields["blocks"]:
        if block["bias"] and (block["weight"] in names) != (block["bias"] in names):
            raise Refusal(
                f"{block['weight']!r} and {block['bias']!r} are one block of the curvature, and "
                "params= chooses only one of them. Choose both, or fit again on that one."
            )
    fields = {"blocks": [block for block in record.fields["blocks"] if block["weight"] in names]}
    fields |= {key: [k for k in record.fields[key] if k in names] for key in ("others", "diagonal")}
    tensors = {key: x for key, x in record.tensors.items() if key.partition("/")[2] in names}
    return record._replace(fields=record.fields | fields, tensors=tensors)


def needs_data(record: Record) -> bool:
    return bool(record.fields["form"] == "iterative")


def operator(
    context: CallContext, record: Record, kind: str, examples: Examples, loss: Loss | None
) -> Operator:
    """The operator for a record. If the record `needs_data`, `examples` must be the fit's.

    A kernel has none, as it never works in the space of the weights.
    """
    match record.fields["form"]:
        case "identity":
            return Identity()
        case "kronecker":
            return Kronecker(record, context)
        case "dense":
            return Dense(record.to(context.device), context)
    iterative = Iterative(
        context, curvature := ExactCurvature.checked(context, examples, kind, loss)
    )
    curvature.require_products()
    return iterative
