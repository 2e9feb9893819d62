"""The derivatives of an optimizer's step, taken backwards.

An adjoint is the derivative of the test scalars in some state, with an axis of questions first.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.exact.derivatives import Parts


@dataclass
class Adjoints:
    """The adjoints of one parameter and of its optimizer state. None means zero."""

    weight: Tensor
    mean: Tensor | None = None  # the momentum, or Adam's first moment
    square: Tensor | None = None
    largest: Tensor | None = None  # AMSGrad's running maximum of the second moment


class Update(Protocol):
    def reverse(self, adjoints: Adjoints) -> Tensor:
        """Moves `adjoints` to before the step, and returns the gradient's adjoint.

        The caller adds the path from that gradient back to the weights.
        """


def clipped(gradients: Parts, max_norm: float, run_axes: int = 0) -> Parts:
    """As `clip_grad_norm_`, with a graph, and apart for each run along the first `run_axes`."""
    dense = [None if gradient is None else gradient.to_dense() for gradient in gradients]
    norms = [g.reshape(*g.shape[:run_axes], -1).norm(dim=-1) for g in dense if g is not None]
    if not norms:
        return gradients
    scale = (max_norm / (torch.stack(norms).norm(dim=0) + 1e-6)).clamp_max(1)
    return [
        None if g is None else g * scale.view(scale.shape + (1,) * (g.ndim - run_axes))
        for g in dense
    ]


def require_differentiable(optimizer: Optimizer) -> None:
    if type(optimizer) not in (SGD, Adam, AdamW):
        raise Refusal(
            "training_influence can differentiate torch's SGD, Adam and AdamW, and the optimizer "
            f"is {type(optimizer).__name__}. retrain takes any."
        )


def taken_update(
    optimizer: Optimizer,
    group: dict[str, Any],
    weight: Tensor,
    gradient: Tensor,
    state: dict[str, Any],
    is_first: bool,
) -> Update:
    """The `Update` for a step just taken. `weight` is from before it, and `state` from after."""
    if isinstance(optimizer, SGD):
        return _Momentum(group, is_first)
    return _Adaptive(group, weight, gradient, state)


class _Momentum:
    def __init__(self, group: dict[str, Any], is_first: bool) -> None:
        self._rate, self._decay = float(group["lr"]), float(group["weight_decay"])
        self._momentum, self._is_nesterov = float(group["momentum"]), group["nesterov"]
        # The buffer starts as the first gradient, undamped.
        self._share = 1.0 if is_first else 1 - float(group["dampening"])
        self._sign = -1 if group["maximize"] else 1

    def reverse(self, adjoints: Adjoints) -> Tensor:
        slope = adjoints.weight * -self._rate
        if self._momentum:
            through = self._momentum if self._is_nesterov else 1
            mean = _plus(adjoints.mean, slope, through)
            slope = slope.add_(mean, alpha=self._share) if self._is_nesterov else mean * self._share
            adjoints.mean = mean.mul_(self._momentum)
        if self._decay:
            adjoints.weight.add_(slope, alpha=self._decay)
        return slope if self._sign > 0 else slope.neg_()


class _Adaptive:
    def __init__(
        self, group: dict[str, Any], weight: Tensor, gradient: Tensor, state: dict[str, Any]
    ) -> None:
        self._betas = first, second = [float(beta) for beta in group["betas"]]
        rate, decay, count = float(group["lr"]), float(group["weight_decay"]), float(state["step"])
        is_decoupled = group["decoupled_weight_decay"]
        self._shrink, self._decay = (1 - rate * decay, 0.0) if is_decoupled else (1.0, decay)
        self._sign = -1 if group["maximize"] else 1
        self._slope = -gradient if group["maximize"] else gradient
        if self._decay:
            self._slope = self._slope.add(weight, alpha=self._decay)
        square = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        self._is_largest = state["exp_avg_sq"] == square if group["amsgrad"] else None
        root = (square / (1 - second**count)).sqrt_()
        inverse, size = (root + group["eps"]).reciprocal_(), rate / (1 - first**count)
        # The step's derivatives in the two moments. A square of zero has had no gradient yet.
        by_root = (state["exp_avg"] * inverse).mul_(inverse).mul_(size / (2 * (1 - second**count)))
        self._by_square = by_root.div_(root).masked_fill_(root == 0, 0)
        self._by_mean = inverse.mul_(-size)

    def reverse(self, adjoints: Adjoints) -> Tensor:
        first, second = self._betas
        mean = _plus(adjoints.mean, adjoints.weight * self._by_mean)
        direct = adjoints.weight * self._by_square
        if self._is_largest is not None:
            largest = _plus(adjoints.largest, direct)
            direct, adjoints.largest = largest * self._is_largest, largest * ~self._is_largest
        square = _plus(adjoints.square, direct)
        slope = (mean * (1 - first)).addcmul_(square, self._slope, value=2 * (1 - second))
        adjoints.mean, adjoints.square = mean.mul_(first), square.mul_(second)
        if self._shrink != 1:
            adjoints.weight.mul_(self._shrink)
        if self._decay:
            adjoints.weight.add_(slope, alpha=self._decay)
        return slope if self._sign > 0 else slope.neg_()


def _plus(total: Tensor | None, more: Tensor, factor: float = 1) -> Tensor:
    return torch.mul(more, factor) if total is None else total.add_(more, alpha=factor)
