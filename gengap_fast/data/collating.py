"""Makes a batch of what a user's data yields: a whole batch, or one item.

Each item is collated alone. So no `collate_fn` can pad it by its neighbours or move it among them.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from gengap_fast.common.randomness import keeping_random_state, seed_all
from gengap_fast.data.batches import Batch
from gengap_fast.data.trees import (
    Bundle,
    has_rows,
    is_array_like,
    is_branch,
    is_graph,
    layout_of,
    leaves,
    like,
    map_leaves,
    map_tensors,
    normalized,
    objects,
    unpacked,
)

Collate = Callable[[list[Any]], Any]

# As the collators of transformers read them.
_LABEL_KEYS = ("labels", "label", "label_ids")
_ONE_ROW = torch.zeros(1, dtype=torch.int64, device="cpu")


class Parts(NamedTuple):
    inputs: Any
    targets: Any
    label_key: str | None


def split(tree: Any, name: str) -> Parts:
    inputs, targets = tree, None
    if isinstance(tree, tuple) and is_branch(tree):
        if len(tree) not in (1, 2):
            raise ValueError(
                f"{name} has {len(tree)} parts where (inputs, targets) is expected. Several inputs "
                "go in a tuple of their own, ((x, mask), y), and several batches in a list."
            )
        inputs, targets = (*tree, None)[:2]
    if targets is None and isinstance(inputs, dict):
        for key in filter(inputs.__contains__, _LABEL_KEYS):
            return Parts({k: v for k, v in inputs.items() if k != key}, inputs[key], key)
    if targets is None and is_graph(inputs):
        targets = getattr(inputs, "y", None)
    return Parts(inputs, targets, None)


def whole_batch(value: Any, name: str) -> Batch:
    """Of tensors that the user has joined, with the examples on their first axis."""
    inputs, targets, key = split(normalized(value), name)
    if isinstance(inputs, dict) and isinstance(inputs.get("position_ids"), Tensor):
        # Models take these with one row for the whole batch.
        count = max(len(leaf) for leaf in leaves(inputs) if has_rows(leaf))
        if inputs["position_ids"].shape[:-1] == (1,):
            inputs = {**inputs, "position_ids": inputs["position_ids"].expand(count, -1)}
    counts = [sorted({len(x) for x in leaves(part) if has_rows(x)}) for part in (inputs, targets)]
    way_out = (
        "If a collate_fn makes its batches so, pass the DataLoader itself, or the examples with "
        "collate_fn=."
    )
    if not counts[0] or (targets is not None and not counts[1]):
        part = "targets" if counts[0] else "inputs"
        raise TypeError(f"The {part} in {name} hold no tensor with an axis of examples. {way_out}")
    if len({*counts[0], *counts[1]}) > 1:
        found = [
            f"{part} of length {' and '.join(map(str, own))}"
            for part, own in zip(("inputs", "targets"), counts, strict=True)
            if own
        ]
        raise ValueError(
            f"{name} has {' and '.join(found)}. Every tensor needs one row for each example. "
            + way_out
        )
    return _batch(Parts(inputs, targets, key), torch.arange(counts[0][0], device="cpu"), name)


def batches_in(value: Any, name: str) -> list[Batch]:
    """Copies of what an iterable yields, as it may fill the same memory again."""
    if hasattr(value, "to_data_list"):
        return list(map(Collation(None, name), value.to_data_list()))
    return [whole_batch(map_tensors(Tensor.clone, normalized(value)), name)]


def _batch(parts: Parts, rows: Tensor, name: str) -> Batch:
    if any(isinstance(leaf, Tensor) and leaf.layout != torch.strided for leaf in leaves(parts)):
        raise TypeError(f"{name} holds a sparse or jagged tensor. Make it dense.")
    return Batch(parts.inputs, parts.targets, rows, name, parts.label_key)


class Collation:
    """Turns an item into a batch of one, which shares no memory with it."""

    def __init__(self, collate: Collate | None, name: str) -> None:
        self._name = name
        self._graph_options: dict[str, Any] = {}
        if type(collate).__module__.startswith("torch_geometric."):
            self._graph_options = {k: getattr(collate, k) for k in ("follow_batch", "exclude_keys")}
            collate = None
        self._collate = collate
        # For each layout: the outline of a batch of two, and which parts of it are rows.
        self._known: dict[Hashable, tuple[Any, list[bool]]] = {}

    def __call__(self, item: Any) -> Batch:
        if self._collate is None:
            return _batch(self._lifted(item), _ONE_ROW, self._name)
        one = self._collated(item, 1)
        if (layout := layout_of(normalized(one), type)) not in self._known:
            self._known[layout] = self._study(item, one)
        outline, are_rows = self._known[layout]
        *trees, key = split(_by_example(one, outline), self._name)
        inputs, targets = (
            tree if is_rows and _has_one_row(tree) else _bundled(map_leaves(unpacked, tree))
            for tree, is_rows in zip(trees, are_rows, strict=True)
        )
        return _batch(Parts(inputs, targets, key), _ONE_ROW, self._name)

    def stacked(self, items: list[Any]) -> list[Batch]:
        """For torch's own collation, which keeps the order and pads nothing, all items at once."""
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            if len(items) > 1:
                tree = _by_example(default_collate(items), _outline(default_collate(items[:1])))
                return [whole_batch(tree, self._name)]
        return list(map(self, items))

    def _lifted(self, item: Any) -> Parts:
        def lift(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray):
                return leaf[None].clone() if isinstance(leaf, Tensor) else leaf[None]
            if is_graph(leaf):
                from torch_geometric.data import Batch as Graphs

                collate = functools.partial(Graphs.from_data_list, **self._graph_options)
                return objects([Bundle(_copied(leaf), collate)])
            return None if leaf is None else _column([leaf])

        tree = normalized(item)
        inputs, targets, key = split(tree, self._name)
        if is_graph(tree) and has_rows(targets):
            # Those of a whole graph have its row already, and the others are of its nodes.
            targets = targets.clone() if len(targets) == 1 else _bundled(targets.clone())
            return Parts(lift(inputs), targets, key)
        return Parts(map_leaves(lift, inputs), map_leaves(lift, targets), key)

    def _collated(self, item: Any, copies: int) -> Any:
        assert self._collate is not None
        if self._collate is default_collate:
            return default_collate([item] * copies)
        # It may take the item apart, or write to it.
        return self._collate([_copied(item) for _ in range(copies)])

    def _study(self, item: Any, one: Any) -> tuple[Any, list[bool]]:
        """Inputs or targets are rows if those of two copies are those of one, twice."""
        with keeping_random_state():
            seed_all(0)
            two, after = self._collated(item, 2), _next_draws()
            seed_all(0)
            is_random = after != _next_draws()

        def doubles(single: Any, double: Any) -> bool:
            if not (has_rows(single) and has_rows(double)):
                return layout_of(single) == layout_of(double)
            if double.shape != (2, *single.shape[1:]):
                return False
            is_compared = isinstance(single, Tensor) and not is_random
            return not is_compared or bool(double.isclose(single, equal_nan=True).all())

        single = split(_by_example(one, outline := _outline(two)), self._name)
        double = split(_by_example(two, _outline(one)), self._name)
        return outline, [all(leaves(map_leaves(doubles, single[k], double[k]))) for k in (0, 1)]


def _next_draws() -> tuple[float, ...]:
    return float(torch.rand((), device="cpu")), np.random.random(), random.random()


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _outline(item) for key, item in value.items()}
    return list(map(_outline, value)) if is_branch(value) else getattr(value, "shape", None)


def _by_example(value: Any, other: Any) -> Any:
    """As a tree. `other` is the outline for another count, which shows the lists of examples."""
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


def _copied(item: Any) -> Any:
    return map_tensors(Tensor.clone, item)
