"""Batches of examples, and a data set as a fixed list of them."""

import itertools
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.tensors import from_array, require_unmasked


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to the leaves of nested dicts and tuples, which `others` mirror."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple):
        items = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def has_rows(leaf: Any) -> bool:
    """Whether a leaf holds one entry an example. The others, such as flags, hold for all."""
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def normalized(value: Any) -> Any:
    """A user's nested values as dicts and tuples of tensors. Lists of text become object arrays."""
    require_unmasked(value, "The data")
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, Mapping):
        return {key: normalized(item) for key, item in value.items()}
    if is_array_like(value):
        array = np.asarray(value)
        return from_array(array) if array.dtype.kind in "biufc" else array.astype(object)
    if isinstance(value, list | tuple):
        items = [normalized(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def is_array_like(value: Any) -> bool:
    """Tensors, arrays, pandas objects, and lists of plain numbers or text."""
    if isinstance(value, list | range):
        first: Any = value
        while isinstance(first, list | range) and len(first):
            first = first[0]
        return isinstance(first, numbers.Number | np.generic | str | list | range)
    return hasattr(value, "__array__")


@dataclass(frozen=True)
class Batch:
    inputs: Any  # a tensor, a tuple of positional arguments, or a dict of keyword arguments
    targets: Any  # None if there are none
    rows: Tensor  # each example's number in its data set
    source: str  # the argument that it came from
    from_labels: bool = False  # whether the targets were a mapping's "labels"

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, position: int) -> str:
        return f"example {int(self.rows[position])} of {self.source}"

    def take(self, which: slice | list[int] | np.ndarray[Any, Any]) -> "Batch":
        def pick(leaf: Any) -> Any:
            if isinstance(which, np.ndarray) and isinstance(leaf, Tensor) and leaf.ndim:
                return leaf.index_select(0, torch.from_numpy(which).to(leaf.device))
            return leaf[which] if has_rows(leaf) else leaf

        inputs, targets, rows = map_leaves(pick, (self.inputs, self.targets, self.rows))
        return replace(self, inputs=inputs, targets=targets, rows=rows)

    def layout(self) -> Hashable:
        """Equal for batches that can be joined."""

        def describe(leaf: Any) -> Any:
            if has_rows(leaf):
                return str((leaf.shape[1:], leaf.dtype, getattr(leaf, "device", None)))
            return leaf if isinstance(leaf, numbers.Number | str | None) else id(leaf)

        return repr(map_leaves(describe, (self.inputs, self.targets))), self.from_labels

    def example_size(self) -> int:
        return sum(int(np.prod(leaf.shape[1:])) for leaf in leaves(self.inputs) if has_rows(leaf))


def _joined(batches: list[Batch]) -> Batch:
    def join(*parts: Any) -> Any:
        if not has_rows(parts[0]):
            return parts[0]
        return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)

    if len(batches) == 1:
        return batches[0]
    inputs, targets, rows = map_leaves(join, *((b.inputs, b.targets, b.rows) for b in batches))
    return replace(batches[0], inputs=inputs, targets=targets, rows=rows)


class Examples:
    """A data set, read once. Each segment is a run of examples of one shape."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        runs = itertools.groupby(batches, Batch.layout)
        self.segments = [_joined(list(run)) for _, run in runs]
        self._starts = list(itertools.accumulate(map(len, self.segments), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def batches(self, size: int, span: range | None = None, parts: int = 1) -> Iterator[Batch]:
        """The examples at the positions `span`, in near-equal batches of at most `size`."""
        span = range(len(self)) if span is None else span
        for start, segment in zip(self._starts, self.segments, strict=False):
            inside = range(max(span.start - start, 0), min(span.stop - start, len(segment)))
            for part in split_evenly(inside, size, parts if len(self.segments) < parts else 1):
                yield segment.take(slice(part.start, part.stop))

    def sample(self, most: int) -> "Examples":
        """The same few each time."""
        return self.subset(torch.from_numpy(np.random.RandomState(0).permutation(len(self)) < most))

    def subset(self, chosen: Tensor) -> "Examples":
        """The examples for which the mask `chosen` is true."""
        masks = chosen.split([len(segment) for segment in self.segments])
        return Examples(
            segment.take(mask.nonzero()[:, 0].tolist())
            for segment, mask in zip(self.segments, masks, strict=True)
            if mask.any()
        )


def split_evenly(span: range, most: int, parts: int = 1) -> list[range]:
    """Into a multiple of `parts` runs, if there are enough elements."""
    count = min(len(span), -(-len(span) // (most * parts)) * parts)
    return [span[len(span) * k // count : len(span) * (k + 1) // count] for k in range(count)]


def require_finite(tensors: Sequence[tuple[str, Tensor]], what: str, batch: Batch) -> None:
    # A sum is the cheapest test. If it only overflowed, the search finds nothing.
    if not tensors or torch.stack([tensor.sum() for _, tensor in tensors]).isfinite().all():
        return
    for name, tensor in tensors:
        finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
        if not finite.all():
            example = batch.name(int((~finite).nonzero()[0]))
            raise ValueError(
                f"The {what.format(name)} is not finite for {example}. "
                "Check that example, and the weights, for NaN or infinity. If it has no label, "
                "the loss may divide by their number: use .clamp_min(1) on that."
            )
