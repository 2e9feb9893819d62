"""Whole matrices of products between two data sets' gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.memory import require_room
from gengap_fast.data.batches import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import Job
from gengap_fast.gradients.engine.live import Stream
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


def read_sides(job: Job, data: Data, other: Data | None) -> Sides:
    rows = job.read(data, "data")
    return Sides(rows, rows if other is None or other is data else job.read(other, "other"))


def empty_result(job: Job, sides: Sides, *outputs: int) -> Tensor:
    shape = len(sides.rows), len(sides.columns), *outputs
    require_room(
        f"The {list(shape)} result",
        math.prod(shape) * job.dtype.itemsize,
        job.device,
        "Pass a sample of the data, or take it in blocks by passing slices as data and other.",
    )
    return torch.zeros(shape, dtype=job.dtype, device=job.device)


def gram_matrix(job: Job, objective: Objective, sides: Sides) -> Tensor:
    gram = empty_result(job, sides)
    _add_products(gram, job, objective, sides)
    return gram


def gram_with_norms(job: Job, objective: Objective, sides: Sides) -> tuple[Tensor, Tensor]:
    """The Gram matrix, and the squared norms of its rows' gradients."""
    gram = gram_matrix(job, objective, sides)
    if sides.is_symmetric:
        return gram, gram.diagonal().clone()
    return gram, gradient_squares(job, objective, sides.rows).to(gram)


def gradient_squares(job: Job, objective: Objective, examples: Examples) -> Tensor:
    return squared_norms(job, Stream(job, examples, objective))


def outputs_gram(job: Job, sides: Sides, *, every_pair: bool) -> Tensor:
    """`[n, m, C, C]` over all pairs of the C outputs, or its trace."""
    first = next(sides.rows.batches(min(2, job.batch_size or 2)))
    count = job.capture.predictor.predict(first).output[0].numel()
    gram = empty_result(job, sides, *(count, count) if every_pair else ())
    step = count if every_pair else _OUTPUTS_TOGETHER
    for start in range(0, count, step):
        chosen = range(start, min(start + step, count))
        _add_products(gram, job, Outputs(chosen, count), sides, len(chosen))
    return gram


def _add_products(
    gram: Tensor, job: Job, objective: Objective, sides: Sides, width: int = 1
) -> None:
    crossed = gram.ndim > 2
    rows = columns = Stream(job, sides.rows, objective, width=width, crossed=crossed)
    if not sides.is_symmetric:
        columns = Stream(job, sides.columns, objective, width=width, crossed=crossed)
    reduce_tiles(job, "Gram matrix", rows, columns, WholeMatrix(gram, mirrored=sides.is_symmetric))
