"""The Hessian or Gauss-Newton matrix of a mean loss: its products, its trace, or all of it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.exact.derivatives import SecondDerivatives, Times
from gengap_fast.curvature.exact.flat import as_rows, flattened, parameter_count
from gengap_fast.curvature.exact.outer_sums import add_outer_sums
from gengap_fast.curvature.exact.twice import twice_differentiable
from gengap_fast.curvature.fisher import ModelFisher
from gengap_fast.data.batches import split_evenly
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import compacted
from gengap_fast.gradients.capture.capture import mixes_gradients
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients, Prepare, live_gradients
from gengap_fast.gradients.engine.resume import ResumeStore
from gengap_fast.gradients.engine.tiling import squared_norms
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.protection import memory_of

# How many rows of a dense matrix share one pass over the data.
_ROWS_TOGETHER = 256


class ExactCurvature:
    """The Hessian or Gauss-Newton matrix of one data set, computed in one of two ways.

    Second derivatives give its product with a vector in two passes. The Gauss-Newton matrix is also
    the exact Fisher, Σ ggᵀ over one gradient for each output.
    """

    def __init__(
        self, losses: LiveGradients, kind: str, loss: Loss | None, batch_size: int
    ) -> None:
        self._context, self._examples, self._losses = losses.context, losses.examples, losses
        self.kind, self.size = kind, parameter_count(losses.context)
        self._loss, self._size = loss, batch_size
        self._derivatives = SecondDerivatives(losses.context, losses, loss, kind == "ggn")
        self._has_few_outputs = kind == "ggn" and losses.plan.outputs <= self.size

    @classmethod
    def checked(
        cls, context: CallContext, examples: Examples, kind: str, loss: Loss | None
    ) -> Self:
        if (dtype := context.runner.model_dtype).itemsize < 4:
            raise Refusal(
                f'The "{kind}" is too coarse in {dtype} to solve with. '
                'Use model.float(), or "ekfac".'
            )
        losses = live_gradients(context, examples, Scalar("loss", loss))
        return cls(losses, kind, loss, checked_batch_size(losses))

    @property
    def passes(self) -> int:
        """How many passes over the data the matrix or its trace takes."""
        return self._losses.plan.outputs if self._has_few_outputs else self.size

    def require_products(self) -> None:
        if self._fault and self.kind == "hessian":
            raise Refusal(
                f"The Hessian needs second derivatives, and {self._fault}. "
                'Use "ggn", which does not.'
            )

    def product(self, context: CallContext) -> Callable[[Tensor], Tensor]:
        """A function that multiplies float64 rows. It keeps the batches' graphs, as many as fit."""
        room = context.budget // 4 // self._graph_bytes
        graphs: dict[int, Times] = {}

        def times(vectors: Tensor) -> Tensor:
            products, count = torch.zeros_like(vectors), 0
            if self._fault:
                for _, found in live_gradients(
                    context, self._examples, *self._fisher(context)
                ).each():
                    for rows in (as_rows(gradients).double() for gradients in found):
                        products.addmm_(vectors @ rows.T, rows)
                return context.mean_(products, self._examples)
            for number, batch in enumerate(context.share(self._examples, self._size)):
                graph = graphs.get(number) or self._derivatives.graph(batch)
                self._derivatives.add_products(products, vectors, batch, graph)
                if (count := count + len(batch)) <= room:
                    graphs[number] = graph
                del graph
            return context.mean_(products, self._examples)

        return times

    def matrix(self) -> tuple[Tensor, bool]:
        """The float64 matrix, and whether only its upper triangle is filled in."""
        context = self._context
        matrix = torch.zeros(self.size, self.size, dtype=torch.float64, device=context.device)
        if not self._has_few_outputs:
            for span, rows in self._rows(_ROWS_TOGETHER):
                matrix[span.start : span.stop] = rows
            return matrix, False
        # Batches are sized as if all were formed, as those of a model with no such layer are.
        flat = live_gradients(context, self._examples, *self._fisher(context))
        for _, components in replace(flat, prepare=compacted).each("Gauss-Newton matrix"):
            add_outer_sums(matrix, components, context.parameters, context.scratch_bytes)
        return context.mean_(matrix, self._examples), True

    def trace(self, together: int) -> Tensor:
        if self._has_few_outputs:
            context, fisher = (
                replace(self._context, store=ResumeStore()),
                ModelFisher(self._loss, False, 0),
            )
            return squared_norms(live_gradients(context, self._examples, fisher)).mean()
        diagonals = [rows.diagonal(span.start).sum() for span, rows in self._rows(together)]
        return torch.stack(diagonals).sum()

    def _rows(self, together: int) -> Iterator[tuple[range, Tensor]]:
        self.require_products()
        context, times = self._context, self.product(self._context)
        with context.progress_bar("Second derivatives", self.size) as advance:
            for span in split_evenly(range(self.size), together):
                units = torch.zeros(
                    len(span), self.size, dtype=torch.float64, device=context.device
                )
                units.diagonal(span.start).fill_(1)
                yield span, times(units)
                advance(len(span) / context.ranks.size)

    def _fisher(self, context: CallContext) -> tuple[ModelFisher, Prepare]:
        return ModelFisher(self._loss, False, 0), functools.partial(flattened, context)

    @functools.cached_property
    def _graph_bytes(self) -> int:
        """For one example. Two derivatives hold twice the graph."""
        return 2 * graph_bytes(self._losses) + self._losses.plan.data_bytes

    @functools.cached_property
    def _fault(self) -> str | None:
        """Why second derivatives are unusable on some rank, or None."""
        return next(filter(None, self._context.ranks.gather(self._derivatives.find_fault())), None)


def checked_batch_size(losses: LiveGradients) -> int:
    """The batch size for second derivatives.

    They use plain autograd, so a pass with all the gradient checks runs first.
    """
    if mixes_gradients(losses.all_fallback()):
        return 1
    # Two derivatives hold twice the graph, and their passes take as much again.
    fitting = losses.context.budget // 4 // (4 * graph_bytes(losses))
    return max(1, min(losses.batch_size // 2, fitting))


def graph_bytes(losses: LiveGradients) -> int:
    """The bytes that autograd saves for the largest example, under `twice_differentiable`.

    Attention keeps its T × T matrices there.
    """
    weights = set(map(memory_of, losses.context.runner.model.parameters()))
    sizes = [1]

    def note(saved: Tensor) -> Tensor:
        if saved.layout == torch.strided and memory_of(saved) not in weights:
            sizes.append(saved.nbytes)
        return saved.detach()

    example = next(losses.examples.shapes()).first(1)
    with twice_differentiable(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        losses.predict(example)
    return sum(sizes)
