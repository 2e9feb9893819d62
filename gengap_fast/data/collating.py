"""Makes a batch of what a user's data yields: a whole batch, or one item.

Each item is collated alone. So no `collate_fn` can pad it by its neighbours or move it among them.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from gengap_fast.common.messages import Refusal
from gengap_fast.common.randomness import drawing_from, keeping_random_state
from gengap_fast.data.batches import Batch
from gengap_fast.data.parts import Parts, as_batch, split, whole_batch
from gengap_fast.data.trees import (
    Bundle,
    copied,
    has_rows,
    is_array_like,
    is_branch,
    layout_of,
    leaves,
    like,
    map_leaves,
    map_tensors,
    normalized,
    objects,
    unpacked,
)
from gengap_fast.ecosystems.geometric import collater_options, is_batch_of_graphs, is_graph, joining
from gengap_fast.ecosystems.pandas import axes_of
from gengap_fast.ecosystems.scipy import as_item

Collate = Callable[[list[Any]], Any]

# How often a random collate_fn is tried, to see which of its tensors are random.
_DRAWS = 4
_ONE_ROW = torch.zeros(1, dtype=torch.int64, device="cpu")


def batches_in(value: Any, name: str) -> list[Batch]:
    """Turns a value that an iterable yields into batches. It copies, as memory may be reused."""
    if is_batch_of_graphs(value):
        return Collation(None, name)(value.to_data_list())
    axes_of(leaves(tuple(value) if isinstance(value, list) else value), f"a batch of {name}")
    return [whole_batch(map_tensors(Tensor.clone, normalized(value)), name)]


class ByIndex(NamedTuple):
    """A placeholder for one item of a data set that fetches and joins lists of indices itself."""

    fetch: Callable[[list[int]], Any]
    number: int


@dataclass(eq=False)
class _Form:
    """The structure of what a `collate_fn` makes of one item, and whether it joins as rows."""

    outline: Any  # of a batch of two
    are_rows: list[bool]  # for the inputs and the targets
    is_plain: bool = False  # whether it is tensors with one row, and nothing else


class Collation:
    """Turns items into batches, which share no memory with them."""

    def __init__(self, collate: Collate | None, name: str) -> None:
        self._name = name
        self._graph_options = collater_options(collate)
        self._collate = collate if self._graph_options is None else None
        self._forms: dict[Hashable, _Form] = {}  # by layout

    def __call__(self, items: list[Any]) -> list[Batch]:
        if self._collate is None:
            return [as_batch(self._lifted(item), _ONE_ROW, self._name) for item in items]
        if self._collate is default_collate and len(items) > 1:
            # torch's own keeps the order and pads nothing, so it takes all the items at once.
            with contextlib.suppress(RuntimeError, ValueError, TypeError):
                tree = _by_example(default_collate(items), _outline(default_collate(items[:1])))
                return [whole_batch(tree, self._name)]
        batches = []
        for form, run in itertools.groupby(map(self._alone, items), operator.itemgetter(0)):
            ones = [one for _, one in run]
            if form.is_plain:
                batches.append(whole_batch(_joined(*ones), self._name))
            else:
                batches += [self._batch_of(one, form) for one in ones]
        return batches

    def _alone(self, item: Any) -> tuple[_Form, Any]:
        try:
            one = self._collated(item, 1)
        except Exception as error:
            error.add_note(
                "collate_fn is called on each example alone. Leave out a step that needs several, "
                "such as mixup, examples that it would drop, and columns that it cannot take."
            )
            raise
        if (form := self._forms.get(layout := _raw_layout(one))) is None:
            form = self._forms[layout] = self._study(item, one)
        return form, one

    def _batch_of(self, one: Any, form: _Form) -> Batch:
        *trees, key = split(_by_example(one, form.outline), self._name)
        inputs, targets = (
            tree if is_rows and _has_one_row(tree) else _bundled(map_leaves(unpacked, tree))
            for tree, is_rows in zip(trees, form.are_rows, strict=True)
        )
        return as_batch(Parts(inputs, targets, key), _ONE_ROW, self._name)

    def _lifted(self, item: Any) -> Parts:
        def lift(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray):
                return leaf[None].clone() if isinstance(leaf, Tensor) else leaf[None]
            if is_graph(leaf):
                return objects([Bundle(copied(leaf), joining(self._graph_options or {}))])
            return None if leaf is None else _column([leaf])

        tree = normalized(map_leaves(as_item, item))
        inputs, targets, key = split(tree, self._name)
        if is_graph(tree) and has_rows(targets):
            # A graph-level target already has its one row. Any other is per node, and is bundled.
            targets = targets.clone() if len(targets) == 1 else _bundled(targets.clone())
            return Parts(lift(inputs), targets, key)
        return Parts(map_leaves(lift, inputs), map_leaves(lift, targets), key)

    def _collated(self, item: Any, copies: int) -> Any:
        assert self._collate is not None
        if isinstance(item, ByIndex):
            return self._collate(copied(item.fetch([item.number] * copies)))
        if self._collate is default_collate:
            return default_collate([item] * copies)
        return self._collate([copied(item) for _ in range(copies)])

    def _study(self, item: Any, one: Any) -> _Form:
        """Collates two copies of `item` to learn whether its inputs and targets join as rows.

        They do if the result for two copies is the result for one, twice.
        """
        twos = []
        with keeping_random_state():
            for seed in range(_DRAWS):
                try:
                    two, is_random = drawing_from(seed, lambda: self._collated(item, 2))
                except Exception:  # It is written for batches of one.
                    parts = split(normalized(one), self._name)
                    self._require_one_example(parts, parts)
                    return _Form(_outline(one), [False, parts.targets is None])
                twos.append(two)
                if not is_random:
                    break

        def doubles(single: Any, double: Any, *others: Any) -> bool:
            if not (has_rows(single) and has_rows(double)):
                return layout_of(single) == layout_of(double)
            if double.shape != (2, *single.shape[1:]):
                return False
            if not isinstance(single, Tensor) or not all(torch.equal(double, x) for x in others):
                return True  # Values that are drawn at random tell nothing.
            return bool(double.isclose(double[:1] if others else single, equal_nan=True).all())

        single = split(_by_example(one, outline := _outline(twos[0])), self._name)
        drawn = [split(_by_example(two, _outline(one)), self._name) for two in twos]
        self._require_one_example(single, drawn[0])
        sides = zip(single[:2], *drawn, strict=False)
        are_rows = [all(leaves(map_leaves(doubles, *side))) for side in sides]
        return _Form(outline, are_rows, all(are_rows) and _is_one_row(one, twos[0]))

    def _require_one_example(self, single: Parts, double: Parts) -> None:
        ones, twos = ([x for x in leaves(part[:2]) if has_rows(x)] for part in (single, double))
        if single.targets is None or len(set(map(len, ones))) != 1 or len(ones[0]) < 2:
            return
        pairs = zip(ones, twos, strict=False)
        if all(
            isinstance(x, Tensor) and (y.equal(x) or y.equal(torch.cat([x, x]))) for x, y in pairs
        ):
            raise Refusal(
                f"An item of {self._name} gives {len(ones[0])} rows of inputs and of targets. If "
                "each row is an example, pass list(loader). If the item is one example, have "
                "collate_fn give its tensors a first axis of examples."
            )


def _raw_layout(value: Any) -> Any:
    """A key for the structure and the full shapes of a `collate_fn`'s result."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if isinstance(value, Mapping):
        return tuple((key, _raw_layout(item)) for key, item in value.items())
    if is_branch(value) and not is_array_like(value):
        return tuple(map(_raw_layout, value))
    return type(value), layout_of(normalized(value), type)


