"""Local elasticity: how far an SGD step on one example moves the model at another."""

import torch
from torch import Tensor, nn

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
    """S_ker[i, j]: how far an SGD step on data[i] moves f at other[j], over −lr · ∂L/∂f at i.

    `lr=None` is the limit of small steps, ⟨∇f(data[i]), ∇f(other[j])⟩. A number takes real steps,
    on a float64 copy. f is the output of a one-output model and a classifier's margin, unless `of`
    names another. The margin carries the label's sign: a two-logit classifier gives y_i · y_j
    times the S_ker of its one-logit twin.

    >>> kernelized_similarity(nn.Linear(2, 2, bias=False), (torch.ones(2, 2), torch.tensor([0, 1])))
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
    """S_rel[i, j]: how far an SGD step on data[i] moves f at other[j], over how far at data[i].

    `lr=None` is the limit of small steps, |K_ij| / K_ii. f is as in `kernelized_similarity`.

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
