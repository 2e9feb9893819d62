"""The losses whose Hessian in the outputs has a square root in closed form."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.classes import Classified, by_position

# From an `[n, positions]` mask and a width, `[n, positions, width]` random signs as int8. They are
# independent where the mask is true.
Signs = Callable[[Tensor, int], Tensor]

# How many logits are worked on at once, to stay in the cache.
_BLOCK = 1 << 19


class NoLikelihoodError(Refusal):
    """The loss gives the model no Fisher matrix to draw from. The empirical one still serves."""


class Likelihood(Protocol):
    """All tensors have the shape of the model's output, unless stated."""

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor: ...

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        """Vectors v with Σ vvᵀ = H for each example."""

    def draw(self, output: Tensor, signs: Signs) -> Tensor:
        """A square root of H times random signs: a vector v with E vvᵀ = H.

        The gradient at a drawn label has that expectation too. But on a confident model nearly all
        of it comes from labels that are never drawn.
        """


@dataclass
class Categorical:
    """Cross-entropy: at each position, H = weight · (diag p − ppᵀ)."""

    weights: Tensor  # [n, positions]
    axis: int

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor:
        logits, vector = (by_position(x, self.axis).flatten(0, 1) for x in (output, vector))
        products, weights = logits.new_empty(logits.shape), self.weights.reshape(-1, 1)
        for rows in _blocks(logits):
            p, r = logits[rows].softmax(1, torch.float64), vector[rows].double()
            products[rows] = (r - (p * r).sum(1, keepdim=True)).mul_(p.mul_(weights[rows]))
        return self._like(output, products)

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        p = self._probabilities(output)
        positions = self.weights.any(0).nonzero()[:, 0].tolist() or [0]
        for position, label in itertools.product(positions, range(p.shape[2])):
            here = p[:, position]
            labels = torch.full((len(p), 1), label, device=p.device)
            scale = (self.weights[:, position] * here[:, label]).sqrt()
            root = torch.zeros_like(p)
            root[:, position] = scale[:, None] * _balanced(here, labels)
            yield self._like(output, root)

    def draw(self, output: Tensor, signs: Signs) -> Tensor:
        """The vector √p ⊙ ε − p·(√p·ε), for random signs ε."""
        logits = by_position(output, self.axis).flatten(0, 1)
        vectors = torch.empty_like(logits, memory_format=torch.contiguous_format)
        drawn = signs(self.weights != 0, logits.shape[1]).flatten(0, 1)
        scales = self.weights.sqrt().reshape(-1, 1)
        for rows in _blocks(logits):
            largest, top = logits[rows].max(1, keepdim=True)
            roots = (logits[rows] - largest).div_(2).exp_()
            roots /= roots.square().sum(1, keepdim=True).sqrt()
            signed = roots * drawn[rows]
            signed.addcmul_(roots.square_(), signed.sum(1, keepdim=True), value=-1)
            torch.mul(_balanced(signed, top), scales[rows], out=vectors[rows])
        return self._like(output, vectors)

    def _probabilities(self, output: Tensor) -> Tensor:
        return by_position(output, self.axis).softmax(2, torch.float64)

    def _like(self, output: Tensor, values: Tensor) -> Tensor:
        moved = values.view(output.movedim(self.axis, -1).shape).movedim(-1, self.axis)
        return moved.to(output.dtype)


def _blocks(logits: Tensor) -> Iterator[slice]:
    """Runs of rows that stay in the cache."""
    step = max(1, _BLOCK // logits.shape[1])
    return (slice(first, first + step) for first in range(0, len(logits), step))


def _balanced(values: Tensor, places: Tensor) -> Tensor:
    """Sets the entries at `places` to minus the sum of the others, to avoid computing p − 1."""
    others = values.scatter(-1, places, 0)
    return others.scatter_(-1, places, -others.sum(-1, keepdim=True))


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

    def draw(self, output: Tensor, signs: Signs) -> Tensor:
        drawn = signs(self.weights.reshape(len(output), -1) != 0, 1)
        return self.diagonal(output).sqrt() * drawn.view(output.shape)


class Bernoulli(Gaussian):
    """Binary cross-entropy on logits: H is the diagonal weights · p(1 − p)."""

    def diagonal(self, output: Tensor) -> Tensor:
        return self.weights * output.sigmoid() * (-output).sigmoid()


@dataclass
class OnProbabilities:
    """Binary cross-entropy after the model's own sigmoid."""

    on_logits: Bernoulli

    def hessian_times(self, output: Tensor, vector: Tensor) -> Tensor:
        return self._pushed(output, self.on_logits.weights * vector)

    def roots(self, output: Tensor) -> Iterator[Tensor]:
        return (self._pushed(output, root) for root in self.on_logits.roots(output.logit()))

    def draw(self, output: Tensor, signs: Signs) -> Tensor:
        return self._pushed(output, self.on_logits.draw(output.logit(), signs))

    @staticmethod
    def _pushed(output: Tensor, vector: Tensor) -> Tensor:
        """The gradient that the sigmoid's backward pass turns into `vector`."""
        return (vector / (output * (1 - output))).nan_to_num(0, 0, 0)


def default_likelihood(output: Tensor, classes: Classified) -> Likelihood:
    if classes.logits.shape[2] == 1:
        return Bernoulli(classes.weights.view(output.shape))
    return Categorical(classes.weights, classes.class_axis)
