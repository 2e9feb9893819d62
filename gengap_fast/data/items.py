"""A user's training data as their own items, for their own training loop."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions
from gengap_fast.data.collating import Collate
from gengap_fast.data.draws import Draws
from gengap_fast.data.fingerprints import RunDigest
from gengap_fast.data.loaders import sampled_indices
from gengap_fast.data.reading import as_indexable
from gengap_fast.data.sources import Indexed, Items
from gengap_fast.data.trees import Bundle, objects
from gengap_fast.ecosystems.datasets import is_table
from gengap_fast.ecosystems.wrappers import unwrapped_data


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
        def whole(items: list[Any]) -> list[Batch]:
            rows = torch.zeros(len(items), dtype=torch.int64, device="cpu")
            return [Batch(objects(list(map(Bundle, items))), None, rows, "train")]

        source = Indexed(Items(self.dataset, self.indices, whole, "train", Draws()), {})
        return digest([RunDigest.of(source.read(None, sys.maxsize), len(self)).result()])
