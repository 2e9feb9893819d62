"""Recognizes the form of a user's data."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from gengap_fast.common.memory import room_for_data
from gengap_fast.common.messages import Refusal, listed
from gengap_fast.data.batches import Batch
from gengap_fast.data.collating import Collate, Collation, batches_in
from gengap_fast.data.examples import Examples
from gengap_fast.data.loaders import loader_source
from gengap_fast.data.parts import split, whole_batch
from gengap_fast.data.sources import DataSource, Indexed, Items, Sequential
from gengap_fast.data.trees import has_rows, is_array_like, is_graph, leaves, map_leaves, normalized

# The accepted forms of data, as docs/data.md lists them. An object that is only `Sized` is read by
# index, as a `Dataset` is.
Data = (
    Tensor
    | np.ndarray[Any, Any]
    | tuple[object, ...]
    | Mapping[str, object]
    | Dataset[Any]
    | DataLoader[Any]
    | Iterable[object]
    | Sized
)

_LOOKED_AT = 16


def read_examples(
    data: Data,
    name: str,
    collate_fn: Collate | None = None,
    max_memory: float | str | None = None,
    seed: int = 0,
) -> Examples:
    """Wraps a user's data as `Examples`, in its own order. `seed` is for random augmentation."""
    if isinstance(data, Examples):
        return data
    if collate_fn is not None and not callable(collate_fn):
        raise Refusal("collate_fn must be a function from a list of examples to a batch.")
    if isinstance(data, DataLoader):
        # Accelerate's loaders wrap the user's.
        found = loader_source(getattr(data, "base_dataloader", data), name, seed)
    else:
        found = _source(data, name, collate_fn, seed)
    if isinstance(found, Batch):
        return Examples.of(found)
    return Examples.from_source(found, name, room_for_data(max_memory, isinstance(data, Iterator)))


def _source(data: Any, name: str, collate: Collate | None, seed: int) -> DataSource | Batch:
    collation = Collation(collate, name)
    data = data.tensors if type(data) is TensorDataset else data
    # A loader yields its pairs as lists.
    if isinstance(data, list) and len(data) == 2 and hasattr(data[1], "__array__"):
        data = tuple(data)
    if type(data).__name__ == "DataFrame" and any(map(is_array_like, data.head(1).values.flat)):
        data = dict(data)  # Its columns are not the features of one input.
    if type(data).__name__ in ("DatasetDict", "IterableDatasetDict"):
        raise Refusal(f"{name} has the splits {listed(data)}. Pass one of them.")
    if is_graph(data):
        data = data if hasattr(data, "to_data_list") else [data]
    elif _is_columns(data):
        if collate is None and (batch := _as_one_batch(data, name)) is not None:
            return batch
        data = _Rows(data, name)
    elif isinstance(data, str | bytes) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise Refusal(
            f"{name} is a {type(data).__name__}. Pass an (inputs, targets) pair, a tensor, a "
            "mapping of tensors, a Dataset, a list of examples, a DataLoader or an iterable of "
            "batches."
        )
    elif isinstance(data, IterableDataset) or not (
        hasattr(data, "__getitem__") and hasattr(data, "__len__")
    ):
        if collate is None and not isinstance(data, IterableDataset):
            return Sequential(data, functools.partial(batches_in, name=name), seed)
        return Sequential(data, lambda item: collation([item]), seed)
    elif isinstance(data, Sequence) and collate is None and not _holds_examples(data, name):
        return Sequential(data, functools.partial(batches_in, name=name), seed)
    return Indexed(Items(data, range(len(data)), collation, name, seed), {})


def _is_columns(data: Data) -> bool:
    """Whether `data` is columnar: one tree, with the examples along each of its leaves."""
    if isinstance(data, tuple):
        return len(data) == 2 or (bool(data) and all(map(is_array_like, data)))
    return isinstance(data, Mapping) or is_array_like(data)


