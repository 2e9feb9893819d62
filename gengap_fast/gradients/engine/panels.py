"""One side of the tile loop, which does not see whether its gradients are computed or stored."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import Positions, split_evenly
from gengap_fast.gradients.engine.live import LiveGradients


class Panels(Protocol):
    """The gradients for one axis of the tile loop, handed out a panel (a group) at a time.

    A span is a range of examples in the order in which they are worked on.
    """

    def __len__(self) -> int: ...

    def spans(self, parts: int = 1) -> list[range]:
        """The span of each panel. Their number is a multiple of `parts` where possible."""

    def panel(self, span: range, advance: Advance) -> Any:
        """The gradients of `span`, a panel or part of one, as the loop's `multiply` takes them."""

    def positions(self, span: range) -> slice | Tensor:
        """The positions in the data set of the examples in `span`."""

    def name(self, position: int) -> str: ...


@dataclass(frozen=True)
class LivePanels:
    live: LiveGradients
    order: Positions | None

    @classmethod
    def of(cls, live: LiveGradients) -> Self:
        """Panels that group examples by shape, which fills batches with little padding."""
        examples = live.examples
        order = live.context.store.order(examples)
        return cls(live if order is None else replace(live, examples=examples.select(order)), order)

    def __len__(self) -> int:
        return len(self.live.examples)

    def spans(self, parts: int = 1) -> list[range]:
        return split_evenly(range(len(self)), self.live.panel_size, parts)

    def panel(self, span: range, advance: Advance) -> Any:
        return self.live.panel(span, advance)

    def positions(self, span: range) -> slice | Tensor:
        part = slice(span.start, span.stop)
        return part if self.order is None else torch.from_numpy(self.order[part])

    def name(self, position: int) -> str:
        return self.live.examples.name(position)
