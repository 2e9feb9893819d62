"""Whole matrices of products between two data sets' gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.memory import require_room
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.reductions import WholeMatrix
from gengap_fast.gradients.engine.tiling import reduce_tiles, squared_norms
from gengap_fast.gradients.losses.objectives import Objective, Outputs

# How many outputs' gradients are held at once for a trace.
_OUTPUTS_TOGETHER = 16


class Sides(NamedTuple):
    """The examples of the rows and of the columns, which may be one object."""

    rows: Examples
    columns: Examples

    @property
    def is_symmetric(self) -> bool:
        return self.rows is self.columns


def read_sides(context: CallContext, data: Data, other: Data | None) -> Sides:
    rows = context.read(data, "data")
    return Sides(rows, rows if other is None or other is data else context.read(other, "other"))


def empty_result(context: CallContext, sides: Sides, *outputs: int) -> Tensor:
    shape = _require_room(context, sides, *outputs)
    return torch.zeros(shape, dtype=context.dtype, device=context.device)


def _require_room(context: CallContext, sides: Sides, *outputs: int) -> tuple[int, ...]:
    shape = len(sides.rows), len(sides.columns), *outputs
    require_room(
        f"The {list(shape)} result",
        math.prod(shape) * context.dtype.itemsize,
        context.device,
        "Pass a sample of the data, or take it in blocks by passing slices as data and other.",
    )
    return shape


def gram_matrix(context: CallContext, objective: Objective, sides: Sides) -> Tensor:
    gram = empty_result(context, sides)
    _add_products(gram, context, objective, sides)
    return gram


def gram_with_norms(
    context: CallContext, objective: Objective, sides: Sides
) -> tuple[Tensor, Tensor]:
    """The Gram matrix, and the squared norms of its rows' gradients."""
    gram = gram_matrix(context, objective, sides)
    if sides.is_symmetric:
        return gram, gram.diagonal().clone()
    return gram, gradient_squares(context, objective, sides.rows).to(gram)


def gradient_squares(context: CallContext, objective: Objective, examples: Examples) -> Tensor:
    return squared_norms(live_gradients(context, examples, objective))


def outputs_gram(context: CallContext, sides: Sides, *, every_pair: bool) -> Tensor:
    """The outputs' Gram matrix: `[n, m, C, C]` for C outputs if `every_pair`, else its trace."""
    _require_room(context, sides)
    count = (
        context.runner.predict(sides.rows.first(min(2, context.options.batch_size or 2)))
        .output[0]
        .numel()
    )
    gram = empty_result(context, sides, *(count, count) if every_pair else ())
    step = count if every_pair else _OUTPUTS_TOGETHER
    for start in range(0, count, step):
        chosen = range(start, min(start + step, count))
        _add_products(gram, context, Outputs(chosen, count), sides, len(chosen))
    return gram


def _add_products(
    gram: Tensor, context: CallContext, objective: Objective, sides: Sides, width: int = 1
) -> None:
    crossed = gram.ndim > 2
    rows = columns = live_gradients(context, sides.rows, objective, width=width, crossed=crossed)
    if not sides.is_symmetric:
        columns = live_gradients(context, sides.columns, objective, width=width, crossed=crossed)
    reduce_tiles("Gram matrix", rows, columns, WholeMatrix(gram, mirrored=sides.is_symmetric))
