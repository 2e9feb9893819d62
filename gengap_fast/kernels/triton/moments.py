"""The float64 sums of a², b² and (a − b)² for every layer, through a table of pointers."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gengap_fast.kernels.triton import launch as host

_CHUNK = 1 << 15
_BLOCK = 2048
_ELEMENT_TYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}


@triton.jit
def _pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(TYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load_wide(cells: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # A load is only as wide as its mask is known to be regular, so whole blocks have none.
    values = tl.load(cells) if mask is None else tl.load(cells, mask, other=0.0)
    if values.dtype == tl.bfloat16:
        # By its bits, as Triton's interpreter converts subnormal values wrongly.
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    values = values.to(tl.float64)
    if scale is not None:
        values *= scale
    return values


@triton.jit
def _add_block(
    sums: tl.tuple,
    a: tl.tensor,
    b: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
) -> tl.tuple:
    aa, bb, dd = sums
    x = _load_wide(a + index, mask, scale_a)
    aa += x * x
    if b is not None:
        y = _load_wide(b + index, mask, scale_b)
        bb += y * y
        dd += (x - y) * (x - y)
    return aa, bb, dd


@host.kernel
def chunk_moments_kernel(
    partials: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    layer_count: tl.tensor,
    A_TYPE: tl.constexpr,
    B_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `table` is a layer's first chunk, its length, and the addresses of a and b."""
    chunk = tl.program_id(0).to(tl.int64)
    layer = tl.full((), 0, tl.int32)
    beyond = layer + layer_count
    while beyond - layer > 1:
        middle = (layer + beyond) // 2
        reached = tl.load(table + 4 * middle) <= chunk
        layer, beyond = tl.where(reached, middle, layer), tl.where(reached, beyond, middle)
    row = table + 4 * layer
    first = (chunk - tl.load(row)) * CHUNK
    count = tl.minimum(tl.load(row + 1) - first, CHUNK).to(tl.int32)
    a = _pointer(tl.load(row + 2), A_TYPE, ALIGNED) + first
    b = None if B_TYPE is None else _pointer(tl.load(row + 3), B_TYPE, ALIGNED) + first
    scale_a = None if scales is None else tl.load(scales + 2 * layer)
    scale_b = None if scales is None else tl.load(scales + 2 * layer + 1)

    zeros = tl.zeros((BLOCK,), tl.float64)
    sums = (zeros, zeros, zeros)
    lanes = tl.arange(0, BLOCK)
    whole = count // BLOCK
    for block in range(whole):
        sums = _add_block(sums, a, b, block * BLOCK + lanes, None, scale_a, scale_b)
    if whole * BLOCK < count:
        index = whole * BLOCK + lanes
        sums = _add_block(sums, a, b, index, index < count, scale_a, scale_b)
    for moment in tl.static_range(3):
        tl.store(partials + 3 * chunk + moment, tl.sum(sums[moment]))


@host.kernel
def layer_totals_kernel(
    out: tl.tensor, partials: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Adds up each layer's chunks in a fixed order. `table` has a last row that ends them."""
    layer = tl.program_id(0)
    first, end = tl.load(table + 4 * layer), tl.load(table + 4 * layer + 4)
    moments = tl.arange(0, 4)
    sums = tl.zeros((BLOCK, 4), tl.float64)
    for block in range(first, end, BLOCK):
        chunks = block + tl.arange(0, BLOCK)
        mask = (chunks < end)[:, None] & (moments < 3)[None, :]
        sums += tl.load(partials + 3 * chunks[:, None] + moments[None, :], mask, other=0.0)
    tl.store(out + 3 * layer + moments, tl.sum(sums, 0), moments < 3)


def _as_runs(sides: Sequence[Tensor]) -> Sequence[Tensor]:
    """The sides of a layer as unbroken runs of memory in one order, copied only if they are not."""
    if not all(side.is_contiguous() for side in sides):
        order = sorted(range(sides[0].ndim), key=sides[0].stride, reverse=True)
        sides = [side.detach().permute(order).contiguous() for side in sides]
    return [side.resolve_neg() if side.is_neg() else side for side in sides]


def _upload(rows: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies `rows` to `device` from pinned memory, so the host does not wait for the GPU."""
    values = torch.tensor(rows, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return values.to(device, non_blocking=True)


def _group_moments(
    layers: Sequence[Sequence[Tensor]], scales: Sequence[tuple[float, float]] | None, aligned: bool
) -> Tensor:
    """The `[L, 3]` sums of `layer_moments` for layers that share their dtypes."""
    example = layers[0]
    device = example[0].device
    chunks = (triton.cdiv(sides[0].numel(), _CHUNK) for sides in layers)
    *starts, chunk_count = itertools.accumulate(chunks, initial=0)
    rows = [
        (start, sides[0].numel(), sides[0].data_ptr(), sides[-1].data_ptr())
        for start, sides in zip(starts, layers, strict=True)
    ]
    table = _upload([*rows, (chunk_count, 0, 0, 0)], torch.int64, device)
    partials = table.new_empty(max(chunk_count, 1), 3, dtype=torch.float64)
    out = partials.new_empty(len(layers), 3)
    if chunk_count:
        host.launch(
            chunk_moments_kernel,
            (chunk_count,),
            partials,
            table,
            None if scales is None else _upload(scales, torch.float64, device),
            len(layers),
            A_TYPE=_ELEMENT_TYPES[example[0].dtype],
            B_TYPE=_ELEMENT_TYPES[example[1].dtype] if len(example) == 2 else None,
            ALIGNED=aligned,
            CHUNK=_CHUNK,
            BLOCK=_BLOCK,
            num_warps=8,
        )
    host.launch(layer_totals_kernel, (len(layers),), out, partials, table, BLOCK=256)
    return out


def layer_moments(
    a: Sequence[Tensor],
    b: Sequence[Tensor] | None = None,
    scales: Sequence[tuple[float, float]] | None = None,
) -> Tensor:
    layers = [_as_runs(sides) for sides in zip(*([a] if b is None else [a, b]), strict=True)]
    groups: dict[tuple[bool, torch.dtype, torch.dtype], list[int]] = defaultdict(list)
    for index, sides in enumerate(layers):
        aligned = all(side.data_ptr() % 16 == 0 for side in sides)
        groups[aligned, sides[0].dtype, sides[-1].dtype].append(index)

    parts = [
        _group_moments(
            [layers[index] for index in members],
            None if scales is None else [scales[index] for index in members],
            aligned,
        )
        for (aligned, _, _), members in groups.items()
    ]
    out = parts[0]
    if len(parts) > 1:
        order = [index for members in groups.values() for index in members]
        places = sorted(range(len(order)), key=order.__getitem__)
        out = torch.cat(parts)[_upload(places, torch.int64, out.device)]
    return out[:, :1] if b is None else out
