"""The gradients of one pass over the data, held to save a later pass."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from gengap_fast.gradients.algebra.terms import Gradients, concatenated
from gengap_fast.gradients.engine.ranks import Ranks


class KeptGradients:
    """A cache of gradients by example. If they outgrow `room` bytes, all of them are dropped."""

    def __init__(self, room: int) -> None:
        self._room, self.is_whole = room, True
        self._parts: list[Gradients] = []
        self._places: dict[int, tuple[int, int]] = {}  # an example's part, and its place there

    @staticmethod
    def if_room(sample: Gradients, count: int, room: int) -> "KeptGradients | None":
        """An empty cache if `count` examples like `sample` fit in `room` bytes, else None."""
        return KeptGradients(room) if sample.example_bytes * count <= room else None

    @property
    def examples(self) -> int:
        return len(self._places)

    def add(self, rows: Tensor, gradients: Gradients) -> None:
        """Stores `gradients` under `rows`, the examples' numbers in their data set."""
        # A view keeps all of its base alive.
        storages = (tensor.untyped_storage() for _, tensor in gradients.tensors())
        self._room -= sum({storage._cdata: storage.nbytes() for storage in storages}.values())
        if self._room < 0:
            self.is_whole, self._parts, self._places = False, [], {}
            return
        self._places |= {row: (len(self._parts), k) for k, row in enumerate(rows.tolist())}
        self._parts.append(gradients)

    def join(self, ranks: Ranks, device: torch.device) -> None:
        """Takes in the other ranks' gradients, so that any rank can serve any example."""
        if not all(ranks.gather(self.is_whole)):
            self.is_whole, self._parts, self._places = False, [], {}
            return
        own = [part.to(torch.device("cpu")) for part in self._parts], self._places
        self._parts, self._places = [], {}
        for parts, places in ranks.gather(own):
            first = len(self._parts)
            self._places |= {row: (first + part, place) for row, (part, place) in places.items()}
            self._parts += [part.to(device) for part in parts]

    def of(self, rows: Tensor) -> Gradients:
        places = enumerate(map(self._places.__getitem__, rows.tolist()))
        pieces = []
        for (part, _), run in itertools.groupby(places, lambda at: (at[1][0], at[1][1] - at[0])):
            inside = [place for _, (_, place) in run]
            pieces.append(self._parts[part].part(slice(inside[0], inside[-1] + 1)))
        return concatenated(pieces)

    def emptied(self) -> Iterator[Gradients]:
        """Yields the stored batches in order, and releases each as it is handed out."""
        self._parts.reverse()
        while self._parts:
            yield self._parts.pop()
