"""A plain matrix product on the library's own kernel."""

from torch import Tensor

from gengap_fast import kernels
from gengap_fast.kernels import Factor


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for `[groups, rows, depth]` and `[groups, depth, columns]`.

    Long sums go on in float64. And torch's product runs at under half this speed on some CPUs.
    """
    out = left.new_empty(*left.shape[:2], right.shape[2])
    kernels.example_gradients(out, Factor(left.mT), Factor(right))
    return out
