"""Folds scaled gradients into buckets. Each bucket gathers its own elements, with no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.operands import Factor
from gengap_fast.kernels.reference import LAP_TURN
from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import offsets, plain

_BUCKETS = 256
_TURN = tl.constexpr(LAP_TURN)


@host.kernel
def sketch_gradients_kernel(
    out: tl.tensor,
    out_strides: tl.tuple,
    a: tl.tensor,
    a_axes: tl.tuple,
    s: tl.tensor,
    s_axes: tl.tuple,
    scales: tl.tensor,
    sizes: tl.tuple,
    period: tl.tensor,
    positions: tl.tensor,
    BUCKETS: tl.constexpr,
) -> None:
    first, width, elements = plain(sizes[0]), plain(sizes[1]), plain(sizes[2])
    blocks = tl.cdiv(period, BUCKETS)
    example = tl.program_id(0) // blocks + tl.zeros((1,), tl.int32)
    buckets = tl.program_id(0) % blocks * BUCKETS + tl.arange(0, BUCKETS)
    total = tl.zeros((BUCKETS,), a.dtype.element_ty)
    for lap in range(first // period, tl.cdiv(first + elements, period)):
        rest = tl.cast(lap, tl.int64) % period
        turn = rest * rest % period * _TURN % period
        element = tl.cast(lap, tl.int64) * period + (buckets + period - turn) % period - first
        inside = (buckets < period) & (element >= 0) & (element < elements)
        rows = a + offsets(example, a_axes[0]) + offsets(element // width, a_axes[2])
        columns = s + offsets(example, s_axes[0]) + offsets(element % width, s_axes[2])
        gradient = tl.zeros((BUCKETS,), a.dtype.element_ty)
        for number in range(0, positions):
            position = number + tl.zeros((1,), tl.int32)
            left = tl.load(rows + offsets(position, a_axes[1]), inside, other=0.0)
            gradient += left * tl.load(columns + offsets(position, s_axes[1]), inside, other=0.0)
        total += gradient * tl.load(scales + element, inside, other=0.0)
    cells = out + example * plain(out_strides[0]) + buckets * plain(out_strides[1])
    tl.store(cells, tl.load(cells, buckets < period) + total, buckets < period)


def sketch_gradients(out: Tensor, a: Factor, s: Factor, scales: Tensor, first: int) -> None:
    if not (out.numel() and scales.numel()):
        return
    period = out.shape[1]
    host.launch(
        sketch_gradients_kernel,
        (len(out) * triton.cdiv(period, _BUCKETS),),
        out,
        out.stride(),
        a.values,
        host.fold_factor(a),
        s.values,
        host.fold_factor(s),
        scales.contiguous(),
        (first, scales.shape[1], scales.numel()),
        period,
        a.shape[1],
        BUCKETS=_BUCKETS,
        num_warps=4,
    )
