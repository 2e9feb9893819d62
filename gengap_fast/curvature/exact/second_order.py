"""The Hessian or Gauss-Newton matrix of a mean loss: its products, its trace, or all of it."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.curvature.exact.derivatives import SecondDerivatives
from gengap_fast.curvature.exact.flat import as_rows, flattened, parameter_count
from gengap_fast.curvature.fisher import ModelFisher
from gengap_fast.data.batches import Examples, split_evenly
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.gradients.engine.tiling import squared_norms
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss

# How many rows of a dense matrix share one pass over the data.
_ROWS_TOGETHER = 256


class ExactCurvature:
    """There are two ways to it. Second derivatives give its product with a vector in two passes.
    The Gauss-Newton matrix is also the exact Fisher, Σ ggᵀ over one gradient for each output.
    """

    def __init__(
        self, context: CallContext, examples: Examples, kind: str, loss: Loss | None
    ) -> None:
        if (dtype := context.capture.runner.model_dtype).itemsize < 4:
            raise ValueError(
                f'The "{kind}" is too coarse in {dtype} to solve with. '
                'Use model.float(), or "ekfac".'
            )
        self.kind, self.size = kind, parameter_count(context)
        self._context, self._examples, self._loss = context, examples, loss
        self._losses = LiveGradients(context, examples, Scalar("loss", loss))
        self._size = max(1, self._losses.batch_size // 2)  # two derivatives hold twice the graph
        for _ in self._losses.batches(lambda amount: None):
            pass  # For its checks, as the products run plain autograd on whole batches.
        if any(context.ranks.gather(context.capture.mixes_gradients)):
            self._size = 1
        self._derivatives = SecondDerivatives(context, self._losses, loss, kind == "ggn")
        self._has_few_outputs = kind == "ggn" and self._losses.outputs <= self.size

    @property
    def passes(self) -> int:
        """Over the data, for the matrix or its trace."""
        return self._losses.outputs if self._has_few_outputs else self.size

    def require_products(self) -> None:
        if self._fault and self.kind == "hessian":
            raise ValueError(
                f"The Hessian needs second derivatives, and {self._fault}. "
                'Use "ggn", which does not.'
            )

    def times(self, vectors: Tensor, ranks: Ranks) -> Tensor:
        """Of each float64 row. The `ranks` share the data."""
        products = torch.zeros_like(vectors)
        size = self._fisher.batch_size if self._fault else self._size
        for batch in ranks.share(self._examples.batches(size, parts=ranks.size)):
            if self._fault:
                for gradients in self._fisher.components(batch):
                    rows = as_rows(gradients).double()
                    products.addmm_(vectors @ rows.T, rows)
            else:
                self._derivatives.add_products(products, vectors, batch)
        return ranks.sum_(products).div_(len(self._examples))

    def matrix(self) -> tuple[Tensor, bool]:
        """In float64, and whether only its upper triangle is defined."""
        context = self._context
        matrix = torch.zeros(self.size, self.size, dtype=torch.float64, device=context.device)
        if not self._has_few_outputs:
            for span, rows in self._rows(_ROWS_TOGETHER):
                matrix[span.start : span.stop] = rows
            return matrix, False
        with context.progress_bar("Gauss-Newton matrix", len(self._examples)) as advance:
            for _, _, gradients in self._fisher.batches(advance):
                columns = as_rows(gradients).double().T
                kernels.dense_gram(matrix, columns, columns, upper=True)
        return context.ranks.sum_(matrix).div_(len(self._examples)), True

    def trace(self, together: int) -> Tensor:
        if self._has_few_outputs:
            live = LiveGradients(self._context, self._examples, ModelFisher(self._loss, False, 0))
            return squared_norms(self._context.without_store(), live).mean()
        diagonals = [rows.diagonal(span.start).sum() for span, rows in self._rows(together)]
        return torch.stack(diagonals).sum()

    def _rows(self, together: int) -> Iterator[tuple[range, Tensor]]:
        self.require_products()
        context = self._context
        with context.progress_bar("Second derivatives", self.size) as advance:
            for span in split_evenly(range(self.size), together):
                units = torch.zeros(
                    len(span), self.size, dtype=torch.float64, device=context.device
                )
                units.diagonal(span.start).fill_(1)
                yield span, self.times(units, context.ranks)
                advance(len(span) / context.ranks.size)

    @functools.cached_property
    def _fault(self) -> str | None:
        """Why second derivatives cannot serve. It readies the other way, as all ranks are here."""
        fault = next(filter(None, self._context.ranks.gather(self._derivatives.find_fault())), None)
        if fault and self.kind == "ggn":
            _ = self._fisher
        return fault

    @functools.cached_property
    def _fisher(self) -> LiveGradients:
        objective = ModelFisher(self._loss, False, 0)
        return LiveGradients(
            self._context, self._examples, objective, functools.partial(flattened, self._context)
        )
