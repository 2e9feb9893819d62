"""Lets a rank fetch a tensor from the others, or post them work, wherever they are in the call.

Ranks do not make the same passes: their data differs, and so do the checks that it calls for. So a
rank that needs something checks in with a request, and the others serve it at their next check-in,
whether that is a request of their own or an exchange. Nothing depends on timing.
"""

import contextlib
import io
import itertools
import pickle
import secrets
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from gengap_fast.common.lazy import Lazy, Source, forget_fetched, whole
from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.engine.ranks import Ranks

_POST = -1  # Any other request is the number of a bundle.
# Tensors that are read in turn are fetched together, as an exchange takes as long as a megabyte.
_BUNDLE_BYTES, _KEPT_BUNDLES = 16 << 20, 2


class Part(NamedTuple):
    holder: int
    elements: range  # in the tensor, with the axis that is cut moved to the front


@dataclass
class Cut:
    """A tensor that ranks hold in parts. `parts` says where each rank gets it from."""

    shape: torch.Size
    dtype: torch.dtype
    parts: Mapping[int, Sequence[Part]]
    own: Tensor | None  # what this rank holds
    axis: int = 0

    def flat(self) -> Tensor:
        assert self.own is not None
        own = whole(self.own)
        return (own.movedim(self.axis, 0) if self.axis else own).contiguous().view(-1)

    def shaped(self, values: Tensor) -> Tensor:
        shape = list(self.shape)
        if not self.axis:
            return values.view(shape)
        return values.view(shape.pop(self.axis), *shape).movedim(0, self.axis).contiguous()


class _Bundle:
    """Each rank makes one, with the same number."""

    known: ClassVar["weakref.WeakValueDictionary[int, _Bundle]"] = weakref.WeakValueDictionary()

    def __init__(self, number: int) -> None:
        self.number, self.known[number] = number, self
        self.cuts: list[Cut] = []


class Remote(Source):
    def __init__(self, bundle: _Bundle, cut: Cut, device: torch.device) -> None:
        is_home = cut.own is not None and (cut.own.shape, cut.own.device) == (cut.shape, device)
        super().__init__(cut.shape, cut.dtype, device, home=cut.own if is_home else None)
        self._bundle, self._place = bundle, len(bundle.cuts)
        bundle.cuts.append(cut)

    def fetch(self) -> Tensor:
        if Link.current is None:
            raise Refusal(
                "This curvature is spread over the ranks that fitted or loaded it. Use it with the "
                "sharded model and distributed=True, or save it and load it for a whole model."
            )
        return Link.current.fetch(self._bundle)[self._place]


