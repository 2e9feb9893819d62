"""Where the examples lie in a tensor, and where a view or an index puts them."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """The examples lie along `axis`, each `inner` entries long. They may repeat, as time first."""

    axis: int
    inner: int | None = 1  # None if the rows have been picked or reordered, as for an expert


class Pooled(enum.IntEnum):
    """A value that several examples have gone into."""

    COUNT = 1  # a length, a count or an order, such as models steer their rows by
    STATISTIC = 2


Place = Rows | Pooled
PlaceOf = Callable[[Any], Place | None]


def broadcast(rows: Rows, source: Tensor, output: Tensor) -> Place:
    """The place of `source`'s rows in an `output` that lines up with it from the last axis."""
    axis = rows.axis + output.ndim - source.ndim
    is_kept = axis >= 0 and output.shape[axis] == source.shape[rows.axis]
    return Rows(axis, rows.inner) if is_kept else Pooled.STATISTIC


def restrided(rows: Rows, count: int, source: Tensor, output: Tensor, is_view: bool) -> Rows | None:
    """The rows' place in a view or a reshaped copy, by its strides. None if one row is left."""
    before, after = (t.stride() if is_view else _strides(t.shape) for t in (source, output))
    size, stride = source.shape[rows.axis], before[rows.axis]
    axes = list(enumerate(zip(output.shape, after, strict=True)))
    if size < 2 or not source.numel():
        return next((Rows(k, None) for k, (own, _) in axes if own == size), None)
    if rows.inner and (step := stride * rows.inner):
        for k, (own, gap) in axes:
            if gap and not step % gap and own and not own % (step // gap * count):
                return Rows(k, step // gap)
    inside = [(own > 1, gap, k) for k, (own, gap) in axes if stride <= gap < stride * size]
    inside += [(False, 0, k) for k, (own, gap) in axes if gap and own * gap >= stride * size > gap]
    return Rows(max(inside)[2], None) if inside else None


def indexed(source: Tensor, key: Any, place_of: PlaceOf) -> Place | None:
    """The place of the examples in `source[key]`, where the key holds tensors or lists."""
    keys = [
        torch.tensor(part, device="cpu") if isinstance(part, list | range) else part
        for part in (key if isinstance(key, tuple) else (key,))
    ]
    own, spare = place_of(source), source.ndim - sum(map(_axes_taken, keys))
    if not any(part is ... for part in keys):
        keys.append(...)
    # The output's axes: the source's that are sliced, None for new ones, and "picks".
    axes: list[int | str | None] = []
    picks: dict[int, Tensor] = {}
    start = 0
    for part in keys:
        taken = spare if part is ... else _axes_taken(part)
        if isinstance(part, Tensor) and part.ndim:
            picks[start] = part
            axes += [] if axes[-1:] == ["picks"] else ["picks"]
        elif part is None or part is ... or isinstance(part, slice):
            axes += [None] if part is None else range(start, start + taken)
        start += taken
    if axes.count("picks") > 1:
        axes = ["picks", *(axis for axis in axes if axis != "picks")]
    first = axes.index("picks") if picks else len(axes)
    width = max((1 if _is_mask(pick) else pick.ndim for pick in picks.values()), default=1)
    places = [(pick, place) for pick in picks.values() if (place := place_of(pick))]
    found = [
        Rows(first, None) if _is_mask(pick) else Rows(first + width - pick.ndim + at.axis, at.inner)
        for pick, at in places
        if isinstance(at, Rows)
    ]
    if isinstance(own, Pooled) or any(place is Pooled.STATISTIC for _, place in places):
        return Pooled.STATISTIC if found or own is not Pooled.COUNT else own
    if own is None:
        return found[0] if found else Pooled.COUNT if places else None
    if own.axis in axes:
        at = axes.index(own.axis)
        return Pooled.STATISTIC if found else Rows(at + (width - 1) * (at > first), own.inner)
    pick = picks.get(own.axis)
    if pick is not None and not place_of(pick) and _counts_up(pick, source.shape[own.axis]):
        return Rows(first + width - pick.ndim + pick.shape.index(pick.numel()), own.inner)
    if any(rows.inner for rows in found):
        return Pooled.STATISTIC  # The data itself names a row, which may be another's.
    is_picked = any(k <= own.axis < k + _axes_taken(pick) for k, pick in picks.items())
    return Rows(found[0].axis if found else first, None) if is_picked else Pooled.STATISTIC


def _counts_up(index: Tensor, size: int) -> bool:
    """Whether `index` takes every row in turn, as in `x[torch.arange(len(x)), last]`."""
    if _is_mask(index) or not index.numel() == size == max(index.shape):
        return False
    return index.flatten().tolist() == list(range(size))


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and _is_mask(part):
        return part.ndim
    return int(not (part is None or part is ... or isinstance(part, bool)))


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
