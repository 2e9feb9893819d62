"""Nested inputs and targets. A tree is dicts and tuples of leaves, and a leaf holds the rows."""

import copy
import numbers
from collections import UserDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import from_array, is_wrapper, require_unmasked
from gengap_fast.ecosystems.geometric import is_graph
from gengap_fast.ecosystems.pandas import to_array
from gengap_fast.ecosystems.scipy import is_sparse


@dataclass
class Bundle:
    """One example whose tensors have no axis of examples, as a graph's or a packed sequence's."""

    value: Any
    collate: Callable[[list[Any]], Any] | None = None  # None if it can only run alone


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to the leaves of a tree, which `others` mirror."""
    if type(tree) is Tensor:
        return function(tree, *others)
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple) and is_branch(tree):
        groups = zip(tree, *others, strict=True)
        return like(tree, [map_leaves(function, *group) for group in groups])
    return function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def map_tensors(
    function: Callable[[Any], Any], value: Any, kinds: type | tuple[type, ...] = Tensor
) -> Any:
    """A copy with each tensor replaced, also inside lists, graphs and users' own objects."""
    if isinstance(value, kinds):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, item, kinds) for key, item in value.items()}
    if isinstance(value, PackedSequence):
        # Its batch sizes must stay on the CPU.
        data, order, inverse = map_tensors(function, (value.data, *value[2:]))
        return PackedSequence(data, value.batch_sizes, order, inverse)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, kinds) for item in value]
        return items if isinstance(value, list) else like(value, items)
    if isinstance(value, int | float | str):
        return value
    if is_graph(value):
        return copy.copy(value).apply(lambda x: function(x) if isinstance(x, kinds) else x)
    if isinstance(value, dict | UserDict):
        for key, item in list((value := copy.copy(value)).items()):
            value[key] = map_tensors(function, item, kinds)
    elif not callable(value) and any(isinstance(x, kinds) for x in attributes(value).values()):
        vars(value := copy.copy(value)).update(map_tensors(function, vars(value), kinds))
    return value


def copied(value: Any) -> Any:
    """A copy that is safe to modify. Unlike deepcopy, it does not copy a view's whole base."""
    return map_tensors(
        lambda x: x.clone() if isinstance(x, Tensor) else x.copy(), value, (Tensor, np.ndarray)
    )


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def is_branch(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not isinstance(value, PackedSequence)


def like(sequence: Any, items: list[Any]) -> tuple[Any, ...]:
    """A tuple, with the field names of `sequence` if it has any."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else tuple(items)


def has_rows(leaf: Any) -> bool:
    """Whether a leaf holds one entry an example. The others, such as flags, hold for all."""
    return isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim > 0


def objects(values: Any) -> np.ndarray[Any, Any]:
    """A leaf with one object for each example."""
    return np.fromiter(values, object, len(values))


def bundle_in(leaf: Any) -> Bundle | None:
    first = leaf.flat[0] if isinstance(leaf, np.ndarray) and leaf.size else None
    return first if isinstance(first, Bundle) else None


def unpacked(leaf: Any) -> Any:
    """A leaf as a model or a loss takes it: objects in a list, and bundles collated."""
    if (bundle := bundle_in(leaf)) is None:
        return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf
    if bundle.collate:
        return bundle.collate([one.value for one in leaf])
    if len(leaf) > 1:
        raise Refusal("These examples can only run one at a time.")
    return bundle.value


def normalized(value: Any) -> Any:
    """A user's nested values as a tree of tensors. Lists of text become arrays of objects."""
    if type(value) is not Tensor:
        require_unmasked(value, "The data")
    if isinstance(value, Tensor):
        # A subclass would intercept every function that the model calls.
        is_plain = type(value) is Tensor or is_wrapper(value)
        return (value if is_plain else value.as_subclass(Tensor)).detach()
    if isinstance(value, Mapping):
        return {key: normalized(item) for key, item in value.items()}
    if is_array_like(value):
        array = value.toarray() if is_sparse(value) else to_array(value)
        # As are the values of a table with several dtypes, and each of its rows.
        if array.dtype == object and array.size and all(map(_is_number, array.flat)):
            array = np.array(array.tolist())
        return from_array(array) if array.dtype.kind in "biufc" else array.astype(object)
    return like(value, list(map(normalized, value))) if is_branch(value) else value


def is_array_like(value: Any) -> bool:
    """Whether `value` is a tensor, an array, a pandas object, or a list of numbers or text."""
    if isinstance(value, list | range):
        first: Any = value
        while isinstance(first, list | range) and len(first):
            first = first[0]
        return isinstance(first, numbers.Number | np.generic | str | list | range)
    return hasattr(value, "__array__") or is_sparse(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def layout_of(tree: Any, identify: Callable[[Any], Hashable] = id) -> Hashable:
    """A key that is equal for trees whose rows can be joined. `identify` keys other objects."""
    if isinstance(tree, Tensor) and tree.ndim:
        return tree.shape[1:], tree.dtype, tree.device
    if isinstance(tree, dict):
        return frozenset((key, layout_of(part, identify)) for key, part in tree.items())
    if is_branch(tree):
        return tuple(layout_of(part, identify) for part in tree)
    if has_rows(tree):
        return tree.shape[1:], (bundle := bundle_in(tree)) and bundle.collate is None
    is_flag = isinstance(tree, numbers.Number | str | Tensor | None)
    return repr(tree.item() if isinstance(tree, Tensor) else tree) if is_flag else identify(tree)


def attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
