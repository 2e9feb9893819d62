"""Whether a user's `collate_fn` gives one row for each example, in their order.

It is called once, as ever: a second call could draw random numbers, or change the examples.
"""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.data.parts import split
from gengap_fast.data.trees import leaves, normalized, tensors_in
from gengap_fast.ecosystems.transformers import LABEL_KEYS

Array = NDArray[Any]


@dataclass
class Vouching:
    """Collates, and returns the batch with whether its order is kept, or None if it cannot show."""

    collate: Callable[[Any], Any]

    def __call__(self, items: Any) -> tuple[Any, bool | None]:
        # Read first, as collating may sort the list or pop its labels.
        labels, columns, is_kept = None, [], False
        with contextlib.suppress(Refusal, KeyError):
            labels = _single_labels(items)
            columns = [] if labels else [*zip(*map(_arrays, items), strict=False)]
        batch = self.collate(items)
        with contextlib.suppress(Refusal):
            if labels:
                is_kept = _are_same_labels(labels, split(normalized(batch), "").targets)
            elif columns:
                is_kept = _has_rows(columns, normalized(batch))
        return batch, None if is_kept and labels and len({*labels}) == 1 < len(labels) else is_kept


def _single_labels(items: Any) -> list[Any] | None:
    """Each item's target, if that is one number or one text."""
    labels = []
    for item in items:
        if isinstance(item, tuple | list) and len(item) == 2:
            # Some data sets put the label first.
            label = next((part for part in item[::-1] if _is_number(part)), item[1])
        elif hasattr(item, "keys"):
            label = next((item[key] for key in (*LABEL_KEYS, "y") if key in item), None)
        else:
            return None
        if not (_is_number(label) or isinstance(label, str)):
            return None
        labels.append(label.item() if hasattr(label, "item") else label)
    return labels


def _is_number(value: Any) -> bool:
    is_array = isinstance(value, Tensor | np.ndarray | np.generic) and value.reshape(-1).shape == (
        1,
    )
    return is_array or isinstance(value, numbers.Real)


def _are_same_labels(labels: list[Any], targets: Any) -> bool:
    """Collating may number the classes, or shift or scale the values."""
    if not isinstance(targets, Tensor) or not targets.numel() == len(labels) == len(targets):
        return False
    found = targets.flatten().tolist()
    if isinstance(labels[0], str):
        return len({*zip(labels, found, strict=True)}) == len({*labels}) == len({*found})
    steps = np.diff(np.array(found, float)[np.argsort(labels, kind="stable")])
    return bool((steps >= 0).all() and not steps[np.diff(np.sort(labels) * 1.0) == 0].any())


def _arrays(item: Any) -> list[Array]:
    return [_array(x) for x in leaves(normalized(item)) if isinstance(x, Tensor) and x.ndim]


def _array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def _has_rows(columns: list[tuple[Array, ...]], batch: Any) -> bool:
    """Whether the first column that tells the items apart is in the batch, padded or cut."""
    differing = (c for c in columns if not all(np.array_equal(c[0], other) for other in c[1:]))
    column = next(differing, columns[0])
    for rows in _candidates([t for t in tensors_in(batch) if t.shape[:1] == (len(column),)]):
        if rows.ndim == column[0].ndim + 1 and any(
            all(_overlap(own, row, from_end) for own, row in zip(column, rows, strict=True))
            for from_end in (False, True)
        ):
            return True
    return False


def _candidates(tensors: list[Tensor]) -> Iterator[Array]:
    yield from map(_array, tensors)
    # Masked language modelling moves some tokens to the labels.
    for ids in filter(is_labels, tensors):
        for labels in filter(is_labels, tensors):
            if labels.shape == ids.shape and labels is not ids:
                yield _array(torch.where(labels == IGNORED_LABEL, ids, labels))


def _overlap(own: Array, row: Array, from_end: bool) -> bool:
    sizes = map(min, own.shape, row.shape)
    part = tuple(slice(-size, None) if from_end else slice(size) for size in sizes)
    return np.array_equal(own[part], row[part], equal_nan=True)
