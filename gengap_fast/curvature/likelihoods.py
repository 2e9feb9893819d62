"""The losses whose Hessian in the outputs is the covariance of a gradient at a drawn label."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gengap_fast.gradients.classes import Classified, by_position


class Likelihood(Protocol):
    """All tensors have the shape of the model's output, unless stated."""

    weights: Tensor

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor: ...

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        """Vectors v with Σ vvᵀ = H for each example."""

    def draw(self, output: Tensor, uniforms: Callable[[int], Tensor]) -> Tensor:
        """A vector v with E vvᵀ = H. `uniforms(k)` gives `[n, k]` numbers in (0, 1)."""


@dataclass
class Categorical:
    """Cross-entropy: at each position, H = weight · (diag p − ppᵀ)."""

    weights: Tensor  # [n, positions]
    axis: int

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor:
        p, r = self._probabilities(output), by_position(vector, self.axis)
        return self._like(output, self.weights[..., None] * p * (r - (p * r).sum(2, keepdim=True)))

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        p = self._probabilities(output)
        positions = self.weights.any(0).nonzero()[:, 0].tolist() or [0]
        for position, label in itertools.product(positions, range(p.shape[2])):
            here = p[:, position]
            labels = torch.full((len(p), 1), label, device=p.device)
            scale = (self.weights[:, position] * here[:, label]).sqrt()
            root = torch.zeros_like(p)
            root[:, position] = scale[:, None] * _residuals(here, labels)
            yield self._like(output, root)

    def draw(self, output: Tensor, uniforms: Callable[[int], Tensor]) -> Tensor:
        p = self._probabilities(output)
        bounds = p.cumsum(2)
        labels = (bounds < uniforms(p.shape[1])[..., None] * bounds[..., -1:]).sum(2, keepdim=True)
        return self._like(output, self.weights.sqrt()[..., None] * _residuals(p, labels))

    def _probabilities(self, output: Tensor) -> Tensor:
        return by_position(output, self.axis).softmax(2, torch.float64)

    def _like(self, output: Tensor, values: Tensor) -> Tensor:
        moved = values.view(output.movedim(self.axis, -1).shape).movedim(-1, self.axis)
        return moved.to(output.dtype)


def _residuals(p: Tensor, labels: Tensor) -> Tensor:
    """p minus the one-hot label. The label's entry is minus the others, as p − 1 cancels."""
    others = p.scatter(-1, labels, 0)
    return others.scatter(-1, labels, -others.sum(-1, keepdim=True))


@dataclass
class Gaussian:
    """Squared error: H is the diagonal `weights`."""

    weights: Tensor

    def diagonal(self, output: Tensor) -> Tensor:
        return self.weights

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor:
        return self.diagonal(output) * vector

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        deviations = self.diagonal(output).sqrt().reshape(len(output), -1)
        for index in range(deviations.shape[1]):
            root = torch.zeros_like(deviations)
            root[:, index] = deviations[:, index]
            yield root.view(output.shape)

    def draw(self, output: Tensor, uniforms: Callable[[int], Tensor]) -> Tensor:
        noise = self._noise(output.double(), uniforms(output[0].numel()).view(output.shape))
        return self.weights.sqrt() * noise.to(output.dtype)

    def _noise(self, output: Tensor, uniforms: Tensor) -> Tensor:
        noise: Tensor = torch.special.ndtri(uniforms)
        return noise


class Bernoulli(Gaussian):
    """Binary cross-entropy on logits: H is the diagonal weights · p(1 − p)."""

    def diagonal(self, output: Tensor) -> Tensor:
        return self.weights * output.sigmoid() * (-output).sigmoid()

    def _noise(self, output: Tensor, uniforms: Tensor) -> Tensor:
        return torch.where(uniforms < output.sigmoid(), -(-output).sigmoid(), output.sigmoid())


def default_likelihood(output: Tensor, classes: Classified) -> Likelihood:
    if classes.logits.shape[2] == 1:
        return Bernoulli(classes.weights.view(output.shape))
    return Categorical(classes.weights, classes.class_axis)


def hessian_product(
    losses: Callable[[Tensor], Tensor], output: Tensor
) -> Callable[[Tensor], Tensor]:
    """Multiplies by each example's Hessian of its loss in its outputs."""
    point = output.detach().clone().requires_grad_()
    (gradient,) = torch.autograd.grad(losses(point).sum(), point, create_graph=True)

    def times(vector: Tensor) -> Tensor:
        if not gradient.requires_grad:
            return torch.zeros_like(vector)
        return torch.autograd.grad(
            gradient, point, vector, retain_graph=True, materialize_grads=True
        )[0].clone()

    return times


def recognize(losses: Callable[[Tensor], Tensor], output: Tensor) -> Likelihood | None:
    """The likelihood that has the loss's Hessian, whatever the loss is called or how it is written.

    Its weights are read off at an output of zero, and then checked at this output and another.
    """
    generator = torch.Generator().manual_seed(0)

    def random() -> Tensor:
        return (
            torch.rand(output.shape[1:], generator=generator, device="cpu")
            .to(output)
            .expand_as(output)
        )

    zero = torch.zeros_like(output)
    at_zero = hessian_product(losses, zero)
    # The extra point lies in (0, 1), where losses on probabilities are defined too.
    points = [(zero, at_zero), *((x, hessian_product(losses, x)) for x in (output, random()))]
    direction = random() - 0.5
    checks = [(point, times(direction)) for point, times in points]

    diagonal = at_zero(torch.ones_like(output))
    candidates: list[Gaussian | Categorical] = [Gaussian(diagonal), Bernoulli(4 * diagonal)]
    for axis in dict.fromkeys([output.ndim - 1, 1] if output.ndim > 1 else []):
        if (classes := output.shape[axis]) > 1:
            first = torch.zeros_like(output).index_fill_(axis, output.new_zeros(1).long(), 1)
            corner = by_position(at_zero(first), axis)[..., 0]
            candidates.append(Categorical(corner * classes**2 / (classes - 1), axis))

    tolerance = math.sqrt(torch.finfo(output.dtype).eps) / 10
    for candidate in candidates:
        scale = candidate.weights.reshape(len(output), -1).amax(1)
        if (candidate.weights >= 0).all() and all(
            (
                _largest(candidate.hessian_times(point, direction) - product) <= tolerance * scale
            ).all()
            for point, product in checks
        ):
            return candidate
    return None


def _largest(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).abs().amax(1)
