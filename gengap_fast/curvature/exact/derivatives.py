"""Products with one batch's Hessian or Gauss-Newton matrix, by differentiating a backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.exact.twice import twice_differentiable
from gengap_fast.curvature.fisher import output_hessian
from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.graph import nodes_under, operation, prepare_backward

Parts = Sequence[Tensor | None]  # one for each parameter, and None for zero
Times = Callable[[Parts], Parts]  # multiplies by one batch's curvature, whose graph it holds

_TRUSTED_FUNCTIONS = frozenset({"_WideCrossEntropy", "_Convolution", ""})
_CHECKED_EXAMPLES = 4


class SecondDerivatives:
    def __init__(
        self, context: CallContext, losses: LiveGradients, loss: Loss | None, gauss_newton: bool
    ) -> None:
        self._context, self._losses, self._loss = context, losses, loss
        self._parameters = list(context.parameters.values())
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._gauss_newton = gauss_newton

    def graph(self, batch: Batch) -> Times:
        with twice_differentiable(for_hessian=not self._gauss_newton):
            return self._ggn(batch) if self._gauss_newton else self._hessian(batch)

    def add_products(self, products: Tensor, vectors: Tensor, batch: Batch, graph: Times) -> None:
        """Adds the curvature times each row of `vectors`, summed over the batch, to `products`."""
        with twice_differentiable():
            for product, vector in zip(products, vectors, strict=True):
                product += self._joined(graph(self._split(vector)))
        if not products.sum().isfinite():
            # Halving finds the example, and raises there.
            for half in (slice(len(batch) // 2), slice(len(batch) // 2, None)) * (len(batch) > 1):
                part = batch.take(half)
                self.add_products(torch.zeros_like(products), vectors, part, self.graph(part))
            raise Refusal(
                f"The second derivatives of the loss are not finite for {batch.name(0)}. "
                "Check that example, or use model.double()."
            )

    def find_fault(self) -> str | None:
        """Why the model's second derivatives are unusable, or None.

        They need a check because torch can silently leave terms out.
        """
        batch = self._losses.examples.first(min(self._losses.batch_size, _CHECKED_EXAMPLES))
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(self._context.device, torch.float64)

        try:
            with twice_differentiable(for_hessian=not self._gauss_newton):
                return (self._ggn_fault if self._gauss_newton else self._hessian_fault)(
                    batch, random
                )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"torch has none for this model ({str(error).partition(chr(10))[0].rstrip('.')})"

    def _ggn_fault(self, batch: Batch, random: Callable[..., Tensor]) -> str | None:
        """Checks that u · Jv equals Jᵀu · v, which takes only a first derivative."""
        output, _ = output_hessian(self._loss, self._losses.predict(batch), batch)
        prepare_backward(output)
        u, v = random(*output.shape).to(output).requires_grad_(), random(sum(self._sizes))
        pulled = derivatives([output], self._parameters, [u], create_graph=True)
        (pushed,) = derivatives(pulled, [u], self._split(v))
        first = self._joined(pulled).detach()
        second = 0 if pushed is None else (u.detach().double() * pushed).sum()
        if (
            is_cut(pulled)
            or abs(first.dot(v) - second) > tolerances.TRANSPOSED_PRODUCT * first.norm()
        ):
            return "those of this model's backward pass are incomplete"
        return None

    def _hessian_fault(self, batch: Batch, random: Callable[..., Tensor]) -> str | None:
        """Checks the Hessian's symmetry, and any custom backward against finite differences."""
        total = self._total(batch)
        slopes = derivatives([total], self._parameters, [None], create_graph=True)
        custom = {operation(node) for node in nodes_under([total]) if _is_custom(node)}
        source = " and ".join(sorted(custom)) or "this model"
        fault = f"the backward pass of {source} cannot be differentiated again"
        v, w = random(2, sum(self._sizes))
        hv, hw = (
            self._joined(derivatives(slopes, self._parameters, self._split(x))) for x in (v, w)
        )
        if is_cut(slopes) or abs(w.dot(hv) - v.dot(hw)) > tolerances.SYMMETRY * (
            hv.norm() + hw.norm()
        ):
            return fault
        if not custom:
            return None
        # Try several steps: a long one crosses kinks, and a short one is lost in rounding.
        is_double = total.dtype == torch.float64
        exponents = range(2, 8 if is_double else 6)
        tolerance = tolerances.FINITE_DIFFERENCES[torch.float64 if is_double else torch.float32]
        scale = float(self._joined(self._parameters).detach().square().mean().sqrt()) or 1.0
        for step in (scale * 10.0**-exponent for exponent in exponents):
            ahead, behind = (self._slopes_at(batch, sign * step * v) for sign in (1, -1))
            if ((ahead - behind) / (2 * step) - hv).norm() <= tolerance * hv.norm():
                return None
        return fault

    def _slopes_at(self, batch: Batch, offset: Tensor) -> Tensor:
        with _moved(self._parameters, self._split(offset)):
            return self._joined(derivatives([self._total(batch)], self._parameters, [None]))

    def _total(self, batch: Batch) -> Tensor:
        losses = self._losses.scalars(self._losses.predict(batch), batch)
        require_finite([("loss", losses.detach())], "{}", batch)
        prepare_backward(losses)
        return losses.sum()

    def _hessian(self, batch: Batch) -> Times:
        slopes = derivatives([self._total(batch)], self._parameters, [None], create_graph=True)
        return lambda vector: derivatives(slopes, self._parameters, vector)

    def _ggn(self, batch: Batch) -> Times:
        output, hessian_times = output_hessian(self._loss, self._losses.predict(batch), batch)
        prepare_backward(output)
        # Jᵀu is linear in u, so its own backward pass multiplies by J.
        u = torch.zeros_like(output, requires_grad=True)
        pulled = derivatives([output], self._parameters, [u], create_graph=True)

        def times(vector: Parts) -> Parts:
            (pushed,) = derivatives(pulled, [u], vector)
            if pushed is None:
                return [None] * len(vector)
            return derivatives([output], self._parameters, [hessian_times(pushed)])

        return times

    def _split(self, vector: Tensor) -> list[Tensor]:
        pairs = zip(vector.split(self._sizes), self._parameters, strict=True)
        return [part.view(p.shape).to(p.device, p.dtype) for part, p in pairs]

    def _joined(self, parts: Parts) -> Tensor:
        device = self._context.device
        return torch.cat(
            [
                torch.zeros(size, dtype=torch.float64, device=device)
                if part is None
                else part.flatten().to(device, torch.float64)
                for part, size in zip(parts, self._sizes, strict=True)
            ]
        )


