"""Findings that make a call restart with another plan. They accumulate, so restarts are few."""

from dataclasses import dataclass, field
from typing import Any


class Restart(Exception):
    """Asks for the call to start again, on all ranks."""

    def __init__(self, is_known_to_all: bool = False) -> None:
        super().__init__()
        self.is_known_to_all = is_known_to_all


@dataclass
class Lessons:
    looped: set[str] = field(default_factory=set)  # the parameters that failed a check
    keeps_layout: bool = False  # whether images must not run channels last
    never_pads: bool = False  # whether padding has moved an output
    # The output's axis that follows the batch's longest example, if any. Examples then run alone.
    length_axis: int = 0
    # The fewest bytes to plan for one example, "passing" through the model or "held" in a panel.
    least_bytes: dict[str, int] = field(default_factory=dict)
    # How often the device ran out of memory. Never stored, as the shortage may be temporary.
    halvings: int = field(default=0, compare=False)

    def fields(self) -> dict[str, Any]:
        return vars(self) | {"looped": sorted(self.looped)}

    def learn(self, fields: dict[str, Any]) -> None:
        self.looped.update(fields["looped"])
        self.keeps_layout |= fields["keeps_layout"]
        self.never_pads |= fields.get("never_pads", False)
        self.length_axis = self.length_axis or fields.get("length_axis", 0)
        self.halvings = max(self.halvings, fields.get("halvings", 0))
        for kind, size in fields.get("least_bytes", {}).items():
            self.least_bytes[kind] = max(size, self.least_bytes.get(kind, 0))

    def require_within(self, limit: float, kind: str, size: int, examples: int) -> None:
        """Restarts with a larger estimate per example if several together exceed `limit`.

        The examples that the plan was made on may have skipped a branch that takes far more.
        """
        if size > limit and examples > 1:
            self.least_bytes[kind] = max(2 * size // examples, 2 * self.least_bytes.get(kind, 0))
            raise Restart
