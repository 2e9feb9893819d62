"""Gram matrices of per-example gradients."""

from __future__ import annotations

from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.naming import Selector
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.pairs import gram_matrix, outputs_gram, read_sides
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward

__all__ = ["fallback_parameters", "gradient_gram"]


@documented()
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
    """Compares examples by their gradients, without storing a gradient for each.

    K[i, j] = ⟨∇f(data[i]), ∇f(other[j])⟩, where f is one scalar for each example. In the example
    below, the output's gradient is (x, 1).

    Args:
        of: The scalar f: `"loss"`, `"output"`, `"logit"`, `"margin"`, the index of an output, or a
            function `(output, target) -> [n]`. `"all"` takes every pair of the C outputs, which is
            the empirical neural tangent kernel, and `"trace"` takes its trace.

    Returns:
        K as `[n, m]`, or `[n, m, C, C]` for `"all"`.

    Example:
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


@documented()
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
    """Finds the parameters that make gradient calls slow, as they need a loop over examples.

    Results are exact all the same. Leave such parameters out with `params=` if you do not need
    them.

    Args:
        data: Some examples, in any form of data. A few are enough, unless the model branches on
            them.
        of: The scalar that is differentiated, as in `gradient_gram`.

    Returns:
        Each such parameter's name, with the reason.

    Example:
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
