"""The value that is measured on each test example after a run."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.losses.objectives import Of


def with_any_gradient(of: Of | None) -> Of | None:
    """`of`, with a gradient of zero if it has none, as accuracy has not. The checks need one."""
    if not callable(of):
        return of

    def measure(output: Tensor, targets: Any) -> Tensor:
        try:
            value = of(output, targets)
        except RuntimeError:  # as from .numpy()
            value = of(output.detach(), targets)
        value = torch.as_tensor(value, device=output.device)
        return value if value.requires_grad else value + output.flatten()[:0].sum()

    return measure


def values_by_row(batches: Iterable[Batch], measure: Callable[[Batch], Tensor]) -> Tensor:
    """Float64 values on the CPU, in the order of the examples' numbers."""
    rows, parts = [], []
    for batch in batches:
        rows.append(batch.rows)
        parts.append(values := measure(batch).detach().cpu().double())
        if len(odd := (~values.isfinite()).nonzero()):
            name = batch.name(int(odd[0]))
            raise Refusal(f"The value of {name} is not finite. Check it for NaN or infinity.")
    return torch.cat(parts)[torch.cat(rows).argsort()]


def checked_values(live: LiveGradients) -> Tensor:
    """Every example's value. Raises if one is random, or depends on the rest of its batch."""
    require_fixed_values(live)
    batches = live.verified(live.examples.by_shape().batches(live.batch_size))
    return values_by_row(batches, lambda batch: live.scalars(live.predict(batch), batch))


def require_fixed_values(live: LiveGradients) -> None:
    batch = live.examples.first(live.batch_size)
    first, second = (live.scalars(live.predict(batch), batch).detach() for _ in range(2))
    if not first.allclose(second, equal_nan=True):
        raise Refusal(
            "The test values are random, even in eval mode. Augment in the training set, or in "
            "forward= only if model.training, and turn off any other draw in the model or the loss."
        )
    next(live.verified([batch]))
