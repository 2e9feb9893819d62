"""The graphs of torch_geometric, and how its loader joins them."""

import functools
from collections.abc import Callable
from typing import Any


def is_graph(value: Any) -> bool:
    """Whether `value` is a graph, or a batch of them."""
    return hasattr(type(value), "edge_stores")


def is_batch_of_graphs(value: Any) -> bool:
    return hasattr(value, "to_data_list")


def collater_options(collate: Any) -> dict[str, Any] | None:
    """The options of its loader's `collate_fn`. None for any other function."""
    if not type(collate).__module__.startswith("torch_geometric."):
        return None
    return {name: getattr(collate, name) for name in ("follow_batch", "exclude_keys")}


def joining(options: dict[str, Any]) -> Callable[[list[Any]], Any]:
    from torch_geometric.data import Batch

    return functools.partial(Batch.from_data_list, **options)
