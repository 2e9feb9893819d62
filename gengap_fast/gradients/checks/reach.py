"""Refuses a call whose gradients would all be zero, as none of it uses a chosen parameter."""

import functools
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import is_labels, require_labels_in_range
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.checks.preflight import Plan
from gengap_fast.gradients.losses.objectives import Objective, Scalar, predicted_for, scalars_of
from gengap_fast.gradients.model.graph import nodes_under
from gengap_fast.gradients.model.runner import Prediction

# The other data sets' examples may be far larger.
_LARGEST_BATCH = 64


def require_reach(
    plan: Plan,
    objective: Objective,
    own: Examples,
    others: Iterable[Examples],
    batch_size: int | None,
    memory: int,
) -> None:
    """Searches `own` for a batch that reaches a chosen parameter, since routing may skip them all.

    A few questions may all be routed elsewhere, so the call's `others` can vouch for the model.
    """
    sample = plan.sample
    found = [term.gradients for term in sample.outer.values()]
    found += [term.gradients for term in sample.lookups.values()]
    if any(gradients.any() for gradients in (*found, *sample.dense.values())):
        return
    capture, fitting = plan.capture, memory // max(1, plan.pass_bytes + plan.data_bytes)
    is_alone = plan.one_at_a_time or capture.lessons.length_axis
    size = 1 if is_alone else max(1, min(fitting, batch_size or _LARGEST_BATCH))
    runner, reaches = capture.runner, functools.partial(_reaches, capture.parameters.values())

    def predictions(examples: Examples) -> Iterator[tuple[Batch, Prediction]]:
        for batch in examples.by_shape().batches(size):
            yield batch, predicted_for(runner, objective, batch)

    # A Fisher's components use the output even if its loss does not.
    scalar = Scalar(objective.users_function[0], None) if objective.users_function else objective
    is_output_reached = False
    for batch, prediction in predictions(own):
        if reaches(scalars_of(scalar, prediction, batch)):
            return
        is_output_reached = is_output_reached or reaches(prediction.output)
    if is_output_reached:
        raise _unused_output(objective, *next(predictions(own)))
    if not any(reaches(found.output) for other in others for _, found in predictions(other)):
        cause = "that forward= runs the model that it is given, " if runner.forward else ""
        raise Refusal(
            f"The output has no gradient with respect to the chosen parameters, for any example of "
            f"{own.source}. Check {cause}that the model uses what params= chooses, and that it "
            "does so with no torch.no_grad() or .detach()."
        )


def _reaches(parameters: Collection[Tensor], root: Tensor) -> bool:
    reached = {id(getattr(node, "variable", None)) for node in nodes_under([root])}
    return not reached.isdisjoint(map(id, parameters))


def _unused_output(objective: Objective, batch: Batch, prediction: Prediction) -> Refusal:
    output, labels, *_ = prediction
    what = f"{objective.users_function[1]}=" if objective.users_function else "The model's own loss"
    if is_labels(labels) and labels.numel() == len(batch) and output.ndim == 2:
        require_labels_in_range(labels, max(output.shape[1], 2), batch)
    return Refusal(
        f"{what} has no gradient with respect to the chosen parameters, for any example of "
        f"{batch.source}. Check that it does not skip all of their labels, and that it uses the "
        "output, with no torch.no_grad() or .detach()."
    )
