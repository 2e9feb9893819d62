"""How strided tensors are handed to the kernels, and how a kernel declines them."""

import math
from typing import NamedTuple

from torch import Tensor


class LaunchError(RuntimeError):
    """A kernel could not be compiled or started, and so has written nothing."""


class Factor(NamedTuple):
    """One matrix of positions × features for each example, as a view with any strides.

    The axes of `values` are those of the examples, then `position_axes` of positions, then
    `feature_axes` of features. The view may overlap itself, as a convolution's patches do.
    """

    values: Tensor
    position_axes: int = 1
    feature_axes: int = 1

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """Where each of the three groups of axes starts, and where the last one ends."""
        end = self.values.ndim
        return 0, end - self.feature_axes - self.position_axes, end - self.feature_axes, end

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of examples, positions and features."""
        _, positions, features, _ = self.bounds
        sizes = self.values.shape
        return (
            math.prod(sizes[:positions]),
            math.prod(sizes[positions:features]),
            math.prod(sizes[features:]),
        )

    def matrices(self) -> Tensor:
        """`[examples, positions, features]`: a copy, unless the strides allow a view."""
        return self.values.reshape(self.shape)

    def by_group(self) -> Tensor:
        """`[groups, n × positions, features]`, where the examples' axes are `[n, groups]`."""
        matrices = self.matrices().view(*self.values.shape[:2], *self.shape[1:])
        return matrices.transpose(0, 1).flatten(1, 2)
