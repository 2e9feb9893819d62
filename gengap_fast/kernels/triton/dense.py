"""out += left · rightᵀ."""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import DEPTH, add_tile, offsets, tile_product


@host.kernel
def dense_gram_kernel(
    out: tl.tensor,
    out_strides: tl.tuple,
    left: tl.tensor,
    left_axes: tl.tuple,
    right: tl.tensor,
    right_axes: tl.tuple,
    row_count: tl.tensor,
    column_count: tl.tensor,
    depth: tl.tensor,
    split_depth: tl.tensor,
    upper: tl.tensor,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(column_count, TILE)
    row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    if (upper != 0) & (row_tile > column_tile):
        return
    rows = row_tile * TILE + tl.arange(0, TILE)
    columns = column_tile * TILE + tl.arange(0, TILE)
    first = tl.program_id(1).to(tl.int64) * split_depth
    total = tile_product(
        (left + offsets(rows, left_axes[0]), rows < row_count, left_axes[1]),
        (right + offsets(columns, right_axes[0]), columns < column_count, right_axes[1]),
        first,
        tl.minimum(first + split_depth, depth),
        tl.float64,
        ALIGNED,
        TILE,
        STEP,
        PRECISION,
    )
    add_tile(out, out_strides, rows, row_count, columns, column_count, total)


def dense_gram(
    out: Tensor, left: Tensor, right: Tensor, *, column_axes: int = 1, upper: bool = False
) -> None:
    def axes(side: Tensor) -> tuple[host.Axes, host.Axes]:
        split = side.ndim - column_axes
        return host.fold(side, 0, split), host.fold(side, split, side.ndim)

    depth = left.shape[left.ndim - column_axes :].numel()
    if depth == 0 or out.numel() == 0:
        return
    aligned = all(host.is_aligned(side, *axes(side)[::-1]) for side in (left, right))
    options = host.tile_options(left, aligned)
    tiles = host.tile_count(out.shape[0], out.shape[1], options)
    split_depth = host.split_length(depth, DEPTH, tiles, out.device)
    splits = triton.cdiv(depth, split_depth)
    with host.partial_sums(out, splits) as sums:
        host.launch(
            dense_gram_kernel,
            (tiles, splits),
            sums,
            sums.stride(),
            left,
            axes(left),
            right,
            axes(right),
            *out.shape,
            depth,
            split_depth,
            int(upper),
            **options,
        )
