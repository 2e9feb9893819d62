"""What one call works with, and the loop that starts it again if a check changes its plan."""

import contextlib
import copy
import functools
import platform
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gengap_fast.common.lazy import forget_fetched
from gengap_fast.common.memory import Tidier, memory_budget
from gengap_fast.common.messages import Refusal, require_integer, warn
from gengap_fast.common.naming import Selector
from gengap_fast.common.progress import Advance, progress_bar
from gengap_fast.data.batches import Batch
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data, read_examples
from gengap_fast.ecosystems.wrappers import ddp_wrapper
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.lessons import Lessons, Restart
from gengap_fast.gradients.checks.padding import PaddingCheck, find_padding
from gengap_fast.gradients.checks.preflight import Plan, preflight
from gengap_fast.gradients.checks.reach import require_reach
from gengap_fast.gradients.checks.verification import Verifier
from gengap_fast.gradients.engine.placement import Placement, placement_of
from gengap_fast.gradients.engine.ranks import Ranks, joined, require_all_ranks
from gengap_fast.gradients.engine.resume import ResumeStore
from gengap_fast.gradients.engine.sharded import has_shards, unsharded
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.gradients.model.parameters import choose_parameters
from gengap_fast.gradients.model.protection import TURN
from gengap_fast.gradients.model.runner import Forward, ModelRunner
from gengap_fast.gradients.model.state import evaluating
from gengap_fast.storage.fingerprints import weights_difference, weights_fingerprint
from gengap_fast.storage.records import Record
from gengap_fast.storage.signatures import Signature

Result = TypeVar("Result")

_SCRATCH_SHARE = 8


class Options(NamedTuple):
    """The keywords that gradient metrics share, but for the loss."""

    forward: Forward | None = None
    params: Selector | None = None
    batch_size: int | None = None
    max_memory: float | str | None = None
    progress: bool | None = False
    distributed: bool = False
    collate_fn: Collate | None = None


@dataclass
class Attempts:
    """The state that survives when a call restarts."""

    ranks: Ranks = field(default_factory=Ranks)
    lessons: Lessons = field(default_factory=Lessons)
    store: ResumeStore = field(default_factory=ResumeStore)
    examples: dict[str, Examples] = field(default_factory=dict)  # an iterator is read only once
    at_once: int = 0  # how many examples are in work, to tell whether fewer could help
    _before: Lessons = field(default_factory=Lessons)  # what this attempt started with

    def keep_in(self, store: ResumeStore) -> None:
        """Adopts `store` and its saved lessons, so a resumed call captures as the first did."""
        self.store = store
        if record := store.kept("plan"):
            for lessons in (self.lessons, self._before):
                lessons.learn(record.fields)

    def start_over(self) -> None:
        """Discards what the call has stored, but for its lessons."""
        self.store.discard()
        if self.lessons != Lessons():
            self.store.stage("plan", lambda: Record(replace(self.lessons, halvings=0).fields(), {}))

    def until_settled(self, attempt: Callable[[], Result]) -> Result:
        """Repeats `attempt`, on all ranks, until none of them raises `Restart`."""
        while True:
            halvings = self.lessons.halvings
            try:
                result = self._unless_out_of_memory(attempt)
                self.ranks.check_in("settled")
                return result
            except Restart as restart:
                if not restart.is_known_to_all:
                    with contextlib.suppress(Restart):
                        self.ranks.check_in("restart", restart)
            is_spoilt = self.ranks.gather(self.lessons != self._before)
            for fields in self.ranks.gather(self.lessons.fields()):
                self.lessons.learn(fields)
            # After running out of memory alone, stored work from larger batches is still valid.
            if any(is_spoilt) or self.lessons.halvings == halvings:
                self.start_over()

    def _unless_out_of_memory(self, attempt: Callable[[], Result]) -> Result:
        self._before, self.at_once = copy.deepcopy(self.lessons), 0
        try:
            return attempt()
        except torch.OutOfMemoryError:
            if self.at_once < 2:
                raise
        # Outside the handler, whose traceback holds the batch.
        if not self.lessons.halvings:
            warn(
                "The device ran out of memory, so the call starts again with smaller batches. "
                "A lower max_memory avoids that."
            )
        self.lessons.halvings += 1
        raise Restart


