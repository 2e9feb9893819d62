"""Inner products between two groups of gradients, each layer in its cheapest form."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.gradients.algebra.cancellation import cancels
from gengap_fast.gradients.algebra.lookup_products import add_lookup_and_outer, add_lookups
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients, factors_agree

# The cost of one more kernel call, in multiply-adds.
_CALL_COST = 2_000_000
# And of writing one element of a formed gradient, and packing it for the next kernel.
_STORE_COST = 40
# Dense gradients smaller than this go through the kernel together.
_SMALL = 1024
# A block of formed gradients should stay in the last-level cache, but fill the kernels' tiles.
_CPU_BLOCK_BYTES = 16 << 20
_TILE_WIDTH = 64


class Products:
    """Fills tiles with Σ g_i · D · g_j over all parameters.

    `weights` holds the diagonal D of some parameters, as `[groups, q, p]` for one that may come
    factored. For the others it is 1, as it must be for a weight that comes both as an outer product
    and as a lookup. Formed gradients take at most about `scratch_bytes`.
    """

    def __init__(self, scratch_bytes: int, weights: Mapping[str, Tensor] | None = None) -> None:
        self._scratch_bytes = scratch_bytes
        self._weights = weights or {}
        self._scratch: Tensor | None = None

    def add(
        self, out: Tensor, left: Gradients, right: Gradients, advance: Callable[[float], object]
    ) -> None:
        """If `right` is `left`, only the upper triangle of `out` is defined afterwards."""
        upper = right is left
        on_right = set(right.names())
        dense = dict.fromkeys(name for name in left.names() if name in on_right)
        factored = dict.fromkeys((*left.outer, *left.lookups))
        share = 1 / (len(factored) + 1)
        for name in factored:
            if name in dense and self._stays_factored(out, left, right, name):
                del dense[name]
                if (x := left.outer.get(name)) and (y := right.outer.get(name)):
                    self._add_outer(out, x, y, self._weights.get(name), upper)
                    dense.pop(x.bias or "", None)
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

    def _add_lookups(self, out: Tensor, left: Gradients, right: Gradients, name: str) -> None:
        x, y, size = left.lookups.get(name), right.lookups.get(name), self._block_bytes(out)
        if x and y:
            add_lookups(out, x, y, self._weights.get(name), right is left, size)
        if x and right is left and name in left.outer:
            add_lookup_and_outer(cross := torch.zeros_like(out), x, left.outer[name], size)
            out += cross + cross.T
            return
        if x and name in right.outer:
            add_lookup_and_outer(out, x, right.outer[name], size)
        if y and name in left.outer:
            add_lookup_and_outer(out.T, y, left.outer[name], size)

    def _add_dense(
        self, out: Tensor, left: Tensor, right: Tensor, weights: Tensor | None, upper: bool
    ) -> None:
        if weights is None:
            kernels.dense_gram(out, left, right, upper=upper)
            return
        step = max(1, self._block_bytes(out) // right[:, 0].nbytes)
        parts = left.split(step, 1), right.split(step, 1), weights.flatten().split(step)
        for rows, columns, diagonal in zip(*parts, strict=True):
            weighted = self._buffer(columns, columns.numel()).view(columns.shape)
            kernels.dense_gram(out, rows, torch.mul(columns, diagonal, out=weighted), upper=upper)

    def _add_outer(
        self,
        out: Tensor,
        x: FactoredGradient,
        y: FactoredGradient,
        weights: Tensor | None,
        upper: bool,
    ) -> None:
        groups, q, p = x.shape
        pairs = out.numel() / 2 if upper else out.numel()
        single = x.positions == y.positions == 1
        formed_rows = len(out) * x.positions + (0 if upper else out.shape[1] * y.positions)
        dense_cost = (
            (pairs + formed_rows + _STORE_COST * (len(out) + (0 if upper else out.shape[1])))
            * p
            * q
        )
        if weights is None:
            factored_cost = pairs * x.positions * y.positions * (p + q)
        else:
            factored_cost = pairs * p * q if single else math.inf
        is_dearer = groups * factored_cost + (groups - 1) * _CALL_COST > groups * dense_cost
        if is_dearer or any(cancels(side, self._block_bytes(out)) for side in (x, y)[upper:]):
            self._add_formed(out, x, y, weights, upper)
            return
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

    def _add_formed(
        self,
        out: Tensor,
        x: FactoredGradient,
        y: FactoredGradient,
        weights: Tensor | None,
        upper: bool,
    ) -> None:
        """Forms the gradients for a few output channels at a time."""
        groups, q, p = x.shape
        sides = [x] if upper and weights is None else [x, y]
        counts = [len(side.inputs) for side in sides]
        channel_bytes = sum(counts) * groups * p * x.inputs.element_size()
        step = max(self._block_bytes(out) // channel_bytes // _TILE_WIDTH, 1) * _TILE_WIDTH
        step = max(1, min(step, q, self._scratch_bytes // channel_bytes))
        for first in range(0, q, step):
            channels = slice(first, min(first + step, q))
            shape = sum(counts), groups, p, channels.stop - first
            blocks = self._buffer(x.inputs, math.prod(shape)).view(shape).split(counts)
            for block, side in zip(blocks, sides, strict=True):
                part = replace(side, gradients=side.gradients[:, :, channels])
                kernels.example_gradients(block, part.a, part.s)
            if weights is not None:
                blocks[1].mul_(weights[:, channels].mT.contiguous())
            kernels.dense_gram(out, blocks[0], blocks[-1], column_axes=3, upper=upper)
        if x.bias is not None:
            biases = [side.bias_gradients() for side in sides]
            kernels.dense_gram(out, biases[0], biases[-1], column_axes=2, upper=upper)

    def _block_bytes(self, out: Tensor) -> int:
        return min(self._scratch_bytes, _CPU_BLOCK_BYTES) if out.is_cpu else self._scratch_bytes

    def _buffer(self, like: Tensor, size: int) -> Tensor:
        """Reused from layer to layer, as fresh memory costs a page fault for every page."""
        if self._scratch is None or len(self._scratch) < size:
            self._scratch = None
            self._scratch = like.new_empty(size)
        return self._scratch[:size]
