"""The loss that a model computes from its `labels`, and the standard call that it comes from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STANDARD_LOSSES = frozenset(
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
    value: Tensor  # for the whole batch
    call: LossCall | None  # if the value is simply its result, and so can be split by example


class LossTap(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, LossCall] | None = None

    def call_behind(self, value: Any) -> LossCall | None:
        if self._last is None or self._last[0] is not value or value._version:
            return None
        return self._last[1]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _STANDARD_LOSSES and len(args) == 2:
            self._last = result, LossCall(func, args[0], args[1], kwargs)
        return result
