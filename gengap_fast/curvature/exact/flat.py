"""Gradients as single vectors over all parameters, for the curvatures that are one block."""

import functools

import torch
from torch import Tensor

from gengap_fast.curvature.base import Inverse
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.tiling import Solver

_ALL = "all parameters"


def parameter_count(context: CallContext) -> int:
    return sum(parameter.numel() for parameter in context.parameters.values())


def flattened(context: CallContext, gradients: Gradients) -> Gradients:
    parameters = context.parameters
    rows = torch.zeros(
        gradients.count, parameter_count(context), dtype=context.dtype, device=context.device
    )
    parts = rows.split([parameter.numel() for parameter in parameters.values()], 1)
    for name, part in zip(parameters, parts, strict=True):
        if (formed := gradients.formed(name)) is not None:
            part.copy_(formed)
    return as_gradients(rows)


def flat_inverse(context: CallContext, solver: Solver, condition: float) -> Inverse:
    def applied(context: CallContext, gradients: Gradients) -> Gradients:
        rows = as_rows(solver.solve(context, flattened(context, gradients)))
        parts = rows.split([parameter.numel() for parameter in context.parameters.values()], 1)
        return Gradients(len(rows), dense=dict(zip(context.parameters, parts, strict=True)))

    return Inverse(functools.partial(flattened, context), {}, solver, condition, applied)


def as_gradients(rows: Tensor) -> Gradients:
    return Gradients(len(rows), dense={_ALL: rows})


def as_rows(gradients: Gradients) -> Tensor:
    return gradients.dense[_ALL]
