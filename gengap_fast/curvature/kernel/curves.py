"""Each example's loss as a function of one number: its margin, or the model's one output."""

import abc
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.kernel.roots import root_between
from gengap_fast.curvature.recognition import hessian_product
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import is_labels
from gengap_fast.data.trees import map_tensors
from gengap_fast.gradients.losses.objectives import Component, Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss, for_each_example
from gengap_fast.gradients.model.float64 import InFloat64
from gengap_fast.gradients.model.runner import Prediction

INSTEAD = 'Use "ekfac", which fit_curvature(model, train, held_out=...) scales to a rough size.'

# A loss is straight if a Newton step is this many times the way along its slope to a loss of zero.
_OVERSHOOT = 100
# How often the search for the best constant output doubles its reach.
_DOUBLINGS = 64


class NoKernelError(Refusal):
    """The kernel does not apply, and another curvature may."""


@dataclass(frozen=True)
class Curves(abc.ABC):
    """The losses of n examples, in float64."""

    objective: Objective  # which gives the number
    values: Tensor  # that the model gives it

    @abc.abstractmethod
    def at(self, values: Tensor) -> Tensor:
        """The losses at other `values`, which are `[n]` or `[any, n]`."""

    @abc.abstractmethod
    def slopes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """r and w at `values`."""

    @abc.abstractmethod
    def part(self, positions: Tensor) -> Self:
        """The curves of some of the examples."""

    @abc.abstractmethod
    def unlearned(self) -> float:
        """The number that a model gives every example if it has learned nothing."""

    def counted_losses(self) -> Tensor:
        """The losses, but for those of examples whose label is ignored."""
        return self.at(self.values)

    def are_mostly_straight(self) -> bool:
        """Whether a Newton step would far overshoot on most examples, as in Huber's linear part."""
        residuals, curvatures = self.slopes(self.values)
        is_straight = residuals.square() > _OVERSHOOT * curvatures * self.at(self.values).abs()
        return 2 * int(is_straight.sum()) > len(is_straight)

    def importance(self) -> Tensor:
        """How much each example curves the loss, and how hard it pulls."""
        residuals, curvatures = self.slopes(self.values)
        return _over_mean(curvatures) + _over_mean(residuals.square())

    def rises(self, changes: Tensor) -> Tensor:
        """How far each loss rises when its number moves by `changes`."""
        return self.at(self.values + changes) - self.at(self.values)


@dataclass(frozen=True)
class OfMargins(Curves):
    """Cross-entropy, which is softplus(−margin) times the class's weight."""

    weights: Tensor
    classes: int

    def at(self, values: Tensor) -> Tensor:
        return -self.weights * F.logsigmoid(values)

    def slopes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        residuals = self.weights * (-values).sigmoid()
        return residuals, residuals * values.sigmoid()

    def part(self, positions: Tensor) -> Self:
        return replace(self, values=self.values[positions], weights=self.weights[positions])

    def unlearned(self) -> float:
        return -math.log(self.classes - 1)

    def counted_losses(self) -> Tensor:
        return self.at(self.values)[self.weights > 0]


@dataclass(frozen=True)
class OfOutputs(Curves):
    """Any convex loss of one output. It is called again for other values."""

    loss: Loss
    shape: tuple[int, ...]  # of one example's output
    targets: Any
    batch: Batch  # names the data in errors

    def at(self, values: Tensor) -> Tensor:
        count = len(self.values)
        own = torch.arange(values.numel(), device=values.device) % count
        targets = map_tensors(lambda leaf: leaf[own], self.targets)
        with InFloat64():
            output = values.reshape(-1, *self.shape)
            losses = for_each_example(self.loss, "loss", output, targets, self.batch)
        return losses.reshape(values.shape)

    def slopes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        curvatures = hessian_product(self.at, values)(torch.ones_like(values))
        share, constant = tolerances.CONVEXITY
        least = -share * curvatures.abs().max() - constant.of(curvatures.dtype)
        if not (curvatures >= least).all():
            raise NoKernelError(
                f"The loss of {self.batch.source} is not smooth and convex in the output, and "
                '"kernel" needs that. Use "ekfac", from fit_curvature with fisher="empirical".'
            )
        return self._residuals(values), curvatures.clamp_min(0)

    def part(self, positions: Tensor) -> Self:
        targets = map_tensors(lambda leaf: leaf[positions], self.targets)
        return replace(self, values=self.values[positions], targets=targets)

    def unlearned(self) -> float:
        """The constant with the least loss, which under squared error is the targets' mean."""

        def residual(value: float) -> float:
            return float(self._residuals(torch.full_like(self.values, value)).sum())

        near = float(self.values.mean())
        step = math.copysign(float(self.values.std(correction=0)) or 1.0, first := residual(near))
        for _ in range(_DOUBLINGS if first else 0):
            if (found := residual(far := near + step)) * first <= 0:
                return root_between(residual, (near, first), (far, found), 1e-9 * abs(step))
            near, first, step = far, found, 2 * step
        return near

    def _residuals(self, values: Tensor) -> Tensor:
        point = values.detach().clone().requires_grad_()
        return -torch.autograd.grad(self.at(point).sum(), point)[0]


class Margin(Scalar):
    """The margin, also where a binary cross-entropy's labels are floats."""

    def __init__(self, loss: Loss | None) -> None:
        super().__init__("margin", loss)

    def components(self, prediction: Prediction, batch: Batch) -> Iterable[Component]:
        (margins,) = super().components(_with_labels(prediction), batch)
        return [lambda found, rows: margins(_with_labels(found), rows)]


def _over_mean(values: Tensor) -> Tensor:
    return (values / values.mean()).nan_to_num()


def _with_labels(prediction: Prediction) -> Prediction:
    targets = prediction.targets
    return prediction if is_labels(targets) else prediction._replace(targets=targets.long())