class Link:
    current: ClassVar["Link | None"] = None

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self.ranks, self.device = ranks, device
        # A curvature outlasts its call, so its numbers must never come again.
        self._numbers = itertools.count(ranks.from_first(lambda: 1 + secrets.randbits(60)))
        # Another rank may still ask for what this one is done with.
        self.weights: list[Lazy] = []
        self.made: list[Lazy] = []
        is_gloo = f"{device.type}:gloo" in dist.get_backend_config()
        self._wire = torch.device("cpu") if is_gloo else ranks.device or device
        self._takers: dict[str, Callable[..., None]] = {}
        self._fetched: dict[int, list[Tensor]] = {}
        self._receipts: list[tuple[Tensor, int]] = []
        self._letters: list[_Letter | None] = [None] * ranks.size

    def lazy(self, cuts: Sequence[Cut], are_read_in_turn: bool = True) -> list[Lazy]:
        """All ranks call this together."""
        found, room = [], -1
        for cut in cuts:
            if (size := cut.shape.numel() * cut.dtype.itemsize) > room or not are_read_in_turn:
                bundle, room = _Bundle(next(self._numbers)), _BUNDLE_BYTES
            found.append(Lazy(Remote(bundle, cut, self.device)))
            room -= size
        return found

    def shared(
        self, own: dict[str, Any], names: Iterable[str], are_read_in_turn: bool = True
    ) -> dict[str, Any]:
        """The values that the ranks have under `names`, with lazy tensors for those in them."""
        me, everyone = self.ranks.rank, range(self.ranks.size)

        def cut(tensor: Tensor) -> Cut:
            return Cut(
                tensor.shape,
                tensor.dtype,
                dict.fromkeys(everyone, (Part(me, range(tensor.numel())),)),
                tensor,
            )

        own = tree_map_only(Tensor, cut, own)
        told = self.ranks.gather(tree_map_only(Cut, lambda x: replace(x, own=None), own))
        found = ChainMap(own, *told)
        leaves, tree = tree_flatten({name: found[name] for name in names})
        self.made += (
            made := self.lazy([x for x in leaves if isinstance(x, Cut)], are_read_in_turn)
        )
        lazy = iter(made)
        return dict(tree.unflatten([next(lazy) if isinstance(x, Cut) else x for x in leaves]))

    def fetch(self, bundle: _Bundle) -> list[Tensor]:
        if (found := self._fetched.pop(bundle.number, None)) is None:
            while len(self._fetched) >= _KEPT_BUNDLES:
                del self._fetched[next(iter(self._fetched))]
            try:
                buffers = [self._buffer(cut) for cut in bundle.cuts]
                # A rank that holds it all asks too, which keeps the ranks at the same layer.
                self.ranks.ask(bundle.number)
            finally:
                self._receipts = []
            pairs = zip(bundle.cuts, buffers, strict=True)
            found = [cut.shaped(values.to(self.device)) for cut, values in pairs]
        self._fetched[bundle.number] = found
        return found

    def _buffer(self, cut: Cut) -> Tensor:
        """For all the values, with this rank's filled in."""
        if cut.own is not None and cut.own.shape == cut.shape:
            return cut.flat()
        values = torch.empty(cut.shape.numel(), dtype=cut.dtype, device=self._wire)
        for holder, elements in cut.parts[self.ranks.rank]:
            part = values[elements.start : elements.stop]
            if holder != self.ranks.rank:
                self._receipts.append((part, holder))
            elif elements:
                part.copy_(cut.flat())
        return values

    @contextlib.contextmanager
    def taking(self, take: Callable[..., None]) -> Iterator[Callable[[Sequence[Any]], None]]:
        """Yields a function that posts each rank its arguments for `take`, or None."""
        self._takers[name := take.__qualname__] = take

        def post(by_rank: Sequence[Any]) -> None:
            self._letters = [
                None if own is None else _Letter.of((name, own), rank == self.ranks.rank)
                for rank, own in enumerate(by_rank)
            ]
            self.ranks.ask(_POST)

        try:
            yield post
            self.ranks.check_in(name)
        finally:
            if self._takers.get(name) is take:
                del self._takers[name]

    def serve(self, requests: list[int], is_failing: bool) -> bool:
        """One round for all ranks' requests. True if this rank's is met.

        Fetches go first, so that no work is done in the middle of a pass.
        """
        if any(request > 0 for request in requests):
            self._send_parts(requests)
            return requests[self.ranks.rank] > 0
        for name, arguments in self._exchange_letters(is_failing):
            self._takers[name](*arguments)
        return requests[self.ranks.rank] == _POST

    def _send_parts(self, requests: list[int]) -> None:
        me = self.ranks.rank
        with self.ranks.talking():
            sends = [
                (cut.flat().to(self._wire), rank)
                for rank, bundle in enumerate(map(_Bundle.known.get, requests))
                for cut in (bundle.cuts if bundle and rank != me else ())
                if any(holder == me for holder, _ in cut.parts.get(rank, ()))
            ]
            _transfer(sends, self._receipts)

    def _exchange_letters(self, is_failing: bool) -> list[Any]:
        me, letters, self._letters = self.ranks.rank, self._letters, [None] * self.ranks.size
        heads = self._from_all([letter and letter.head for letter in letters])
        fault = None
        try:
            found = [
                letters[me] if rank == me else own[me] and _Letter.blank(own[me], self._wire)
                for rank, own in enumerate(heads)
            ]
            sends, receipts = (
                [(x.to(self._wire), k) for k, own in enumerate(side) if own for x in own.tensors]
                for side in (letters, found)
            )
        except RuntimeError as error:
            fault = error
        # If a rank has no room, or has failed, the call ends or starts again at the next exchange.
        if any(self._from_all(is_failing or fault is not None)):
            if fault and not is_failing:
                raise fault
            return []
        with self.ranks.talking():
            _transfer(sends, receipts)
        return [letter.opened(self.device) for letter in found if letter]

    def _from_all(self, value: Any) -> list[Any]:
        values = [value] * self.ranks.size
        with self.ranks.talking():
            dist.all_gather_object(values, value)
        return values


class _Letter(NamedTuple):
    """A value with tensors in it. They travel apart from the rest, and keep their memory order."""

    head: Any
    tensors: list[Tensor]
    value: Any = None  # if it need not travel

    @staticmethod
    def of(value: Any, stays: bool) -> "_Letter":
        if stays:
            return _Letter(None, [], value)
        (packer := _Packer(text := io.BytesIO())).dump(value)
        return _Letter(
            (text.getvalue(), [(x.shape, x.dtype) for x in packer.tensors]), packer.tensors
        )

    @staticmethod
    def blank(head: Any, device: torch.device) -> "_Letter":
        return _Letter(head, [torch.empty(s, dtype=dtype, device=device) for s, dtype in head[1]])

    def opened(self, device: torch.device) -> Any:
        if self.head is None:
            return self.value
        return _Unpacker(self.head[0], [tensor.to(device) for tensor in self.tensors]).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, part: Any) -> Any:
        if not isinstance(part, Tensor):
            return None
        order = sorted(range(part.ndim), key=part.stride, reverse=True)
        self.tensors.append(whole(part).detach().permute(order).contiguous())
        return len(self.tensors) - 1, [order.index(axis) for axis in range(part.ndim)]


class _Unpacker(pickle.Unpickler):
    def __init__(self, text: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(text))
        self._tensors = tensors

    def persistent_load(self, place: Any) -> Tensor:
        return self._tensors[place[0]].permute(place[1])  # type: ignore[no-any-return]


def _transfer(sends: list[tuple[Tensor, int]], receipts: list[tuple[Tensor, int]]) -> None:
    moves = [
        dist.P2POp(move, tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), rank)
        for move, side in ((dist.irecv, receipts), (dist.isend, sends))
        for tensor, rank in side
        if tensor.numel()
    ]
    for work in dist.batch_isend_irecv(moves) if moves else ():
        work.wait()


@contextlib.contextmanager
def linked(ranks: Ranks, device: torch.device) -> Iterator[Link]:
    """This rank may fetch inside the block, and serves the others until the call ends."""
    ranks.link = link = Link(ranks, device)
    before, Link.current = Link.current, link
    try:
        yield link
    finally:
        Link.current = before
        forget_fetched()
        # The user's code or a trial may have caught that error, and made another of it.
        if ranks.lost is not None:
            raise RuntimeError(
                f"The call lost touch with another rank, which may have died: {ranks.lost}"
            ) from ranks.lost
