"""Eigenvalues, ascending, and eigenvectors of a second moment that is not held as a matrix."""

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.matrices import product

# As shares of the largest eigenvalue. Below the first lies only the rounding of float32 rows, and
# below the second a vector from the Gram matrix is no longer orthogonal to float32's precision.
_NULL, _DOUBTFUL = 1e-14, 1e-7


def of_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The eigenpairs of rowsᵀ·rows in the float64 rows' span, orthonormal to `dtype`'s rounding."""
    if dtype == rows.dtype or not rows.any():
        return _of_columns(rows.T)
    # Several times faster than QR, but it loses as many digits as the eigenvalues span.
    gram = rows.new_zeros(len(rows), len(rows))
    kernels.dense_gram(gram, rows, rows, upper=True)
    values, vectors = torch.linalg.eigh(gram, UPLO="U")
    limits = values[-1] * values.new_tensor([_NULL, _DOUBTFUL])
    null, doubtful = torch.searchsorted(values, limits).tolist()
    basis = product(vectors[None, :, null:].mul_(values[null:].rsqrt()).mT, rows[None])[0].T
    if doubtful > null:
        small, large = basis.tensor_split([doubtful - null], 1)
        small -= large @ (large.T @ small)
        small.copy_(torch.linalg.qr(small.flip(1)).Q.flip(1))
    return values[null:], basis


def of_sketch(products: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Nyström's approximation, from the moment's `[groups, size, few]` products with directions.

    It is exact for a moment whose rank is at most the number of directions.
    """
    values, vectors = torch.linalg.eigh(directions.to(products).T @ products)
    is_clear = values > 100 * torch.finfo(directions.dtype).eps * values[:, -1:]
    return _of_columns(products @ (vectors * values.rsqrt().where(is_clear, 0)[:, None]))


def _of_columns(columns: Tensor) -> tuple[Tensor, Tensor]:
    span, triangle = torch.linalg.qr(columns)
    values, vectors = torch.linalg.eigh(triangle @ triangle.mT)
    return values.clamp_min(0), span @ vectors
