"""The kernels in plain torch. These are their definitions.

Operands of the matrix kernels are all float32 or all float64, with any strides. An `out` that is
added to is float64. With `upper`, only its upper triangle is defined afterwards.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.kernels.operands import Factor

# How many float32 products are summed before float64 takes over.
_DEPTH = 1 << 12
LAP_TURN = 0x9E3779B1


def _block_elements(device: torch.device) -> int:
    """The size of a temporary: one that stays in a CPU's cache, or that keeps a GPU busy."""
    return 1 << (21 if device.type == "cpu" else 24)


def _row_blocks(rows: int, most: int, upper: bool) -> Iterator[tuple[slice, slice]]:
    """Blocks of rows, each with the columns that it needs."""
    step = max(1, most)
    for first in range(0, rows, step):
        yield slice(first, first + step), slice(first if upper else 0, None)


def _triangle_rows(device: torch.device) -> int:
    """The fewest rows for which a matrix product still runs at full speed."""
    return 128 if device.type == "cpu" else 2048


def layer_moments(
    a: Sequence[Tensor],
    b: Sequence[Tensor] | None = None,
    scales: Sequence[tuple[float, float]] | None = None,
) -> Tensor:
    """Float64 sums for each layer: `[L, 1]` of Σa², or with `b`, `[L, 3]` of Σa², Σb², Σ(a − b)².

    Tensors may be float64, float32, bfloat16 or float16, and are widened exactly. `scales` holds
    the two numbers that each layer's a and b are multiplied by first.
    """
    device = a[0].device
    step = _block_elements(device) // 8
    out = torch.zeros(len(a), 1 if b is None else 3, dtype=torch.float64, device=device)
    for layer, sums in enumerate(out):
        sides = [side[layer].detach().reshape(-1) for side in (a, b) if side is not None]
        for first in range(0, len(sides[0]), step):
            chunks = [side[first : first + step].double() for side in sides]
            if scales is not None:
                chunks = [chunk * scales[layer][side] for side, chunk in enumerate(chunks)]
            if b is not None:
                chunks.append(chunks[0] - chunks[1])
            sums += torch.stack([chunk.dot(chunk) for chunk in chunks])
    return out


