"""Columns of integer or text labels, from tensors, arrays, lists and pandas."""

import itertools
import numbers
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal, listed
from gengap_fast.common.tensors import require_unmasked
from gengap_fast.ecosystems.pandas import index_of, is_interval, require_one_order

# An integer or a text for each example. A pandas column is an iterable too.
Labels = Tensor | NDArray[Any] | Iterable[object]
Names = Tensor | tuple[str, ...]
Codes = NDArray[np.int64]

# What NumPy and pandas make of a missing value among text.
_MISSING_AS_TEXT = ("", "nan", "NaN", "<NA>")


class Column(NamedTuple):
    values: list[Any]  # those present, which are all integers or all text
    codes: Codes  # each entry's index into them


def as_array(values: Any, name: str) -> NDArray[Any]:
    """Converts to an array. Lists keep their objects, or NumPy would turn mixed ones to text."""
    require_unmasked(values, name)
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return np.asarray(values.double() if values.is_floating_point() else values)
    return np.asarray(values) if hasattr(values, "__array__") else np.array(values, dtype=object)


def joined_batches(labels: Any, name: str) -> Any:
    """Labels that were collected batch by batch, as one column. Others stay as they are."""
    if not isinstance(labels, list | tuple) or not labels:
        return labels
    if not all(isinstance(part, Tensor | np.ndarray | list | tuple) for part in labels):
        return labels
    parts = [np.atleast_1d(as_array(part, name)) for part in labels]
    if len({part.shape[1:] for part in parts}) > 1:
        raise Refusal(f"{name} is a list of batches, and their examples differ in shape.")
    if len({part.dtype.kind for part in parts}) > 1:
        # NumPy would turn numbers beside text into text.
        parts = [part.astype(object) for part in parts]
    is_table = len({part.shape for part in parts}) == 1 and isinstance(
        parts[0].flat[0] if parts[0].size else None, numbers.Real | np.bool_
    )
    return np.stack(parts) if is_table and is_one_hot(np.stack(parts)) else np.concatenate(parts)


def is_one_hot(rows: Any) -> bool:
    """Whether a tensor or an array is a matrix of one-hot rows."""
    is_table = rows.ndim == 2 and min(rows.shape) > 1
    return is_table and bool(((rows != 0).sum(1) == 1).all() and (rows.sum(1) == 1).all())


def read_column(labels: Any, name: str) -> Column:
    if type(labels) is list and labels and isinstance(labels[0], str):
        values, codes = _hashed(labels, name)
    elif (array := _flat(as_array(joined_batches(labels, name), name), name)).dtype.kind in "biuf":
        values, codes = _counted(array)
    else:
        values, codes = _hashed(array.tolist(), name)
    values = [_plain(value, name) for value in values]
    if len(set(map(type, values))) > 1:
        raise Refusal(f"{name} must be all integers or all text, and has both.")
    return Column(values, codes)


def shared_codes(columns: Mapping[str, Any]) -> tuple[Names, list[Codes]]:
    """All the labels that occur, ascending, and each column as indices into them."""
    read = {name: read_column(labels, name) for name, labels in columns.items()}
    text = [name for name, column in read.items() if isinstance(column.values[0], str)]
    if 0 < len(text) < len(read):
        raise Refusal(
            f"There is text in {listed(text)}, and there are integers in "
            f"{listed(name for name in read if name not in text)}. Name the classes alike in all."
        )
    require_one_spelling({name: column.values for name, column in read.items()})
    names = sorted({value for column in read.values() for value in column.values})
    places = {value: place for place, value in enumerate(names)}
    codes = [np.array([places[v] for v in column.values])[column.codes] for column in read.values()]
    return tuple(names) if text else torch.tensor(names, device="cpu"), codes


def require_one_spelling(sides: Mapping[str, Iterable[Any]]) -> None:
    """Raises for labels like "Cat" and "cat ", unless some side has both as separate classes."""
    spellings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for side, labels in sides.items():
        for label in labels:
            if isinstance(label, str):
                spellings[_folded(label)][label].add(side)
    for homes in spellings.values():
        for (first, here), (second, there) in itertools.combinations(homes.items(), 2):
            if here.isdisjoint(there):
                raise Refusal(
                    f"{min(here)} has the label {first!a} and {min(there)} has {second!a}, which "
                    "differ only in case, outer spaces or Unicode form. Spell a class alike in all."
                )


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", label).casefold()).strip()


def require_paired(columns: Mapping[str, Any]) -> None:
    """Raises unless the columns pair by position: equal lengths, no reordered pandas index."""
    (first, head), *others = columns.items()
    for name, column in others:
        if len(column) != len(head):
            raise Refusal(
                f"{first} has {len(head)} entries and {name} has {len(column)}. Each needs one for "
                "every example."
            )
    require_one_order({name: index_of(column) for name, column in columns.items()})


def class_labels(names: Names) -> list[str]:
    return [str(name) for name in (names.tolist() if isinstance(names, Tensor) else names)]


def _flat(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise Refusal(
            f"{name} has shape {array.shape}, and needs one label for each example. "
            "For logits, probabilities or one-hot rows, pass their argmax."
        )
    if not array.size:
        raise Refusal(f"{name} is empty.")
    return array.reshape(-1)


def _counted(array: NDArray[Any]) -> Column:
    if array.dtype.kind in "iu" and array.min() >= 0 and array.max() < len(array):
        # Counting is several times quicker than sorting.
        is_present = np.bincount(array.astype(np.int64, copy=False)) > 0
        return Column(np.flatnonzero(is_present).tolist(), (is_present.cumsum() - 1)[array])
    distinct, codes = np.unique(array, return_inverse=True)
    return Column(distinct.tolist(), codes)


def _hashed(entries: list[Any], name: str) -> Column:
    index: dict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        codes = np.fromiter(map(index.__getitem__, entries), np.int64, len(entries))
    except TypeError as error:
        raise Refusal(f"{name} needs one label for each example, not a list.") from error
    return Column(list(index), codes)


def _plain(value: Any, name: str) -> int | str:
    if isinstance(value, Tensor | np.generic):
        value = value.item()
    if isinstance(value, str | bytes) or is_interval(value):
        value = value.decode() if isinstance(value, bytes) else str(value)
        if value.strip() in _MISSING_AS_TEXT:
            raise Refusal(
                f"{name} holds {value!r}, which is a missing value. Leave those examples out, or "
                "give them a class with another name."
            )
        return value  # type: ignore[no-any-return]
    if isinstance(value, numbers.Real) and abs(value) < 1 << 63 and value % 1 == 0:  # type: ignore[operator]
        return int(value)  # type: ignore[call-overload, no-any-return]
    raise Refusal(
        f"{name} must be all integers or all text, with none missing, and holds {value!r:.40}. "
        "Scores and continuous values must be made classes first."
    )
