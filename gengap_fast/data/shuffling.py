"""Refuses an iterable whose order is random, as no row of a result would have a known example."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.fingerprints import checksums
from gengap_fast.data.trees import has_rows, leaves, map_leaves, tensors_in, unpacked

# How many examples are compared from the start, and how many values of each of their tensors.
COMPARED, _VALUES = 64, 512
# Of the other examples, the share that must lie farther from one than its own second draw does.
_FARTHER = 0.9


class Opening:
    """The first examples of one pass over a data set, in brief."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self.sums: list[int] = []
        self.parts: list[list[Tensor]] = []
        for batch in batches:
            self.add(batch)
            if len(self.sums) == COMPARED:
                break

    def add(self, batch: Batch) -> None:
        if not len(batch := batch.take(slice(COMPARED - len(self.sums)))):
            return
        self.sums += checksums(batch).tolist()
        for one in (batch.take(slice(row, row + 1)) for row in range(len(batch))):
            self.parts.append(list(_excerpts((one.targets, one.inputs))))


def require_fixed_order(first: Opening, passes: Iterator[Iterable[Batch]], name: str) -> None:
    """Compares `first` with `passes` under other seeds. A few examples may agree by chance."""
    for second in map(Opening, islice(passes, COMPARED // len(first.sums) ** 2 + 1)):
        # An iterable may be used up by one pass.
        if second.sums and second.sums != first.sums and not _is_augmented(first, second):
            raise Refusal(
                f"{name} gives its examples in another order each time, or too changed to tell, so "
                "a result's rows could not be matched with them. Turn its shuffle off, pass the "
                f"DataLoader or Dataset inside it, or keep one random order with list({name})."
            )


def _is_augmented(first: Opening, second: Opening) -> bool:
    """Whether two passes differ only in their draws: each place still shows the same example."""
    if len(first.sums) != len(second.sums):
        return False
    parts = _columns(first.parts, second.parts)
    pairs = zip(first.sums, second.sums, strict=True)
    moved = sum(own != other and other in first.sums for own, other in pairs)
    # A coarse augmentation can turn an example into another by chance.
    return moved < len(first.sums) / 4 and any(_stays_near(*pair) for pair in parts)


def _stays_near(first: Tensor, second: Tensor) -> bool:
    # A root weighs how many values differ, and hardly how far: a mask token has a large number.
    distances = torch.cdist(first, second, p=0.5)
    gaps = distances - distances.diagonal()[:, None]
    return bool((gaps > 0).sum() > _FARTHER * gaps.count_nonzero())


def _columns(first: list[list[Tensor]], second: list[list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """For each part that all examples have, its excerpts in the two passes."""
    stacks = map(torch.stack, zip(*first, *second, strict=False))
    return [(stack[: len(first)], stack[len(first) :]) for stack in stacks]


def _excerpts(tree: object) -> Iterator[Tensor]:
    for leaf in filter(has_rows, leaves(tree)):
        value = map_leaves(unpacked, leaf)
        if isinstance(value, list) and isinstance(value[0], str):
            value = torch.tensor(zlib.crc32(ascii(value).encode()), device="cpu")
        for tensor in tensors_in(value):
            values = tensor.detach().flatten()[:: -(-tensor.numel() // _VALUES) or 1]
            values = values.cpu().real.double().nan_to_num(0, 0, 0)
            yield F.pad(values, (0, _VALUES - len(values)))