def _is_one_row(one: Any, two: Any) -> bool:
    """Whether `one` and `two` match in structure, and hold only tensors of one and two rows."""
    if isinstance(one, Tensor):
        return isinstance(two, Tensor) and (one.shape[:1], two.shape[:1]) == ((1,), (2,))
    if isinstance(one, Mapping):
        return all(_is_one_row(item, two[key]) for key, item in one.items())
    return is_branch(one) and len(one) == len(two) > 0 and all(map(_is_one_row, one, two))


def _joined(*ones: Any) -> Any:
    if isinstance(first := ones[0], Mapping):
        return {key: _joined(*(one[key] for one in ones)) for key in first}
    return like(first, list(map(_joined, *ones))) if is_branch(first) else torch.cat(ones)


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _outline(item) for key, item in value.items()}
    return list(map(_outline, value)) if is_branch(value) else getattr(value, "shape", None)


def _by_example(value: Any, other: Any) -> Any:
    """Converts a collated value to a tree whose leaves have one row for each example.

    `other` is the outline at another batch size, which shows which lists hold examples.
    """
    if isinstance(value, Mapping):
        return {key: _by_example(item, other[key]) for key, item in value.items()}
    if is_branch(value) and len(value) != len(other):
        return _column(list(value))
    if is_branch(value) and not is_array_like(value):
        return like(value, list(map(_by_example, value, other)))
    value = normalized(value)
    is_squeezed = isinstance(value, Tensor) and isinstance(other, tuple) and value.ndim < len(other)
    return value.reshape(1, *other[1:]) if is_squeezed and other[0] == 2 else value


def _column(values: list[Any]) -> Any:
    """A leaf with these values as its rows."""
    if all(isinstance(value, Tensor) and not value.ndim for value in values):
        return torch.stack(values)
    return normalized(values) if is_array_like(values) else objects(values)


def _has_one_row(tree: Any) -> bool:
    return tree is None or {len(leaf) for leaf in leaves(tree) if has_rows(leaf)} == {1}


def _bundled(value: Any) -> Any:
    return objects([Bundle(value)])
