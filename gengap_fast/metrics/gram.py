"""Gram matrices of per-example gradients."""

from torch import Tensor, nn

from gengap_fast.common.naming import Selector
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.pairs import gram_matrix, outputs_gram, read_sides
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward


def gradient_gram(
    model: nn.Module,
    data: Data,
    other: Data | None = None,
    *,
    of: Of | None = "loss",
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> Tensor:
    """K[i, j] = ⟨∇f(data[i]), ∇f(other[j])⟩, `[n, m]`, where `of` names the scalar f.

    `other` defaults to `data`. `of="all"` gives `[n, m, C, C]` for every pair of the C outputs,
    the empirical NTK, and "trace" its trace. For a linear model with a bias, the output's
    gradient is (x, 1):

    >>> import torch
    >>> gradient_gram(nn.Linear(2, 1), torch.tensor([[1.0, 0.0], [1.0, 2.0]]), of="output")
    tensor([[2., 2.],
            [2., 6.]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> Tensor:
        objective = None if isinstance(of, str) and of in ("trace", "all") else Scalar(of, loss)
        context.ranks.require_same("of", of if isinstance(of, str) else None)
        sides = read_sides(context, data, other)
        if objective is None:
            return outputs_gram(context, sides, every_pair=of == "all")
        return gram_matrix(context, objective, sides)

    return run_call(model, options, work)


def fallback_parameters(
    model: nn.Module,
    data: Data,
    *,
    of: Of = "loss",
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> dict[str, str]:
    """The parameters whose gradients take the slow loop over examples, each with the reason.

    They are exact all the same. A few examples are enough, unless the model branches on them.

    >>> import torch
    >>> model, pairs = nn.Bilinear(2, 2, 1, bias=False), lambda model, x: model(x, x)
    >>> fallback_parameters(model, torch.ones(4, 2), of="output", forward=pairs)
    {'weight': 'it meets the data in a call of bilinear that no fast rule covers'}
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> dict[str, str]:
        live = live_gradients(context, context.read(data, "data"), Scalar(of, loss))
        reasons = live.all_fallback("Gradients")
        return {name: reasons[name] for name in context.parameters if name in reasons}

    return run_call(model, options, work)
