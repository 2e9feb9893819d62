"""How fast the loss on each label changes along some directions in the parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common import tolerances
from gengap_fast.curvature.exact.derivatives import Parts, derivatives, is_cut
from gengap_fast.curvature.exact.twice import twice_differentiable
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.losses.by_label import label_losses
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.graph import prepare_backward


class LabelSlopes:
    """Σ_t w_t · ∇l_t is linear in w, so its derivative in w gives all labels in one pass.

    Where a backward pass cannot be differentiated, each label takes a pass of its own.
    """

    def __init__(self, live: LiveGradients, loss: Loss | None, directions: Gradients) -> None:
        self._live, self._loss, self._count = live, loss, directions.count
        self._directions: Mapping[str, Tensor] = directions.dense
        self._parameters = [live.context.parameters[name] for name in directions.dense]

    def of(self, batch: Batch) -> Tensor:
        """Each label's loss slope along each direction: float64 `[n, directions, labels]`."""
        try:
            with twice_differentiable():
                slopes = self._together(batch)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            slopes = None
        if slopes is None:
            slopes = torch.stack([self._one_by_one(batch.take([k])) for k in range(len(batch))])
        return slopes

    def _together(self, batch: Batch) -> Tensor | None:
        losses = self._losses(batch)
        weights = torch.ones_like(losses, requires_grad=True)
        pulled = self._gradient(losses, weights, create_graph=True)
        slopes = losses.new_zeros(len(batch), self._count, losses.shape[1], dtype=torch.float64)
        for number in range(self._count):
            pairs = zip(self._directions.values(), self._parameters, strict=True)
            direction = [rows[number].view(p.shape).to(p) for rows, p in pairs]
            if (found := derivatives(pulled, [weights], direction)[0]) is not None:
                slopes[:, number] = found
        # torch can silently drop terms, so check the slopes' sum against a first derivative.
        errors = (slopes.sum((0, 2)) - self._products(pulled)).abs()
        # A float64 model may compute partly in float32.
        dtypes = self._live.context.runner.model_dtype, torch.float32
        rounding = max(map(tolerances.half_the_digits, dtypes))
        is_sound = not is_cut(pulled) and (errors <= rounding * slopes.abs().sum((0, 2))).all()
        return slopes if is_sound else None

    def _one_by_one(self, example: Batch) -> Tensor:
        losses = self._losses(example)
        units = torch.eye(losses.shape[1], dtype=losses.dtype, device=losses.device)
        return torch.stack([self._products(self._gradient(losses, x[None])) for x in units], 1)

    def _losses(self, batch: Batch) -> Tensor:
        losses = label_losses(self._loss, self._live.predict, batch)
        prepare_backward(losses)
        return losses

    def _gradient(self, losses: Tensor, weights: Tensor, create_graph: bool = False) -> Parts:
        if not self._parameters:
            return []
        return derivatives([losses], self._parameters, [weights], create_graph)

    def _products(self, gradient: Parts) -> Tensor:
        sums = torch.zeros(self._count, 1, dtype=torch.float64, device=self._live.context.device)
        for rows, part in zip(self._directions.values(), gradient, strict=True):
            if part is not None:
                kernels.dense_gram(sums, rows, part.detach().reshape(1, -1).to(rows))
        return sums[:, 0]
