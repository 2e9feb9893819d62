"""torch's own losses, run so that one example's loss is its share of a batch's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.gradients.model.indices import require_indices_in_range

STANDARD_LOSSES = frozenset(
    [
        F.cross_entropy,
        F.nll_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        F.huber_loss,
    ]
)


class LossCall(NamedTuple):
    function: Callable[..., Tensor]
    input: Tensor
    target: Tensor
    options: dict[str, Any]


class OwnLoss(NamedTuple):
    """The loss that a model computes itself when it is given labels."""

    value: Tensor  # for the whole batch
    call: LossCall | None  # if the value is simply its result, and so can be split by example
    is_output: bool = False  # whether it stands in for the output, as the model has no logits
    ignored: int = IGNORED_LABEL  # the label that it skips


class StandardLosses(TorchFunctionMode):
    """Sees the standard losses wherever they are called, and keeps the last call.

    With `by_count`, a mean over labels divides by their number. torch divides by the sum of their
    class weights, which for one example cancels the weight, or is 0 if it has no label.
    """

    def __init__(self, by_count: bool = True) -> None:
        super().__init__()
        self._by_count = by_count
        self._last: tuple[Tensor, LossCall] | None = None
        self.ignored = IGNORED_LABEL  # unless a call has had another `ignore_index`

    def own_loss(self, value: Tensor) -> OwnLoss:
        return OwnLoss(value, self.call_behind(value), ignored=self.ignored)

    def call_behind(self, value: Any) -> LossCall | None:
        if self._last is None or self._last[0] is not value or value._version:
            return None
        return self._last[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("ignore_index", IGNORED_LABEL) != IGNORED_LABEL and func in STANDARD_LOSSES:
            self.ignored = kwargs["ignore_index"]
        require_indices_in_range(func, args, kwargs)
        if func not in STANDARD_LOSSES or len(args) != 2:
            return func(*args, **kwargs)
        values, target = args
        if target.is_floating_point() and target.dtype.itemsize > values.dtype.itemsize:
            target = target.to(values.dtype)
        call = LossCall(func, values, target, kwargs)
        if self._by_count and _is_mean_over_labels(call):
            result = _mean_by_count(call)
        else:
            result = func(values, target, **kwargs)
        self._last = result, call
        return result


def label_shares(call: LossCall) -> Tensor | None:
    """What each label adds to the call's result, as `by_count` has it. None with no labels."""
    if call.function not in (F.cross_entropy, F.nll_loss) or not is_labels(call.target):
        return None
    losses = _unreduced(call)
    return losses / _count(call) if _is_mean_over_labels(call) else losses


def _is_mean_over_labels(call: LossCall) -> bool:
    options = call.options
    if options.get("size_average") is None and options.get("reduce") is None:
        is_mean = options.get("reduction", "mean") == "mean"
    else:
        is_mean = False not in (options.get("size_average"), options.get("reduce"))
    return is_mean and call.function in (F.cross_entropy, F.nll_loss) and is_labels(call.target)


def _mean_by_count(call: LossCall) -> Tensor:
    losses = _unreduced(call)
    # Out of the recorder's sight, to which this would look like a statistic of the batch.
    with torch._C.DisableTorchFunction():
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        return (total / _count(call)).to(losses.dtype)


def _unreduced(call: LossCall) -> Tensor:
    options = {**call.options, "size_average": None, "reduce": None, "reduction": "none"}
    return call.function(call.input, call.target, **options)


def _count(call: LossCall) -> Tensor:
    return call.target.ne(call.options.get("ignore_index", IGNORED_LABEL)).sum().clamp_min(1)
