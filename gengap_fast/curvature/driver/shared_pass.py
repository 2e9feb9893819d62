"""Keeps the training gradients from the fit's pass, so the model runs once for both."""

import functools
from dataclasses import replace

from gengap_fast.curvature import kinds
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import compacted
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.kept import KeptGradients
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.records import Record

# The divisor of the memory budget for those gradients.
_KEPT_SHARE = 8


def fit_and_keep(
    context: CallContext,
    train: Examples,
    recipe: kinds.FitSettings,
    loss: Loss | None,
    damping: float | None,
    objective: Objective,
) -> tuple[Record, LiveGradients | None]:
    """Fits a Kronecker curvature. Also gives the gradients of `objective`, if they can be kept."""
    fisher = recipe.fisher_of(loss).gradients(context, train)
    rider = _rider(fisher, live_gradients(context, train, objective))
    record = kinds.fit(context, train, recipe, loss, damping, rider)
    if rider and context.ranks.size > 1:
        _share(rider)
    return record, rider


def _rider(fisher: LiveGradients, rider: LiveGradients) -> LiveGradients | None:
    """`rider`, set up to keep its training gradients from the fit's pass. None if too large."""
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
