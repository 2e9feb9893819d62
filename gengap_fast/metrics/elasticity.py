"""Local elasticity: how far an SGD step on one example moves the model at another."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import ELASTICITY
from gengap_fast.common.naming import Selector
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.pairs import Sides, empty_result, gram_with_norms, read_sides
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.metrics.gram import gradient_gram
from gengap_fast.metrics.real_steps import Stepper, checked_rate, relative, run_on_float64_copy

__all__ = ["kernelized_similarity", "relative_similarity"]


@documented(ELASTICITY)
def kernelized_similarity(
    model: nn.Module,
    data: Data,
    other: Data | None = None,
    *,
    of: Of | None = None,
    lr: float | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> Tensor:
    """Measures how much learning one example changes the prediction for another (S_ker).

    An SGD step on data[i] at the rate η changes the scalar f at other[j] by Δf_j. Then S_ker[i, j]
    = −Δf_j / (η · ∂L/∂f at i). For small steps that is ⟨∇f(data[i]), ∇f(other[j])⟩.

    The margin carries the label's sign, so a classifier with two logits gives y_i · y_j times the
    S_ker of its twin with one, where y = ±1.

    Returns:
        S_ker, `[n, m]`.

    Example:
        >>> data = torch.ones(2, 2), torch.tensor([0, 1])
        >>> kernelized_similarity(nn.Linear(2, 2, bias=False), data)
        tensor([[ 4., -4.],
                [-4.,  4.]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)
    if lr is not None:
        return _by_real_steps(model, data, other, of, lr, loss, options, is_relative=False)
    return gradient_gram(
        model,
        data,
        other,
        of=of,
        loss=loss,
        forward=forward,
        params=params,
        batch_size=batch_size,
        max_memory=max_memory,
        progress=progress,
        distributed=distributed,
        collate_fn=collate_fn,
    )


@documented(ELASTICITY)
def relative_similarity(
    model: nn.Module,
    data: Data,
    other: Data | None = None,
    *,
    of: Of | None = None,
    lr: float | None = None,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> Tensor:
    """Measures how far a step on one example moves another, relative to itself (S_rel).

    An SGD step on data[i] changes the scalar f at other[j] by Δf_j, and at data[i] by Δf_i. Then
    S_rel[i, j] = abs(Δf_j / Δf_i). For small steps that is abs(K_ij) / K_ii, with K the
    `gradient_gram` of f.

    Returns:
        S_rel, `[n, m]`.

    Example:
        >>> relative_similarity(nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [-2.0]]))
        tensor([[1.0000, 2.0000],
                [0.5000, 1.0000]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)
    if lr is not None:
        return _by_real_steps(model, data, other, of, lr, loss, options, is_relative=True)

    def work(context: CallContext) -> Tensor:
        sides = read_sides(context, data, other)
        return relative(*gram_with_norms(context, Scalar(of, loss), sides), sides.rows)

    return run_call(model, options, work)


def _by_real_steps(
    model: nn.Module,
    data: Data,
    other: Data | None,
    of: Of | None,
    lr: float,
    loss: Loss | None,
    options: Options,
    *,
    is_relative: bool,
) -> Tensor:
    def work(context: CallContext) -> Tensor:
        sides = read_sides(context, data, other)
        changes = empty_result(context, sides)
        own = changes.new_zeros(len(changes))
        stepper = Stepper.checked(context, sides.columns, loss, checked_rate(lr), of)
        negligible, ranks = torch.zeros(len(changes), dtype=torch.int64), context.ranks
        examples = sides.rows.select(range(ranks.rank, len(changes), ranks.size)).batches(1)
        with context.progress_bar("SGD steps", len(changes)) as advance:
            for index in ranks.share(range(len(changes))):
                column = index if sides.is_symmetric else None
                if effect := stepper.step(next(examples), column, undo=True):
                    changes[index], own[index] = effect
                negligible[index] = not effect
                advance(1)
        for shared in (changes, own, negligible):
            context.ranks.sum_(shared)
        negligible = negligible.bool()
        if negligible.any():
            some = (
                sides if negligible.all() else Sides(sides.rows.select(negligible), sides.columns)
            )
            changes[negligible], own[negligible] = gram_with_norms(context, stepper.scalar, some)
        return relative(changes, own, sides.rows) if is_relative else changes

    result, dtype = run_on_float64_copy(model, options, work)
    return result.to(dtype)
