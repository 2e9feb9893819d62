"""The tile product behind every matrix kernel. Operands are read in place, with any strides."""

import triton
import triton.language as tl

# The most products that are summed in the operands' precision before float64 takes over.
DEPTH = 512
_DEPTH = tl.constexpr(DEPTH)


@triton.jit
def plain(number: tl.tensor) -> tl.tensor:
    """A size or a stride that came in a tuple, which the launcher has disguised."""
    return tl.cast((number >> 2) - 2**32, tl.int64)


@triton.jit
def offsets(index: tl.tensor, axes: tl.tuple) -> tl.tensor:
    """The 64-bit offsets of flat indices into folded axes."""
    sizes, strides = axes
    total = tl.zeros_like(index).to(tl.int64)
    # The launcher has checked that these fit: 64-bit division is slow.
    index = index.to(tl.int32)
    for axis in tl.static_range(len(strides) - 1, 0, -1):
        size = plain(sizes[axis]).to(tl.int32)
        total += (index % size).to(tl.int64) * plain(strides[axis])
        index = index // size
    return total + index.to(tl.int64) * plain(strides[0])


@triton.jit
def _load(side: tl.tuple, k: tl.tensor, inside: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    rows, mask, axes = side
    if ALIGNED:
        cells = tl.multiple_of(rows[:, None] + k[None, :], (16, 16))
    else:
        cells = rows[:, None] + offsets(k, axes)[None, :]
    return tl.load(cells, mask[:, None] & inside[None, :], other=0.0)


@triton.jit
def block_product(
    left: tl.tuple,
    right: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    weights: tl.tensor,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Σ_k left[i, k] · right[j, k] · weights[k] over at most DEPTH values of k from `first`.

    A side is pointers to the starts of TILE rows, their mask, and the axes along a row. `weights`
    may be None. The sum has the operands' dtype.
    """
    dtype: tl.constexpr = left[0].dtype.element_ty
    part = tl.zeros((TILE, TILE), dtype)
    if ALIGNED:
        # The same number, but now the compiler sees that no mask splits a load.
        end = end // 4 * 4
    for step in range(first, tl.minimum(first + _DEPTH, end), STEP):
        k = step // STEP * STEP + tl.arange(0, STEP)
        inside = k < end
        x, y = _load(left, k, inside, ALIGNED), _load(right, k, inside, ALIGNED)
        if weights is not None:
            x *= tl.load(weights + k, inside, other=0.0)[None, :]
        part = tl.dot(x, tl.trans(y), part, input_precision=PRECISION, out_dtype=dtype)
    return part


@triton.jit
def tile_product(
    left: tl.tuple,
    right: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    TOTAL: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Σ_k left[i, k] · right[j, k] over first <= k < end, with its blocks added as TOTAL."""
    total = tl.zeros((TILE, TILE), TOTAL)
    for block in range(first, end, _DEPTH):
        part = block_product(left, right, block, end, None, ALIGNED, TILE, STEP, PRECISION)
        total += part.to(TOTAL)
    return total


@triton.jit
def narrow_product(
    left: tl.tuple,
    right: tl.tuple,
    end: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """As `tile_product` of whole aligned rows, in one TF32 product where float32 takes three.

    That is exact for bfloat16 and float16 values. Any other value makes its row or column NaN.
    """
    total, end = tl.zeros((TILE, TILE), tl.float32), end // 4 * 4
    for block in range(0, end, _DEPTH):
        part = tl.zeros((TILE, TILE), tl.float32)
        for step in range(block, tl.minimum(block + _DEPTH, end), STEP):
            k = step // STEP * STEP + tl.arange(0, STEP)
            x, y = _load(left, k, k < end, True), _load(right, k, k < end, True)
            x, y = tl.where(is_narrow(x), x, float("nan")), tl.where(is_narrow(y), y, float("nan"))
            part = tl.dot(x, tl.trans(y), part, input_precision="tf32")
        total += part
    return total


@triton.jit
def is_narrow(values: tl.tensor) -> tl.tensor:
    """Whether TF32 holds float32 values exactly."""
    return (values.to(tl.int32, bitcast=True) & 0x1FFF) == 0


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
    cells = out + tl.program_id(1).to(tl.int64) * plain(strides[0])
    cells += rows.to(tl.int64)[:, None] * plain(strides[1]) + columns.to(tl.int64)[None, :] * plain(
        strides[2]
    )
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(cells, tl.load(cells, mask) + values, mask)
