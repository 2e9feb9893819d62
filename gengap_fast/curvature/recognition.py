"""Recognizes a user's loss by its Hessian, whatever it is called and however it is written."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.tensors import row_peaks
from gengap_fast.curvature.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Likelihood,
    NoLikelihoodError,
    OnProbabilities,
)
from gengap_fast.data.classes import by_position

# From the outputs of a batch to each example's loss.
Losses = Callable[[Tensor], Tensor]


def find_likelihood(losses: Losses, output: Tensor) -> Likelihood | None:
    """The likelihood with the same Hessian as `losses`, or None if a curved loss matches none."""
    found = _with_same_hessian(losses, output)
    if found is None and ((output >= 0) & (output <= 1)).all():
        found = _with_same_hessian(lambda z: losses(z.sigmoid()), output.logit(1e-2))
        return OnProbabilities(found) if isinstance(found, Bernoulli) else None
    if found is None or found.weights.any():
        return found

    # Negative log-likelihood is linear in log-probabilities. Its curvature lies in the model's last
    # step, which can be taken again without changing the function.
    if axes := [axis for axis in _class_axes(output) if (output.logsumexp(axis).abs() < 0.1).all()]:
        return _with_same_hessian(lambda z: losses(z.log_softmax(axes[0])), output)
    if _slopes(losses, output.clone().requires_grad_()).any():
        raise NoLikelihoodError(
            "The loss is linear in the model's output, so its sampled and exact Fisher matrices "
            'are zero. Use fit_curvature with fisher="empirical".'
        )
    return found


def _class_axes(output: Tensor) -> list[int]:
    return [axis for axis in reversed(range(1, output.ndim)) if output.shape[axis] > 1]


def _slopes(losses: Losses, point: Tensor) -> Tensor:
    if not (total := losses(point).sum()).requires_grad:
        return torch.zeros_like(point)
    (slopes,) = torch.autograd.grad(total, point, create_graph=True, allow_unused=True)
    return torch.zeros_like(point) if slopes is None else slopes


def hessian_product(losses: Losses, output: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplies by each example's Hessian of its loss in its outputs."""
    point = output.detach().clone().requires_grad_()
    gradient = _slopes(losses, point)

    def times(vector: Tensor) -> Tensor:
        if not gradient.requires_grad:
            return torch.zeros_like(vector)
        try:
            (product,) = torch.autograd.grad(
                gradient, point, vector, retain_graph=True, materialize_grads=True
            )
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            raise NoLikelihoodError(
                f"torch has no second derivative of this loss ({error}), so its Hessian in the "
                "outputs is not known. Pass curvature=fit_curvature(model, train, loss=loss, "
                'fisher="empirical").'
            ) from error
        return product.clone()

    return times


def _candidates(
    at_zero: Callable[[Tensor], Tensor], output: Tensor
) -> Iterator[Gaussian | Categorical]:
    """Each costs a product with the Hessian, so the likeliest for a large output comes first."""
    for axis in _class_axes(output):
        classes = output.shape[axis]
        first = torch.zeros_like(output).index_fill_(axis, output.new_zeros(1).long(), 1)
        corner = by_position(at_zero(first), axis)[..., 0]
        yield Categorical(corner * classes**2 / (classes - 1), axis)
    diagonal = at_zero(torch.ones_like(output))
    yield from (Gaussian(diagonal), Bernoulli(4 * diagonal))


def _with_same_hessian(losses: Losses, output: Tensor) -> Gaussian | Categorical | None:
    """The candidate likelihood whose Hessian matches that of `losses`, if any.

    Its weights are read at an output of zero, and checked at `output` and at a random one.
    """
    generator = torch.Generator().manual_seed(0)

    def random() -> Tensor:
        values = torch.rand(output.shape[1:], generator=generator, device="cpu")
        return values.to(output).expand_as(output)

    zero = torch.zeros_like(output)
    at_zero = hessian_product(losses, zero)
    # The extra point lies in (0, 1), where losses on probabilities are defined too.
    points = [(zero, at_zero), *((x, hessian_product(losses, x)) for x in (output, random()))]
    direction = random() - 0.5
    checks = [(point, times(direction)) for point, times in points]

    tolerance = tolerances.half_the_digits(output.dtype) / 10
    for candidate in _candidates(at_zero, output):
        scale = candidate.weights.reshape(len(output), -1).amax(1)
        errors = (row_peaks(candidate.hessian_times(x, direction) - true) for x, true in checks)
        if (candidate.weights >= 0).all() and all((e <= tolerance * scale).all() for e in errors):
            return candidate
    return None
