"""out[i, j] += Σ_t Σ_u (a_it · a_ju + bias) (s_it · s_ju).

A side of a tile is TILE // SPAN examples with SPAN positions each. A program owns its examples
and a share of the left ones' positions, so each partial sum has one writer.
"""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.operands import Factor
from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import (
    add_tile,
    is_narrow,
    narrow_product,
    offsets,
    tile_product,
)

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
    rows = x + offsets(left_rows[0], x_axes[0]) + offsets(left_rows[1], x_axes[1])
    columns = y + offsets(right_rows[0], y_axes[0]) + offsets(right_rows[1], y_axes[1])
    first, second = (rows, left_rows[2], x_axes[2]), (columns, right_rows[2], y_axes[2])
    # Most cards are slow in float64, so only the sum over positions is widened.
    dtype: tl.constexpr = x.dtype.element_ty
    if PRECISION == "tf32":
        product = narrow_product(first, second, features, TILE, STEP)
    else:
        product = tile_product(first, second, 0, features, dtype, ALIGNED, TILE, STEP, PRECISION)
    return product


@triton.jit
def _tile(
    factors: tl.tuple,
    examples: tl.tuple,
    first: tl.tensor,
    ends: tl.tuple,
    features: tl.tuple,
    bias: tl.tensor,
    SPAN: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The sums over the left positions from `first`, and all the right ones, up to `ends`."""
    WIDTH: tl.constexpr = TILE // SPAN
    left_a, left_s, right_a, right_s = factors
    i, has_row, j, has_column = examples
    lanes, total = tl.arange(0, TILE), tl.zeros((WIDTH, WIDTH), tl.float64)
    for first_t in range(first, ends[0], SPAN):
        for first_u in range(0, ends[1], SPAN):
            t, u = first_t + lanes % SPAN, first_u + lanes % SPAN
            rows, columns = (i, t, has_row & (t < ends[0])), (j, u, has_column & (u < ends[1]))
            a = _factor_product(
                left_a, rows, right_a, columns, features[0], ALIGNED, TILE, STEP, PRECISION
            )
            s = _factor_product(
                left_s, rows, right_s, columns, features[1], ALIGNED, TILE, STEP, PRECISION
            )
            pairs = tl.reshape((a + bias) * s, (WIDTH, SPAN, WIDTH, SPAN))
            total += tl.sum(tl.sum(pairs, 3), 1).to(tl.float64)
    return total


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
    examples, first = (i, i < left_count, j, j < right_count), tl.program_id(1) * split_positions
    factors = (left_a, axes[0]), (left_s, axes[1]), (right_a, axes[2]), (right_s, axes[3])
    ends = tl.minimum(first + split_positions, left_positions), right_positions
    features = a_features, s_features
    total, is_done = tl.zeros((WIDTH, WIDTH), tl.float64), False
    # With any strides, the second loop would spill registers.
    if PRECISION == "tf32x3" and ALIGNED:
        # One value of each example tells whether a narrow model's shortcut is worth a try.
        firsts = left_s + offsets(i, axes[1][0])
        sample = tl.load(firsts, (i < left_count) & (s_features > 0), other=0.0)
        if (tl.min(is_narrow(sample).to(tl.int32)) == 1) & (tl.max(tl.abs(sample)) > 0):
            total = _tile(
                factors, examples, first, ends, features, bias, SPAN, ALIGNED, TILE, STEP, "tf32"
            )
            is_done = tl.min((total == total).to(tl.int32)) == 1
    if not is_done:
        total = _tile(
            factors, examples, first, ends, features, bias, SPAN, ALIGNED, TILE, STEP, PRECISION
        )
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
