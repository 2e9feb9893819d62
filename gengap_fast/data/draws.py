"""The seed that fixes each example's random augmentation."""

from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from gengap_fast.data.batches import Positions


class Draws(NamedTuple):
    """Stored files depend on these seeds."""

    seed: int = 0
    # For test data. With the seeds of the training data, it would get the same noise.
    is_apart: bool = False
    # As release 0.2 did: a Subset's examples are seeded by their positions in the Subset.
    ignores_subsets: bool = False

    def seed_for(self, place: int, draw: int = 0) -> int:
        """Training asks for another `draw` in each epoch."""
        # Scrambled, or the draws would repeat those that users make with a small seed.
        place += self.is_apart << 31
        return (place * 0x9E3779B1 + (self.seed + draw) * 0x85EBCA77 + 0x7F4A7C15) % 2**32

    def places(self, dataset: Any, indices: range | Positions) -> range | Positions | None:
        """Where the `indices` of `dataset` lie in the data set under it."""
        if self.ignores_subsets:
            return None
        while (own := _subset_indices(dataset)) is not None:
            dataset, indices = dataset.dataset, own[indices]
            indices = indices + len(dataset) * (indices < 0)
        return indices


def underlying(data: Any) -> Any:
    """The data set under any loader and Subsets."""
    while isinstance(data, DataLoader) or _subset_indices(data) is not None:
        data = data.dataset
    return data


def _subset_indices(data: Any) -> Positions | None:
    """None unless `data` is a Subset that picks by place, and not by a key such as a name."""
    if not (isinstance(data, Subset) and isinstance(data.dataset, Sized)):
        return None
    own = np.asarray(data.indices.cpu() if isinstance(data.indices, Tensor) else data.indices)
    return own.astype(np.int64) if own.ndim == 1 and own.dtype.kind in "iu" else None
