"""The Newton step without each example, at any damping, from one eigendecomposition.

With s = √w and diag(s)·K·diag(s)/n = U·Λ·Uᵀ, the curvature's eigenvalues are Λ. Nothing here
divides by s or w, which underflow on confident examples.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gengap_fast.common import tolerances

# How many rows of a matrix are squared at once, and how many of K's columns show its rounding.
_ROWS_AT_ONCE, _TRIED_COLUMNS = 256, 16
# A negative eigenvalue is rounding, and the damping must be this many times as large.
_ABOVE_NEGATIVE = 50


class Steps(NamedTuple):
    """All in float64."""

    eigenvalues: Tensor  # Λ, ascending
    eigenvectors: Tensor  # U
    projections: Tensor  # K·diag(s)·U / n
    squares: Tensor  # K's diagonal
    residuals: Tensor  # r
    roots: Tensor  # s

    @classmethod
    def of(cls, gram: Tensor, residuals: Tensor, curvatures: Tensor) -> Self:
        roots, count = curvatures.sqrt(), len(gram)
        values, vectors = torch.linalg.eigh((gram * roots).mul_(roots[:, None] / count))
        # In the order in which they are stored, so that a loaded copy rounds alike.
        vectors = vectors.contiguous()
        projections = gram @ (vectors * (roots[:, None] / count))
        return cls(values, vectors, projections, gram.diagonal().clone(), residuals, roots)

    def changes(self, damping: float) -> Callable[[Tensor], Tensor]:
        """Maps `[n, m]` Gram entries to the changes in those m numbers, without each example."""
        inverses = 1 / (self.eigenvalues + damping)
        factors = self._factors(damping, inverses)[:, None]

        def changes(columns: Tensor) -> Tensor:
            rotated = self.eigenvectors.T @ (self.roots[:, None] * columns)
            rotated *= inverses[:, None]
            return (columns - self.projections @ rotated).mul_(factors)

        return changes

    def own_changes(self, damping: float) -> Tensor:
        """The change in each example's own number, when it is left out."""
        inverses = 1 / (self.eigenvalues + damping)
        explained = len(inverses) * _squared_rows(self.projections, inverses)
        return (self.squares - explained).clamp_min(0) * self._factors(damping, inverses)

    def least_damping(self, gram: Tensor, dtype: torch.dtype) -> float:
        """The damping below which the rounding of gradients in `dtype` would show in the scores."""
        columns = gram[:, :: -(-len(gram) // _TRIED_COLUMNS)]
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(columns.shape, generator=generator, dtype=gram.dtype, device="cpu")
        errors = columns * noise.to(gram.device) * torch.finfo(dtype).eps
        least, damping = float(self.eigenvalues[0]), float(self.eigenvalues[-1])
        limit = max(tolerances.INVERTIBLE * damping, -_ABOVE_NEGATIVE * least)
        while (lower := damping / 3) >= limit:
            changes = self.changes(lower)
            if not changes(errors).norm() <= tolerances.SCORES * changes(columns).norm():
                break
            damping = lower
        return damping

    def _factors(self, damping: float, inverses: Tensor) -> Tensor:
        """−r / (nλ·(1 − h)). As a sum of squares, 1 − h keeps its digits where h is nearly 1."""
        unexplained = damping * _squared_rows(self.eigenvectors, inverses)
        return -self.residuals / (len(inverses) * damping * unexplained)


def _squared_rows(matrix: Tensor, weights: Tensor) -> Tensor:
    return torch.cat([rows.square() @ weights for rows in matrix.split(_ROWS_AT_ONCE)])
