"""The tile product behind every matrix kernel. Operands are read in place, with any strides."""

import triton
import triton.language as tl

# The most products that are summed in the operands' precision before float64 takes over.
DEPTH = 512
_DEPTH = tl.constexpr(DEPTH)


@triton.jit
def offsets(index: tl.tensor, axes: tl.tuple) -> tl.tensor:
    """The 64-bit offsets of flat indices into folded axes."""
    sizes, strides = axes
    total = tl.zeros_like(index).to(tl.int64)
    for axis in tl.static_range(len(strides) - 1, 0, -1):
        # The launcher has checked that these fit: 64-bit division is slow.
        index = index.to(tl.int32)
        total += (index % sizes[axis]).to(tl.int64) * strides[axis]
        index = index // sizes[axis]
    return total + index.to(tl.int64) * strides[0]


@triton.jit
def block_product(
    left: tl.tuple,
    right: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    weights: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Σ_k left[i, k] · right[j, k] · weights[k] over at most DEPTH values of k from `first`.

    A side is pointers to the starts of TILE rows, their mask, and the axes along a row. `weights`
    may be None. The sum has the operands' dtype.
    """
    left_rows, left_mask, left_axes = left
    right_rows, right_mask, right_axes = right
    dtype: tl.constexpr = left_rows.dtype.element_ty
    part = tl.zeros((TILE, TILE), dtype)
    for step in range(first, tl.minimum(first + _DEPTH, end), STEP):
        k = tl.multiple_of(step, STEP) + tl.arange(0, STEP)
        inside = k < end
        x_mask = left_mask[:, None] & inside[None, :]
        y_mask = inside[:, None] & right_mask[None, :]
        x = tl.load(left_rows[:, None] + offsets(k, left_axes)[None, :], x_mask, other=0.0)
        y = tl.load(right_rows[None, :] + offsets(k, right_axes)[:, None], y_mask, other=0.0)
        if weights is not None:
            x *= tl.load(weights + k, inside, other=0.0)[None, :]
        part = tl.dot(x, y, part, input_precision=PRECISION, out_dtype=dtype)
    return part


@triton.jit
def tile_product(
    left: tl.tuple,
    right: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Σ_k left[i, k] · right[j, k] over first <= k < end, as a float64 tile."""
    total = tl.zeros((TILE, TILE), tl.float64)
    for block in range(first, end, _DEPTH):
        total += block_product(left, right, block, end, None, TILE, STEP, PRECISION).to(tl.float64)
    return total


@triton.jit
def add_tile(
    out: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    row_count: tl.tensor,
    columns: tl.tensor,
    column_count: tl.tensor,
    values: tl.tensor,
) -> None:
    """out[program_id(1), rows, columns] += values."""
    cells = out + tl.program_id(1).to(tl.int64) * strides[0]
    cells += rows.to(tl.int64)[:, None] * strides[1] + columns.to(tl.int64)[None, :] * strides[2]
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(cells, tl.load(cells, mask) + values, mask)
