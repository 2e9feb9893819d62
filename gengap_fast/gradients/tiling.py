"""Cuts a matrix of pairs into tiles that fit in memory.

A batch is what the model runs at once. A panel is the batches whose gradients are held together,
and a tile is the pairs of two panels. The budget gives a quarter to a batch, a sixth to each
panel, an eighth to gradients that are formed a block at a time, and a sixteenth to the tile. The
rest is for joining a panel's batches, and for what the allocator holds on to.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.memory import size_text
from gengap_fast.gradients.batches import Batch, Examples, split_evenly
from gengap_fast.gradients.job import Advance, Job
from gengap_fast.gradients.objectives import Objective
from gengap_fast.gradients.probe import probe
from gengap_fast.gradients.products import Products
from gengap_fast.gradients.terms import Gradients, concatenated

# On a CPU, larger batches cost page faults, and smaller ones slow the model's own kernels.
_CPU_BATCH_BYTES = 128 << 20
_LEAST_CPU_BATCH = 16
# Larger panels gain nothing.
_LARGEST_PANEL = 4096
# A tile's float64 cell, and the copies that reducing it takes.
_BYTES_A_PAIR = 24
# Norms are the diagonals of tiles this small.
_NORMS_TOGETHER = 32

Prepare = Callable[[Gradients], Gradients]


class Stream:
    """The gradients of one data set, passed through `prepare` a batch at a time.

    A panel holds `width` columns of the objective. Tiles have every pair of them if `crossed`,
    and else the sum over equal ones.
    """

    def __init__(
        self,
        job: Job,
        examples: Examples,
        objective: Objective,
        prepare: Prepare,
        width: int = 1,
        crossed: bool = False,
    ) -> None:
        self.examples, self.crossed = examples, crossed
        self._job, self._objective, self._prepare = job, objective, prepare
        sample = probe(job.capture, examples, objective, job.batch_size)
        prepared = prepare(sample.gradients)
        held = width * max(
            1, sum(tensor.nbytes for _, tensor in prepared.tensors()) // prepared.count
        )
        passing = sample.pass_bytes + held
        if passing + 2 * held > job.budget:
            raise ValueError(
                f"One example needs about {size_text(passing + 2 * held)}, and max_memory allows "
                f"{size_text(job.budget)}. Raise max_memory, or choose fewer params."
            )
        fitting = job.budget // 4 // passing
        preferred = _CPU_BATCH_BYTES // passing if job.device.type == "cpu" else fitting
        self.batch_size = max(1, min(fitting, job.batch_size or max(preferred, _LEAST_CPU_BATCH)))
        if sample.one_at_a_time:
            self.batch_size = 1
        widest_tile = math.isqrt(job.budget // 16 // _BYTES_A_PAIR) // (width if crossed else 1)
        panel_size = max(1, min(job.budget // 6 // held, widest_tile, _LARGEST_PANEL))
        self.panels = split_evenly(range(len(examples)), panel_size)

    def batches(
        self, advance: Advance, span: range | None = None
    ) -> Iterator[tuple[Batch, int, Gradients]]:
        """Each batch with each column of the objective, by number. Advances by 1 an example."""
        capture = self._job.capture
        for batch in self.examples.batches(self.batch_size, span):
            # The trace has no name here, so its graph is freed before the next one is made.
            columns = capture.gradients(capture.trace(batch, self._objective), self._objective)
            for column, gradients in enumerate(columns):
                yield batch, column, self._prepare(gradients)
            advance(len(batch))

    def panel(self, span: range, advance: Advance) -> list[Gradients]:
        """One entry for each column."""
        parts = defaultdict(list)
        for _, column, gradients in self.batches(advance, span):
            parts[column].append(gradients)
        return [concatenated(batches) for batches in parts.values()]


class Tile(NamedTuple):
    rows: slice
    columns: slice
    values: Tensor  # float64 [rows, columns], or [rows, columns, width, width] if crossed


def tiles(
    job: Job,
    label: str,
    rows: Stream,
    columns: Stream,
    weights: Mapping[str, Tensor] | None = None,
) -> Iterator[Tile]:
    """Every pair's product, once. If `columns` is `rows`, tiles below the diagonal are left out."""
    symmetric = columns is rows
    # One side's panels are computed again for each panel of the other.
    transposed = _passes(columns, rows) < _passes(rows, columns)
    outer, inner = (columns, rows) if transposed else (rows, columns)
    plan = [(span, inner.panels[k if symmetric else 0 :]) for k, span in enumerate(outer.panels)]
    visits = sum(len(span) for _, spans in plan for span in spans)
    passes = visits if symmetric else visits + len(outer.examples)
    products = Products(job.scratch_bytes, weights)

    with job.progress_bar(label, passes + visits) as advance:

        def fill(held: list[Gradients], held_span: range, span: range) -> Tile:
            other = held if symmetric and span == held_span else inner.panel(span, advance)
            left, right = (other, held) if transposed else (held, other)
            spans = (span, held_span) if transposed else (held_span, span)
            fill_tile = _crossed_products if rows.crossed else _summed_products
            values = fill_tile(job, products, left, right, lambda share: advance(share * len(span)))
            _require_representable(values, job.dtype, (rows, columns), spans)
            row_span, column_span = (slice(span.start, span.stop) for span in spans)
            return Tile(row_span, column_span, values)

        for held_span, spans in plan:
            held = outer.panel(held_span, advance)
            for span in spans:
                yield fill(held, held_span, span)
            del held


