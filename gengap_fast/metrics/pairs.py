"""Whole matrices of products between two data sets' gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.memory import require_room
from gengap_fast.gradients.batches import Examples
from gengap_fast.gradients.data import Data, read_examples
from gengap_fast.gradients.job import Job
from gengap_fast.gradients.objectives import Objective, Outputs
from gengap_fast.gradients.terms import compacted
from gengap_fast.gradients.tiling import Stream, squared_norms, tiles

# How many outputs' gradients are held at once for a trace.
_OUTPUTS_TOGETHER = 16


class Sides(NamedTuple):
    """The examples of the rows and of the columns, which may be one object."""

    rows: Examples
    columns: Examples

    @property
    def is_symmetric(self) -> bool:
        return self.rows is self.columns


def read_sides(data: Data, other: Data | None) -> Sides:
    rows = read_examples(data, "data")
    return Sides(rows, rows if other is None or other is data else read_examples(other, "other"))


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
    return squared_norms(job, Stream(job, examples, objective, compacted))


def outputs_gram(job: Job, sides: Sides, *, every_pair: bool) -> Tensor:
    """`[n, m, C, C]` over all pairs of the C outputs, or its trace."""
    first = next(sides.rows.batches(2))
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
    rows = columns = Stream(job, sides.rows, objective, compacted, width, crossed)
    if not sides.is_symmetric:
        columns = Stream(job, sides.columns, objective, compacted, width, crossed)
    for tile in tiles(job, "Gram matrix", rows, columns):
        values = tile.values.to(gram.dtype)
        gram[tile.rows, tile.columns].add_(values)
        if sides.is_symmetric and tile.rows != tile.columns:
            mirrored = values.transpose(0, 1)
            gram[tile.columns, tile.rows].add_(mirrored.mT if crossed else mirrored)
