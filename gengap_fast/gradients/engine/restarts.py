"""Starts a call again when a check shows that gradients it has already used may be wrong."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from gengap_fast.data.batches import Examples
from gengap_fast.gradients.engine.ranks import Restart, Team
from gengap_fast.gradients.engine.resume import Checkpoints
from gengap_fast.storage.records import Record

Result = TypeVar("Result")


@dataclass
class Lessons:
    """What outlives an attempt at a call. Each restart adds to it, so there are only a few."""

    looped: set[str] = field(default_factory=set)  # the parameters that failed a check
    keeps_layout: bool = False  # whether images must not run channels last
    examples: dict[str, Examples] = field(default_factory=dict)  # an iterator can be read only once
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    def record(self) -> Record:
        return Record({"looped": sorted(self.looped), "keeps_layout": self.keeps_layout}, {})

    def learn(self, record: Record) -> None:
        self.looped.update(record.fields["looped"])
        self.keeps_layout |= record.fields["keeps_layout"]

    def keep_in(self, checkpoints: Checkpoints) -> None:
        """A call that resumes must capture as the one that it goes on from."""
        self.checkpoints = checkpoints
        if record := checkpoints.kept("plan"):
            self.learn(record)

    def start_over(self) -> None:
        """Discards what the call has stored, but for these lessons."""
        self.checkpoints.discard()
        if self.looped or self.keeps_layout:
            self.checkpoints.stage("plan", self.record)


def until_settled(team: Team, attempt: Callable[[Lessons], Result]) -> Result:
    """Repeats `attempt`, on all ranks, until none of them raises `Restart`."""
    lessons = Lessons()
    while True:
        try:
            result = attempt(lessons)
            team.check_in("settled")
            return result
        except Restart as restart:
            if not restart.is_known_to_all:
                with contextlib.suppress(Restart):
                    team.check_in("restart", restart)
        for record in team.gather(lessons.record()):
            lessons.learn(record)
        lessons.start_over()