@dataclass(frozen=True)
class CallContext:
    runner: ModelRunner
    parameters: Mapping[str, Tensor]
    options: Options
    budget: int  # bytes of working memory
    tidy: Tidier
    verifier: Verifier
    attempts: Attempts
    ranks: Ranks
    store: ResumeStore = field(default_factory=ResumeStore)
    signatures: dict[Hashable, Signature] = field(default_factory=dict)  # those that it has taken
    # The rows and scalars of each batch, under the keys of the plans for which they are wanted.
    noted: dict[Hashable, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    agreed: set[Hashable] = field(default_factory=set)  # the plans that all ranks have compared
    _plans: dict[Hashable, Plan] = field(default_factory=dict)
    _paddings: dict[Hashable, PaddingCheck | None] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.runner.device

    @property
    def dtype(self) -> torch.dtype:
        return self.runner.dtype

    @property
    def scratch_bytes(self) -> int:
        """The share of the budget for gradients that are formed a block at a time."""
        return self.budget // _SCRATCH_SHARE >> self.attempts.lessons.halvings

    @functools.cached_property
    def placement(self) -> Placement:
        return placement_of(self.ranks, self.device, self.parameters)

    def alone(self) -> "CallContext":
        """A context for work that one rank does by itself, with no progress bar or resuming."""
        quiet = self.options._replace(progress=False)
        return replace(self, options=quiet, ranks=Ranks(), store=ResumeStore())

    def within(self, name: str) -> "CallContext":
        """A context for a stage that has tiles of its own."""
        return replace(self, store=self.store.within(name))

    def narrowed(self, names: Collection[str]) -> "CallContext":
        """A context for only the named parameters, or this one if `names` is empty.

        Use it in place of this one afterwards, as it may freeze the other parameters.
        """
        if not names:
            return self
        return self._with({name: p for name, p in self.parameters.items() if name in names})

    def renamed(self, names: Mapping[str, str]) -> "CallContext":
        """A context that knows each parameter by its key in `names`, as something stored does."""
        if all(stored == own for stored, own in names.items()):
            return self
        return self._with({stored: self.parameters[own] for stored, own in names.items()})

    def _with(self, chosen: Mapping[str, Tensor]) -> "CallContext":
        verifier = _verifier(self.runner.model, chosen, self.attempts)
        return replace(
            self, parameters=chosen, verifier=verifier, signatures={}, _plans={}, _paddings={}
        )

    def read(self, data: Data, name: str, seed: int = 0, is_apart: bool | None = None) -> Examples:
        examples = self.opened(data, name, seed, is_apart)
        if self.ranks.size > 1:
            advice = "Pass all of it on each."
            self.ranks.require_same(f"data as {name}", examples.fingerprint(), advice)
        return examples

    def opened(
        self, data: Data, name: str, seed: int = 0, is_apart: bool | None = None
    ) -> Examples:
        """Like `read`, but without comparing the data across ranks, which reads all of it."""
        read, options = self.attempts.examples, self.options
        if name not in read:
            read[name] = read_examples(
                data, name, options.collate_fn, options.max_memory, seed, read.values(), is_apart
            )
        return read[name]

    def plan(self, examples: Examples, objective: Objective) -> Plan:
        """The preflight's plan, made once and independently for each data set and objective."""
        if (key := (examples.identity, objective.key)) not in self._plans:
            capture = Capture(self.runner, self.parameters, self.attempts.lessons)
            size, memory = self.options.batch_size, self.budget // 4
            plan = preflight(capture, examples.whole, objective, size, memory)
            others = (x for x in self.attempts.examples.values() if x.source != examples.source)
            require_reach(plan, objective, examples.whole, others, size, memory)
            self._plans[key] = plan
        return self._plans[key]

    def padding(self, examples: Examples, objective: Objective) -> PaddingCheck | None:
        """How examples of several lengths may share a batch, if they may."""
        plan, lessons = self.plan(examples, objective), self.attempts.lessons
        if lessons.never_pads or lessons.length_axis or plan.one_at_a_time:
            return None
        if (key := (examples.identity, objective.key)) not in self._paddings:
            found = find_padding(plan.capture, examples, objective)
            self._paddings[key] = PaddingCheck(found, objective) if found else None
        return self._paddings[key]

    def share(self, examples: Examples, size: int, label: str | None = None) -> Iterator[Batch]:
        """This rank's batches, in any order, with a progress bar if there is a `label`."""
        examples, ranks = examples.by_shape(), self.ranks
        cuts = examples.cuts(size, parts=ranks.size)
        own = examples.read(cuts[ranks.rank :: ranks.size])
        with self.progress_bar(label, len(examples)) as advance:
            for cut in ranks.share(cuts):
                self.attempts.at_once = len(cut)
                yield next(own)
                advance(len(cut))
        self.attempts.at_once = 0

    def mean_(self, total: Tensor, examples: Examples) -> Tensor:
        """Turns a sum over this rank's `share` into the mean over all the examples."""
        return self.ranks.sum_(total).div_(len(examples))

    @contextlib.contextmanager
    def progress_bar(self, label: str | None, total: float) -> Iterator[Advance]:
        """A progress bar on rank 0, which scales its own progress by the number of ranks."""
        progress = False if self.ranks.rank or not label else self.options.progress
        with progress_bar(label or "", total, progress) as advance:
            yield lambda amount: advance(amount * self.ranks.size)


def run_call(model: nn.Module, options: Options, work: Callable[[CallContext], Result]) -> Result:
    """Runs `work` in a call context, and again if a check changes how gradients are captured.

    Arguments are best checked inside it, where an error reaches the other ranks.
    """

    def attempt() -> Result:
        with open_context(model, options, attempts) as context:
            return work(context)

    with attempts_at(model, options) as attempts:
        return attempts.until_settled(attempt)


@contextlib.contextmanager
def attempts_at(model: nn.Module, options: Options) -> Iterator[Attempts]:
    """Waits for other threads' calls, joins the ranks, and makes a sharded model whole."""
    with TURN, joined(model, options.distributed) as ranks, unsharded(model, ranks):
        attempts = Attempts(ranks)
        try:
            yield attempts
        except Refusal:
            # The call that follows its advice is another one.
            attempts.store.release()
            raise
        finally:
            for examples in attempts.examples.values():
                examples.close()
            forget_fetched()


@contextlib.contextmanager
def opening(model: nn.Module, call: str) -> Iterator[Placement]:
    """For a `call` that opens what is stored for `model`. A sharded one's ranks all make it."""
    if is_shared := has_shards(model):
        require_all_ranks(call)
    with attempts_at(model, Options(distributed=is_shared)) as attempts:
        yield placement_of(attempts.ranks, torch.device("cpu"), {})


@contextlib.contextmanager
def open_context(
    model: nn.Module, options: Options, attempts: Attempts, original: nn.Module | None = None
) -> Iterator[CallContext]:
    """Opens one attempt's context: checks the shared keywords, and holds eval mode.

    If `model` is a copy, `original` is the user's model.
    """
    parameters, ranks = choose_parameters(model, options.params), attempts.ranks
    if options.batch_size is not None:
        options = options._replace(batch_size=require_integer("batch_size", options.batch_size, 1))
    with evaluating(model, parameters.values()) as guard:
        runner = ModelRunner(model, options.forward, guard)
        budget = memory_budget(options.max_memory, runner.device)
        if ranks.link:
            ranks.link.made.clear()
        if ranks.size > 1:
            budget = _common_budget(ranks, budget, runner.device, options.max_memory is None)
            ranks.require_same("params", list(parameters))
            wrapper = ddp_wrapper(model if original is None else original)
            if ranks.link or (wrapper is not None and wrapper.broadcast_buffers):
                _take_first_buffers(ranks, model)
            _require_one_model(ranks, model)
        verifier = _verifier(model, parameters, attempts)
        try:
            yield CallContext(
                runner, parameters, options, budget, Tidier(budget // 4), verifier, attempts, ranks
            )
        finally:
            runner.caches.restore()


def _verifier(model: nn.Module, parameters: Mapping[str, Tensor], attempts: Attempts) -> Verifier:
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return Verifier(parameters, weight_bytes, attempts.lessons)


def _common_budget(ranks: Ranks, budget: int, device: torch.device, is_default: bool) -> int:
    """The smallest budget of any rank, as all ranks must cut their tiles alike."""
    place = platform.node(), str(device)
    neighbours = ranks.gather(place).count(place)
    return min(ranks.gather(budget >> (neighbours - 1).bit_length() if is_default else budget))


def _take_first_buffers(ranks: Ranks, model: nn.Module) -> None:
    """Broadcasts rank 0's buffers, as DDP does. They are restored with the model's state."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set and buffer.layout == torch.strided:
                ranks.copy_first_(buffer.data)


def _require_one_model(ranks: Ranks, model: nn.Module) -> None:
    first, *others = ranks.gather(weights_fingerprint(model))
    for rank, other in enumerate(others, 1):
        if difference := weights_difference(first, other):
            raise Refusal(
                "With distributed=True, every rank must have the same weights and buffers. "
                f"Between ranks 0 and {rank}, {difference}. Under DDP, batch norm's statistics "
                "differ by rank: pass the DDP model itself, or broadcast them first."
            )
