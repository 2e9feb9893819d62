"""Recognizes the form of a user's data."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from gengap_fast.common.memory import room_for_data
from gengap_fast.common.messages import Refusal, listed
from gengap_fast.data.batches import Batch
from gengap_fast.data.collating import Collate, Collation, batches_in
from gengap_fast.data.draws import Draws, underlying
from gengap_fast.data.examples import Examples, Origin
from gengap_fast.data.loaders import is_weighted, loader_source
from gengap_fast.data.parts import split, whole_batch
from gengap_fast.data.sources import DataSource, Indexed, Items, Sequential
from gengap_fast.data.trees import has_rows, is_array_like, leaves, map_leaves, normalized
from gengap_fast.ecosystems.datasets import has_splits, is_lazy_column
from gengap_fast.ecosystems.geometric import is_batch_of_graphs, is_graph
from gengap_fast.ecosystems.pandas import Axes, axes_of, by_position, is_frame, require_same_columns
from gengap_fast.ecosystems.scipy import DenseRows, is_sparse
from gengap_fast.ecosystems.transformers import is_one_text, is_tokenized
from gengap_fast.ecosystems.wrappers import unwrapped_data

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
# The arguments that hold training data. Any other gets random draws of its own.
_TRAINING = ("train", "data")


def read_examples(
    data: Data,
    name: str,
    collate_fn: Collate | None = None,
    max_memory: float | str | None = None,
    seed: int = 0,
    beside: Collection[Examples] = (),
    is_apart: bool | None = None,
) -> Examples:
    """Wraps a user's data as `Examples`, in its own order.

    `seed` is for random augmentation, and `beside` is the data that the call has opened so far.
    `is_apart` says whether its draws are not those of training data, if `beside` cannot.
    """
    if isinstance(data, Examples):
        return data
    if collate_fn is not None and not callable(collate_fn):
        raise Refusal("collate_fn must be a function from a list of examples to a batch.")
    data = unwrapped_data(data)
    root, form = underlying(data), _plain_form(data)
    axes = axes_of(_columns_of(form), name) if _is_columns(form) else Axes()
    for other in beside:
        require_same_columns({other.source: other.origin.axes.columns, name: axes.columns})
    if is_apart is None:
        is_apart = name not in _TRAINING and all(x.origin.underlying is not root for x in beside)

    def opened(draws: Draws) -> DataSource | Batch:
        if isinstance(form, DataLoader):
            return loader_source(form, name, draws)
        return _source(form, name, collate_fn, draws)

    source, is_one_shot = opened(Draws(seed, is_apart)), isinstance(data, Iterator)
    has_other_draws = (is_apart or root is not data) and not (
        is_one_shot or isinstance(source, Batch)
    )
    is_list_of_batches = isinstance(source, Sequential) and isinstance(form, Sequence)
    origin = Origin(
        root,
        axes,
        isinstance(form, DataLoader) and is_weighted(form),
        _doubtful_entry(form, name) if is_list_of_batches else None,
        (lambda: opened(Draws(seed, ignores_subsets=True))) if has_other_draws else None,
    )
    return Examples.from_source(source, name, room_for_data(max_memory, is_one_shot), origin)


def as_indexable(data: Any, name: str, collate: Collate | None) -> Any:
    """`data` with its own items by index, or None if it is a stream or holds batches."""
    if _is_columns(form := _plain_form(data)) and not isinstance(data, TensorDataset):
        axes_of(_columns_of(form), name)
        return _Rows(_with_dense_rows(form), name)
    if isinstance(data, IterableDataset | str) or not hasattr(data, "__getitem__"):
        return None
    has_batches = isinstance(data, Sequence) and collate is None and not _holds_examples(data, name)
    return data if isinstance(data, Sized) and not has_batches else None


def examples_or_batches(name: str, kind: str) -> Refusal:
    return Refusal(
        f"{name} is a list whose entries could be examples, or batches {kind}. For examples, pass "
        f"collate_fn=torch.utils.data.default_collate. For batches, pass DataLoader({name}, "
        "batch_size=None)."
    )


def _plain_form(data: Any) -> Any:
    data = data.tensors if type(data) is TensorDataset else data
    # A loader yields its pairs as lists.
    if isinstance(data, list) and len(data) == 2 and hasattr(data[1], "__array__"):
        return tuple(data)
    if is_frame(data) and any(map(is_array_like, data.head(1).values.flat)):
        return dict(data)  # Its columns are not the features of one input.
    return data


def _source(data: Any, name: str, collate: Collate | None, draws: Draws) -> DataSource | Batch:
    collation, of_batches = Collation(collate, name), functools.partial(batches_in, name=name)
    if has_splits(data):
        raise Refusal(f"{name} has the splits {listed(data)}. Pass one of them.")
    if is_graph(data):
        data = data if is_batch_of_graphs(data) else [data]
    elif _is_columns(data):
        data = _with_dense_rows(data)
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
            return Sequential(data, of_batches, draws)
        return Sequential(data, lambda item: collation([item]), draws)
    elif isinstance(data, Sequence) and collate is None and not _holds_examples(data, name):
        return Sequential(data, of_batches, draws, may_shuffle=False)
    return Indexed(Items(data, range(len(data)), collation, name, draws), {})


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
    if any(map(_is_read_by_row, columns)) or (is_listed and is_even):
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


def _is_read_by_row(column: Any) -> bool:
    """Whether `column` is read by row: a memory map, HDF5, Zarr, a lazy or a sparse column."""
    is_stored = isinstance(column, np.memmap | DenseRows) or hasattr(type(column), "chunks")
    return is_stored or is_lazy_column(column)


class _Rows:
    """Presents columnar data as a data set that is indexed by row."""

    def __init__(self, columns: Any, name: str) -> None:
        self._tree = columns
        if len(lengths := sorted(set(map(len, _columns_of(columns))))) != 1:
            raise Refusal(
                f"{name} has columns of the lengths {lengths}. Each needs one row for each example."
            )
        self._count = lengths[0]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        def row(column: Any) -> Any:
            return by_position(column)[index] if _is_column(column) else column

        return map_leaves(row, self._tree)


def _columns_of(data: Any) -> list[Any]:
    return list(filter(_is_column, leaves(_with_dicts(data))))


def _with_dense_rows(data: Any) -> Any:
    return map_leaves(lambda x: DenseRows(x) if is_sparse(x) else x, _with_dicts(data))


def _with_dicts(data: Any) -> Any:
    return map_leaves(lambda x: _with_dicts(dict(x)) if isinstance(x, Mapping) else x, data)


def _is_column(value: Any) -> bool:
    return (
        isinstance(value, list | range) or _is_read_by_row(value) or getattr(value, "ndim", 0) > 0
    )


def _holds_examples(values: Sequence[Any], name: str) -> bool:
    """Whether a list holds single examples and not batches. Raises if that is ambiguous.

    A label with no axis, or lengths that differ, show that the entries are examples.
    """
    are_numbers, has_misfit = bool(values), False
    for value in itertools.islice(values, _LOOKED_AT):
        if is_graph(value):
            return not is_batch_of_graphs(value)
        try:
            inputs = whole_batch(value, name).inputs
        except (ValueError, TypeError):
            if not _starts_like_a_batch(value):
                return True
            has_misfit = True
            continue
        if is_one_text(inputs):
            return True
        are_numbers &= all(x.ndim == 1 for x in leaves(inputs) if isinstance(x, Tensor))
        are_numbers &= not any(isinstance(x, np.ndarray) for x in leaves(inputs))
    if are_numbers or has_misfit:
        other = "with a tensor that has no row for each" if has_misfit else "of single numbers"
        raise examples_or_batches(name, other)
    return False


def _doubtful_entry(batches: Sequence[Any], name: str) -> Batch | None:
    """The first entry as one example, if the entries differ in length as no loader's batches do."""
    if len(batches) < 3 or is_graph(batches[0]):
        return None
    first, *others = (whole_batch(batches[k], name) for k in range(len(batches) - 1))
    if is_tokenized(first.inputs) or all(len(other) == len(first) for other in others):
        return None
    return Collation(None, name)([batches[0]])[0]


def _starts_like_a_batch(value: Any) -> bool:
    """Whether its first input has several rows of features, and its targets as many rows."""
    try:
        inputs, targets, _ = split(normalized(value), "")
    except (ValueError, TypeError):
        return False
    first, *_ = (*filter(has_rows, leaves(inputs)), None)
    counts = {len(leaf) for leaf in leaves(targets) if has_rows(leaf)}
    return isinstance(first, Tensor) and first.ndim > 1 and counts == {len(first)} != {1}