def squared_norms(job: Job, stream: Stream) -> Tensor:
    """Each example's product with itself, in float64."""
    products, squares = Products(job.scratch_bytes), []
    with job.progress_bar("Gradient norms", len(stream.examples)) as advance:
        for panel in stream.panels:
            for span in split_evenly(panel, _NORMS_TOGETHER):
                held = stream.panel(span, advance)
                values = _summed_products(job, products, held, held, lambda share: None)
                _require_representable(values, job.dtype, (stream, stream), (span, span))
                squares.append(values.diagonal().clone())
    return torch.cat(squares)


def _summed_products(
    job: Job, products: Products, left: list[Gradients], right: list[Gradients], advance: Advance
) -> Tensor:
    values = torch.zeros(left[0].count, right[0].count, dtype=torch.float64, device=job.device)
    for x, y in zip(left, right, strict=True):
        products.add(values, x, y, lambda share: advance(share / len(left)))
    return values.triu_().add_(values.triu(1).T) if left[0] is right[0] else values


def _crossed_products(
    job: Job, products: Products, left: list[Gradients], right: list[Gradients], advance: Advance
) -> Tensor:
    width = len(left)
    shape = left[0].count, right[0].count, width, width
    values = torch.empty(shape, dtype=torch.float64, device=job.device)
    for c, d in itertools.product(range(width), repeat=2):
        if left is right and d < c:
            values[:, :, c, d] = values[:, :, d, c].T
        else:
            values[:, :, c, d] = _summed_products(
                job, products, [left[c]], [right[d]], lambda share: None
            )
        advance(1 / width**2)
    return values


def _passes(outer: Stream, inner: Stream) -> int:
    return len(outer.examples) + len(outer.panels) * len(inner.examples)


def _require_representable(
    values: Tensor, dtype: torch.dtype, streams: tuple[Stream, Stream], spans: tuple[range, range]
) -> None:
    largest = torch.finfo(dtype).max
    if all(abs(float(extreme)) <= largest for extreme in values.aminmax()):
        return
    cell = (~(values.abs() <= largest)).nonzero()[0, :2].tolist()
    first, second = (
        next(stream.examples.batches(1, span[position:])).name(0)
        for stream, span, position in zip(streams, spans, cell, strict=True)
    )
    raise ValueError(
        f"The product of the gradients of {first} and {second} is not finite in {dtype}. "
        "Check the scale of these examples, or use model.double()."
    )
