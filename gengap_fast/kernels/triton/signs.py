"""out += signs · levelsᵀ, exactly. The signs are unpacked in registers."""

import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.triton import launch as host
from gengap_fast.kernels.triton.tiles import add_tile

# Tile sizes. Each has few questions, so that a scan for one runs at the pace of memory.
_ROWS, _QUESTIONS, _STEP = 64, 16, 64


@triton.jit
def _load(
    starts: tl.tensor, mask: tl.tensor, k: tl.tensor, end: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    cells = starts[:, None] + k[None, :]
    if ALIGNED:
        cells = tl.multiple_of(cells, (16, 16))
        # The same number, but now the compiler sees that no mask splits a load.
        end = end // 16 * 16
    return tl.load(cells, mask[:, None] & (k < end)[None, :], other=0)


@host.kernel
def sign_scores_kernel(
    out: tl.tensor,
    out_strides: tl.tuple,
    codes: tl.tensor,
    levels: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    width: tl.tensor,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    QUESTIONS: tl.constexpr,
    STEP: tl.constexpr,
    AS_FLOATS: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(column_count, QUESTIONS)
    rows = tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % column_tiles * QUESTIONS + tl.arange(0, QUESTIONS)
    total = tl.zeros((ROWS, QUESTIONS), tl.int32)
    for step in range(0, tl.cdiv(width, STEP)):
        k = step * STEP + tl.arange(0, STEP)
        packed = _load(codes + rows.to(tl.int64) * width, rows < row_count, k, width, ALIGNED)
        for plane in tl.static_range(8):
            signs = ((packed >> plane) & 1).to(tl.int8) * 2 - 1
            starts = levels + (columns.to(tl.int64) * 8 + plane) * width
            own = _load(starts, columns < column_count, k, width, ALIGNED)
            if AS_FLOATS:
                # One step's sums are whole numbers that float32 holds.
                x, y = signs.to(tl.float32), tl.trans(own).to(tl.float32)
                total += tl.dot(x, y, input_precision="ieee").to(tl.int32)
            else:
                total = tl.dot(signs, tl.trans(own), total, out_dtype=tl.int32)
    add_tile(out, out_strides, rows, row_count, columns, column_count, total.to(tl.float64))


def sign_scores(out: Tensor, codes: Tensor, levels: Tensor) -> None:
    if not (out.numel() and (width := codes.shape[1])):
        return
    codes, levels = codes.contiguous(), levels.contiguous()
    is_aligned = not any(size % 16 for size in (width, codes.data_ptr(), levels.data_ptr()))
    as_floats = not host.multiplies_bytes(out.device)
    host.launch(
        sign_scores_kernel,
        (triton.cdiv(len(codes), _ROWS) * triton.cdiv(len(levels), _QUESTIONS), 1),
        out,
        out[None].stride(),
        codes,
        levels,
        *out.shape,
        width,
        ALIGNED=is_aligned,
        ROWS=_ROWS,
        QUESTIONS=_QUESTIONS,
        # Floats and loads of single bytes need a register each, and a whole step would spill.
        STEP=_STEP if is_aligned and not as_floats else _STEP // 2,
        AS_FLOATS=as_floats,
        num_warps=4,
        num_stages=2,
    )
