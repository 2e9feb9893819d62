"""Freezes the parameters that a call does not choose, so that a trunk runs with no graph."""

import contextlib

import torch

from gengap_fast.common import tolerances
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS


def with_others_frozen(capture: Capture, trace: Trace, objective: Objective) -> Trace:
    """Freezes unchosen parameters and retraces, unless a hook or inner step needs their graph.

    The flags are put back with the rest of the model's state.
    """
    runner, chosen = capture.runner, set(capture.parameters.values())
    others = [p for p in runner.model.parameters() if p.requires_grad and p not in chosen]
    if not others or runner.needs_whole_graph or trace.recorder.has_hooks:
        return trace
    for parameter in others:
        parameter.requires_grad = False
    with contextlib.suppress(*USER_CODE_ERRORS):
        frozen = capture.trace(trace.batch, objective)
        own, found = (one.prediction.output.detach() for one in (trace, frozen))
        # torch may choose other kernels where it needs no gradient.
        rounding, scale = tolerances.RERUN.of(trace.precision), float(own.abs().median())
        if torch.allclose(found, own, rounding, rounding * scale):
            return frozen
    for parameter in others:
        parameter.requires_grad = True
    runner.needs_whole_graph = True
    return trace
