"""The gradients of a group of examples, by parameter, in factored or dense form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.kernels import Factor


class Window(NamedTuple):
    """How a convolution slides along one axis. The default is a linear layer's."""

    size: int = 1
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class Outer:
    """A weight's gradient as a sum of outer products, G_i = Σ_t s_it · a_itᵀ, for each group.

    a_it is the patch of `inputs` under the windows at position t.
    """

    inputs: Tensor  # [n, groups, channels, *axes], already padded
    gradients: Tensor  # [n, groups, q, *positions]
    windows: tuple[Window, ...] = (Window(),)
    bias: str | None = None  # the parameter whose gradient is Σ_t s_it

    @property
    def shape(self) -> tuple[int, int, int]:
        """The weight's shape as groups × q × p."""
        _, groups, channels = self.inputs.shape[:3]
        return groups, self.gradients.shape[2], channels * math.prod(w.size for w in self.windows)

    @property
    def positions(self) -> int:
        return self.gradients.shape[3:].numel()

    @property
    def a(self) -> Factor:
        """The patches, in place: `[n, groups, *positions, channels, *window]`."""
        count, groups, channels = self.inputs.shape[:3]
        by_example, by_group, by_channel, *steps = self.inputs.stride()
        axes = list(zip(self.windows, steps, strict=True))
        patches = self.inputs.as_strided(
            (count, groups, *self.gradients.shape[3:], channels, *(w.size for w in self.windows)),
            (
                by_example,
                by_group,
                *(step * window.stride for window, step in axes),
                by_channel,
                *(step * window.dilation for window, step in axes),
            ),
        )
        return Factor(patches, len(axes), len(axes) + 1)

    @property
    def s(self) -> Factor:
        return Factor(self.gradients.movedim(2, -1), len(self.windows), 1)

    def part(self, examples: slice = slice(None), groups: slice = slice(None)) -> "Outer":
        which = examples, groups
        return replace(self, inputs=self.inputs[which], gradients=self.gradients[which])

    def matches(self, other: "Outer") -> bool:
        return (self.shape, self.windows, self.bias) == (other.shape, other.windows, other.bias)

    def weight_gradients(self) -> Tensor:
        """`[n, groups, q, p]`."""
        out = self.inputs.new_empty(len(self.inputs), *self.shape)
        kernels.example_gradients(out.mT, self.a, self.s)
        return out

    def bias_gradients(self) -> Tensor:
        """`[n, groups, q]`."""
        return self.gradients.sum(tuple(range(3, self.gradients.ndim)))


@dataclass
class Gradients:
    """Each parameter is in one place: an `outer`, the bias of one, or `dense`. Or it is zero."""

    count: int
    outer: dict[str, Outer] = field(default_factory=dict)
    dense: dict[str, Tensor] = field(default_factory=dict)  # [n, elements]

    def names(self) -> list[str]:
        biases = [term.bias for term in self.outer.values() if term.bias]
        return [*self.outer, *biases, *self.dense]

    def tensors(self) -> list[tuple[str, Tensor]]:
        factors = [(k, t) for k, term in self.outer.items() for t in (term.inputs, term.gradients)]
        return [*factors, *self.dense.items()]

    def formed(self, name: str) -> Tensor | None:
        """One parameter's gradients as `[n, elements]`, or None if they are zero."""
        if name in self.dense:
            return self.dense[name]
        if name in self.outer:
            return self.outer[name].weight_gradients().flatten(1)
        owner = next((term for term in self.outer.values() if term.bias == name), None)
        return None if owner is None else owner.bias_gradients().flatten(1)

    def densify(self, name: str) -> None:
        term = self.outer.pop(name)
        self.dense[name] = term.weight_gradients().flatten(1)
        if term.bias:
            self.dense[term.bias] = term.bias_gradients().flatten(1)


def compacted(gradients: Gradients) -> Gradients:
    """Forms, in place, those gradients that are smaller than their factors."""
    for name, term in list(gradients.outer.items()):
        stored = term.inputs[0].numel() + term.gradients[0].numel()
        if term.positions > 1 and math.prod(term.shape) <= stored:
            gradients.densify(name)
    return gradients


def concatenated(parts: Sequence[Gradients]) -> Gradients:
    """Joins the examples of `parts`, which are emptied a layer at a time to save memory."""
    if len(parts) == 1:
        return parts[0]
    counts = [part.count for part in parts]
    whole = Gradients(sum(counts))
    names = [set(part.names()) for part in parts]
    for name in dict.fromkeys(name for part in parts for name in part.outer):
        holders = [part for part in parts if name in part.outer]
        first = holders[0].outer[name]
        absent = sum(own.isdisjoint((name, first.bias)) for own in names)
        if len(holders) + absent == len(parts) and all(
            first.matches(h.outer[name]) for h in holders
        ):
            terms = [part.outer.pop(name, None) for part in parts]
            inputs = _stacked([term.inputs if term else None for term in terms], counts)
            gradients = _stacked([term.gradients if term else None for term in terms], counts)
            whole.outer[name] = replace(first, inputs=inputs, gradients=gradients)
        else:
            for part in holders:
                part.densify(name)
    for name in dict.fromkeys(name for part in parts for name in part.dense):
        whole.dense[name] = _stacked([part.dense.pop(name, None) for part in parts], counts)
    return whole


def _stacked(tensors: Sequence[Tensor | None], counts: Sequence[int]) -> Tensor:
    """Joins along axis 0 in the first one's memory order. Zeros pad, and stand for None."""
    present = [tensor for tensor in tensors if tensor is not None]
    first = present[0]
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in present), strict=True)]
    order = [0, *sorted(range(1, first.ndim), key=first.stride, reverse=True)]
    out = torch.empty_permuted((sum(counts), *shape), order, dtype=first.dtype, device=first.device)
    for rows, tensor in zip(out.split(list(counts)), tensors, strict=True):
        if tensor is None or tensor.shape != rows.shape:
            rows.zero_()
        if tensor is not None:
            rows[tuple(map(slice, tensor.shape))] = tensor
    return out
