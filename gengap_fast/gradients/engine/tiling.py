"""The one loop over tiles of pairs. It shares them among ranks, and keeps those that are done."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import Positions, split_evenly
from gengap_fast.gradients.algebra.contractions import own_products
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.cells import Cell, Place
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients
from gengap_fast.storage.records import Tensors


class Reduction(Protocol):
    def summarize(self, place: Place, values: Tensor) -> Tensors:
        """All that is needed of a tile, which it may overwrite. This is what is sent and stored.

        `values` is float64 `[rows, columns]`, or `[rows, columns, width, width]` if crossed.
        """

    def add(self, place: Place, summary: Tensors) -> None:
        """The summary may be on any device."""


class Solver(NamedTuple):
    """A costly map that only one side's gradients take, each of them once."""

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
    """Every pair's product, once. If `columns` is `rows`, tiles below the diagonal are left out."""
    context, symmetric, count = rows.context, columns is rows, rows.context.ranks.size
    rows, row_order = _by_shape(rows)
    columns, column_order = (rows, row_order) if symmetric else _by_shape(columns)
    # One side's panels are held in turn, and the other's are computed again for each.
    transposed = _passes(columns, rows, count) < _passes(rows, columns, count)
    if solver:
        transposed = len(columns.examples) <= len(rows.examples)
    outer, inner = (columns, rows) if transposed else (rows, columns)

    def turned(first: range, second: range) -> Cell:
        return Cell(second, first) if transposed else Cell(first, second)

    def place(cell: Cell) -> Place:
        positions = _positions(cell.rows, row_order), _positions(cell.columns, column_order)
        return Place(*positions, symmetric and cell.rows == cell.columns)

    finished = [turned(*cell) for cell in context.store.finished()]
    finished.sort(key=lambda cell: (cell.rows.start, cell.columns.start))
    for cell in itertools.starmap(turned, finished):
        reduction.add(place(cell), context.store.read(cell))
    inner_panels = split_evenly(range(len(inner.examples)), inner.panel_size, count)
    most = min(outer.panel_size, solver.most) if solver else outer.panel_size
    outer_panels = inner_panels if symmetric else split_evenly(range(len(outer.examples)), most)
    plan = _remaining(outer_panels, inner_panels, finished, symmetric)
    visits = sum(len(span) for _, spans in plan for span in spans)
    products = Products(context.scratch_bytes, weights)
    fill = _crossed_products if rows.crossed else _summed_products

    def do_row(held_span: range, spans: list[range], advance: Advance) -> None:
        held = outer.panel(held_span, lambda amount: advance(amount / count))
        if solver:
            held = [solver.solve(context, gradients) for gradients in held]

        def summary(span: range) -> Tensors:
            other = held if symmetric and span == held_span else inner.panel(span, advance)
            sides = (other, held) if transposed else (held, other)
            values = fill(context, products, *sides, lambda share: advance(share * len(span)))
            cell = turned(held_span, span)
            _require_representable(values, (rows, columns), cell)
            return reduction.summarize(place(cell), values)

        for span, tensors in context.ranks.map(summary, spans):
            context.store.write(turned(held_span, span), tensors)
            reduction.add(place(turned(held_span, span)), tensors)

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
    context, count, column = live.context, len(live.examples), range(1)
    live, order = _by_shape(live)
    values = torch.zeros(count, dtype=torch.float64, device=context.device)
    finished = context.store.finished()
    for cell in finished:
        values[_positions(cell.rows, order)] = context.store.read(cell)["values"].to(values)
    size = min(most or count, max(live.panel_size, live.batch_size))
    panels = split_evenly(range(count), size, context.ranks.size)
    spans = [span for span, _ in _remaining(panels, [column], finished, False)]

    with context.progress_bar(label, sum(map(len, spans))) as advance:

        def summary(span: range) -> Tensors:
            parts: list[Tensor] = []
            for batch, components in live.of(live.examples.batches(live.batch_size, span)):
                parts.append(functools.reduce(torch.add, map(measure, components)))
                advance(len(batch))
            _require_representable(found := torch.cat(parts), (live,), (span,))
            return {"values": found}

        for span, tensors in context.ranks.map(summary, spans):
            context.store.write(Cell(span, column), tensors)
            values[_positions(span, order)] = tensors["values"].to(values)
    return values


