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
from gengap_fast.gradients.engine.context import Job
from gengap_fast.gradients.engine.live import Stream
from gengap_fast.gradients.engine.ranks import Team
from gengap_fast.gradients.engine.tiling import squared_norms
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss

# How many rows of a dense matrix share one pass over the data.
_ROWS_TOGETHER = 256


class ExactCurvature:
    """There are two ways to it. Second derivatives give its product with a vector in two passes.
    The Gauss-Newton matrix is also the exact Fisher, Σ ggᵀ over one gradient for each output.
    """

    def __init__(self, job: Job, examples: Examples, kind: str, loss: Loss | None) -> None:
        if (dtype := job.capture.predictor.model_dtype).itemsize < 4:
            raise ValueError(
                f'The "{kind}" is too coarse in {dtype} to solve with. '
                'Use model.float(), or "ekfac".'
            )
        self.kind, self.size = kind, parameter_count(job)
        self._job, self._examples, self._loss = job, examples, loss
        self._losses = Stream(job, examples, Scalar("loss", loss))
        self._size = max(1, self._losses.batch_size // 2)  # two derivatives hold twice the graph
        for _ in self._losses.batches(lambda amount: None):
            pass  # For its checks, as the products run plain autograd on whole batches.
        if any(job.team.gather(job.capture.mixes_gradients)):
            self._size = 1
        self._derivatives = SecondDerivatives(job, self._losses, loss, kind == "ggn")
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

    def times(self, vectors: Tensor, team: Team) -> Tensor:
        """Of each float64 row. The ranks of `team` share the data."""
        products = torch.zeros_like(vectors)
        size = self._fisher.batch_size if self._fault else self._size
        for batch in team.share(self._examples.batches(size, parts=team.size)):
            if self._fault:
                for gradients in self._fisher.columns(batch):
                    rows = as_rows(gradients).double()
                    products.addmm_(vectors @ rows.T, rows)
            else:
                self._derivatives.add_products(products, vectors, batch)
        return team.sum_(products).div_(len(self._examples))

    def matrix(self) -> tuple[Tensor, bool]:
        """In float64, and whether only its upper triangle is defined."""
        job = self._job
        matrix = torch.zeros(self.size, self.size, dtype=torch.float64, device=job.device)
        if not self._has_few_outputs:
            for span, rows in self._rows(_ROWS_TOGETHER):
                matrix[span.start : span.stop] = rows
            return matrix, False
        with job.progress_bar("Gauss-Newton matrix", len(self._examples)) as advance:
            for _, _, gradients in self._fisher.batches(advance):
                columns = as_rows(gradients).double().T
                kernels.dense_gram(matrix, columns, columns, upper=True)
        return job.team.sum_(matrix).div_(len(self._examples)), True

    def trace(self, together: int) -> Tensor:
        if self._has_few_outputs:
            stream = Stream(self._job, self._examples, ModelFisher(self._loss, False, 0))
            return squared_norms(self._job.without_checkpoints(), stream).mean()
        diagonals = [rows.diagonal(span.start).sum() for span, rows in self._rows(together)]
        return torch.stack(diagonals).sum()

    def _rows(self, together: int) -> Iterator[tuple[range, Tensor]]:
        self.require_products()
        job = self._job
        with job.progress_bar("Second derivatives", self.size) as advance:
            for span in split_evenly(range(self.size), together):
                units = torch.zeros(len(span), self.size, dtype=torch.float64, device=job.device)
                units.diagonal(span.start).fill_(1)
                yield span, self.times(units, job.team)
                advance(len(span) / job.team.size)

    @functools.cached_property
    def _fault(self) -> str | None:
        """Why second derivatives cannot serve. It readies the other way, as all ranks are here."""
        fault = next(filter(None, self._job.team.gather(self._derivatives.find_fault())), None)
        if fault and self.kind == "ggn":
            _ = self._fisher
        return fault

    @functools.cached_property
    def _fisher(self) -> Stream:
        objective = ModelFisher(self._loss, False, 0)
        return Stream(self._job, self._examples, objective, functools.partial(flattened, self._job))
