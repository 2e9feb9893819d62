"""The Newton step without each example, at any damping, from one eigendecomposition."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gengap_fast.gradients.algebra.matrices import product
from gengap_fast.storage.records import Tensors

# How many elements of a matrix are transformed at once.
_BLOCK = 1 << 21


class ExactSteps(NamedTuple):
    """With s = √w and diag(s)·K·diag(s)/n = U·Λ·Uᵀ, all in float64.

    Nothing here divides by s or w, which underflow on confident examples.
    """

    eigenvalues: Tensor  # Λ, ascending: those of the curvature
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
        projections = product(gram[None], (vectors * (roots[:, None] / count))[None])[0]
        return cls(values, vectors, projections, gram.diagonal().clone(), residuals, roots)

    def changes(self, damping: float, rows: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """Maps `[n, m]` Gram entries to the changes in those m numbers, without each of `rows`."""
        inverses = 1 / (self.eigenvalues + damping)
        chosen = slice(None) if rows is None else rows
        factors, back = self._factors(damping, inverses)[chosen, None], self.projections[chosen]

        def changes(columns: Tensor) -> Tensor:
            rotated = self.eigenvectors.T @ (self.roots[:, None] * columns)
            return columns[chosen].addmm(back, rotated * inverses[:, None], alpha=-1).mul_(factors)

        return changes

    def own_changes(self, damping: float) -> Tensor:
        """The change in each example's own number, when it is left out."""
        inverses = 1 / (self.eigenvalues + damping)
        explained = len(inverses) * _squared_rows(self.projections, inverses)
        return (self.squares - explained).clamp_min(0) * self._factors(damping, inverses)

    def forces(self, learned: Tensor) -> tuple[Tensor, Tensor]:
        """Along each eigenvector: the loss's pull, and what a unit of damping pulls back."""
        return self.residuals @ self.projections, (self.roots * learned) @ self.eigenvectors

    def _factors(self, damping: float, inverses: Tensor) -> Tensor:
        """−r / (nλ·(1 − h)). As a sum of squares, 1 − h keeps its digits where h is nearly 1."""
        unexplained = damping * _squared_rows(self.eigenvectors, inverses)
        return -self.residuals / (len(inverses) * damping * unexplained)


class LandmarkSteps(NamedTuple):
    """As `ExactSteps`, but within the span of the gradients of k examples, the landmarks.

    Every example adds its curvature there. What a gradient has outside the span moves only that
    example's own number: with no curvature known there, products with others would be too large.
    To make up for those, its other changes are scaled to the spread that all of it would give.
    """

    eigenvalues: Tensor  # Λ, ascending
    features: Tensor  # [n, k]: each gradient along the curvature's eigenvectors
    basis: Tensor  # [k, k]: from a gradient's products with the landmarks to its features
    landmarks: Tensor  # their rows
    squares: Tensor
    residuals: Tensor
    roots: Tensor

    @classmethod
    def of(
        cls,
        columns: Tensor,
        landmarks: Tensor,
        squares: Tensor,
        residuals: Tensor,
        curvatures: Tensor,
        dtype: torch.dtype,
    ) -> Self:
        """`columns` are the landmarks' columns of K, and are overwritten."""
        roots, (count, rank) = curvatures.sqrt(), columns.shape
        # At unit length, as rounding is relative to each gradient's own.
        scales = squares[landmarks].rsqrt().nan_to_num(posinf=0)
        values, basis = torch.linalg.eigh(columns[landmarks].mul_(scales).mul_(scales[:, None]))
        rounding = max(torch.finfo(dtype).eps * float(values[-1]), -4 * float(values[0]))
        basis *= scales[:, None] * torch.where(values > rounding, values.rsqrt(), 0)
        curvature, size = columns.new_zeros(rank, rank), max(1, _BLOCK // rank)
        for block, own in zip(columns.split(size), roots.split(size), strict=True):
            weighted = block.copy_(block @ basis) * own[:, None]
            curvature.addmm_(weighted.T, weighted, alpha=1 / count)
        values, vectors = torch.linalg.eigh(curvature)
        for block in columns.split(size):
            block.copy_(block @ vectors)
        return cls(values, columns, basis @ vectors, landmarks, squares, residuals, roots)

    def changes(self, damping: float, rows: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """As that of `ExactSteps`, from `[k, m]` Gram entries."""
        inverses, chosen = 1 / (self.eigenvalues + damping), slice(None) if rows is None else rows
        unexplained, inside, outside = self._own(damping)
        # A change's variance over the questions goes with its example's own change.
        scales = (1 + (outside / inside).nan_to_num(0, 0)).sqrt()
        factors = -scales * self.residuals / (len(self.roots) * unexplained)
        factors, back = factors[chosen, None], self.features[chosen]
        return lambda columns: (back @ (self.basis.T @ columns * inverses[:, None])).mul_(factors)

    def own_changes(self, damping: float) -> Tensor:
        _, inside, outside = self._own(damping)
        return -self.residuals * (inside + outside)

    def forces(self, learned: Tensor) -> tuple[Tensor, Tensor]:
        values, count = self.eigenvalues.clamp_min(0), len(learned)
        is_curved = values > torch.finfo(values.dtype).eps * len(values) * values[-1]
        back = (self.roots.square() * learned) @ self.features / (count * values).sqrt()
        return self.residuals @ self.features * (values / count).sqrt(), back.where(is_curved, 0)

    def _own(self, damping: float) -> tuple[Tensor, Tensor, Tensor]:
        """1 − h, and each example's own change over −r: from within the span, and from outside."""
        count, lengths = len(self.roots), torch.linalg.vector_norm(self.features, dim=1)
        solved = _squared_rows(self.features, 1 / (self.eigenvalues + damping)) / count
        unexplained = (1 - self.roots.square() * solved).clamp_min(torch.finfo(solved.dtype).eps)
        outside = (self.squares - lengths.square()).clamp_min(0) / (count * damping)
        return unexplained, solved / unexplained, outside


Steps = ExactSteps | LandmarkSteps


def stored_steps(tensors: Tensors) -> Steps:
    return LandmarkSteps(**tensors) if "features" in tensors else ExactSteps(**tensors)


def _squared_rows(matrix: Tensor, weights: Tensor) -> Tensor:
    blocks = matrix.split(max(1, _BLOCK // 8 // len(weights)))
    return torch.cat([rows.square() @ weights for rows in blocks])
