"""Learns which examples each batch of a loader holds, and changes nothing that it gives."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions
from gengap_fast.data.draws import Draws
from gengap_fast.data.parts import split
from gengap_fast.data.trees import copied, normalized, tensors_in
from gengap_fast.ecosystems.wrappers import unwrapped_data
from gengap_fast.gradients.model.protection import is_in_a_call
from gengap_fast.training.tracking.order import Vouching

# Trainers fetch all of a step's batches first. Beyond this many bytes, the oldest are let go.
_WAITING_BYTES, _ALWAYS_WAITING = 1 << 30, 2


_HIDDEN = (
    "the loader's collate_fn may reorder, drop or mix examples, or its items are whole batches. "
    "Return one row for each example in their order, with its own label or its own tokens"
)


class Served:
    """A batch that the loader has given. `rows` is empty if its examples are not known."""

    def __init__(self, batch: Any, rows: Positions) -> None:
        self.rows, self.tensors = rows, tensors_in(batch)
        self._versions = [tensor._version for tensor in self.tensors if not tensor.is_inference()]
        self._batch: Batch | str = _HIDDEN
        try:
            inputs, targets, key = split(_without_index(normalized(batch), rows), "the batch")
            # The loop may write to the targets.
            if len(rows):
                self._batch = Batch(inputs, copied(targets), torch.from_numpy(rows), "train", key)
        except Refusal as error:
            self._batch = str(error)

    @property
    def is_unwritten(self) -> bool:
        return self._versions == [t._version for t in self.tensors if not t.is_inference()]

    def read(self) -> Batch:
        if isinstance(self._batch, str):
            raise Refusal(self._batch)
        return self._batch


class Feed:
    """The batches that the watched loaders have given, and that no pass has taken yet."""

    def __init__(self) -> None:
        self.waiting: deque[Served] = deque()
        self.count = 0
        self.is_shared = False  # whether ranks each draw a part of one data set
        self.before_batch: Callable[[], None] = lambda: None
        self.is_in_order, self._is_open = True, True
        self.shown = 0  # how many batches have shown that order
        self._places: Any = None
        self._taken: Served | None = None

    def watch(self, given: Any, stored_count: int | None = None) -> None:
        if not self._is_open:
            return
        loader = unwrapped_data(given)
        _require_indexed(loader)
        require_count(stored_count, count := len(loader.dataset))
        places = np.asarray(Draws().places(loader.dataset, np.arange(count)))
        if self._places is not None and not np.array_equal(places, self._places):
            raise Refusal(
                "The monitor already tracks another data set, and an example's number is its "
                "place there. Track loaders of one data set, and choose from it with a sampler."
            )
        if not isinstance(started := vars(loader).get("_iterator"), _Batches | None):
            raise Refusal(
                "The loader's persistent workers have started, and starting them again would "
                "change its draws. Call track before the loader gives its first batch."
            )
        self.count, self._places, self.is_shared = count, places, _is_shared(loader)
        # Persistent workers keep this list.
        feeds = started.feeds if started is not None else getattr(loader._get_iterator, "feeds", [])
        feeds[:] = [*(feed for feed in feeds if feed._is_open and feed is not self), self]
        vars(loader)["_get_iterator"] = _Opener(loader, feeds)

    def close(self) -> None:
        self._is_open, self.before_batch = False, lambda: None
        self.waiting, self._taken = deque(), None

    def serve(self, batch: Any, indices: Any, is_in_order: bool | None) -> None:
        if not self._is_open or is_in_a_call():
            return
        self.before_batch()
        # Once a collate_fn has moved rows, a batch that looks unmoved may be so by chance.
        self.is_in_order &= is_in_order is not False
        self.shown += bool(is_in_order)
        rows = np.array(indices.cpu() if isinstance(indices, Tensor) else indices)
        is_known = self.is_in_order and rows.ndim == 1 and rows.dtype.kind in "iu"
        rows = rows.astype(np.int64) % self.count if is_known else np.zeros(0, np.int64)
        self.waiting.append(Served(batch, rows))
        while len(self.waiting) > _ALWAYS_WAITING and self._bytes() > _WAITING_BYTES:
            self.waiting.popleft()

    def take(self, served: Served) -> None:
        """Removes `served`, and the batches before it, which the loop has skipped."""
        while served in self.waiting:
            self._taken = self.waiting.popleft()

    def candidates(self) -> list[Served]:
        """What a pass may be of: most likely the next batch, the newest, or the last once more."""
        waiting = list(self.waiting)
        likely = [*waiting[:1], *waiting[1:][-1:], *filter(None, [self._taken])]
        return likely + waiting[1:-1]

    def forget_old(self) -> None:
        while len(self.waiting) > _ALWAYS_WAITING:
            self.waiting.popleft()

    def _bytes(self) -> int:
        sizes = (t.numel() * t.element_size() for t in self.waiting[-1].tensors)
        # Small batches count for more, so that their number has a limit too.
        return len(self.waiting) * max(sum(sizes), 1 << 20)


def _without_index(batch: Any, rows: Positions) -> Any:
    if type(batch) is not tuple or len(batch) <= 2:
        return batch
    own = tuple(
        x
        for x in batch
        if not (isinstance(x, Tensor) and x.shape == rows.shape and x.tolist() == rows.tolist())
    )
    if len(own) != 2:
        raise Refusal(
            f"a batch has {len(batch)} parts, and it is not known which are the targets. Have the "
            "data set give (inputs, targets), where inputs may be a tuple, or a dict with labels"
        )
    return own


def require_count(stored: int | None, count: int) -> None:
    if stored not in (None, count):
        raise Refusal(
            f"The monitor has {stored:,} examples, and the loader's data set has {count:,}. Track "
            "the data set that the run began with, and choose from it with a sampler."
        )


def _require_indexed(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        is_loader = isinstance(loader, DataLoader)
        found = "reads a stream" if is_loader else f"is a {type(loader).__name__}"
        raise Refusal(
            f"Tracking needs a DataLoader over a data set with an index, and this one {found}, "
            "which does not say what examples it gives."
        )
    if type(loader)._get_iterator is not DataLoader._get_iterator:
        raise Refusal(
            f"A {type(loader).__name__} fetches batches in its own way. Use a DataLoader."
        )
    if loader.num_workers and not loader.in_order:
        raise Refusal("With in_order=False, batches cannot be told apart. Pass in_order=True.")


def _is_shared(holder: Any) -> bool:
    """Whether a sampler of the loader draws for one of several ranks."""
    if any(getattr(holder, n, 1) != 1 for n in ("num_replicas", "num_processes", "world_size")):
        return True
    inner = (vars(holder).get(name) for name in ("batch_sampler", "sampler"))
    return any(_is_shared(one) for one in inner if hasattr(one, "__dict__"))


class _Opener:
    """Takes the place of a loader's `_get_iterator`, so that subclasses and wrappers still work."""

    def __init__(self, loader: "DataLoader[Any]", feeds: list[Feed]) -> None:
        self._loader, self.feeds = loader, feeds

    def __reduce__(self) -> Any:
        # A copy of the loader is not tracked.
        return type(self), (self._loader, [])

    def __call__(self) -> Any:
        loader, fields = self._loader, vars(self._loader)
        if not any(feed._is_open for feed in self.feeds):
            return DataLoader._get_iterator(loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = _NotingSampler(fields[name])
        is_own = name == "batch_sampler" and loader.collate_fn is not default_collate
        stand_ins = {name: sampler} | (
            {"collate_fn": Vouching(loader.collate_fn)} if is_own else {}
        )
        originals = {key: fields[key] for key in stand_ins}
        fields.update(stand_ins)
        try:
            return _Batches(DataLoader._get_iterator(loader), sampler, is_own, self.feeds)
        finally:
            fields.update(originals)


class _NotingSampler:
    def __init__(self, sampler: Any) -> None:
        self._sampler, self.drawn = sampler, deque[Any]()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.drawn = deque()
        # A sampler that shuffles in `iter` must draw now, as it always has.
        return map(self._noted, self._sampler)

    def _noted(self, indices: Any) -> Any:
        self.drawn.append(copy.copy(indices))
        return indices


class _Batches:
    def __init__(
        self, inner: Any, sampler: _NotingSampler, is_vouched: bool, feeds: list[Feed]
    ) -> None:
        self._inner, self._sampler = inner, sampler
        self._is_vouched, self.feeds = is_vouched, feeds

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        try:
            found = next(self._inner)
        finally:
            # Also after an error in the data set, which a loop may catch and go on.
            indices = self._sampler.drawn.popleft() if self._sampler.drawn else None
        batch, is_in_order = found if self._is_vouched else (found, True)
        for feed in self.feeds:
            feed.serve(batch, indices, is_in_order)
        return batch
