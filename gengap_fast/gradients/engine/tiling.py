"""The one loop over tiles of pairs. It shares them among ranks, and keeps those that are done."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import split_evenly
from gengap_fast.gradients.algebra.contractions import own_products
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.algebra.tiles import crossed_products, summed_products
from gengap_fast.gradients.engine.cells import Cell, Place
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.gradients.engine.panels import LivePanels, Panels
from gengap_fast.gradients.engine.units import by_rows, computed, remaining
from gengap_fast.storage.records import Tensors

# From a panel of rows and one of columns to their float64 tile. It reports the share that is done.
Multiply = Callable[[Any, Any, Advance], Tensor]


class Reduction(Protocol):
    def summarize(self, place: Place, values: Tensor) -> Tensors:
        """Reduces a tile, which it may overwrite, to the summary that is sent and stored.

        `values` is float64 `[rows, columns]`, or `[rows, columns, width, width]` if crossed.
        """

    def add(self, place: Place, summary: Tensors) -> None:
        """Adds one tile's summary, which may be on any device, to the result."""


class Solver(NamedTuple):
    """A costly map, such as an inverse curvature, applied once to each gradient of one side."""

    solve: Callable[[CallContext, Gradients], Gradients]  # all ranks call it together
    most: int  # examples at once


def reduce_tiles(
    label: str,
    rows: LiveGradients,
    columns: LiveGradients,
    reduction: Reduction,
    weights: Mapping[str, Tensor] | None = None,
    solver: Solver | None = None,
) -> None:
    """Feeds every pair's gradient product to `reduction`, once.

    If `columns` is `rows`, tiles below the diagonal are left out.
    """
    context, count = rows.context, rows.context.ranks.size
    holds_columns = _passes(columns, rows, count) < _passes(rows, columns, count)
    if solver:
        holds_columns = len(columns.examples) <= len(rows.examples)
    fill = crossed_products if rows.crossed else summed_products
    multiply = functools.partial(fill, context.device, Products(context.scratch_bytes, weights))
    left = LivePanels.of(rows)
    right = left if columns is rows else LivePanels.of(columns)
    run_tiles(label, context, left, right, multiply, reduction, holds_columns, solver)


def run_tiles(
    label: str,
    context: CallContext,
    rows: Panels,
    columns: Panels,
    multiply: Multiply,
    reduction: Reduction,
    holds_columns: bool = True,
    solver: Solver | None = None,
) -> None:
    """Computes each unfinished tile, stores its summary, and adds that to `reduction`.

    One side's panels are solved and held in turn, and the other's are made again for each.
    """
    symmetric, count = columns is rows, context.ranks.size
    outer, inner = (columns, rows) if holds_columns else (rows, columns)

    def turned(first: range, second: range) -> Cell:
        return Cell(second, first) if holds_columns else Cell(first, second)

    def place(cell: Cell) -> Place:
        positions = rows.positions(cell.rows), columns.positions(cell.columns)
        return Place(*positions, symmetric and cell.rows == cell.columns)

    finished = [turned(*cell) for cell in context.store.finished()]
    finished.sort(key=lambda cell: (cell.rows.start, cell.columns.start))
    for cell in itertools.starmap(turned, finished):
        reduction.add(place(cell), context.store.read(cell))
    inner_panels = inner.spans(count)
    outer_panels = inner_panels if symmetric else outer.spans()
    if solver and solver.most < max(map(len, outer_panels)):
        outer_panels = split_evenly(range(len(outer)), solver.most)
    plan = remaining(outer_panels, inner_panels, finished, symmetric)
    visits = sum(len(span) for _, spans in plan for span in spans)

    def do_row(held_span: range, spans: list[range], advance: Advance) -> None:
        held = outer.panel(held_span, lambda amount: advance(amount / count))
        if solver:
            held = [solver.solve(context, gradients) for gradients in held]

        def summary(cell: Cell) -> Tensors:
            span = cell.rows if holds_columns else cell.columns
            other = held if symmetric and span == held_span else inner.panel(span, advance)
            sides = (other, held) if holds_columns else (held, other)
            values = multiply(*sides, lambda share: advance(share * len(span)))
            _require_representable(values, context.dtype, (rows, columns), cell)
            return reduction.summarize(place(cell), values)

        for cell, tensors in computed(context, (turned(held_span, s) for s in spans), summary):
            reduction.add(place(cell), tensors)

    held_passes = 0 if symmetric else sum(len(span) for span, _ in plan)
    with context.progress_bar(label, held_passes + 2 * visits) as advance:
        for held_span, spans in plan:
            do_row(held_span, spans, advance)


def example_values(
    label: str, live: LiveGradients, measure: Callable[[Gradients], Tensor], most: int = 0
) -> Tensor:
    """`measure` for each example, summed over the objective's components: a matrix of one column.

    A tile, and so a batch, has at most `most` examples, if that is given.
    """
    context, panels = live.context, LivePanels.of(live)
    live, values = panels.live, torch.zeros(len(panels), dtype=torch.float64, device=context.device)

    def summary(cell: Cell, advance: Advance) -> Tensors:
        parts: list[Tensor] = []
        for batch, components in live.of(live.examples.batches(live.batch_size, cell.rows)):
            parts.append(functools.reduce(torch.add, map(measure, components)))
            advance(len(batch))
        _require_representable(found := torch.cat(parts), context.dtype, (panels,), cell)
        return {"values": found}

    size = min(most or len(panels), max(live.panel_size, live.batch_size))
    for cell, tensors in by_rows(label, context, (len(panels), 1), size, summary):
        values[panels.positions(cell.rows)] = tensors["values"].to(values)
    return values


def squared_norms(live: LiveGradients) -> Tensor:
    """Each example's product with itself, in float64."""
    return example_values(
        "Gradient norms", live, lambda part: own_products(part, {}, live.context.scratch_bytes)
    )


def _passes(outer: LiveGradients, inner: LiveGradients, ranks: int) -> float:
    """How many examples' gradients a rank computes if `outer` is the side that is held."""
    panels = -(-len(outer.examples) // outer.panel_size)
    return len(outer.examples) + panels * len(inner.examples) / ranks


def _require_representable(
    values: Tensor, dtype: torch.dtype, sides: Sequence[Panels], spans: Sequence[range]
) -> None:
    largest = torch.finfo(dtype).max
    if all(abs(float(extreme)) <= largest for extreme in values.aminmax()):
        return
    positions = (~(values.abs() <= largest)).nonzero()[0].tolist()
    names = (
        side.name(span[position])
        for side, span, position in zip(sides, spans, positions, strict=False)
    )
    raise Refusal(
        f"The product of the gradients of {' and '.join(names)} is not finite in {dtype}. "
        "Check the scale of the data, or use model.double()."
    )
