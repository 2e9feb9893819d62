"""Reads a DataLoader's data set with its workers, with none shuffled, repeated or dropped."""

import functools
from typing import Any

import numpy as np
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions
from gengap_fast.data.collating import ByIndex, Collation, batches_in
from gengap_fast.data.draws import Draws
from gengap_fast.data.parts import whole_batch
from gengap_fast.data.sources import DataSource, Indexed, Items, Sequential, as_it_is, by_index

# The batch size to assume for a batch sampler that states none.
_COLLATED_TOGETHER = 32


def loader_source(loader: "DataLoader[Any]", name: str, draws: Draws) -> DataSource | Batch:
    of_batches = functools.partial(batches_in, name=name)
    if type(loader).__iter__ is not DataLoader.__iter__:
        if loader.drop_last or type(loader.sampler) is not torch_data.SequentialSampler:
            raise Refusal(
                f"{name} is a {type(loader).__name__} with an __iter__ of its own, so it cannot be "
                "put in order. Turn off its shuffle and drop_last, or pass list(loader)."
            )
        return Sequential(loader, of_batches, draws)
    dataset, collate = loader.dataset, loader.collate_fn
    workers = {
        k: getattr(loader, k) for k in ("num_workers", "worker_init_fn", "multiprocessing_context")
    }
    is_stream, by_item = isinstance(dataset, IterableDataset), loader.batch_sampler is not None
    if is_stream and by_item:
        each = Collation(collate, name)
        return Sequential(
            DataLoader(dataset, loader.batch_size, collate_fn=each, **workers), as_it_is, draws
        )
    if not by_item and not isinstance(loader.sampler, torch_data.BatchSampler):
        # The data set's items are whole batches.
        sampler = None if is_stream else sampled_indices(loader, name).tolist()
        in_order = DataLoader(dataset, None, sampler=sampler, collate_fn=collate, **workers)
        return Sequential(in_order, of_batches, draws, may_shuffle=is_stream)
    indices = sampled_indices(loader, name)
    fetch = _fetched_item if by_item else by_index
    items = Items(dataset, indices, Collation(collate, name), name, draws, fetch)
    is_plain = collate is torch_data.default_collate
    if is_plain and type(dataset) is torch_data.TensorDataset and len(indices) == len(dataset):
        return whole_batch(dataset.tensors, name)
    if is_plain or not by_item:
        return Indexed(items, workers)
    size = getattr(loader.batch_sampler, "batch_size", None) or _COLLATED_TOGETHER
    own = DataLoader(dataset, size, sampler=indices.tolist(), collate_fn=collate, **workers)
    return Indexed(items, workers, Sequential(own, of_batches, draws, may_shuffle=False))


def _fetched_item(dataset: Any, index: int) -> Any:
    """Fetches one item as a loader would, but alone, as `__getitems__` may pad several."""
    if not (fetch := getattr(dataset, "__getitems__", None)):
        return dataset[index]
    found = fetch([index])
    return found[0] if type(found) is list and len(found) == 1 else ByIndex(fetch, index)


def _sampler(loader: "DataLoader[Any]") -> Any:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    # Accelerate wraps the batch sampler once more.
    sampler = getattr(sampler, "batch_sampler", sampler)
    if isinstance(sampler, torch_data.BatchSampler):
        sampler = getattr(sampler, "sampler", sampler)
    return sampler


def is_weighted(loader: "DataLoader[Any]") -> bool:
    return isinstance(_sampler(loader), torch_data.WeightedRandomSampler)


def sampled_indices(loader: "DataLoader[Any]", name: str) -> Positions:
    sampler = _sampler(loader)
    if isinstance(sampler, torch_data.WeightedRandomSampler | torch_data.DistributedSampler):
        return np.arange(len(loader.dataset))  # type: ignore[arg-type]
    if type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return np.arange(len(sampler.data_source))
    if type(sampler) is torch_data.SubsetRandomSampler:
        return np.unique([int(index) for index in sampler.indices])
    first, second = ({int(i) for drawn in sampler for i in np.ravel(drawn)} for _ in range(2))
    if first != second:
        raise Refusal(
            f"The sampler of {name} draws other examples each time, so it is not clear which are "
            "meant. Pass a loader with no sampler, over the data set or a Subset of it."
        )
    return np.array(sorted(first))
