"""Gives a run's steps backwards in bounded memory, by replaying it from checkpoints.

The run is cut into segments whose graphs fit. Checkpoints are placed as in Griewank's binomial
scheme: with s of them, C(s + r, r) segments take at most r replays each.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.retraining.course import Course
from gengap_fast.retraining.taped import TapedRun, TapedStep

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_TRIED_STEPS = 2


class Replay:
    def __init__(self, course: Course, steps_together: int, checkpoints: int) -> None:
        self._course, self._checkpoints = course, checkpoints
        # The first segment is the short one, so that the run itself leaves the longest tape.
        ends = range(course.step_count, 0, -steps_together)[::-1]
        self._segments = [range(max(end - steps_together, 0), end) for end in ends]
        self._marks: dict[int, Tensor] = {}
        self.run = TapedRun(course)
        self._start = self.run.saved()
        self._whole: list[TapedStep] | None = None

    def backwards(self, at_the_end: Callable[[], None], advance: Advance) -> Iterator[TapedStep]:
        """Yields the steps, last first, after calling `at_the_end` on the trained `run`."""
        if self._whole is None and len(self._segments) == 1:
            self._whole = self._taken(0, advance, keeps=True)
        if self._whole is not None:
            at_the_end()
            yield from reversed(self._whole)
            return
        held = [(0, self._start)]
        for target in reversed(range(len(self._segments))):
            is_last = target == len(self._segments) - 1
            while held[-1][0] > target:
                held.pop()
            at, saved = held[-1]
            self.run.restore(saved)
            counted = advance if is_last else lambda amount: None
            while at < target:
                stride = _stride(target - at + 1, self._checkpoints - len(held))
                for number in range(at, at := at + stride):
                    self._taken(number, counted, keeps=False)
                if at < target:
                    held.append((at, self.run.saved()))
            tape = self._taken(target, counted, keeps=True)
            if is_last:
                at_the_end()
            while tape:
                yield tape.pop()

    def _taken(self, number: int, advance: Advance, keeps: bool) -> list[TapedStep]:
        self._course.context.tidy()
        tape = self.run.taped(self._course.steps(span := self._segments[number]), advance, keeps)
        if not torch.equal(mark := _mark(self.run), self._marks.setdefault(number, mark)):
            raise _not_replayed(span.stop)
        return tape


def require_repeatable(course: Course) -> None:
    """Checks that the first steps replay to the same bits.

    An unrepeatable run is so refused at once, even if it would need no replay.
    """
    run, span, marks = TapedRun(course), range(min(_TRIED_STEPS, course.step_count)), []
    start = run.saved()
    for _ in range(2):
        run.restore(start)
        run.taped(course.steps(span), lambda amount: None, keeps=False)
        marks.append(_mark(run))
    if not torch.equal(*marks):
        raise _not_replayed(len(span))


def _stride(segments: int, free: int) -> int:
    """How many of `segments` to run before the next checkpoint, with `free` checkpoints left."""
    if free < 1:
        return segments - 1
    replays = next(r for r in itertools.count(1) if math.comb(free + 1 + r, r) >= segments)
    return max(1, segments - math.comb(free + replays, replays))


def _mark(run: TapedRun) -> Tensor:
    """A checksum of the weights' bits."""
    bits = (p.detach().view(_BITS[p.itemsize]).sum(dtype=torch.int64) for p in run.trained())
    return torch.stack(list(bits)).sum()


def _not_replayed(step: int) -> Refusal:
    return Refusal(
        f"The run does not replay to the same bits: by step {step}, a second time gives other "
        "weights. Keep all state in parameters and buffers, and draw only from the global "
        "generators. torch.use_deterministic_algorithms(True) names any operation that has no "
        "repeatable kernel."
    )
