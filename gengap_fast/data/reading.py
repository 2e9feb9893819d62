"""Reads every form of data into `Examples`."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from gengap_fast.data.batches import (
    Batch,
    Examples,
    has_rows,
    is_array_like,
    leaves,
    map_leaves,
    normalized,
)

Data = Any
# For a loader whose batch sampler states no size.
_COLLATED_TOGETHER = 32


def read_examples(data: Data, name: str) -> Examples:
    """Reads `data` once, in its data set's order, so that each example is one fixed draw."""
    if isinstance(data, Examples):
        return data

    def numbered() -> Iterator[Batch]:
        first = 0
        for batch in _batches(data, name):
            if len(batch):
                yield replace(batch, rows=batch.rows + first)
                first += len(batch)

    examples = Examples(numbered())
    if not len(examples):
        raise ValueError(f"{name} is empty. It needs at least one example.")
    return examples


def _batches(data: Data, name: str) -> Iterable[Batch]:
    if _is_one_batch(data):
        return [_batch(normalized(data), name)]
    if type(data) is TensorDataset:
        return [_batch(normalized(data.tensors), name)]
    if isinstance(data, DataLoader):
        # Accelerate's loaders wrap the user's.
        return _loader_batches(getattr(data, "base_dataloader", data), name)
    if isinstance(data, IterableDataset):
        return (_batch(_with_example_axis(item), name) for item in data)
    if hasattr(data, "__getitem__") and not isinstance(data, Sequence):
        return (_batch(_with_example_axis(data[i]), name) for i in range(len(data)))
    if isinstance(data, tuple) and len(data) > 2 and all(map(is_array_like, data)):
        raise _not_a_pair(name, len(data))
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return (_batch(_copied(batch), name) for batch in data)
    raise TypeError(
        f"{name} is a {type(data).__name__}. Pass an (inputs, targets) pair, a tensor, "
        "a mapping of tensors, a Dataset, a DataLoader or an iterable of batches."
    )


def _is_one_batch(data: Data) -> bool:
    if isinstance(data, tuple):
        return len(data) == 2
    # A loader yields its pairs as lists.
    if isinstance(data, list) and len(data) == 2 and hasattr(data[1], "__array__"):
        return True
    return isinstance(data, Mapping) or is_array_like(data)


def _copied(value: Any) -> Any:
    """An iterator may fill the same memory again for its next batch."""
    return map_leaves(
        lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, normalized(value)
    )


def _with_example_axis(item: Any) -> Any:
    def lift(leaf: Any) -> Any:
        if isinstance(leaf, numbers.Number | str):
            return normalized([leaf])
        return leaf[None] if isinstance(leaf, Tensor | np.ndarray) else leaf

    return map_leaves(lift, _copied(item))


def _not_a_pair(name: str, count: int) -> ValueError:
    return ValueError(
        f"{name} has {count} parts where (inputs, targets) is expected. Several inputs go in a "
        "tuple of their own, ((x, mask), y), and several batches in a list."
    )


def _batch(tree: Any, name: str) -> Batch:
    inputs, targets = tree, None
    if isinstance(tree, tuple):
        if len(tree) not in (1, 2):
            raise _not_a_pair(name, len(tree))
        inputs, targets = (*tree, None)[:2]
    from_labels = targets is None and isinstance(inputs, dict) and "labels" in inputs
    if from_labels:
        inputs = dict(inputs)
        targets = inputs.pop("labels")

    if isinstance(inputs, dict) and isinstance(inputs.get("position_ids"), Tensor):
        # Models take these with one row for the whole batch.
        count = max(len(leaf) for leaf in leaves(inputs) if has_rows(leaf))
        if inputs["position_ids"].shape[:-1] == (1,):
            inputs = {**inputs, "position_ids": inputs["position_ids"].expand(count, -1)}
    if any(isinstance(leaf, Tensor) and leaf.layout != torch.strided for leaf in leaves(tree)):
        raise TypeError(f"{name} holds a sparse or jagged tensor. Make it dense.")

    input_counts, target_counts = (
        sorted({len(leaf) for leaf in leaves(part) if has_rows(leaf)}) for part in (inputs, targets)
    )
    if not input_counts or (targets is not None and not target_counts):
        raise TypeError(
            f"The {'targets' if input_counts else 'inputs'} in {name} hold no tensor with an axis "
            "of examples. A list is read as batches: wrap a list of examples in a DataLoader."
        )
    if len({*input_counts, *target_counts}) > 1:
        found = f"inputs of length {' and '.join(map(str, input_counts))}"
        if target_counts:
            found += f" and targets of length {' and '.join(map(str, target_counts))}"
        raise ValueError(f"{name} has {found}. Every tensor needs one row for each example.")
    return Batch(inputs, targets, torch.arange(input_counts[0], device="cpu"), name, from_labels)


def _loader_batches(loader: "DataLoader[Any]", name: str) -> Iterator[Batch]:
    """The loader's examples, with none shuffled, repeated or dropped."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        if loader.drop_last or type(loader.sampler) is not torch_data.SequentialSampler:
            raise ValueError(
                f"{name} is a {type(loader).__name__} with an __iter__ of its own, so it cannot be "
                "put in order. Turn off its shuffle and drop_last, or pass list(loader)."
            )
        yield from (_batch(_copied(batch), name) for batch in loader)
        return
    order: dict[str, Any]
    sizes: Iterable[int | None] = itertools.repeat(None)
    if isinstance(loader.dataset, IterableDataset):
        order = {"batch_size": loader.batch_size}
    elif loader.batch_sampler is None and not isinstance(loader.sampler, torch_data.BatchSampler):
        # The data set's items are whole batches.
        order = {"batch_size": None, "sampler": _sampled_indices(loader, name)}
    else:
        indices = _sampled_indices(loader, name)
        batcher = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        size = getattr(batcher, "batch_size", None) or _COLLATED_TOGETHER
        groups = [indices[first : first + size] for first in range(0, len(indices), size)]
        sizes = map(len, groups)
        by_item = loader.batch_sampler is not None
        order = {"batch_sampler": groups} if by_item else {"batch_size": None, "sampler": groups}
    in_order = DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **order,
    )
    for collated, expected in zip(in_order, sizes, strict=False):
        batch = _batch(_copied(collated), name)
        if expected not in (None, len(batch)):
            raise ValueError(
                f"The collate_fn of {name} turned {expected} examples into {len(batch)} rows. It "
                "must put the examples on the first axis. Transpose in forward= if need be."
            )
        yield batch


def _sampled_indices(loader: "DataLoader[Any]", name: str) -> list[int]:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    # Accelerate wraps the batch sampler once more.
    sampler = getattr(sampler, "batch_sampler", sampler)
    if isinstance(sampler, torch_data.BatchSampler):
        sampler = getattr(sampler, "sampler", sampler)
    if isinstance(sampler, torch_data.WeightedRandomSampler | torch_data.DistributedSampler):
        return list(range(len(loader.dataset)))  # type: ignore[arg-type]
    if type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return list(range(len(sampler.data_source)))
    if type(sampler) is torch_data.SubsetRandomSampler:
        return sorted({int(index) for index in sampler.indices})
    first, second = ({int(i) for drawn in sampler for i in np.ravel(drawn)} for _ in range(2))
    if first != second:
        raise ValueError(
            f"The sampler of {name} draws other examples each time, so it is not clear which are "
            "meant. Pass a loader with no sampler, over the data set or a Subset of it."
        )
    return sorted(first)
