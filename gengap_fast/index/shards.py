"""The stored gradients of a finished index, mapped a panel at a time."""

import bisect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import split_evenly
from gengap_fast.index.folder import FORMAT, foreign, mapped_file, shard_file


class Stored(NamedTuple):
    """The tensors of a shard, with a row for each example."""

    signs: Tensor  # uint8
    scales: Tensor  # float32: the signs times this stand for the gradient at a length of 1
    lengths: Tensor  # float64, of the whitened gradient
    rows: Tensor  # int32: its number in the training set
    checks: Tensor  # int32: a checksum of the example


class Shards:
    """An index's shard files. Each is checked when first opened, and again if it has changed."""

    def __init__(self, folder: Path, listed: Sequence[Sequence[Any]]) -> None:
        self._folder = folder
        self.spans = [range(start, stop) for start, stop, _ in listed]
        self.checksums = [checksum for *_, checksum in listed]
        self.sent: dict[tuple[int, torch.device], Stored] = {}
        self._stamps: dict[int, tuple[int, ...]] = {}
        for number in range(len(listed)):
            self._mapped(number)

    def __len__(self) -> int:
        return self.spans[-1].stop

    def __iter__(self) -> Iterator[Stored]:
        return map(self._mapped, range(len(self.spans)))

    def part(self, span: range, kept_on: torch.device | None = None) -> Stored:
        """The rows `span`, which lie in one shard: mapped, or from a copy `kept_on` a device."""
        number = bisect.bisect(self.spans, span.start, key=lambda own: own.start) - 1
        first, shard = span.start - self.spans[number].start, self._mapped(number)
        if kept_on is not None:
            if (number, kept_on) not in self.sent:
                self.sent[number, kept_on] = Stored(*(tensor.to(kept_on) for tensor in shard))
            shard = self.sent[number, kept_on]
        return Stored(*(tensor[first : first + len(span)] for tensor in shard))

    def looked_up(self, rows: Tensor, field: str) -> Tensor:
        """The stored `field` of the training examples numbered `rows`, which must ascend."""
        found: Tensor | None = None
        for shard in self:
            values, is_wanted = getattr(shard, field), torch.isin(shard.rows, rows)
            found = values.new_zeros(len(rows)) if found is None else found
            found[torch.searchsorted(rows, shard.rows[is_wanted].long())] = values[is_wanted]
        assert found is not None
        return found

    def _mapped(self, number: int) -> Stored:
        file = shard_file(self._folder, self.spans[number])
        stored, status = mapped_file(file), file.stat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if self._stamps.get(number) != stamp:
            FORMAT.checked(stored)
            if stored.checksum != self.checksums[number]:
                raise foreign(file)
            self._stamps[number] = stamp
        return Stored(**stored.tensors)


class StoredPanels:
    """The training side of the tile loop."""

    def __init__(self, shards: Shards, most: int, device: torch.device, stays: bool) -> None:
        """With `stays`, the shards remain on the device for the next question."""
        self._shards, self._most, self._device, self._stays = shards, most, device, stays
        if not stays:
            shards.sent.clear()
        self._last: tuple[range, Stored] | None = None

    def __len__(self) -> int:
        return len(self._shards)

    def spans(self, parts: int = 1) -> list[range]:
        return [span for shard in self._shards.spans for span in split_evenly(shard, self._most)]

    def panel(self, span: range, advance: Advance) -> Stored:
        advance(len(span))
        if self._stays:
            return self._shards.part(span, self._device)
        return Stored(*(tensor.to(self._device) for tensor in self._part(span)))

    def positions(self, span: range) -> slice | Tensor:
        rows = self._part(span).rows.long()
        is_in_order = torch.equal(rows, torch.arange(span.start, span.stop, device="cpu"))
        return slice(span.start, span.stop) if is_in_order else rows

    def name(self, position: int) -> str:
        return f"example {int(self._part(range(position, position + 1)).rows)} of the index"

    def _part(self, span: range) -> Stored:
        if self._last is None or self._last[0] != span:
            self._last = None
            self._last = span, self._shards.part(span)
        return self._last[1]
