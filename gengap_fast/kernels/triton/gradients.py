"""out[i] = a_iᵀ · s_i, summed over positions. The patches in a are read in place."""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.operands import Factor
from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import offsets, tile_product


@triton.jit
def example_gradients_kernel(
    out: tl.tensor,
    out_axes: tl.tuple,
    a: tl.tensor,
    a_axes: tl.tuple,
    s: tl.tensor,
    s_axes: tl.tuple,
    positions: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(column_count, TILE)
    tiles = tl.cdiv(row_count, TILE) * column_tiles
    example, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    rows = tile // column_tiles * TILE + tl.arange(0, TILE)
    columns = tile % column_tiles * TILE + tl.arange(0, TILE)
    total = tile_product(
        (a + offsets(example, a_axes[0]) + offsets(rows, a_axes[2]), rows < row_count, a_axes[1]),
        (
            s + offsets(example, s_axes[0]) + offsets(columns, s_axes[2]),
            columns < column_count,
            s_axes[1],
        ),
        0,
        positions,
        TILE,
        STEP,
        PRECISION,
    )
    cells = out + offsets(example, out_axes[0])
    cells += offsets(rows, out_axes[1])[:, None] + offsets(columns, out_axes[2])[None, :]
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(cells, total.to(out.dtype.element_ty), mask)


def example_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    if out.numel() == 0:
        return
    (examples, positions, rows), columns = a.shape, s.shape[2]
    options = host.tile_options(out)
    host.launch(
        example_gradients_kernel,
        (examples * host.tile_count(rows, columns, options),),
        out,
        host.fold_factor(Factor(out)),
        a.values,
        host.fold_factor(a),
        s.values,
        host.fold_factor(s),
        positions,
        rows,
        columns,
        **options,
    )
