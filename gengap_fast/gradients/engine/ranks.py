"""The ranks that share a call, or the one process that makes it alone.

Every exchange starts with a check-in. A rank that fails checks in once more, with its error, so the
others meet it at their next exchange and raise too. Work is dealt out in rounds with a check-in
after each, so that no rank waits in an exchange for longer than a batch or a tile takes.
The ranks of a sharded model also serve each other there, as `link.py` says.
"""

import contextlib
import datetime
import itertools
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal, require_flag
from gengap_fast.gradients.capture.lessons import Restart
from gengap_fast.storage.records import Tensors

Item = TypeVar("Item")
Value = TypeVar("Value")

_BEAT_SECONDS, _SILENT_SECONDS = 1, 60
_ENDED, _BEATS, _COME = "gengap_fast/ended", "gengap_fast/beats", "gengap_fast/come"


class Ranks:
    """Communication among the ranks of a call. With no `device`, it is a single process."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if device else (0, 1)
        self.link: Any = None  # which serves requests
        self.lost: Exception | None = None  # what has broken an exchange
        self._is_over = False

    def share(self, items: Iterable[Item]) -> Iterator[Item]:
        """This rank's part of `items`, which are the same on all."""
        for dealt in self._rounds(items):
            yield from dealt[self.rank : self.rank + 1]
            self.check_in("share")

    def map(
        self, compute: Callable[[Item], Tensors], items: Iterable[Item], is_long: bool = False
    ) -> Iterator[tuple[Item, Tensors]]:
        """Each item is computed on one rank. All get every result, in order, on any device."""
        for dealt in self._rounds(items):
            with self.apart() if is_long else contextlib.nullcontext():
                own = compute(dealt[self.rank]) if self.rank < len(dealt) else {}
            if self.size > 1:
                own = {name: tensor.to("cpu", copy=True) for name, tensor in own.items()}
            for rank, item in enumerate(dealt):
                yield item, self._sent_by(rank, own)
            del own

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """For work of any length, with no exchange. Those who end first wait with no time limit.

        They wait on the group's store, for as long as a rank at work shows there that it lives.
        The ranks of a sharded model cannot, as they must go on serving it.
        """
        if self.size == 1 or self.link:
            yield
            return
        self.check_in("apart")
        store, has_ended = dist.distributed_c10d._get_default_store(), threading.Event()

        def beat() -> None:
            while not has_ended.wait(_BEAT_SECONDS):
                store.add(_BEATS, 1)

        (beating := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            beating.join()
            everyone = -(-store.add(_ENDED, 1) // self.size) * self.size
            beats, heard, pause = 0, time.monotonic(), 1e-3
            while store.add(_ENDED, 0) < everyone and time.monotonic() < heard + _SILENT_SECONDS:
                time.sleep(pause := min(1.5 * pause, 0.1))
                if (now := store.add(_BEATS, 0)) != beats:
                    beats, heard = now, time.monotonic()

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Runs `compute` on rank 0 and sends all ranks the result, which must be on the CPU."""
        value: Value = self._sent_by(0, compute() if self.rank == 0 else None)
        return value

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value. Tensors in it must be on the CPU."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._exchange("gather"):
                dist.all_gather_object(values, value)
        return values

    def require_same(self, what: str, value: Any, advice: str = "") -> None:
        first, *others = self.gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise Refusal(
                    f"With distributed=True, every rank must pass the same {what}. Rank 0 has "
                    f"{first!r:.200}, and rank {rank} has {other!r:.200}. {advice}".strip()
                )

    def sum_(self, tensor: Tensor) -> Tensor:
        return self._in_place(tensor, "sum", dist.all_reduce)

    def copy_first_(self, tensor: Tensor) -> Tensor:
        """Overwrites `tensor` with rank 0's."""
        return self._in_place(tensor, "copy", lambda staged: dist.broadcast(staged, 0))

    def check_in(self, step: str, error: BaseException | None = None) -> None:
        """Raises if another rank has failed, or is at another step. `error` is this rank's."""
        if self.size == 1 or self._is_over:
            return
        mark = error is not None, zlib.crc32(step.encode()), 0
        failed, tags, requests = self._marks(mark)
        while any(requests):
            self.link.serve(requests, error is not None)
            failed, tags, requests = self._marks(mark)
        # After an exchange that has failed, another could hang.
        self._is_over = True
        if any(failed):
            texts: list[str | None] = [None] * self.size
            is_sound = error is None or isinstance(error, Restart)
            dist.all_gather_object(texts, None if is_sound else f"{type(error).__name__}: {error}")
            if not any(texts):
                self._is_over = False
                raise Restart(is_known_to_all=True)
            if is_sound:
                rank = next(rank for rank, text in enumerate(texts) if text)
                kind = Refusal if str(texts[rank]).startswith(Refusal.__name__) else ValueError
                raise kind(f"The call failed on rank {rank}, with {texts[rank]}")
        elif len(set(tags)) > 1:
            raise Refusal(
                "With distributed=True, every rank must make the same call with the same "
                "arguments, and these ranks do not."
            )
        else:
            self._is_over = False

    def ask(self, request: int) -> None:
        """Returns once the others have served `request`, which they do even if they have failed."""
        while not self.link.serve(self._marks((False, 0, request))[2], False):
            pass

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        """For one exchange. If it fails, no other is tried."""
        if self.lost is not None:
            raise RuntimeError("The ranks have lost touch.") from self.lost
        self._is_over = True
        try:
            yield
        except Exception as error:
            self.lost = error
            raise
        self._is_over = False

    def _marks(self, own: tuple[bool, int, int]) -> list[list[int]]:
        """Whether each rank has failed, each one's step, and each one's request."""
        with self.talking():
            rows = torch.tensor([own] * self.size, dtype=torch.int64, device=self.device)
            dist.all_to_all_single(marks := torch.empty_like(rows), rows)
            return marks.T.tolist()

    @contextlib.contextmanager
    def _exchange(self, step: str) -> Iterator[None]:
        self.check_in(step)
        with self.talking():
            yield

    def _sent_by(self, rank: int, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            with self._exchange(f"send {rank}"):
                dist.broadcast_object_list(box, rank)
        return box[0]

    def _in_place(self, tensor: Tensor, step: str, exchange: Callable[[Tensor], Any]) -> Tensor:
        if self.size > 1:
            staged = tensor.to(self.device).contiguous()
            with self._exchange(f"{step} {tensor.shape} {tensor.dtype}"):
                exchange(staged)
            tensor.copy_(staged)
        return tensor

    def _rounds(self, items: Iterable[Item]) -> Iterator[list[Item]]:
        remaining = iter(items)
        while dealt := list(itertools.islice(remaining, self.size)):
            yield dealt


@contextlib.contextmanager
def joined(model: Any, distributed: bool) -> Iterator[Ranks]:
    """Yields the call's `Ranks`. An error inside the block, on any rank, ends it on all."""
    if not require_flag("distributed", distributed):
        yield Ranks()
        return
    if not (dist.is_available() and dist.is_initialized()):
        raise Refusal(
            "distributed=True needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    device = _exchange_device(model)
    # NCCL sends objects through the current device.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        ranks = Ranks(device)
        try:
            yield ranks
        except BaseException as error:
            # The group may be gone, and this rank's own error says more.
            with contextlib.suppress(RuntimeError):
                ranks.check_in("end", error)
            raise
        else:
            ranks.check_in("end")
        finally:
            ranks.link = None


def all_ranks_come() -> bool:
    """Whether every rank calls this within a minute. A collective would hang if not."""
    store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    turn, place = divmod(store.add(_COME, 1) - 1, size)
    verdict = f"{_COME}/{turn}"
    if place == size - 1:
        store.compare_set(verdict, "", "all")
    with contextlib.suppress(RuntimeError):
        store.wait([verdict], datetime.timedelta(seconds=_SILENT_SECONDS))
    have_come = store.compare_set(verdict, "", "some") == b"all"
    if not have_come and place == 0:
        # The next turn starts afresh.
        store.add(_COME, -store.add(_COME, 0) % size)
    return bool(have_come)


def require_all_ranks(call: str) -> None:
    if not all_ranks_come():
        raise Refusal(
            f"The weights and the curvature of a sharded model lie on all ranks, so all must call "
            f"{call}, and within a minute of each other. Only rank 0 touches the file."
        )


@contextlib.contextmanager
def outside_the_group() -> Iterator[None]:
    """Hides the process group, from a user's code that must not talk to the other ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    group, dist.GroupMember.WORLD = dist.GroupMember.WORLD, None
    try:
        yield
    finally:
        dist.GroupMember.WORLD = group


def _exchange_device(model: Any) -> torch.device:
    """The device for collectives: the model's or the given one, if the group's back end has it."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
    devices = (p.device for p in model.parameters()) if isinstance(model, nn.Module) else [model]
    own = next((d for d in devices if isinstance(d, torch.device) and d.type in served), None)
    return own or torch.device(served[0])
