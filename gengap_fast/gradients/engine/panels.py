"""One side of the tile loop, which does not see whether its gradients are computed or stored."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import Positions, split_evenly
from gengap_fast.gradients.engine.live import LiveGradients


class Panels(Protocol):
    """A span counts examples in the order in which they are worked on."""

    def __len__(self) -> int: ...

    def spans(self, parts: int = 1) -> list[range]:
        """Of its panels. If it can, it makes a multiple of `parts`."""

    def panel(self, span: range, advance: Advance) -> Any:
        """In the form that the loop's `multiply` takes. `span` may be a part of a panel."""

    def positions(self, span: range) -> slice | Tensor:
        """In the data set."""

    def name(self, position: int) -> str: ...


@dataclass(frozen=True)
class LivePanels:
    live: LiveGradients
    order: Positions | None

    @classmethod
    def of(cls, live: LiveGradients) -> Self:
        """With examples of one shape together, which fills batches and keeps padding out."""
        examples = live.examples
        order = examples.order_by_shape() if live.context.store.groups(examples) else None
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
