"""The operator norm of a layer, on inputs of the size that it really gets."""

import math
from typing import Any

import numpy as np
import torch

from gengap_fast.networks.layers import ChainLayer

_LARGEST_DENSE = 256


def operator_norm(layer: ChainLayer) -> float:
    """A layer's largest singular value.

    A convolution's is not that of its reshaped kernel, nor of its FFT at the input's size.
    """
    weight = layer.weight
    if weight.ndim == 2:
        return float(torch.linalg.matrix_norm(weight, 2))
    if not weight.any():
        return 0.0
    shape = layer.input_shape[1 - weight.ndim :]
    size = math.prod(shape)
    if size <= _LARGEST_DENSE:
        units = torch.eye(size, dtype=weight.dtype, device=weight.device).view(size, *shape)
        return float(torch.linalg.matrix_norm(layer.function(units, weight, None).flatten(1), 2))

    def squared(vector: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        inputs = torch.tensor(vector, device=weight.device).view(1, *shape).requires_grad_()
        outputs = layer.function(inputs, weight, None)
        return torch.autograd.grad(outputs, inputs, outputs.detach())[0].flatten().cpu().numpy()

    from scipy.sparse.linalg import LinearOperator, eigsh

    start = np.random.default_rng(0).standard_normal(size)
    operator = LinearOperator((size, size), squared, dtype=np.float64)
    (value,) = eigsh(operator, 1, which="LA", v0=start, ncv=40, tol=1e-7, return_eigenvectors=False)
    return math.sqrt(value)
