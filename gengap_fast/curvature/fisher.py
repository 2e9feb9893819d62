"""The vectors that are sent back from the model's output to estimate a Fisher matrix."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.likelihoods import Likelihood, NoLikelihoodError, default_likelihood
from gengap_fast.curvature.recognition import find_likelihood, hessian_product
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.losses.objectives import Component, Rows
from gengap_fast.gradients.losses.per_example import (
    Loss,
    as_plain_loss,
    default_classes,
    example_losses,
    is_default_loss,
)
from gengap_fast.gradients.model.runner import Prediction

FISHERS = ("sampled", "exact", "empirical")
RANDOM_SIGNS = "random signs"

# Picks the tensor that a loss reads.
Read = Callable[[Prediction], Tensor]

# The distance between examples' random streams: 2^128 over the golden ratio, as in NumPy's own
# jumps.
_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835
# For each entry of a loss's Hessian: its copies, its eigenvectors and its root.
_ROOT_BYTES = 48


class ModelFisher:
    """The objective for "sampled" and "exact". Components are vᵀ·output, and Σ E vvᵀ = Hessian.

    With `lead`, one more comes first, which has a gradient wherever any of the others has.
    """

    def __init__(self, loss: Loss | None, sampled: bool, seed: int, lead: bool = False) -> None:
        self._loss, self._sampled, self._seed, self._lead = loss, sampled, seed, lead
        self.offers_labels = self.uses_own_loss = loss is None
        self.users_function = None if loss is None else (loss, "loss")
        self.key: Hashable = ModelFisher, id(loss), sampled, lead
        self.example_bytes = 0

    def components(self, prediction: Prediction, batch: Batch) -> Iterator[Component]:
        curved = _Curved(self._loss, prediction, batch)
        if self._lead:
            # The weights are cos(k), as no simple sum of those is zero.
            parts = (math.cos(k) * v for k, v in enumerate(self._vectors(curved, batch), 1))
            mixed = functools.reduce(torch.add, parts)
            yield functools.partial(_projection, mixed, curved.read)
        for vector in self._vectors(curved, batch):
            yield functools.partial(_projection, vector, curved.read)

    def _vectors(self, curved: "_Curved", batch: Batch) -> Iterable[Tensor]:
        output, likelihood = curved.output.detach(), curved.likelihood
        if likelihood is None:
            if not self._sampled:
                self.example_bytes = max(self.example_bytes, _ROOT_BYTES * output[0].numel() ** 2)
                return _hessian_roots(hessian_product(curved.losses, output), output, batch)
            raise NoLikelihoodError(
                'fisher="sampled" needs cross-entropy, binary cross-entropy or squared error, and '
                "this loss is none of them. Pass curvature=fit_curvature(...) with "
                'fisher="exact" or fisher="empirical".'
            )
        if not self._sampled:
            return likelihood.roots(output)
        return [likelihood.draw(output, functools.partial(random_signs, self._seed, batch.rows))]


def random_signs(seed: int, examples: Tensor, wanted: Tensor, width: int) -> Tensor:
    """Random signs `[n, positions, width]`, for the examples with these numbers in their data set.

    Each example has its own stream, from which its `wanted` positions draw in turn, so neither its
    batch nor its padding affects the signs.
    """
    words = np.empty((*wanted.shape, -(-width // 64)), dtype="<u8")
    stream, position = np.random.PCG64(seed), 0
    for example, out in zip(examples.tolist(), words, strict=True):
        stream.advance((example * _STRIDE - position) % 2**128)
        out[:] = stream.random_raw(out.shape)
        position = example * _STRIDE + out.size
    turns = (wanted.cumsum(1) - 1).clamp_min(0).cpu().numpy()
    words = np.take_along_axis(words, turns[..., None], 1)
    bits = np.unpackbits(words.view(np.uint8), axis=2, count=width, bitorder="little")
    return torch.from_numpy(bits.view(np.int8)).to(wanted.device).mul_(2).sub_(1)


def output_hessian(
    loss: Loss | None, prediction: Prediction, batch: Batch
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The output that the loss reads, and a product with each example's Hessian in that output."""
    curved = _Curved(loss, prediction, batch)
    point = curved.output.detach()
    if curved.likelihood is None:
        return curved.output, hessian_product(curved.losses, point)
    return curved.output, functools.partial(curved.likelihood.hessian_times, point)


