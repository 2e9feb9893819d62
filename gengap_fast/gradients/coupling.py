"""Refuses a loss under which an example has no gradient of its own.

Each example's loss is taken alone, where a contrastive loss is zero and a weighted mean has lost
its weight. So the loss is first tried on a batch, as it runs in training.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gengap_fast.common.tensors import row_peaks
from gengap_fast.gradients.batches import Batch, leaves
from gengap_fast.gradients.classes import is_labels
from gengap_fast.gradients.forward import REFUSALS, Predictor
from gengap_fast.gradients.losses import Loss, for_each_example
from gengap_fast.gradients.rules import RULES
from gengap_fast.gradients.standard_losses import STANDARD_LOSSES, StandardLosses

# The gradient of a batch's loss in each example's values, once those of a mask's are changed.
Slopes = Callable[[Tensor], Tensor]

_MOST_CLASSES = 32
_WAY_OUT = "If each example's loss alone is what you mean, pass batch_size=1."


def varied_batch(segment: Batch, most: int) -> Batch:
    """Of many classes, and with each example twice if there is room, as pairs of a class need."""
    count, labels = len(segment), _class_labels(segment)
    rows = torch.linspace(0, count - 1, min(count, _MOST_CLASSES), device="cpu").long().tolist()
    if labels is not None:
        _, classes = labels.cpu().unique(return_inverse=True)
        rows = [
            int((classes == c).byte().argmax()) for c in classes.unique()[:_MOST_CLASSES]
        ] + rows
    rows = list(dict.fromkeys(rows))[: max(2, most // 2)]
    return segment.take((rows * 2)[: max(2, most)])


def require_separable(
    function: Loss, argument: str, outputs: Tensor, batch: Batch, targets: Any
) -> None:
    """For a user's function. `outputs` are any of the model's, and are varied to fill `batch`."""
    if function in STANDARD_LOSSES or type(function).__module__ == nn.MSELoss.__module__:
        return
    outputs = outputs.detach()[torch.arange(len(batch), device="cpu") % len(outputs)]
    outputs = _changed(outputs, torch.ones(len(batch), dtype=torch.bool), seed=1)

    def gradient(loss: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
        point = point.clone().requires_grad_()
        return _gradient(loss(point.clone()), point)

    def together(changed: Tensor) -> Tensor:
        with StandardLosses():
            return gradient(lambda z: function(z, targets), _changed(outputs, changed))

    def alone() -> Tensor:
        return gradient(lambda z: for_each_example(function, argument, z, targets, batch), outputs)

    _judge(f"{argument}=", together, alone, batch, outputs.dtype, outputs[0].numel() == 1)


def require_separable_own_loss(predictor: Predictor, batch: Batch) -> None:
    """The model's outputs cannot be set, so those of its first layer are changed."""

    def slopes(part: Batch, changed: Tensor) -> Tensor:
        inputs = predictor.inputs(part, True)
        with _FirstLayer(changed) as first:
            _, own = predictor.call(inputs, True, len(part))
        assert own is not None
        assert first.offset is not None
        return _gradient(own.value, first.offset)

    def alone() -> Tensor:
        unchanged = torch.zeros(1, dtype=torch.bool)
        return torch.cat([slopes(batch.take([row]), unchanged) for row in range(len(batch))])

    what, dtype = "The model's own loss", predictor.model_dtype
    _judge(what, lambda changed: slopes(batch, changed), alone, batch, dtype, False)


def _judge(
    what: str,
    together: Slopes,
    alone: Callable[[], Tensor],
    batch: Batch,
    dtype: torch.dtype,
    has_one_output: bool,
) -> None:
    tolerance = max(1e-7, min(1000 * torch.finfo(dtype).eps, 0.1))
    nobody = torch.zeros(len(batch), dtype=torch.bool)
    half = torch.randperm(len(batch), generator=_generator(0), device="cpu") % 2 == 0
    is_coupled = is_reweighted = False
    # A loss that fails here is written for one example. A random one is reported elsewhere.
    with contextlib.suppress(*REFUSALS, TypeError, AttributeError):
        slopes = together(nobody)
        if not _differ(together(nobody), slopes, tolerance):
            is_coupled = any(
                _differ(together(changed)[~changed], slopes[~changed], tolerance)
                for changed in (half, ~half)
            )
            # Over several labels, the factor may rightly be their number.
            if not is_coupled and (has_one_output or _class_labels(batch) is not None):
                is_reweighted = _have_other_factors(slopes, alone(), max(tolerance, 1e-2))
    if is_coupled:
        raise ValueError(
            f"{what} couples the examples of a batch: one's gradient changes with the others' "
            "outputs, as under a contrastive, ranking or root-mean-square loss. So none has a "
            "gradient of its own. Use a loss that is a sum or a mean over examples, with any "
            f"negatives inside each example. {_WAY_OUT}"
        )
    if is_reweighted:
        raise ValueError(
            f"{what} weighs the examples of a batch against each other, as when it divides by the "
            "sum of their weights, and for one example alone that weight cancels. Use fixed "
            f"weights, and divide by the number of examples. {_WAY_OUT}"
        )


def _gradient(loss: Tensor, point: Tensor) -> Tensor:
    found: Tensor = torch.autograd.grad(
        loss.sum(), point, retain_graph=True, materialize_grads=True
    )[0]
    return found


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    first, second = (side.nan_to_num(0, 0, 0) for side in (first, second))
    return bool((first - second).norm() > tolerance * second.norm())


def _have_other_factors(together: Tensor, alone: Tensor, tolerance: float) -> bool:
    """Whether gradients in the batch are multiples of those alone, and not all the same one."""
    together, alone = (side.reshape(len(side), -1).double() for side in (together, alone))
    factors = (together * alone).sum(1) / alone.square().sum(1)
    is_multiple = row_peaks(together - factors[:, None] * alone) < tolerance * row_peaks(together)
    # A confident example's gradient is mostly rounding.
    peaks = row_peaks(alone).nan_to_num(0, 0)
    factors = factors[is_multiple & (peaks > 1e-3 * peaks.max())]
    return len(factors) > 1 and bool(
        factors.max() - factors.min() > tolerance * factors.abs().max()
    )


def _class_labels(batch: Batch) -> Tensor | None:
    """The targets' one label for each example, which may come with such things as weights."""
    tensors = [leaf for leaf in leaves(batch.targets) if isinstance(leaf, Tensor) and leaf.ndim]
    if any(tensor.numel() != len(batch) for tensor in tensors):
        return None
    return next((tensor.flatten() for tensor in tensors if is_labels(tensor)), None)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _changed(values: Tensor, rows: Tensor, seed: int = 2) -> Tensor:
    """Mixed with numbers in (0, 1), so that probabilities stay probabilities."""
    noise = torch.rand(values.shape, generator=_generator(seed), device="cpu").to(values)
    rows = rows.to(values.device).view(-1, *[1] * (values.ndim - 1))
    return torch.where(rows, (values + noise) / 2, values)


class _FirstLayer(TorchFunctionMode):
    """Changes some examples' rows of the first layer's output, and adds a zero to differentiate."""

    def __init__(self, changed: Tensor) -> None:
        super().__init__()
        self._changed = changed
        self.offset: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if self.offset is not None or func not in RULES or not output.requires_grad:
            return output
        # The rows of anything else may not be the examples'.
        is_layer = any(isinstance(value, nn.Parameter) for value in args[1:])
        if not is_layer or output.shape[:1] != self._changed.shape:
            return output
        self.offset = torch.zeros_like(output, requires_grad=True)
        return _changed(output, self._changed) + self.offset
