"""Starts a call again when a check shows that gradients it has already used may be wrong."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from gengap_fast.data.batches import Examples
from gengap_fast.gradients.engine.ranks import Ranks, Restart
from gengap_fast.gradients.engine.resume import ResumeStore
from gengap_fast.storage.records import Record

Result = TypeVar("Result")


@dataclass
class Lessons:
    """What outlives an attempt at a call. Each restart adds to it, so there are only a few."""

    looped: set[str] = field(default_factory=set)  # the parameters that failed a check
    keeps_layout: bool = False  # whether images must not run channels last
    examples: dict[str, Examples] = field(default_factory=dict)  # an iterator can be read only once
    store: ResumeStore = field(default_factory=ResumeStore)

    def record(self) -> Record:
        return Record({"looped": sorted(self.looped), "keeps_layout": self.keeps_layout}, {})

    def learn(self, record: Record) -> None:
        self.looped.update(record.fields["looped"])
        self.keeps_layout |= record.fields["keeps_layout"]

    def keep_in(self, store: ResumeStore) -> None:
        """A call that resumes must capture as the one that it goes on from."""
        self.store = store
        if record := store.kept("plan"):
            self.learn(record)

    def start_over(self) -> None:
        """Discards what the call has stored, but for these lessons."""
        self.store.discard()
        if self.looped or self.keeps_layout:
            self.store.stage("plan", self.record)


def until_settled(ranks: Ranks, attempt: Callable[[Lessons], Result]) -> Result:
    """Repeats `attempt`, on all ranks, until none of them raises `Restart`."""
    lessons = Lessons()
    while True:
        try:
            result = attempt(lessons)
            ranks.check_in("settled")
            return result
        except Restart as restart:
            if not restart.is_known_to_all:
                with contextlib.suppress(Restart):
                    ranks.check_in("restart", restart)
        for record in ranks.gather(lessons.record()):
            lessons.learn(record)
        lessons.start_over()
