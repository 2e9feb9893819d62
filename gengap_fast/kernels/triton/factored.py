"""out[i, j] += Σ_t Σ_u (a_it · a_ju + bias) (s_it · s_ju).

A side of a tile is TILE // SPAN examples with SPAN positions each. A program owns its examples
and a share of the left ones' positions, so each partial sum has one writer.
"""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.operands import Factor
from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import add_tile, offsets, tile_product

# SPAN for sequences and images. Each other value would be one more kernel to compile.
_SPAN = 8


@triton.jit
def _factor_product(
    left: tl.tuple,
    left_rows: tl.tuple,
    right: tl.tuple,
    right_rows: tl.tuple,
    features: tl.tensor,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A side is a pointer and its axes. Its rows are examples, positions and a mask."""
    x, x_axes = left
    y, y_axes = right
    return tile_product(
        (
            x + offsets(left_rows[0], x_axes[0]) + offsets(left_rows[1], x_axes[1]),
            left_rows[2],
            x_axes[2],
        ),
        (
            y + offsets(right_rows[0], y_axes[0]) + offsets(right_rows[1], y_axes[1]),
            right_rows[2],
            y_axes[2],
        ),
        0,
        features,
        # Most cards are slow in float64, so only the sum over positions is widened.
        x.dtype.element_ty,
        ALIGNED,
        TILE,
        STEP,
        PRECISION,
    )


@host.kernel
def factored_gram_kernel(
    out: tl.tensor,
    out_strides: tl.tuple,
    left_a: tl.tensor,
    left_s: tl.tensor,
    right_a: tl.tensor,
    right_s: tl.tensor,
    axes: tl.tuple,
    left_count: tl.tensor,
    right_count: tl.tensor,
    left_positions: tl.tensor,
    right_positions: tl.tensor,
    a_features: tl.tensor,
    s_features: tl.tensor,
    split_positions: tl.tensor,
    bias: tl.tensor,
    upper: tl.tensor,
    SPAN: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TILE // SPAN
    column_tiles = tl.cdiv(right_count, WIDTH)
    first_row = tl.program_id(0) // column_tiles * WIDTH
    first_column = tl.program_id(0) % column_tiles * WIDTH
    if (upper != 0) & (first_row > first_column):
        return
    lanes = tl.arange(0, TILE)
    i, j = first_row + lanes // SPAN, first_column + lanes // SPAN
    total = tl.zeros((WIDTH, WIDTH), tl.float64)
    first = tl.program_id(1) * split_positions
    for first_t in range(first, tl.minimum(first + split_positions, left_positions), SPAN):
        for first_u in range(0, right_positions, SPAN):
            t, u = first_t + lanes % SPAN, first_u + lanes % SPAN
            rows = (i, t, (i < left_count) & (t < left_positions))
            columns = (j, u, (j < right_count) & (u < right_positions))
            left, right = (left_a, axes[0]), (right_a, axes[2])
            a = _factor_product(
                left, rows, right, columns, a_features, ALIGNED, TILE, STEP, PRECISION
            )
            left, right = (left_s, axes[1]), (right_s, axes[3])
            s = _factor_product(
                left, rows, right, columns, s_features, ALIGNED, TILE, STEP, PRECISION
            )
            pairs = tl.reshape((a + bias) * s, (WIDTH, SPAN, WIDTH, SPAN))
            total += tl.sum(tl.sum(pairs, 3), 1).to(tl.float64)
    rows_out, columns_out = first_row + tl.arange(0, WIDTH), first_column + tl.arange(0, WIDTH)
    add_tile(out, out_strides, rows_out, left_count, columns_out, right_count, total)


def factored_gram(
    out: Tensor,
    left_a: Factor,
    left_s: Factor,
    right_a: Factor,
    right_s: Factor,
    *,
    bias: bool = False,
    upper: bool = False,
) -> None:
    factors = left_a, left_s, right_a, right_s
    positions = left_a.shape[1], right_a.shape[1]
    if out.numel() == 0 or 0 in positions:
        return
    axes = tuple(host.fold_factor(factor) for factor in factors)
    sides = zip(factors, axes, strict=True)
    aligned = all(host.is_aligned(f.values, own[2], *own[:2]) for f, own in sides)
    options = host.tile_options(left_a.values, aligned)
    span = _SPAN if min(positions) > _SPAN // 2 else 1
    tiles = host.tile_count(out.shape[0] * span, out.shape[1] * span, options)
    split_positions = host.split_length(positions[0], span, tiles, out.device)
    splits = triton.cdiv(positions[0], split_positions)
    with host.partial_sums(out, splits) as sums:
        host.launch(
            factored_gram_kernel,
            (tiles, splits),
            sums,
            sums.stride(),
            *(factor.values for factor in factors),
            axes,
            *out.shape,
            *positions,
            left_a.shape[2],
            left_s.shape[2],
            split_positions,
            int(bias),
            int(upper),
            SPAN=span,
            **options,
        )
