"""The losses whose Hessian in the outputs is the covariance of a gradient at a drawn label."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gengap_fast.gradients.classes import Classified, by_position

# Numbers in (0, 1) for an `[n, k]` mask. They are independent where it is true.
Uniforms = Callable[[Tensor], Tensor]

# How many logits are widened to float64 at once.
_BLOCK = 1 << 21


class Likelihood(Protocol):
    """All tensors have the shape of the model's output, unless stated."""

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor: ...

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        """Vectors v with Σ vvᵀ = H for each example."""

    def draw(self, output: Tensor, uniforms: Uniforms) -> Tensor:
        """A vector v with E vvᵀ = H."""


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

    def draw(self, output: Tensor, uniforms: Uniforms) -> Tensor:
        logits = by_position(output, self.axis).flatten(0, 1)
        vectors = torch.empty_like(logits, memory_format=torch.contiguous_format)
        draws, scales = uniforms(self.weights != 0).view(-1, 1), self.weights.sqrt().reshape(-1, 1)
        step = max(1, _BLOCK // logits.shape[1])
        for rows in (slice(first, first + step) for first in range(0, len(logits), step)):
            p = logits[rows].softmax(1, torch.float64)
            bounds = p.cumsum(1)
            labels = (bounds < draws[rows] * bounds[:, -1:]).sum(1, keepdim=True)
            vectors[rows] = scales[rows] * _residuals(p, labels)
        return self._like(output, vectors)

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

    def draw(self, output: Tensor, uniforms: Uniforms) -> Tensor:
        draws = uniforms(self.weights.reshape(len(output), -1) != 0)
        noise = self._noise(output.double(), draws.view(output.shape))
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


@dataclass
class OnProbabilities:
    """Binary cross-entropy after the model's own sigmoid."""

    on_logits: Bernoulli

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor:
        return self._pushed(output, self.on_logits.weights * vector)

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        return (self._pushed(output, root) for root in self.on_logits.roots(output.logit()))

    def draw(self, output: Tensor, uniforms: Uniforms) -> Tensor:
        return self._pushed(output, self.on_logits.draw(output.logit(), uniforms))

    @staticmethod
    def _pushed(output: Tensor, vector: Tensor) -> Tensor:
        """What the sigmoid's backward pass turns into `vector`."""
        return (vector / (output * (1 - output))).nan_to_num(0, 0, 0)


def default_likelihood(output: Tensor, classes: Classified) -> Likelihood:
    if classes.logits.shape[2] == 1:
        return Bernoulli(classes.weights.view(output.shape))
    return Categorical(classes.weights, classes.class_axis)
