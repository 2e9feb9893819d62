"""Which positions of a layer add something to its gradient, and their rows.

The masks of all layers come to the host together, so a batch waits for its device once.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.tensors import row_peaks, sent
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients
from gengap_fast.kernels import Factor

# Over `[n, rows, *places]`, where a whole image is one place, or `[n, members, rows]` of a stack.
Mask = NDArray[np.bool_]


class Masks(NamedTuple):
    has_input: Mask  # that is not all zero
    has_gradient: Mask
    is_clear: Mask  # whether that gradient is above rounding


class Yardstick:
    """How large each layer's gradient should be, going by an example's gradient in one layer.

    All of an example's gradient in a layer may be rounding, as in the queries of a text with one
    label. Its own size cannot show that.
    """

    def __init__(self, sample: Gradients) -> None:
        peaks = [row_peaks(term.gradients[:1]) for term in sample.outer.values()]
        found = dict(zip(sample.outer, torch.cat(peaks).tolist() if peaks else (), strict=True))
        self._layer = max(found, key=found.__getitem__, default="")
        self._shares = {name: peak / found[self._layer] for name, peak in found.items() if peak}

    def scales(self, gradients: Gradients) -> Tensor | None:
        term = gradients.outer.get(self._layer)
        return None if term is None else row_peaks(term.gradients)

    def expected(self, name: str, scales: Tensor | None) -> Tensor | None:
        return None if scales is None else scales * self._shares.get(name, 0)


def read_masks(
    terms: Mapping[str, FactoredGradient], yardstick: Yardstick, scales: Tensor | None
) -> dict[str, Masks]:
    found = {name: _masks(term, yardstick.expected(name, scales)) for name, term in terms.items()}
    if not found:
        return {}
    joined = torch.cat([masks.flatten() for masks in found.values()]).cpu().numpy()
    parts = np.split(joined, np.cumsum([masks.numel() for masks in found.values()])[:-1])
    return {k: Masks(*part.reshape(found[k].shape)) for k, part in zip(found, parts, strict=True)}


def is_sequence(term: FactoredGradient) -> bool:
    return term.gradients.shape[3] > 1 or _is_long(term)


def rows_at(term: FactoredGradient, side: str, chosen: Mask, dtype: torch.dtype) -> Factor:
    """The factor "a" or "s" at the `chosen` positions. A stack's members are filled up with 0."""
    field = "inputs" if side == "a" else "gradients"
    values: Tensor = getattr(term, field)

    def on_device(*arrays: NDArray[np.int64]) -> tuple[Tensor, ...]:
        return sent(torch.from_numpy(np.stack(arrays)), values.device).unbind()

    if chosen.all():
        pass
    elif term.is_stack:
        members, examples, rows = chosen.transpose(1, 0, 2).nonzero()
        slots = np.arange(len(members)) - members.searchsorted(members)
        packed = values.new_zeros(values.shape[1], slots.max(initial=0) + 1, values.shape[2])
        members, examples, rows, slots = on_device(members, examples, rows, slots)  # type: ignore[assignment]
        packed[members, slots] = values.mT[examples, members, rows]
        return Factor(packed[None].to(dtype))
    elif chosen.ndim > 2:
        patches = getattr(term, side).values.movedim(1, chosen.ndim)[on_device(*chosen.nonzero())]
        return Factor(patches.flatten(2).to(dtype)[:, :, None])
    else:
        # Before the patches are taken, which would copy each pixel many times.
        values = values.movedim(3, 1)[on_device(*chosen.nonzero())].unsqueeze(3)
        term = replace(term, gradients=term.gradients[:, :, :, :1])
    factor: Factor = getattr(replace(term, **{field: values.to(dtype)}), side)  # type: ignore[arg-type]
    return factor


def _masks(term: FactoredGradient, expected: Tensor | None) -> Tensor:
    axes = (2,) if term.is_stack else (1, 2)
    peaks = _peaks(term.gradients, axes)
    # A gradient that is zero by cancellation, as a first query's is, may come out as rounding.
    sizes = row_peaks(peaks)
    if expected is not None:
        sizes = sizes.maximum(expected.to(peaks))
    floors = tolerances.NO_GRADIENT[peaks.dtype] * sizes
    if term.bias:
        has_input = torch.ones_like(peaks, dtype=torch.bool)  # the bias's 1
    else:
        has_input = _peaks(term.inputs, axes) > 0
        if len(term.windows) > 1:
            patches = replace(term, inputs=has_input[:, None, None]).a.values[:, 0]
            has_input = patches.flatten(len(term.windows) + 1).any(-1)
    masks = torch.stack([has_input, peaks > 0, peaks > floors.view(-1, *[1] * (peaks.ndim - 1))])
    return masks if term.is_stack or _is_long(term) else masks.reshape(*masks.shape[:3], -1).any(3)


def _peaks(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.maximum(values.amax(axes), -values.amin(axes))


def _is_long(term: FactoredGradient) -> bool:
    """Whether the layer is a convolution along one axis."""
    return sum(size > 1 for size in term.gradients.shape[4:]) == 1
