"""out[i, j] += Σ_t Σ_u (a_it · a_ju + bias) (s_it · s_ju).

A side of a tile is TILE // SPAN examples with SPAN positions each. A program owns its examples
and walks over all of their positions, so each cell has one writer.
"""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.operands import Factor
from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import add_tile, offsets, tile_product


@triton.jit
def _factor_product(
    left: tl.tuple,
    left_rows: tl.tuple,
    right: tl.tuple,
    right_rows: tl.tuple,
    features: tl.tensor,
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
        TILE,
        STEP,
        PRECISION,
    )


@triton.jit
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
    BIAS: tl.constexpr,
    UPPER: tl.constexpr,
    LEFT_SPAN: tl.constexpr,
    RIGHT_SPAN: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = TILE // LEFT_SPAN
    WIDTH: tl.constexpr = TILE // RIGHT_SPAN
    column_tiles = tl.cdiv(right_count, WIDTH)
    first_row = tl.program_id(0) // column_tiles * HEIGHT
    first_column = tl.program_id(0) % column_tiles * WIDTH
    if UPPER and first_row >= first_column + WIDTH:
        return
    lanes = tl.arange(0, TILE)
    i, j = first_row + lanes // LEFT_SPAN, first_column + lanes // RIGHT_SPAN
    total = tl.zeros((HEIGHT, WIDTH), tl.float64)
    for first_t in range(0, left_positions, LEFT_SPAN):
        for first_u in range(0, right_positions, RIGHT_SPAN):
            t, u = first_t + lanes % LEFT_SPAN, first_u + lanes % RIGHT_SPAN
            rows = (i, t, (i < left_count) & (t < left_positions))
            columns = (j, u, (j < right_count) & (u < right_positions))
            left, right = (left_a, axes[0]), (right_a, axes[2])
            a = _factor_product(left, rows, right, columns, a_features, TILE, STEP, PRECISION)
            # Held in the operands' precision, which frees registers for the second product.
            a = (a + BIAS).to(left_a.dtype.element_ty)
            left, right = (left_s, axes[1]), (right_s, axes[3])
            s = _factor_product(left, rows, right, columns, s_features, TILE, STEP, PRECISION)
            pairs = tl.reshape(a * s, (HEIGHT, LEFT_SPAN, WIDTH, RIGHT_SPAN))
            total += tl.sum(tl.sum(pairs, 3), 1)
    rows_out, columns_out = first_row + tl.arange(0, HEIGHT), first_column + tl.arange(0, WIDTH)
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
    options = host.tile_options(left_a.values)
    left_span, right_span = (min(triton.next_power_of_2(k), options["TILE"]) for k in positions)
    host.launch(
        factored_gram_kernel,
        (host.tile_count(out.shape[0] * left_span, out.shape[1] * right_span, options),),
        out,
        (0, *out.stride()),
        *(factor.values for factor in factors),
        tuple(host.fold_factor(factor) for factor in factors),
        *out.shape,
        *positions,
        left_a.shape[2],
        left_s.shape[2],
        BIAS=float(bias),
        UPPER=upper,
        LEFT_SPAN=left_span,
        RIGHT_SPAN=right_span,
        **options,
    )
