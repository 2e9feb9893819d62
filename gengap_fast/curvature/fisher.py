"""The vectors that are sent back from the model's output to estimate a Fisher matrix."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.memory import require_room
from gengap_fast.curvature.likelihoods import Likelihood, default_likelihood
from gengap_fast.curvature.recognition import find_likelihood, hessian_product
from gengap_fast.gradients.batches import Batch
from gengap_fast.gradients.forward import Prediction
from gengap_fast.gradients.losses import Loss, default_classes, example_losses, is_default_loss
from gengap_fast.gradients.objectives import Column

FISHERS = ("sampled", "exact", "empirical")


class ModelFisher:
    """The objective for "sampled" and "exact". Columns are vᵀ·output, and Σ E vvᵀ = Hessian."""

    def __init__(self, loss: Loss | None, sampled: bool, seed: int) -> None:
        self._loss, self._sampled, self._seed = loss, sampled, seed
        self.offers_labels = self.uses_own_loss = loss is None
        self.runs_users_code = loss is not None

    def columns(self, prediction: Prediction, batch: Batch) -> Iterator[Column]:
        prediction = prediction._replace(output=prediction.output.detach())
        for vector in self._vectors(prediction, batch):
            yield functools.partial(_projection, vector)

    def _vectors(self, prediction: Prediction, batch: Batch) -> Iterable[Tensor]:
        output, targets, _ = prediction

        def losses(values: Tensor) -> Tensor:
            return example_losses(self._loss, Prediction(values, targets, None), batch)

        if self._loss is None:
            likelihood: Likelihood | None = _default(prediction, batch)
        else:
            likelihood = find_likelihood(losses, output)
        if likelihood is None:
            if not self._sampled:
                return _hessian_roots(hessian_product(losses, output), output, batch)
            raise ValueError(
                'fisher="sampled" needs cross-entropy, binary cross-entropy or squared error, and '
                'this loss is none of them. Use fit_curvature with fisher="exact" or '
                'fisher="empirical".'
            )
        if not self._sampled:
            return likelihood.roots(output)
        return [
            likelihood.draw(output, lambda count: self._uniforms(batch, count).to(output.device))
        ]

    def _uniforms(self, batch: Batch, count: int) -> Tensor:
        """Each example reads its own stretch of one stream, so the batch size changes nothing."""
        rows = batch.rows.numpy()
        draws = []
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            stream = np.random.PCG64([self._seed, count]).advance(int(run[0]) * count)
            draws.append(np.random.Generator(stream).random((len(run), count)))
        return torch.from_numpy(np.concatenate(draws)).clamp_min(2.0**-54)


def _projection(vector: Tensor, prediction: Prediction, rows: slice) -> Tensor:
    part = vector[rows]
    # A masked logit is -inf, and its weight 0.
    output = prediction.output.reshape(part.shape).masked_fill(part == 0, 0)
    return (output * part).reshape(len(part), -1).sum(1)


def _default(prediction: Prediction, batch: Batch) -> Likelihood:
    if prediction.own_loss is not None and not is_default_loss(prediction, batch):
        raise ValueError(
            "The model's own loss is not plain cross-entropy on its logits and labels, so its "
            'Hessian is not known. Pass it as loss=, or use fit_curvature with fisher="empirical".'
        )
    return default_likelihood(prediction.output, default_classes(prediction, batch))


def _hessian_roots(times: Callable[[Tensor], Tensor], output: Tensor, batch: Batch) -> list[Tensor]:
    """The columns of a square root of each example's Hessian, for any convex loss."""
    count, size = len(output), output[0].numel()
    alternative = 'Use fisher="empirical", or a smaller batch_size.'
    require_room(
        "The loss's Hessian in the outputs", 32 * count * size**2, output.device, alternative
    )
    units = torch.eye(size, dtype=output.dtype, device=output.device)
    rows = [
        times(unit.view(output.shape[1:]).expand_as(output)).reshape(count, size) for unit in units
    ]
    hessians = torch.stack(rows, 1).double()
    faulty = ~hessians.isfinite().flatten(1).all(1)
    values, vectors = torch.linalg.eigh(hessians.nan_to_num(0, 0, 0))
    faulty |= values[:, 0] < -1e-4 * values[:, -1].abs() - 10 * torch.finfo(output.dtype).eps
    if faulty.any():
        raise ValueError(
            f"The loss of {batch.name(int(faulty.nonzero()[0]))} is not smooth and convex in the "
            'model\'s output, so it has no Fisher matrix. Use fisher="empirical".'
        )
    roots = (vectors * values.clamp_min(0).sqrt()[:, None]).to(output.dtype)
    return [root.reshape(output.shape) for root in roots.unbind(2)]