def squared_norms(live: LiveGradients) -> Tensor:
    """Each example's product with itself, in float64."""
    return example_values(
        "Gradient norms", live, lambda part: own_products(part, {}, live.context.scratch_bytes)
    )


def _by_shape(live: LiveGradients) -> tuple[LiveGradients, Positions | None]:
    """With examples of one shape together, which fills batches and keeps padding out of panels."""
    order = live.examples.order_by_shape() if live.context.store.groups(live.examples) else None
    return live if order is None else replace(live, examples=live.examples.select(order)), order


def _positions(span: range, order: Positions | None) -> slice | Tensor:
    part = slice(span.start, span.stop)
    return part if order is None else torch.from_numpy(order[part])


def _remaining(
    outer: list[range], inner: list[range], finished: Sequence[Cell], symmetric: bool
) -> list[tuple[range, list[range]]]:
    """Each outer panel with the inner ones that it has yet to meet.

    Finished tiles may come from other panels. Cut at their edges, a tile is inside one or apart.
    """
    edges = [
        _edges([*panels, *(cell[axis] for cell in finished)])
        for axis, panels in enumerate((outer, inner))
    ]
    wanted = np.ones([len(side) - 1 for side in edges], dtype=bool)
    for cell in finished:
        inside = (
            slice(bisect.bisect_left(side, span.start), bisect.bisect_left(side, span.stop))
            for side, span in zip(edges, cell, strict=True)
        )
        wanted[tuple(inside)] = False
    outer, inner = (list(itertools.starmap(range, itertools.pairwise(side))) for side in edges)
    rows = zip(outer, np.triu(wanted) if symmetric else wanted, strict=True)
    return [(span, list(itertools.compress(inner, row))) for span, row in rows if row.any()]


def _edges(spans: Iterable[range]) -> list[int]:
    return sorted({edge for span in spans for edge in (span.start, span.stop)})


def _passes(outer: LiveGradients, inner: LiveGradients, ranks: int) -> float:
    """How many gradients a rank computes."""
    panels = -(-len(outer.examples) // outer.panel_size)
    return len(outer.examples) + panels * len(inner.examples) / ranks


def _summed_products(
    context: CallContext,
    products: Products,
    left: list[Gradients],
    right: list[Gradients],
    advance: Advance,
) -> Tensor:
    values = torch.zeros(left[0].count, right[0].count, dtype=torch.float64, device=context.device)
    for x, y in zip(left, right, strict=True):
        products.add(values, x, y, lambda share: advance(share / len(left)))
    return _mirrored(values) if left[0] is right[0] else values


def _mirrored(values: Tensor, step: int = 256) -> Tensor:
    """Copies the upper triangle onto the lower, in strips that stay in the cache."""
    for first in range(0, len(values), step):
        strip, rest = slice(first, first + step), slice(first + step, None)
        corner = values[strip, strip]
        corner.copy_(corner.triu() + corner.triu(1).T)
        values[rest, strip] = values[strip, rest].T
    return values


def _crossed_products(
    context: CallContext,
    products: Products,
    left: list[Gradients],
    right: list[Gradients],
    advance: Advance,
) -> Tensor:
    width = len(left)
    shape = left[0].count, right[0].count, width, width
    values = torch.empty(shape, dtype=torch.float64, device=context.device)
    for c, d in itertools.product(range(width), repeat=2):
        if left is right and d < c:
            values[:, :, c, d] = values[:, :, d, c].T
        else:
            values[:, :, c, d] = _summed_products(
                context, products, [left[c]], [right[d]], lambda share: None
            )
        advance(1 / width**2)
    return values


def _require_representable(
    values: Tensor, sides: Sequence[LiveGradients], spans: Sequence[range]
) -> None:
    largest = torch.finfo(dtype := sides[0].context.dtype).max
    if all(abs(float(extreme)) <= largest for extreme in values.aminmax()):
        return
    positions = (~(values.abs() <= largest)).nonzero()[0].tolist()
    names = (
        live.examples.name(span[position])
        for live, span, position in zip(sides, spans, positions, strict=False)
    )
    raise ValueError(
        f"The product of the gradients of {' and '.join(names)} is not finite in {dtype}. "
        "Check the scale of the data, or use model.double()."
    )
