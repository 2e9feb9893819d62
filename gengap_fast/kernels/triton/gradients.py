"""out[i] = a_iᵀ · s_i, summed over positions. The patches in a are read in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.operands import Factor
from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import DEPTH, offsets, tile_product


@host.kernel
def example_gradients_kernel(
    out: tl.tensor,
    out_axes: tl.tuple,
    split_stride: tl.tensor,
    a: tl.tensor,
    a_axes: tl.tuple,
    s: tl.tensor,
    s_axes: tl.tuple,
    positions: tl.tensor,
    split_positions: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(column_count, TILE)
    tiles = tl.cdiv(row_count, TILE) * column_tiles
    example, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    rows = tile // column_tiles * TILE + tl.arange(0, TILE)
    columns = tile % column_tiles * TILE + tl.arange(0, TILE)
    split = tl.program_id(1).to(tl.int64)
    total = tile_product(
        (a + offsets(example, a_axes[0]) + offsets(rows, a_axes[2]), rows < row_count, a_axes[1]),
        (
            s + offsets(example, s_axes[0]) + offsets(columns, s_axes[2]),
            columns < column_count,
            s_axes[1],
        ),
        split * split_positions,
        tl.minimum((split + 1) * split_positions, positions),
        tl.float64,
        ALIGNED,
        TILE,
        STEP,
        PRECISION,
    )
    cells = out + split * split_stride + offsets(example, out_axes[0])
    cells += offsets(rows, out_axes[1])[:, None] + offsets(columns, out_axes[2])[None, :]
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(cells, total.to(out.dtype.element_ty), mask)


def example_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    if out.numel() == 0:
        return
    (examples, positions, rows), columns = a.shape, s.shape[2]
    a_axes, s_axes = host.fold_factor(a), host.fold_factor(s)
    sides = (a.values, a_axes), (s.values, s_axes)
    aligned = all(host.is_aligned(values, axes[1], *axes[::2]) for values, axes in sides)
    options = host.tile_options(out, aligned)
    tiles = examples * host.tile_count(rows, columns, options)
    split_positions = host.split_length(max(positions, 1), DEPTH, tiles, out.device)
    splits = max(1, triton.cdiv(positions, split_positions))
    parts = out[None] if splits == 1 else out.new_empty(splits, *out.shape)
    host.launch(
        example_gradients_kernel,
        (tiles, splits),
        parts,
        host.fold_factor(Factor(parts[0])),
        parts.stride(0) if splits > 1 else 0,
        a.values,
        a_axes,
        s.values,
        s_axes,
        positions,
        split_positions,
        rows,
        columns,
        **options,
    )
    if splits > 1:
        out.copy_(parts.sum(0, dtype=torch.float64))