def _as_one_batch(data: Data, name: str) -> Batch | None:
    """Columnar data as one batch. None if its rows are ragged, in lists, or on a disk."""
    columns = _columns_of(data)
    is_listed = isinstance(data, Mapping) and any(
        isinstance(c, list) and not is_array_like(c) for c in columns
    )
    is_even = len(set(map(len, columns))) == 1
    if any(map(_is_on_disk, columns)) or (is_listed and is_even):
        return None
    try:
        batch = whole_batch(data, name)
    except (ValueError, TypeError):
        is_ragged = any(isinstance(c, list) and is_array_like(c) for c in columns)
        if any(isinstance(c, list) for c in columns) and (is_even or is_ragged):
            return None
        raise
    # pandas keeps lists as objects.
    firsts = (
        x.flat[0]
        for x in leaves((batch.inputs, batch.targets))
        if isinstance(x, np.ndarray) and x.size
    )
    return None if any(map(is_array_like, firsts)) else batch


def _is_on_disk(column: Any) -> bool:
    """Whether `column` is a memory map, HDF5 or Zarr data, or a Hugging Face datasets column."""
    is_lazy_list = isinstance(column, Sequence) and type(column).__module__.startswith("datasets.")
    return isinstance(column, np.memmap) or hasattr(type(column), "chunks") or is_lazy_list


class _Rows:
    """Presents columnar data as a data set that is indexed by row."""

    def __init__(self, columns: Any, name: str) -> None:
        self._tree = _with_dicts(columns)
        if len(lengths := sorted(set(map(len, _columns_of(columns))))) != 1:
            raise Refusal(
                f"{name} has columns of the lengths {lengths}. Each needs one row for each example."
            )
        self._count = lengths[0]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        def row(column: Any) -> Any:
            return getattr(column, "iloc", column)[index] if _is_column(column) else column

        return map_leaves(row, self._tree)


def _columns_of(data: Any) -> list[Any]:
    return list(filter(_is_column, leaves(_with_dicts(data))))


def _with_dicts(data: Any) -> Any:
    return map_leaves(lambda x: _with_dicts(dict(x)) if isinstance(x, Mapping) else x, data)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | range) or _is_on_disk(value) or getattr(value, "ndim", 0) > 0


def _holds_examples(values: Sequence[Any], name: str) -> bool:
    """Whether a list holds single examples and not batches. Raises if that is ambiguous.

    A label with no axis, or lengths that differ, show that the entries are examples.
    """
    are_numbers, has_misfit = bool(values), False
    for value in itertools.islice(values, _LOOKED_AT):
        if is_graph(value):
            return not hasattr(value, "to_data_list")
        try:
            inputs = whole_batch(value, name).inputs
        except (ValueError, TypeError):
            if not _starts_like_a_batch(value):
                return True
            has_misfit = True
            continue
        ids = inputs.get("input_ids") if isinstance(inputs, dict) else None
        if isinstance(ids, Tensor) and ids.ndim == 1:
            return True
        are_numbers &= all(x.ndim == 1 for x in leaves(inputs) if isinstance(x, Tensor))
        are_numbers &= not any(isinstance(x, np.ndarray) for x in leaves(inputs))
    if are_numbers or has_misfit:
        other = "with a tensor that has no row for each" if has_misfit else "of single numbers"
        raise Refusal(
            f"{name} is a list whose entries could be examples, or batches {other}. For "
            "examples, pass collate_fn=torch.utils.data.default_collate. For batches, pass "
            f"DataLoader({name}, batch_size=None)."
        )
    return False


def _starts_like_a_batch(value: Any) -> bool:
    """Whether its first input has several rows of features, and its targets as many rows."""
    try:
        inputs, targets, _ = split(normalized(value), "")
    except (ValueError, TypeError):
        return False
    first, *_ = (*filter(has_rows, leaves(inputs)), None)
    counts = {len(leaf) for leaf in leaves(targets) if has_rows(leaf)}
    return isinstance(first, Tensor) and first.ndim > 1 and counts == {len(first)} != {1}
