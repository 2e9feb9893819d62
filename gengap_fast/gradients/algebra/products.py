"""Inner products between two groups of gradients, each layer in its cheapest form."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.cancellation import cancels
from gengap_fast.gradients.algebra.lookup_products import (
    GATHERED_COST,
    add_lookup_and_dense,
    add_lookup_and_outer,
    add_lookups,
    weighted,
)
from gengap_fast.gradients.algebra.matrices import product
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients, Lookup, factors_agree

Lookups = tuple[Lookup | None, Lookup | None]  # of the left side and the right

# The cost of one more kernel call, in multiply-adds.
_CALL_COST = 2_000_000
# The cost of writing one element of a formed gradient and packing it for the next kernel.
STORE_COST = 40
# Dense gradients smaller than this go through the kernel together.
_SMALL = 1024
# A block of formed gradients should stay in the last-level cache, but fill the kernels' tiles.
_CPU_BLOCK_BYTES = 16 << 20
_TILE_WIDTH = 64
# Fewer examples on one side would leave most of `pair_scores`' vectors empty.
_FEW_COLUMNS = 12


def mixed_costs(positions: int, columns: int) -> tuple[int, int]:
    """Costs per weight element of factored times formed gradients: (by position, by forming)."""
    return positions * columns, positions + STORE_COST + columns


class Products:
    """Fills tiles with Σ g_i · D · g_j over all parameters.

    `weights` holds the diagonal D of some parameters, each in its own order, and their terms have
    no bias. For the others D is 1. Formed gradients take at most about `scratch_bytes`.
    """

    def __init__(self, scratch_bytes: int, weights: Mapping[str, Tensor] | None = None) -> None:
        self._scratch_bytes = scratch_bytes
        self._weights = weights or {}
        self._scratch: Tensor | None = None

    def add(
        self, out: Tensor, left: Gradients, right: Gradients, advance: Callable[[float], object]
    ) -> None:
        """Adds all pairs' products to `out`. If `right is left`, only the upper triangle holds."""
        upper = right is left
        on_right = set(right.names())
        dense = dict.fromkeys(name for name in left.names() if name in on_right)
        factored = dict.fromkeys((*left.outer, *left.lookups, *right.outer, *right.lookups))
        share = 1 / (len(factored) + 1)
        for name in factored:
            if name in dense and name in right.dense:
                del dense[name]
                self._add_mixed(out, left, right.dense[name], name)
            elif name in dense and name in left.dense:
                del dense[name]
                self._add_mixed(out.T, right, left.dense[name], name)
            elif name in dense and self._stays_factored(out, left, right, name):
                del dense[name]
                is_done, lookups = False, (left.lookups.get(name), right.lookups.get(name))
                if (x := left.outer.get(name)) and (y := right.outer.get(name)):
                    is_done = self._add_outer(out, x, y, self._diagonal(x, name), upper, lookups)
                    dense.pop(x.bias or "", None)
                if not is_done:
                    self._add_lookups(out, left, right, name)
            advance(share)

        small: list[tuple[Tensor, Tensor]] = []
        for name in dense:
            rows = left.formed(name)
            columns = rows if upper else right.formed(name)
            assert rows is not None
            assert columns is not None
            weights = self._weights.get(name)
            if rows.shape[1] < _SMALL:
                small.append((rows, columns if weights is None else columns * weights.flatten()))
            else:
                self._add_dense(out, rows, columns, weights, upper)
        if small:
            rows, columns = (torch.cat(side, 1) for side in zip(*small, strict=True))
            kernels.dense_gram(out, rows, columns, upper=upper)
        advance(share)

    def _stays_factored(self, out: Tensor, left: Gradients, right: Gradients, name: str) -> bool:
        size = self._block_bytes(out)
        crossing = (
            (x.lookups.get(name), y.outer.get(name)) for x, y in ((left, right), (right, left))
        )
        return factors_agree((left, right), name) and not any(
            x and y and cancels(x, size) and cancels(y, size) for x, y in crossing
        )

    def _diagonal(self, term: FactoredGradient, name: str) -> Tensor | None:
        """The parameter's diagonal D as `[groups, q, p]`, or None if D is 1."""
        return term.as_matrices(self._weights[name].flatten()) if name in self._weights else None

    def _add_lookups(self, out: Tensor, left: Gradients, right: Gradients, name: str) -> None:
        x, y, size = left.lookups.get(name), right.lookups.get(name), self._block_bytes(out)
        weights = self._weights.get(name)
        if x and y:
            add_lookups(out, x, y, weights, right is left, size)
        if x and right is left and name in left.outer:
            cross = torch.zeros_like(out)
            add_lookup_and_outer(cross, weighted(x, weights), left.outer[name], size)
            out += cross + cross.T
            return
        if x and name in right.outer:
            add_lookup_and_outer(out, weighted(x, weights), right.outer[name], size)
        if y and name in left.outer:
            add_lookup_and_outer(out.T, weighted(y, weights), left.outer[name], size)

    def _add_mixed(self, out: Tensor, left: Gradients, formed: Tensor, name: str) -> None:
        """Adds one parameter's products of factored with formed gradients, without its bias."""
        weights, size = self._weights.get(name), self._block_bytes(out)
        if lookup := left.lookups.get(name):
            add_lookup_and_dense(out, weighted(lookup, weights), formed, size)
        if term := left.outer.get(name):
            matrices, diagonal = term.as_matrices(formed), self._diagonal(term, name)
            by_position, by_forming = mixed_costs(term.positions, len(formed))
            if by_position <= by_forming:
                _add_by_position(out, term, matrices, diagonal, size)
            else:
                self._add_formed(out, replace(term, bias=None), matrices, diagonal, False)

    def _add_dense(
        self, out: Tensor, left: Tensor, right: Tensor, weights: Tensor | None, upper: bool
    ) -> None:
        if weights is None:
            kernels.dense_gram(out, left, right, upper=upper)
            return
        step = max(1, self._block_bytes(out) // right[:, 0].nbytes)
        parts = left.split(step, 1), right.split(step, 1), weights.flatten().split(step)
        for rows, columns, diagonal in zip(*parts, strict=True):
            scaled = self._buffer(columns, columns.numel()).view(columns.shape)
            kernels.dense_gram(out, rows, torch.mul(columns, diagonal, out=scaled), upper=upper)

    def _add_outer(
        self,
        out: Tensor,
        x: FactoredGradient,
        y: FactoredGradient,
        weights: Tensor | None,
        upper: bool,
        lookups: Lookups,
    ) -> bool:
        """Adds two layers' products. True if it took in the `lookups` of a tied embedding too."""
        groups, q, p = x.shape
        pairs = out.numel() / 2 if upper else out.numel()
        single = x.positions == y.positions == 1
        formed_rows = len(out) * x.positions + (0 if upper else out.shape[1] * y.positions)
        dense_cost = (
            (pairs + formed_rows + STORE_COST * (len(out) + (0 if upper else out.shape[1]))) * p * q
        )
        if weights is None:
            factored_cost = pairs * x.positions * y.positions * (p + q)
        else:
            factored_cost = pairs * p * q if single else math.inf
        # Formed blocks are rows of the table, to which an embedding's rows are simply added.
        lookups = (None, None) if x.transposed else lookups
        for lookup, head in zip(lookups, (y, x), strict=True):
            crossings = lookup.indices.shape[1] * head.positions if lookup else 0
            factored_cost += pairs * crossings * (p + GATHERED_COST)
        is_dearer = groups * factored_cost + (groups - 1) * _CALL_COST > groups * dense_cost
        if is_dearer or any(cancels(side, self._block_bytes(out)) for side in (x, y)[upper:]):
            self._add_formed(out, x, y, weights, upper, lookups)
            return not x.transposed
        if weights is not None and min(out.shape) < _FEW_COLUMNS and max(out.shape) > _TILE_WIDTH:
            cells, many, few = (out, x, y) if len(out) > out.shape[1] else (out.T, y, x)
            _add_one_by_one(cells, many, few, weights)
            return False
        for group in range(groups):
            sides = [x, y]
            if groups > 1:
                sides = [side.part(groups=slice(group, group + 1)) for side in sides]
            left = sides[0].a, sides[0].s
            right = left if upper else (sides[1].a, sides[1].s)
            if weights is None:
                kernels.factored_gram(out, *left, *right, bias=x.bias is not None, upper=upper)
                continue
            left_a, left_s, right_a, right_s = (f.matrices()[:, 0] for f in (*left, *right))
            # The kernel multiplies matrices along its first factor, which should be the longer.
            if p >= q:
                kernels.pair_scores(out, left_a, left_s, right_a, right_s, weights[group])
            else:
                kernels.pair_scores(out, left_s, left_a, right_s, right_a, weights[group].T)
        return False

    def _add_formed(
        self,
        out: Tensor,
        x: FactoredGradient,
        y: FactoredGradient | Tensor,
        weights: Tensor | None,
        upper: bool,
        lookups: Lookups = (None, None),
    ) -> None:
        """Adds products by forming gradients a few output channels at a time. `y` may be formed."""
        groups, q, p = x.shape
        counts = [len(out)] if upper and weights is None else list(out.shape)
        channel_bytes = sum(counts) * groups * p * x.inputs.element_size()
        step = max(self._block_bytes(out) // channel_bytes // _TILE_WIDTH, 1) * _TILE_WIDTH
        step = max(1, min(step, q, self._scratch_bytes // channel_bytes))
        # A linear layer's blocks use its weight's memory order, like `weights` and a formed `y`.
        is_by_row = len(x.windows) == 1 and not x.transposed

        def formed(block: Tensor, number: int, channels: slice) -> Tensor:
            if isinstance(side := (x, y)[number], Tensor):
                return block.copy_(side[:, :, channels])
            replace(side, gradients=side.gradients[:, :, channels]).form_into(block)
            if lookup := lookups[number]:
                lookup.add_to(block[:, 0], channels.start)
            return block

        for first in range(0, q, step):
            channels, width = slice(first, first + step), min(step, q - first)
            shape = sum(counts), groups, *((width, p) if is_by_row else (p, width))
            stored = self._buffer(x.inputs, math.prod(shape)).view(shape).split(counts)
            left, right = (block if is_by_row else block.mT for block in (stored[0], stored[-1]))
            formed(left, 0, channels)
            values = left if upper else formed(right, 1, channels)
            if weights is not None:
                torch.mul(values, torch.empty_like(right[0]).copy_(weights[:, channels]), out=right)
            kernels.dense_gram(out, stored[0], stored[-1], column_axes=3, upper=upper)
        if x.bias is not None and not isinstance(y, Tensor):
            biases = [side.bias_gradients() for side in (x, y)[upper:]]
            kernels.dense_gram(out, biases[0], biases[-1], column_axes=2, upper=upper)

    def _block_bytes(self, out: Tensor) -> int:
        return min(self._scratch_bytes, _CPU_BLOCK_BYTES) if out.is_cpu else self._scratch_bytes

    def _buffer(self, like: Tensor, size: int) -> Tensor:
        """Scratch memory that all layers reuse, as fresh memory costs a fault for every page."""
        if self._scratch is None or len(self._scratch) < size:
            self._scratch = None
            self._scratch = like.new_empty(size)
        return self._scratch[:size]


def _add_by_position(
    out: Tensor, x: FactoredGradient, matrices: Tensor, weights: Tensor | None, block_bytes: int
) -> None:
    """out[i, j] += Σ_t s_itᵀ · (weights ⊙ matrices_j) · a_it, with the longer side summed first."""
    (groups, q, p), itemsize = x.shape, x.inputs.element_size()
    together = max(1, block_bytes // (groups * q * p * itemsize))
    for columns, block in zip(out.split(together, 1), matrices.split(together), strict=True):
        block = block if weights is None else block * weights
        right = (block if p >= q else block.mT).transpose(0, 1).flatten(1, 2).mT
        row_bytes = groups * x.positions * itemsize * (right.shape[2] + (len(x.windows) > 1) * p)
        step = max(1, block_bytes // row_bytes)
        for first in range(0, len(out), step):
            part = x.part(slice(first, first + step))
            long, short = (f.by_group() for f in ((part.a, part.s) if p >= q else (part.s, part.a)))
            products = (
                product(long, right).unflatten(2, (len(block), -1)).mul_(short[:, :, None]).sum(3)
            )
            sums = products.unflatten(1, (-1, x.positions)).sum((0, 2), dtype=torch.float64)
            columns[first : first + step] += sums


def _add_one_by_one(out: Tensor, x: FactoredGradient, y: FactoredGradient, weights: Tensor) -> None:
    """Computes `pair_scores` with one matrix product for each column of `out`."""
    a, s, right_a, right_s = (factor.by_group() for term in (x, y) for factor in (term.a, term.s))
    for column, cells in enumerate(out.T):
        products = product(a * right_a[:, column, None], weights.mT)
        cells += products.mul_(s).mul_(right_s[:, column, None]).sum(2).sum(0, dtype=torch.float64)