def _products(left: Tensor, right: Tensor) -> Tensor:
    """left · rightᵀ over their last axes, in float64 if the sums are long."""
    blocks, rest = divmod(left.shape[-1], _DEPTH)
    if left.shape[-1] <= _DEPTH:
        return left @ right.mT
    total = (left[..., blocks * _DEPTH :] @ right[..., blocks * _DEPTH :].mT).double()
    # Several blocks at once, as a thin product would leave a GPU waiting for the next launch.
    size = max(total.numel(), (left.numel() + right.numel()) // blocks)
    step = max(1, _block_elements(left.device) // max(1, size)) * _DEPTH
    for first in range(0, left.shape[-1] - rest, step):
        part = slice(first, min(first + step, blocks * _DEPTH))
        x, y = (
            side[..., part].unflatten(-1, (-1, _DEPTH)).transpose(-2, -3) for side in (left, right)
        )
        total += (x @ y.mT).sum(-3, dtype=torch.float64)
    return total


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
    """out[i, j] += Σ_t Σ_u (a_it · a_ju + bias) (s_it · s_ju), i on the left and j on the right."""
    # Patches are copied to be multiplied, so a few examples go at a time.
    for (rows, la, ls), (columns, ra, rs) in itertools.product(
        _runs(left_a, left_s), _runs(right_a, right_s)
    ):
        if not upper or rows.start < columns.stop:
            _add_factored(
                out[rows, columns], la, ls, ra, rs, bias, upper and rows.start >= columns.start
            )


def _runs(a: Factor, s: Factor) -> list[tuple[slice, Factor, Factor]]:
    count = len(a.values)
    step = max(1, 8 * _block_elements(a.values.device) * count // max(1, a.values.numel()))
    if step >= count:
        return [(slice(0, a.shape[0]), a, s)]
    each, parts = a.shape[0] // count, (slice(k, k + step) for k in range(0, count, step))
    return [
        (
            slice(part.start * each, part.stop * each),
            a._replace(values=a.values[part]),
            s._replace(values=s.values[part]),
        )
        for part in parts
    ]


def _add_factored(
    out: Tensor,
    left_a: Factor,
    left_s: Factor,
    right_a: Factor,
    right_s: Factor,
    bias: bool,
    upper: bool,
) -> None:
    la, ls = left_a.matrices(), left_s.matrices()
    ra = la if right_a is left_a else right_a.matrices()
    rs = ls if right_s is left_s else right_s.matrices()
    left_positions, right_positions = la.shape[1], ra.shape[1]
    most = _block_elements(out.device) // max(1, len(ra) * right_positions)
    if upper:
        most = min(most, _triangle_rows(out.device))
    for rows, columns in _row_blocks(len(la), most // max(1, left_positions), upper):
        products = _products(la[rows].flatten(0, 1), ra[columns].flatten(0, 1))
        if bias:
            products += 1
        products *= _products(ls[rows].flatten(0, 1), rs[columns].flatten(0, 1))
        block = out[rows, columns]
        if left_positions != 1 or right_positions != 1:
            pairs = products.view(len(block), left_positions, block.shape[1], right_positions)
            products = pairs.sum(1).sum(2, dtype=torch.float64)
        block += products


def example_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    """out[i] = a_iᵀ · s_i. `out` is `[*examples, features of a, features of s]`, and is written."""
    _, positions, features = a.shape
    example_size = positions * features * math.prod(out.shape[1:-2])
    step = max(1, _block_elements(out.device) // max(1, example_size))
    for first in range(0, len(out), step):
        part = slice(first, first + step)
        inputs, gradients = (_features_first(f._replace(values=f.values[part])) for f in (a, s))
        out[part] = _products(inputs, gradients).view_as(out[part])


def squared_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    """out += Σ_i (a_iᵀ · s_i)², elementwise. `out` is `[features of a, features of s]`."""
    most = _block_elements(out.device)
    for _, own_a, own_s in _runs(a, s):
        inputs, gradients = _features_first(own_a), _features_first(own_s)
        step = max(1, most // max(1, len(inputs) * out.shape[1]))
        for sums, rows in zip(out.split(step), inputs.split(step, 1), strict=True):
            sums += _products(rows, gradients).square_().sum(0)


def _features_first(factor: Factor) -> Tensor:
    """`[examples, features, positions]`, copied along the axis that is consecutive in memory."""
    _, first_position, first_feature, end = factor.bounds
    if factor.position_axes == 0 or factor.values.stride(first_feature - 1) > 2:
        return factor.matrices().mT
    examples, positions, features = factor.shape
    order = [*range(first_position), *range(first_feature, end)]
    order += range(first_position, first_feature)
    return factor.values.permute(order).reshape(examples, features, positions)


def dense_gram(
    out: Tensor, left: Tensor, right: Tensor, *, column_axes: int = 1, upper: bool = False
) -> None:
    """out += left · rightᵀ. The last `column_axes` axes of each are summed over."""
    depth, axis = math.prod(left.shape[left.ndim - column_axes :]), -column_axes
    parts = min(left.shape[axis], left.numel() // _block_elements(out.device))
    if (
        column_axes > 1
        and parts > 1
        and not left.is_contiguous()
        and left.shape[axis:] == right.shape[axis:]
    ):
        # Patches are copied to be multiplied, so a few examples go at a time.
        for x, y in zip(left.chunk(parts, axis), right.chunk(parts, axis), strict=True):
            dense_gram(out, x, x if right is left else y, column_axes=column_axes, upper=upper)
        return
    left_rows = left.reshape(out.shape[0], depth)
    right_rows = left_rows if right is left else right.reshape(out.shape[1], depth)
    most = _triangle_rows(out.device) if upper else len(out)
    for rows, columns in _row_blocks(len(out), most, upper):
        out[rows, columns] += _products(left_rows[rows], right_rows[columns])


def pair_scores(
    out: Tensor, left_a: Tensor, left_s: Tensor, right_a: Tensor, right_s: Tensor, weights: Tensor
) -> None:
    """out[i, z] += (s_i ⊙ s_z)ᵀ · weights · (a_i ⊙ a_z), for a `[n, p]` and s `[n, q]`."""
    run = 32
    for first in range(0, len(weights), run):
        sums = torch.zeros_like(out, dtype=weights.dtype)
        for k in range(first, min(first + run, len(weights))):
            weighted = (right_a * weights[k]).mul_(right_s[:, k, None])
            sums.addcmul_(_products(left_a, weighted), left_s[:, k, None])
        out += sums


def lap_turns(laps: Tensor, buckets: int) -> Tensor:
    """The bucket offset of each lap, which is a run of `buckets` consecutive elements.

    Element e lies in bucket e + lap_turns(e // buckets), modulo `buckets`, so each lap fills every
    bucket once. With no offset, a weight's largest columns would share buckets.
    """
    return (laps % buckets).square_().remainder_(buckets).mul_(LAP_TURN).remainder_(buckets)


def sketch_gradients(out: Tensor, a: Factor, s: Factor, scales: Tensor, first: int) -> None:
    """Adds each element of scales ⊙ (a_iᵀ · s_i) to its bucket in out[i], as `lap_turns` says.

    The elements count from `first`, row by row. `out` is `[examples, buckets]` in the operands'
    dtype, with at most 2²³ columns, which are consecutive.
    """
    most, period = _block_elements(out.device), out.shape[1]
    buckets = torch.arange(period, device=out.device)
    for examples, own_a, own_s in _runs(a, s):
        inputs, gradients = _features_first(own_a), _features_first(own_s)
        step = max(1, most // max(1, len(inputs) * scales.shape[1]))
        for row in range(0, len(scales), step):
            block = _products(inputs[:, row : row + step], gradients) * scales[row : row + step]
            lap, start = divmod(first + row * scales.shape[1], period)
            laps = F.pad(block.flatten(1), (start, -(start + block.shape[1:].numel()) % period))
            laps = laps.unflatten(1, (-1, period))
            turns = lap_turns(torch.arange(lap, lap + laps.shape[1], device=out.device), period)
            places = (buckets - turns[:, None]).remainder_(period)
            out[examples] += laps.gather(2, places.expand_as(laps)).sum(1)


def sign_scores(out: Tensor, codes: Tensor, levels: Tensor) -> None:
    """out[i, z] += Σ ±levels[z, j · bytes + b], with + where bit j of codes[i, b] is set.

    `codes` is uint8 `[n, bytes]`, with at most 2²⁰ bytes, and `levels` is int8 `[m, 8 · bytes]`.
    Partial sums are whole numbers that float32 holds, so the result is exact.
    """
    planes = torch.arange(8, dtype=torch.uint8, device=out.device)[:, None]
    step = max(1, _block_elements(out.device) // max(1, levels.shape[1]))
    wide = levels.float()
    for sums, rows in zip(out.split(step), codes.split(step), strict=True):
        bits = (rows[:, None] >> planes & 1).flatten(1).float()
        sums += _products(bits.mul_(2).sub_(1), wide)
