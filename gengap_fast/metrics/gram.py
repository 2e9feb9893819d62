"""Gram matrices of per-example gradients."""

import torch
from torch import Tensor, nn

from gengap_fast.common.memory import require_room
from gengap_fast.common.naming import Selector
from gengap_fast.gradients.data import Data, read_examples
from gengap_fast.gradients.forward import Forward
from gengap_fast.gradients.job import Job, start_job
from gengap_fast.gradients.losses import Loss
from gengap_fast.gradients.objectives import Of, Scalar
from gengap_fast.gradients.terms import compacted
from gengap_fast.gradients.tiling import Stream, tiles


def gradient_gram(
    model: nn.Module,
    data: Data,
    other: Data | None = None,
    *,
    of: Of = "loss",
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """K[i, j] = ⟨∇f(data[i]), ∇f(other[j])⟩, `[n, m]`, where `of` names the scalar f.

    `other` defaults to `data`. For a linear model with a bias, the output's gradient is (x, 1):

    >>> gradient_gram(nn.Linear(2, 1), torch.tensor([[1.0, 0.0], [1.0, 2.0]]), of="output")
    tensor([[2., 2.],
            [2., 6.]])
    """
    objective = Scalar(of, loss)
    with start_job(model, forward, params, batch_size, max_memory, progress) as job:
        return _gram(job, objective, data, other)


def kernelized_similarity(
    model: nn.Module,
    data: Data,
    other: Data | None = None,
    *,
    of: Of | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
) -> Tensor:
    """S_ker[i, j]: how far a small SGD step on data[i] moves f at other[j], for each unit of step.

    In the limit of small steps that is ⟨∇f(data[i]), ∇f(other[j])⟩. f is the output of a
    one-output model and a classifier's margin, unless `of` names another. The margin carries the
    label's sign: a two-logit classifier gives y_i · y_j times the S_ker of its one-logit twin.

    >>> kernelized_similarity(nn.Linear(2, 2, bias=False), (torch.ones(2, 2), torch.tensor([0, 1])))
    tensor([[ 4., -4.],
            [-4.,  4.]])
    """
    objective = Scalar(of, loss)
    with start_job(model, forward, params, batch_size, max_memory, progress) as job:
        return _gram(job, objective, data, other)


def _gram(job: Job, objective: Scalar, data: Data, other: Data | None) -> Tensor:
    symmetric = other is None or other is data
    left = read_examples(data, "data")
    right = left if symmetric else read_examples(other, "other")
    require_room(
        f"The [{len(left)}, {len(right)}] Gram matrix",
        len(left) * len(right) * job.dtype.itemsize,
        job.device,
        "Pass a sample of the data, or take it in blocks by passing slices as data and other.",
    )
    rows = Stream(job, left, objective, compacted)
    columns = rows if symmetric else Stream(job, right, objective, compacted)
    gram = torch.empty(len(left), len(right), dtype=job.dtype, device=job.device)
    for tile in tiles(job, "Gram matrix", rows, columns):
        gram[tile.rows, tile.columns] = tile.values
        if symmetric and tile.rows != tile.columns:
            gram[tile.columns, tile.rows] = tile.values.T
    return gram
