"""Compresses gradients so that their products survive. Stored indexes depend on each step.

A gradient is whitened, so that a score is a plain product. Its elements get random signs, are
folded into as many buckets as there are bits, and are rotated so that each counts in all of them.
A training example keeps the signs of the result, and a question keeps 8 bits of each value.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.curvature.base import Inverse
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients, Lookup, add_rows
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.kernels import Factor
from gengap_fast.kernels.reference import lap_turns

LARGEST_LEVEL = 127
# The sketches that are made at once stay in a CPU's cache.
_CPU_BLOCK_BYTES = 2 << 20


class Sketcher:
    def __init__(
        self,
        context: CallContext,
        inverse: Inverse,
        sizes: Mapping[str, int],
        example_bytes: int,
        seed: int,
    ) -> None:
        """`sizes` has the number of elements in each part that `inverse` prepares."""
        self.inverse, self._bits, placement = inverse, 8 * example_bytes, context.placement
        self._like = torch.empty(0, dtype=context.dtype, device=context.device)
        self._mixing = _random_signs(seed, 0, self._bits, context.dtype, context.device).view(-1, 2)
        self._firsts, words, first, word = {}, {}, 0, -(-self._bits // 64)
        for name, size in sorted(sizes.items()):
            self._firsts[name], words[name] = first, word
            first, word = first + size, word - (-size // 64)

        def scales(name: str, weights: Tensor | None = None) -> Tensor:
            device = placement.device_of(name) if weights is None else weights.device
            signs = _random_signs(seed, words[name], sizes[name], context.dtype, device)
            return signs if weights is None else signs.mul_(weights.flatten().sqrt())

        self._scales = placement.beside(scales, dict(inverse.weights))
        self._scales |= placement.each(scales, [k for k in sizes if k not in inverse.weights])

    def signs(self, context: CallContext, prepared: Gradients) -> tuple[Tensor, Tensor]:
        """The sketches' packed signs, uint8 `[n, bytes]`, and each sketch's product with them."""
        codes, totals = [], []
        for sketches in self._sketches(context, prepared):
            code, *planes = (sketches > 0).view(torch.uint8).view(len(sketches), 8, -1).unbind(1)
            for place, plane in enumerate(planes, 1):
                code.add_(plane, alpha=1 << place)
            codes.append(code.clone())
            totals.append(sketches.abs_().sum(1))
        return torch.cat(codes), torch.cat(totals).double()

    def levels(self, context: CallContext, prepared: Gradients) -> tuple[Tensor, Tensor]:
        """The sketches quantized to int8 `[n, bits]`, and each example's quantization step."""
        levels, peaks = [], []
        for sketches in self._sketches(context, prepared):
            peaks.append(peak := sketches.abs().amax(1, keepdim=True))
            shares = sketches.div_(peak).nan_to_num_(0)
            levels.append(shares.mul_(LARGEST_LEVEL).round_().to(torch.int8))
        return torch.cat(levels), torch.cat(peaks)[:, 0].double() / LARGEST_LEVEL

    def _sketches(self, context: CallContext, prepared: Gradients) -> Iterator[Tensor]:
        room = context.scratch_bytes // 4
        if context.device.type == "cpu":
            room = min(room, _CPU_BLOCK_BYTES * torch.get_num_threads())
        step = max(1, room // (self._bits * self._like.itemsize))
        for first in range(0, prepared.count, step):
            part = prepared.part(slice(first, first + step))
            part = part.only(part.names())
            buckets = self._like.new_zeros(part.count, self._bits)
            for name, term in part.outer.items():
                self._add_factored(buckets, name, term)
            for name, rows in part.dense.items():
                factors = Factor(rows.new_ones(len(rows), 1, 1)), Factor(rows[:, None])
                scales = self._scales[name][None]
                kernels.sketch_gradients(buckets, *factors, scales, self._firsts[name])
            for name, lookup in part.lookups.items():
                self._add_lookup(buckets, name, lookup)
            # One transform leaves neighbours alike, where a few buckets hold most of a gradient.
            mixed = _transformed(buckets.view(part.count, -1, 2)).mul_(self._mixing)
            yield _transformed(mixed).flatten(1)

    def _add_factored(self, buckets: Tensor, name: str, term: FactoredGradient) -> None:
        for group, scales in enumerate(self._scales[name].view(-1, *term.matrix_shape)):
            own = term.part(groups=slice(group, group + 1))
            rows, columns = (own.a, own.s) if term.transposed else (own.s, own.a)
            first = self._firsts[name] + group * scales.numel()
            kernels.sketch_gradients(buckets, rows, columns, scales, first)

    def _add_lookup(self, buckets: Tensor, name: str, lookup: Lookup) -> None:
        """Adds an embedding's gradient, visiting only the table rows that an example uses."""
        examples, rows, values = lookup.by_example_and_row()
        width = lookup.matrix_shape[1]
        values *= self._scales[name].view(-1, width)[rows]
        elements = rows[:, None] * width + torch.arange(width, device=rows.device)
        elements += self._firsts[name]
        cells = (elements + lap_turns(elements // self._bits, self._bits)) % self._bits
        cells += examples[:, None] * self._bits
        add_rows(buckets.view(-1), cells.flatten(), values.flatten())


def _random_signs(
    seed: int, first_word: int, count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`count` random signs, from the raw stream, which is the same in every NumPy version."""
    words = np.random.PCG64(seed).advance(first_word).random_raw(-(-count // 64)).astype("<u8")
    bits = np.unpackbits(words.view(np.uint8), count=count, bitorder="little")
    return torch.from_numpy(bits).to(device).to(dtype).mul_(2).sub_(1)


def _transformed(pairs: Tensor) -> Tensor:
    """The Fourier transform of pairs as complex numbers, which is a rotation at any length."""
    return torch.view_as_real(torch.fft.fft(torch.view_as_complex(pairs), norm="ortho"))
