"""Norms and normalized distances of layers, accurate at any scale and however near they are."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.weights.deferred import slabs, values_of
from gengap_fast.weights.moments import Floats, start_moments

# A bound on the relative error of the kernels' float64 sums.
_SUM_ERROR = 1e-11
# Half of the error that a distance may have.
_ABSOLUTE_ERROR, _RELATIVE_ERROR = 5e-13, 5e-7
# Outside these, the squares of float64 values may have overflowed or underflowed.
_LEAST_SUM, _GREATEST_SUM = 1e-200, 1e200
_SAFE_EXPONENT = 200


class Comparison(NamedTuple):
    """The distances and norms of paired layers, with one entry for each layer."""

    distance: Floats
    euclidean: Floats
    norm_a: Floats
    norm_b: Floats


def layer_norms(tensors: Sequence[Tensor]) -> Floats:
    """Frobenius norms. A tensor that holds NaN or infinity gets NaN."""
    sums = start_moments(tensors).read()[:, 0]
    norms = roots(sums)
    for layer in np.flatnonzero(_out_of_range(sums)).tolist():
        if tensors[layer].dtype == torch.float64 and (exponent := _exponent(tensors[layer])):
            with np.errstate(over="ignore"):
                scaled = layer_norms([_shifted(tensors[layer], -exponent)])
                norms[layer] = np.ldexp(scaled[0], exponent)
    return norms


def start_norms(tensors: Sequence[Tensor]) -> Callable[[], Floats]:
    """Starts `layer_norms` without waiting for a GPU, and returns a function that reads them."""
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        # These may need a second pass over the values.
        return layer_norms(tensors).copy
    moments = start_moments(tensors)
    return lambda: roots(moments.read()[:, 0])


def compare_layers(a: Sequence[Tensor], b: Sequence[Tensor]) -> Comparison:
    """Compares a[l] with b[l] in one pass, and in a second only where the first cancels."""
    sums = start_moments(a, b).read()
    out_of_range = _out_of_range(sums[:, 0]) | _out_of_range(sums[:, 1])
    norm_a, norm_b, euclidean = roots(sums).T.copy()
    with np.errstate(all="ignore"):
        distance, uncertain = _distances(norm_a, norm_b, euclidean)
        if again := np.flatnonzero(uncertain & ~out_of_range).tolist():
            scales = [(1 / norm_a[layer], 1 / norm_b[layer]) for layer in again]
            unit_sums = start_moments([a[i] for i in again], [b[i] for i in again], scales).read()
            distance[again] = _distances(*roots(unit_sums).T)[0]
        result = Comparison(distance, euclidean, norm_a, norm_b)
        for layer in np.flatnonzero(out_of_range).tolist():
            _redo_in_range(result, layer, a[layer], b[layer])
    return result


def _distances(norm_a: Floats, norm_b: Floats, gap: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """‖a/‖a‖ − b/‖b‖‖ from ‖a‖, ‖b‖ and ‖a − b‖, and where rounding may have spoilt it."""
    radial, product = np.abs(norm_a - norm_b), norm_a * norm_b
    distance = np.sqrt(np.clip((gap - radial) * (gap + radial) / product, 0, 4))
    norm_error = _SUM_ERROR * (norm_a + norm_b)
    square_error = (
        _SUM_ERROR * gap**2 + norm_error * np.minimum(radial + norm_error, gap)
    ) / product
    uncertain = square_error > 2 * distance * (_ABSOLUTE_ERROR + _RELATIVE_ERROR * distance)
    # A zero layer normalizes to zero.
    has_zero = (norm_a == 0) | (norm_b == 0)
    return np.where(has_zero, np.sign(norm_a + norm_b), distance), uncertain & ~has_zero


def _redo_in_range(result: Comparison, layer: int, a: Tensor, b: Tensor) -> None:
    """Repeats one layer on copies scaled by powers of two, which is exact."""
    if torch.float64 not in (a.dtype, b.dtype):
        return
    exponent_a, exponent_b = _exponent(a), _exponent(b)
    # A layer of zeros is out of range too, and is right as it is.
    if max(abs(exponent_a), abs(exponent_b)) < _SAFE_EXPONENT:
        return
    scaled = compare_layers([_shifted(a, -exponent_a)], [_shifted(b, -exponent_b)])
    result.distance[layer] = scaled.distance[0]
    result.norm_a[layer] = np.ldexp(scaled.norm_a[0], exponent_a)
    result.norm_b[layer] = np.ldexp(scaled.norm_b[0], exponent_b)
    result.euclidean[layer] = layer_norms([_shifted(a, 0) - _shifted(b, 0).to(a.device)])[0]


def _out_of_range(sums: Floats) -> NDArray[np.bool_]:
    return ~((sums > _LEAST_SUM) & (sums < _GREATEST_SUM))


def roots(sums: Floats) -> Floats:
    """Norms from sums of squares, with NaN for infinity."""
    return np.sqrt(np.where(np.isfinite(sums), sums, np.nan))


def _exponent(tensor: Tensor) -> int:
    """The power of two of the largest value. 0 if that is zero or not finite."""
    peaks = [float(slab.abs().max()) for (slab,) in slabs(tensor) if slab.numel()]
    return math.frexp(np.max(peaks, initial=0))[1]


def _shifted(tensor: Tensor, exponent: int) -> Tensor:
    # Two factors, as one could overflow.
    half = exponent // 2
    return values_of(tensor).double() * 2.0**half * 2.0 ** (exponent - half)
