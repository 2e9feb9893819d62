"""out += Σ_i (a_iᵀ · s_i)², elementwise. A gradient is squared in registers, and never stored."""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.operands import Factor
from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import add_tile, offsets, tile_product


@host.kernel
def squared_gradients_kernel(
    out: tl.tensor,
    out_strides: tl.tuple,
    a: tl.tensor,
    a_axes: tl.tuple,
    s: tl.tensor,
    s_axes: tl.tuple,
    examples: tl.tensor,
    split_examples: tl.tensor,
    positions: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(column_count, TILE)
    rows = tl.program_id(0) // column_tiles * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) % column_tiles * TILE + tl.arange(0, TILE)
    first = tl.program_id(1) * split_examples
    total = tl.zeros((TILE, TILE), tl.float64)
    for number in range(first, tl.minimum(first + split_examples, examples)):
        example = number + tl.zeros((1,), tl.int32)
        gradient = tile_product(
            (
                a + offsets(example, a_axes[0]) + offsets(rows, a_axes[2]),
                rows < row_count,
                a_axes[1],
            ),
            (
                s + offsets(example, s_axes[0]) + offsets(columns, s_axes[2]),
                columns < column_count,
                s_axes[1],
            ),
            0,
            positions,
            a.dtype.element_ty,
            ALIGNED,
            TILE,
            STEP,
            PRECISION,
        )
        total += (gradient * gradient).to(tl.float64)
    add_tile(out, out_strides, rows, row_count, columns, column_count, total)


def squared_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    (examples, positions, rows), columns = a.shape, s.shape[2]
    if not (out.numel() and examples and positions):
        return
    # A layer's positions are not consecutive in memory, so an aligned variant would go unused.
    options = host.tile_options(a.values, aligned=False)
    tiles = host.tile_count(rows, columns, options)
    split_examples = host.split_length(examples, 1, tiles, out.device)
    splits = triton.cdiv(examples, split_examples)
    with host.partial_sums(out, splits) as sums:
        host.launch(
            squared_gradients_kernel,
            (tiles, splits),
            sums,
            sums.stride(),
            a.values,
            host.fold_factor(a),
            s.values,
            host.fold_factor(s),
            examples,
            split_examples,
            positions,
            rows,
            columns,
            **options,
        )
