"""The one map over units of work, which shares them among ranks and keeps those that are done."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from gengap_fast.common.progress import Advance
from gengap_fast.data.batches import split_evenly
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.storage.records import Tensors

# The column range of a result that has one entry for each row.
ONE_COLUMN = range(1)


def computed(
    context: CallContext,
    cells: Iterable[Cell],
    compute: Callable[[Cell], Tensors],
    is_long: bool = False,
) -> Iterator[tuple[Cell, Tensors]]:
    """Computes each cell on one rank, stores it, and yields it on all."""
    for cell, tensors in context.ranks.map(compute, cells, is_long):
        context.store.write(cell, tensors)
        yield cell, tensors


def by_rows(
    label: str,
    context: CallContext,
    shape: tuple[int, int],
    most: int,
    compute: Callable[[Cell, Advance], Tensors],
    steps_a_row: int | None = None,
) -> Iterator[tuple[Cell, Tensors]]:
    """Yields the stored cells of a table of `shape`, and then the rest as they are computed.

    A new cell has one column and at most `most` rows. With `steps_a_row`, a row is a long job
    whose progress is counted in so many steps. A stored cell may have rows beyond the table.
    """
    finished = [cell for cell in context.store.finished() if cell.columns.start < shape[1]]
    yield from ((cell, context.store.read(cell)) for cell in finished)
    spans = split_evenly(range(shape[0]), most, context.ranks.size)
    columns = [range(k, k + 1) for k in range(shape[1])]
    turned = [Cell(cell.columns, cell.rows) for cell in finished]
    cells = [
        Cell(rows, column)
        for column, left in remaining(columns, spans, turned, False)
        for rows in left
        if rows.start < shape[0]
    ]
    total = (steps_a_row or 1) * sum(len(cell.rows) for cell in cells)
    with context.progress_bar(label, total) as advance:
        yield from computed(context, cells, lambda cell: compute(cell, advance), bool(steps_a_row))


def unfinished(spans: list[range], finished: Sequence[Cell]) -> list[range]:
    """The parts of `spans` that no finished tile covers, for a result of one column."""
    return [span for span, _ in remaining(spans, [ONE_COLUMN], finished, False)]


def remaining(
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
