"""out[i, z] += Σ_k s_ik s_zk Σ_l weights_kl a_il a_zl. The weights go in as a tile is loaded."""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import DEPTH, add_tile, block_product, offsets, plain

_DEPTH = tl.constexpr(DEPTH)


@host.kernel
def pair_scores_kernel(
    out: tl.tensor,
    out_strides: tl.tuple,
    left_a: tl.tensor,
    left_s: tl.tensor,
    right_a: tl.tensor,
    right_s: tl.tensor,
    axes: tl.tuple,
    weights: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    s_features: tl.tensor,
    a_features: tl.tensor,
    split_features: tl.tensor,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    left_a_axes, left_s_axes, right_a_axes, right_s_axes = axes
    column_tiles = tl.cdiv(column_count, TILE)
    rows = tl.program_id(0) // column_tiles * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) % column_tiles * TILE + tl.arange(0, TILE)
    row_mask, column_mask = rows < row_count, columns < column_count
    first = tl.program_id(1).to(tl.int64) * split_features
    total = tl.zeros((TILE, TILE), tl.float64)
    left = (left_a + offsets(rows, left_a_axes[0]), row_mask, left_a_axes[1])
    right = (right_a + offsets(columns, right_a_axes[0]), column_mask, right_a_axes[1])
    left_step, right_step = plain(left_s_axes[1][1][0]), plain(right_s_axes[1][1][0])
    for k in range(first, tl.minimum(first + split_features, s_features)):
        row = weights + k * a_features
        # Block by block, as a second float64 tile would not fit in the registers.
        for block in range(0, a_features, _DEPTH):
            product = block_product(
                left, right, block, a_features, row, ALIGNED, TILE, STEP, PRECISION
            )
            x = tl.load(left_s + offsets(rows, left_s_axes[0]) + k * left_step, row_mask)
            y = tl.load(right_s + offsets(columns, right_s_axes[0]) + k * right_step, column_mask)
            total += (product * x[:, None] * y[None, :]).to(tl.float64)
    add_tile(out, out_strides, rows, row_count, columns, column_count, total)


def pair_scores(
    out: Tensor, left_a: Tensor, left_s: Tensor, right_a: Tensor, right_s: Tensor, weights: Tensor
) -> None:
    if out.numel() == 0 or weights.numel() == 0:
        return
    factors = left_a, left_s, right_a, right_s
    axes = tuple((host.fold(factor, 0, 1), host.fold(factor, 1, 2)) for factor in factors)
    aligned = all(host.is_aligned(factors[k], *axes[k][::-1]) for k in (0, 2))
    options = host.tile_options(weights, aligned)
    tiles = host.tile_count(out.shape[0], out.shape[1], options)
    split_features = host.split_length(len(weights), 1, tiles, out.device)
    splits = triton.cdiv(len(weights), split_features)
    with host.partial_sums(out, splits) as sums:
        host.launch(
            pair_scores_kernel,
            (tiles, splits),
            sums,
            sums.stride(),
            *factors,
            axes,
            weights.contiguous(),
            *out.shape,
            *weights.shape,
            split_features,
            **options,
        )
