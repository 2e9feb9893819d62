"""The eigenvectors of one side of a layer, which may span only a part of that side."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gengap_fast.gradients.algebra.matrices import product


@dataclass(frozen=True)
class Basis:
    """One side's eigenvectors.

    The methods act on the last axis of `[n, groups, rows, features]`.
    """

    size: int
    vectors: Tensor | None  # [groups, size, rank], or None for the identity

    @property
    def rank(self) -> int:
        return self.size if self.vectors is None else self.vectors.shape[2]

    @property
    def is_partial(self) -> bool:
        return self.rank < self.size

    @property
    def cost(self) -> int:
        """The multiply-adds that take one row into the basis, or back."""
        return 0 if self.vectors is None else self.size * self.rank

    def inside(self, values: Tensor) -> Tensor:
        """The coordinates of `values` in the basis."""
        return values if self.vectors is None else _times(values, self.vectors)

    def back(self, coordinates: Tensor) -> Tensor:
        return coordinates if self.vectors is None else _times(coordinates, self.vectors.mT)

    def outside(self, values: Tensor, inside: Tensor | None = None) -> Tensor:
        """The part of `values` outside the basis's span. Pass `inside` if it is known."""
        return values - self.back(self.inside(values) if inside is None else inside)

    def split(self, values: Tensor) -> Tensor:
        """The coordinates, followed by the part outside the span. This preserves norms."""
        inside = self.inside(values)
        return torch.cat([inside, self.outside(values, inside)], -1) if self.is_partial else inside

    def pooled(self, squares: Tensor) -> Tensor:
        """Replaces the squares of `split`'s outside part by their mean over those directions."""
        if not self.is_partial:
            return squares
        rest = squares[..., self.rank :].sum(-1, keepdim=True) / (self.size - self.rank)
        return torch.cat([squares[..., : self.rank], rest], -1)

    def scaled(self, values: Tensor, scales: Tensor | float) -> Tensor:
        """Scales `values` along each eigenvector.

        `scales` is a number, or `[groups, rank]` with one more column for what is outside the span.
        """
        if not isinstance(scales, Tensor):
            return values * scales
        inside, scales = self.inside(values), scales[:, None]
        scaled = self.back(inside * scales[..., : self.rank])
        if self.is_partial:
            scaled += self.outside(values, inside) * scales[..., -1:]
        return scaled


def _times(values: Tensor, matrices: Tensor) -> Tensor:
    """`values` times each group's matrix, as one large product for each group."""
    count, groups, rows, _ = values.shape
    found = product(values.transpose(0, 1).flatten(1, 2), matrices)
    return found.view(groups, count, rows, -1).transpose(0, 1)