class _Curved:
    """A batch's loss as a function of the output that it reads.

    For a model's own loss that is the input of its standard call, after any shift of the labels.
    For the default loss it is the logits.
    """

    def __init__(self, loss: Loss | None, prediction: Prediction, batch: Batch) -> None:
        plain = prediction.own_loss and as_plain_loss(prediction.own_loss, batch)
        self.read: Read = operator.attrgetter("logits" if loss is None else "output")
        if plain:
            self.read = operator.attrgetter("own_loss.call.input")
            loss, inner = plain
            output = inner.output if loss else inner.output.to(prediction.output.dtype)
            prediction = inner._replace(output=output)
        self._loss, self._batch = loss, batch
        self._prediction = prediction._replace(own_loss=None, class_axis=None, probabilities=None)
        self.output = prediction.logits if loss is None else prediction.output
        self.likelihood = (
            _default(prediction, batch)
            if loss is None
            else find_likelihood(self.losses, self.output.detach())
        )

    def losses(self, output: Tensor) -> Tensor:
        return example_losses(self._loss, self._prediction._replace(output=output), self._batch)


def _projection(vector: Tensor, read: Read, prediction: Prediction, rows: Rows) -> Tensor:
    part = vector[rows]
    part = part.reshape(len(part), -1)
    output = read(prediction).reshape(part.shape).to(part.dtype)
    # A product of matrices makes no copy of the logits.
    values = (output[:, None] @ part[..., None]).flatten()
    if not values.isfinite().all():
        # A masked logit is -inf, and its weight 0.
        values = (output.masked_fill(part == 0, 0) * part).sum(1)
    return values.to(prediction.output.dtype)


def _default(prediction: Prediction, batch: Batch) -> Likelihood:
    if prediction.own_loss is not None and not is_default_loss(prediction, batch):
        raise NoLikelihoodError(
            "The model's own loss is not one standard loss on its output, so its Hessian there is "
            'not known. Pass curvature=fit_curvature(model, train, fisher="empirical").'
        )
    return default_likelihood(prediction.output, default_classes(prediction, batch))


def _hessian_roots(times: Callable[[Tensor], Tensor], output: Tensor, batch: Batch) -> list[Tensor]:
    """The columns of a square root of each example's Hessian, for any convex loss."""
    count, size = len(output), output[0].numel()
    alternative = 'Use fisher="empirical", or a smaller batch_size.'
    require_room(
        "The loss's Hessian in the outputs",
        _ROOT_BYTES * count * size**2,
        output.device,
        alternative,
    )
    units = torch.eye(size, dtype=output.dtype, device=output.device)
    rows = [
        times(unit.view(output.shape[1:]).expand_as(output)).reshape(count, size) for unit in units
    ]
    hessians = torch.stack(rows, 1).double()
    faulty = ~hessians.isfinite().flatten(1).all(1)
    values, vectors = torch.linalg.eigh(hessians.nan_to_num(0, 0, 0))
    share, constant = tolerances.CONVEXITY
    faulty |= values[:, 0] < -share * values[:, -1].abs() - constant.of(output.dtype)
    if faulty.any():
        raise Refusal(
            f"The loss of {batch.name(int(faulty.nonzero()[0]))} is not smooth and convex in the "
            'model\'s output, so it has no Fisher matrix. Use "ekfac" with fisher="empirical", '
            'or the kind "hessian".'
        )
    roots = (vectors * values.clamp_min(0).sqrt()[:, None]).to(output.dtype)
    return [root.reshape(output.shape) for root in roots.unbind(2)]
