"""A user's training data as their own items, for their own training loop."""

import contextlib
import sys
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions
from gengap_fast.data.collating import Collate
from gengap_fast.data.draws import Draws, underlying
from gengap_fast.data.fingerprints import RunDigest
from gengap_fast.data.loaders import sampled_indices
from gengap_fast.data.reading import as_indexable
from gengap_fast.data.sources import Indexed, Items
from gengap_fast.data.trees import Bundle, objects
from gengap_fast.ecosystems.datasets import is_table
from gengap_fast.ecosystems.wrappers import unwrapped_data

_MARKED, _COMPARED = 2, 16


@dataclass(frozen=True)
class OwnItems:
    dataset: Any
    indices: Positions

    @classmethod
    def of(cls, data: Any, collate: Collate | None) -> "OwnItems":
        if not isinstance(data := unwrapped_data(data), DataLoader):
            if (dataset := as_indexable(data, "train", collate)) is not None:
                return cls(dataset, np.arange(len(dataset)))
        elif data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset):
            return cls(data.dataset, sampled_indices(data, "train"))
        raise Refusal(
            "fit= is given some of the examples of train, which is a stream or holds batches. Pass "
            "a Dataset with __getitem__ and __len__, or (inputs, targets)."
        )

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, positions: Positions) -> Any:
        indices = self.indices[positions].tolist()
        return (
            self.dataset.select(indices)
            if is_table(self.dataset)
            else Subset(self.dataset, indices)
        )

    def fingerprint(self) -> str:
        """Only their number, if the items are others each time under one seed."""
        first = replace(self, indices=self.indices[:_COMPARED])
        # The first few mostly show that, and then the rest need not be read.
        if first._digest() == first._digest() and (whole := self._digest()) == self._digest():
            return whole
        return f"{len(self)} examples"

    def _digest(self) -> str:
        def whole(items: list[Any]) -> list[Batch]:
            rows = torch.zeros(len(items), dtype=torch.int64, device="cpu")
            return [Batch(objects(list(map(Bundle, items))), None, rows, "train")]

        source = Indexed(Items(self.dataset, self.indices, whole, "train", Draws()), {})
        return digest([RunDigest.of(source.read(None, sys.maxsize), len(self)).result()])


def data_set_mark(data: Any) -> str | None:
    """A digest that tells the data set under `data` from others, also in another process."""
    root = underlying(unwrapped_data(data))
    is_indexed = isinstance(root, Dataset | list) or is_table(root)
    if (
        not is_indexed
        or isinstance(root, IterableDataset)
        or not isinstance(root, Sized)
        or not len(root)
    ):
        return None
    with contextlib.suppress(LookupError):  # Its keys are no places.
        return f"{len(root)} {OwnItems(root, np.arange(min(len(root), _MARKED)))._digest()}"
    return None
