"""Finds which example owns each row of a layer, by experiment and never from shapes.

A second backward pass weights each example's scalar by its own ±2^k. That is exact in floating
point, so a row that belongs to one example comes back as that multiple of the first pass.
Underflow spoils that, so very small gradients are tried with weights of ±1, one bit at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.tensors import row_peaks, sent

_SIGNS = 2  # the base in which a digit is a sign


class Layout(NamedTuple):
    """A regular order of rows, `[outer, examples, inner]`.

    Batch-first data has outer 1, and time-first data has inner 1.
    """

    outer: int
    inner: int

    def by_example(self, rows: Tensor, *, padding: bool = False) -> Tensor:
        """Regroups `rows` as `[examples, outer · inner, *one row]`."""
        return torch.unflatten(rows, 0, (self.outer, -1, self.inner)).transpose(0, 1).flatten(1, 2)


class Routing(NamedTuple):
    """Rows in no regular order, as an expert gets them. Examples may have different numbers."""

    rows: Tensor  # [examples, most], filled up with row 0
    is_filler: Tensor
    is_complete: bool  # whether every row has a gradient, and so has shown its owner

    def by_example(self, rows: Tensor, *, padding: bool = False) -> Tensor:
        """Regroups `rows` as `[examples, most, *one row]`. With `padding`, filler is zero."""
        gathered = rows[self.rows]
        if padding:
            gathered.masked_fill_(self.is_filler.view(*self.rows.shape, *[1] * (rows.ndim - 1)), 0)
        return gathered


class RowOwnership(NamedTuple):
    layout: Layout | Routing | None  # None if rows are shared
    certain: bool  # whether the layout is regular, and the only one that fits
    # `[outer, inner]`: the places that too few examples' gradients reached to show their owners.
    untested: Tensor | None = None
    noise: float = 0  # the share of an example's largest gradient that may lie there regardless

    def joined(self, earlier: "RowOwnership") -> "RowOwnership":
        """Merges in what an earlier batch has shown about the same layout."""
        if self.untested is None or self.layout != earlier.layout:
            return self
        return self._replace(
            untested=None if earlier.untested is None else self.untested & earlier.untested,
            noise=max(self.noise, earlier.noise),
        )


def all_hold(ownerships: Sequence[RowOwnership], gradients: Sequence[Tensor]) -> bool:
    """Whether these layouts serve another batch: their untested rows must have no gradient."""
    flags = []
    for ownership, rows in zip(ownerships, gradients, strict=True):
        if (untested := ownership.untested) is not None:
            peaks = row_peaks(rows).view(len(untested), -1, untested.shape[1])
            is_quiet = peaks <= ownership.noise * peaks.amax((0, 2), keepdim=True)
            flags.append((is_quiet | ~untested[:, None]).all().to(gradients[0].device))
    return not flags or bool(torch.stack(flags).all())


def find_layouts(
    count: int,
    gradients: Sequence[Tensor],
    backward: Callable[[Tensor], Sequence[Tensor]],
    is_kept: bool,
) -> list[RowOwnership]:
    """Finds which example owns each row, for each recorded call.

    `gradients` are the calls' output gradients with all examples weighted 1. `backward` gives them
    for other weights. Unless the finding `is_kept` for other batches, it need only fit this one.
    """
    base = 2 * (4 if any(rows.dtype == torch.float16 for rows in gradients) else 32)
    owners = _read(count, gradients, backward, base, is_kept)
    ownerships = [
        owners[index].ownership(count)
        if index in owners
        else RowOwnership(Layout(1, len(rows) // count), True)
        for index, rows in enumerate(gradients)
    ]
    if faint := [k for k, own in owners.items() if own.is_too_faint(ownerships[k])]:
        by_sign = _read(count, gradients, backward, _SIGNS, is_kept)
        for index in faint:
            ownerships[index] = by_sign[index].ownership(count)
    return ownerships


def _read(
    count: int,
    gradients: Sequence[Tensor],
    backward: Callable[[Tensor], Sequence[Tensor]],
    base: int,
    is_kept: bool,
) -> dict[int, "_Owners"]:
    """Reads one digit of the owners' numbers in each pass. Leaves out plainly batch-first rows."""
    place = 1
    owners: dict[int, _Owners] = {}
    while place < count:
        weights = _weights(torch.arange(count, device="cpu") // place % base, base)
        pairs = list(zip(gradients, backward(weights), strict=True))
        are_plain = [False] * len(pairs)
        if base != _SIGNS and (count <= base or not is_kept):
            flags = [
                _is_batch_first(*pair, weights, is_kept).to(pairs[0][0].device) for pair in pairs
            ]
            are_plain = torch.stack(flags).tolist()
        for index, (plain, weighted) in enumerate(pairs):
            if index not in owners and not are_plain[index]:
                owners[index] = _Owners(plain, 0 if base == _SIGNS else _underflow(plain))
                for earlier in range(round(math.log(place, base))):
                    owners[index].read_as_batch_first(count, base**earlier, base)
            if index in owners:
                owners[index].read_digit(weighted, place, base)
        place *= base
    return owners


def _is_batch_first(plain: Tensor, weighted: Tensor, weights: Tensor, is_kept: bool) -> Tensor:
    """Whether the rows are exactly batch-first: a shortcut for the usual case."""
    if len(plain) % len(weights):
        return torch.zeros((), dtype=torch.bool, device=plain.device)
    peaks = row_peaks(plain)
    is_clear = (peaks > _underflow(plain)) | ((peaks == 0) & (not is_kept))
    plain, weighted = (rows.reshape(len(weights), -1) for rows in (plain, weighted))
    is_equal = plain * sent(weights, plain.device, plain.dtype)[:, None] == weighted
    return is_clear.all() & is_equal.all()


def _underflow(values: Tensor) -> float:
    """The size below which ±2^k may not scale exactly. Float64 models may use some float32."""
    return 4e-6 if values.dtype == torch.float16 else 1e-30


def _weights(digits: Tensor, base: int) -> Tensor:
    """The weight ±2^k for each digit. But for signs it is not ±1, which could hide clipping."""
    weights: Tensor = (1 - 2 * (digits % 2)) * 2 ** (digits // 2 + (base != _SIGNS))
    return weights


class _Reading(NamedTuple):
    """What one weighted backward pass shows, for each row, about one digit of its owner."""

    place: int
    base: int
    digits: Tensor
    errors: Tensor
    peaks: Tensor  # of the weighted pass


class _Owners:
    def __init__(self, gradients: Tensor, floor: float) -> None:
        self._plain = gradients.reshape(len(gradients), -1)
        self._peaks, self._peak_at = self._plain.abs().max(1)
        self._floor = floor
        self._numbers = torch.zeros_like(self._peak_at)
        self._errors = torch.zeros_like(self._peaks)  # as shares of each row's peak
        self._readings: list[_Reading] = []

    def read_digit(self, weighted: Tensor, place: int, base: int) -> None:
        weighted, at = weighted.reshape(self._plain.shape), self._peak_at[:, None]
        ratios = (weighted.gather(1, at).double() / self._plain.gather(1, at))[:, 0].nan_to_num(2)
        digits = 2 * (ratios.abs().log2().round().clamp(1, base // 2).long() - 1) + (ratios < 0)
        self._numbers += place * digits
        weights = _weights(digits, base).to(weighted)[:, None]
        errors = row_peaks(torch.addcdiv(self._plain, weighted, weights, value=-1)) - self._floor
        self._readings.append(_Reading(place, base, digits, errors, row_peaks(weighted)))
        # NaN passes here, to be reported with its example.
        self._errors = self._errors.maximum((errors.double() / self._peaks).nan_to_num(0))

    def read_as_batch_first(self, count: int, place: int, base: int) -> None:
        """Takes the reading of a pass that found the rows exactly batch-first."""
        owners = (
            torch.arange(len(self._plain), device=self._plain.device) * count // len(self._plain)
        )
        weights = _weights(owners // place % base, base).to(self._plain)
        self.read_digit(self._plain * weights[:, None], place, base)

    def ownership(self, count: int) -> RowOwnership:
        dtype = self._plain.dtype
        is_noisy = self._errors > tolerances.ROW_IN_LAYOUT.of(dtype)
        is_clear = (self._peaks > self._floor) & self._peaks.isfinite() & ~is_noisy
        clear, worst = is_clear.nonzero()[:, 0], float(self._errors.max())
        noise = tolerances.ROW_NOISE + 2 * torch.finfo(dtype).eps
        noise = noise if worst > tolerances.ROW_IN_LAYOUT.of(dtype) else 0
        numbers = self._numbers[clear]
        layouts = [
            layout
            for layout in _possible_layouts(len(self._plain), count)
            if torch.equal(clear // layout.inner % count, numbers)
            and (not noise or self._is_noise(is_noisy, layout, count, noise))
        ]
        if layouts:
            untested = is_clear.view(layouts[0].outer, count, -1).sum(1) < 2
            is_certain = len(layouts) == 1 and len(clear) > 0
            return RowOwnership(layouts[0], is_certain, untested if untested.any() else None, noise)
        # No regular layout fits, so each row must match its owner's weight to within rounding.
        if (
            worst > tolerances.ROUTED_ROW.of(dtype)
            or (numbers >= count).any()
            or not self._peaks.isfinite().all()
        ):
            return RowOwnership(None, False)
        return RowOwnership(self._routing(count), False)

    def is_too_faint(self, found: RowOwnership) -> bool:
        """Whether `found` rests on rows too small to show an owner, or on none of an example's."""
        is_faint = (self._peaks > 0) & (self._peaks <= self._floor)
        if found.layout is None or not is_faint.any():
            return False
        if not (found.certain and isinstance(found.layout, Layout)):
            return True
        peaks = found.layout.by_example(self._peaks).amax(1)
        return bool(((peaks > 0) & (peaks <= self._floor)).any())

    def _is_noise(self, rows: Tensor, layout: Layout, count: int, noise: float) -> bool:
        """Whether the masked `rows` are off only by rounding, relative to their example's rows.

        The gradient of a sequence's first query is zero by cancellation, and so is all rounding.
        """
        owners = torch.arange(len(rows), device=rows.device) // layout.inner % count
        scales = self._peaks.view(layout.outer, count, -1).amax((0, 2)).double()[owners]
        is_fine = torch.ones_like(rows)
        for reading in self._readings:
            digits = owners // reading.place % reading.base
            at_most = self._peaks + reading.peaks.double() / _weights(digits, reading.base).abs()
            is_fine &= reading.errors.where(digits == reading.digits, at_most) <= noise * scales
        return bool((is_fine | ~rows).all())

    def _routing(self, count: int) -> Routing:
        rows = self._peaks.nonzero()[:, 0]
        numbers, order = self._numbers[rows].clamp_max(count - 1).sort(stable=True)
        sizes = numbers.bincount(minlength=count)
        places = torch.arange(max(int(sizes.max()), 1), device=sizes.device)
        is_filler = places >= sizes[:, None]
        chosen = torch.zeros_like(is_filler).long().masked_scatter(~is_filler, rows[order])
        return Routing(chosen, is_filler, len(rows) == len(self._peaks))


def _possible_layouts(rows: int, count: int) -> list[Layout]:
    share, remainder = divmod(rows, count)
    small = [] if remainder else [d for d in range(1, math.isqrt(share) + 1) if share % d == 0]
    return [
        Layout(outer, share // outer) for outer in sorted({*small, *(share // d for d in small)})
    ]