def derivatives(
    outputs: Parts, inputs: Sequence[Tensor], weights: Parts, create_graph: bool = False
) -> Parts:
    """The gradients of Σ outputs · weights in `inputs`. A constant output adds nothing."""
    live = [
        (y, w) for y, w in zip(outputs, weights, strict=True) if y is not None and y.requires_grad
    ]
    if not live:
        return [None] * len(inputs)
    ends, seeds = zip(*live, strict=True)
    parts = torch.autograd.grad(
        ends, inputs, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    return [None if part is None else part.to_dense() for part in parts]


def is_cut(parts: Parts) -> bool:
    """Whether `once_differentiable` has cut the graph: `autograd.grad` never raises its error."""
    roots = [part for part in parts if part is not None]
    return any(node.name().endswith("::Error") for node in nodes_under(roots))


def _is_custom(node: Any) -> bool:
    # A module's backward hooks have a node whose name starts with "Backward".
    return isinstance(node, BackwardCFunction) and operation(node) not in _TRUSTED_FUNCTIONS


@contextlib.contextmanager
def _moved(parameters: Sequence[Tensor], offsets: Sequence[Tensor]) -> Iterator[None]:
    values = [parameter.data for parameter in parameters]
    try:
        for parameter, offset in zip(parameters, offsets, strict=True):
            parameter.data = parameter.data + offset
        yield
    finally:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
