"""The gradients of a group of examples, by parameter, in factored or dense form."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.kernels import Factor

# Fewer features do not fill a vector register.
_NARROW = 16


class Window(NamedTuple):
    """How a convolution slides along one axis. The default is a linear layer's."""

    size: int = 1
    stride: int = 1
    dilation: int = 1


class Form(NamedTuple):
    """The shape and layout of a factored term. Two terms can be paired if theirs are equal."""

    shape: tuple[int, int, int]
    windows: tuple[Window, ...]
    bias: str | None
    transposed: bool


@dataclass(frozen=True)
class FactoredGradient:
    """A weight's gradient as a sum of outer products, G_i = Σ_t s_it · a_itᵀ, for each group.

    a_it is the patch of `inputs` under the windows at position t.
    """

    inputs: Tensor  # [n, groups, channels, *axes], already padded
    gradients: Tensor  # [n, groups, q, *positions]
    windows: tuple[Window, ...] = (Window(),)
    bias: str | None = None  # the parameter whose gradient is Σ_t s_it
    transposed: bool = False  # whether the weight is stored as p × q
    is_layer: bool = True  # whether this is one call, on the input and output of a layer
    has_filler: bool = False  # whether the positions with no gradient only fill up routed rows

    @staticmethod
    def joined(terms: Sequence["FactoredGradient"]) -> "FactoredGradient":
        """The sum of linear terms: their positions side by side, which keeps the cross terms."""
        first = terms[0]
        if len(terms) == 1:
            return first
        sides = [
            (t.inputs, t.gradients) if t.transposed == first.transposed else (t.gradients, t.inputs)
            for t in terms
        ]
        inputs, gradients = (
            torch.cat([t.mT for t in side], 2).mT for side in zip(*sides, strict=True)
        )
        return FactoredGradient(inputs, gradients, transposed=first.transposed, is_layer=False)

    @staticmethod
    def stacked(members: Mapping[int, "FactoredGradient"], count: int) -> "FactoredGradient":
        """Joins linear terms of one form into one term with a group per member, zero-padded."""
        first, most = next(iter(members.values())), max(t.positions for t in members.values())
        inputs, gradients = (
            like.new_zeros(len(like), count, most, like.shape[2]).mT
            for like in (first.inputs, first.gradients)
        )
        for number, term in members.items():
            inputs[:, number, :, : term.positions] = term.inputs[:, 0]
            gradients[:, number, :, : term.positions] = term.gradients[:, 0]
        is_layer = all(term.is_layer for term in members.values())
        return FactoredGradient(inputs, gradients, transposed=first.transposed, is_layer=is_layer)

    @property
    def is_linear(self) -> bool:
        return len(self.windows) == 1 == self.inputs.shape[1]

    @property
    def is_stack(self) -> bool:
        return len(self.windows) == 1 < self.inputs.shape[1]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        _, q, p = self.shape
        return (p, q) if self.transposed else (q, p)

    @property
    def by_row_and_column(self) -> tuple[Tensor, Tensor]:
        """The factor that runs along the stored weight's rows, and the one along its columns."""
        return (self.inputs, self.gradients) if self.transposed else (self.gradients, self.inputs)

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
        """The input patches as a view: `[n, groups, *positions, channels, *window]`."""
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

    def part(
        self, examples: slice = slice(None), groups: slice = slice(None)
    ) -> "FactoredGradient":
        which = examples, groups
        return replace(self, inputs=self.inputs[which], gradients=self.gradients[which])

    def to(self, device: torch.device) -> "FactoredGradient":
        return replace(self, inputs=self.inputs.to(device), gradients=self.gradients.to(device))

    def matches(self, other: "FactoredGradient") -> bool:
        return self.form == other.form

    @property
    def form(self) -> Form:
        return Form(self.shape, self.windows, self.bias, self.transposed)

    def formed(self) -> Tensor:
        """The gradients multiplied out, as `[n, elements]` in the weight's own order."""
        out = self.inputs.new_empty(len(self.inputs), math.prod(self.shape))
        self.form_into(self.as_matrices(out))
        return out

    def as_matrices(self, values: Tensor) -> Tensor:
        """From `[..., elements]` in the weight's own order, to a view `[..., groups, q, p]`."""
        matrices = torch.unflatten(values, -1, (self.shape[0], *self.matrix_shape))
        return matrices.mT if self.transposed else matrices

    def form_into(self, out: Tensor) -> None:
        """Multiplies the gradients out into `out`, which is `[n, groups, q, p]`."""
        # The kernel copies its second factor and writes along it, so patches never come second.
        if len(self.windows) == 1 and out.stride(3) == 1 and out.shape[3] >= _NARROW:
            kernels.example_gradients(out, self.s, self.a)
        else:
            kernels.example_gradients(out.mT, self.a, self.s)

    def bias_gradients(self) -> Tensor:
        """Each example's bias gradient, as `[n, groups, q]`."""
        return self.gradients.sum(tuple(range(3, self.gradients.ndim)))


@dataclass(frozen=True)
class Lookup:
    """An embedding table's per-example gradients, kept sparse: G_i[indices_it] += s_it."""

    indices: Tensor  # [n, positions]
    gradients: Tensor  # [n, positions, width]
    rows: int

    @staticmethod
    def joined(terms: Sequence["Lookup"]) -> "Lookup":
        if len(terms) == 1:
            return terms[0]
        indices = torch.cat([term.indices for term in terms], 1)
        return Lookup(indices, torch.cat([term.gradients for term in terms], 1), terms[0].rows)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.rows, self.gradients.shape[2]

    def part(self, examples: slice) -> "Lookup":
        return Lookup(self.indices[examples], self.gradients[examples], self.rows)

    def formed(self) -> Tensor:
        return self.rows_of(torch.arange(self.rows, device=self.indices.device))

    def rows_of(self, rows: Tensor) -> Tensor:
        """The gradients of some rows of the table, which ascend, as `[n, elements]`."""
        places = torch.searchsorted(rows, self.indices.contiguous()).clamp_max_(len(rows) - 1)
        examples, positions = (rows[places] == self.indices).nonzero(as_tuple=True)
        cells = examples * len(rows) + places[examples, positions]
        out = self.gradients.new_zeros(len(self.indices) * len(rows), self.gradients.shape[2])
        return add_rows(out, cells, self.gradients[examples, positions]).view(len(self.indices), -1)

    def add_to(self, block: Tensor, first: int) -> None:
        """Adds the gradients of the table's rows from `first` on to `block`, `[n, rows, width]`."""
        places = self.indices - first
        examples, positions = ((places >= 0) & (places < block.shape[1])).nonzero(as_tuple=True)
        cells = examples * block.shape[1] + places[examples, positions]
        add_rows(block.view(-1, block.shape[2]), cells, self.gradients[examples, positions])

    def by_example_and_row(self) -> tuple[Tensor, Tensor, Tensor]:
        """(examples, table rows, summed gradients) for each used (example, row) pair, sorted."""
        examples = torch.arange(len(self.indices), device=self.indices.device)[:, None]
        cells, places = (examples * self.rows + self.indices).unique(return_inverse=True)
        out = self.gradients.new_zeros(len(cells), self.gradients.shape[2])
        add_rows(out, places.flatten(), self.gradients.flatten(0, 1))
        return cells // self.rows, cells % self.rows, out


def add_rows(out: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """out[rows] += values, by the function that adds in a fixed order on its device."""
    if out.is_cpu:
        return out.index_add_(0, rows, values)
    return out.index_put_((rows,), values, accumulate=True)


@dataclass
class Gradients:
    """The per-example gradients of `count` examples, by parameter name.

    A parameter is in `dense`, or is the bias of an `outer`, or is the sum of its entries in `outer`
    and `lookups`. With no entry, its gradient is zero.
    """

    count: int
    outer: dict[str, FactoredGradient] = field(default_factory=dict)
    dense: dict[str, Tensor] = field(default_factory=dict)  # [n, elements]
    lookups: dict[str, Lookup] = field(default_factory=dict)

    def names(self) -> list[str]:
        biases = [term.bias for term in self.outer.values() if term.bias]
        return list(dict.fromkeys([*self.outer, *self.lookups, *biases, *self.dense]))

    def tensors(self) -> list[tuple[str, Tensor]]:
        factors = [(k, t) for k, term in self.outer.items() for t in (term.inputs, term.gradients)]
        factors += [(name, term.gradients) for name, term in self.lookups.items()]
        return [*factors, *self.dense.items()]

    @property
    def example_bytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors()) // self.count

    def part(self, examples: slice) -> "Gradients":
        return Gradients(
            len(range(self.count)[examples]),
            {name: term.part(examples) for name, term in self.outer.items()},
            {name: rows[examples] for name, rows in self.dense.items()},
            {name: term.part(examples) for name, term in self.lookups.items()},
        )

    def to(self, device: torch.device) -> "Gradients":
        outer = {name: term.to(device) for name, term in self.outer.items()}
        lookups = {
            name: Lookup(term.indices.to(device), term.gradients.to(device), term.rows)
            for name, term in self.lookups.items()
        }
        return Gradients(
            self.count, outer, {k: x.to(device) for k, x in self.dense.items()}, lookups
        )

    def scaled(self, factors: Tensor) -> "Gradients":
        """Each example's gradient times its factor."""

        def times(values: Tensor) -> Tensor:
            return values * factors.to(values).view(-1, *[1] * (values.ndim - 1))

        return Gradients(
            self.count,
            {k: replace(term, gradients=times(term.gradients)) for k, term in self.outer.items()},
            {name: times(rows) for name, rows in self.dense.items()},
            {k: replace(term, gradients=times(term.gradients)) for k, term in self.lookups.items()},
        )

    def only(self, names: Iterable[str]) -> "Gradients":
        """The gradients of the named parameters. A bias becomes a dense entry of its own."""
        found = Gradients(self.count)
        for name in names:
            if name in self.outer:
                found.outer[name] = replace(self.outer[name], bias=None)
            if name in self.lookups:
                found.lookups[name] = self.lookups[name]
            elif name not in self.outer and (formed := self.formed(name)) is not None:
                found.dense[name] = formed
        return found

    def by_name(self, names: Iterable[str]) -> dict[str, "Gradients"]:
        return {name: self.only([name]) for name in names}

    def without(self, names: Collection[str]) -> "Gradients":
        whole = {
            name: term
            for name, term in self.outer.items()
            if name not in names and term.bias not in names
        }
        biases = {term.bias for term in whole.values()}
        found = self.only(name for name in self.names() if name not in names and name not in biases)
        found.outer |= whole
        return found

    def update(self, other: "Gradients") -> None:
        """Takes in the same examples' gradients of other parameters."""
        self.outer |= other.outer
        self.dense |= other.dense
        self.lookups |= other.lookups

    def formed(self, name: str) -> Tensor | None:
        """One parameter's gradients as `[n, elements]`, or None if they are zero."""
        if name in self.dense:
            return self.dense[name]
        if terms := [one for one in (self.outer.get(name), self.lookups.get(name)) if one]:
            first, *others = (term.formed() for term in terms)
            return first.add_(*others) if others else first
        owner = next((term for term in self.outer.values() if term.bias == name), None)
        return None if owner is None else owner.bias_gradients().flatten(1)

    def densify(self, name: str) -> None:
        if (formed := self.formed(name)) is not None:
            self.dense[name] = formed
        self.lookups.pop(name, None)
        if (term := self.outer.pop(name, None)) and term.bias:
            self.dense[term.bias] = term.bias_gradients().flatten(1)


def compacted(gradients: Gradients) -> Gradients:
    """Forms, in place, those gradients that are smaller than their factors."""
    for name, term in list(gradients.outer.items()):
        stored = term.inputs[0].numel() + term.gradients[0].numel()
        if term.positions > 1 and math.prod(term.shape) <= stored:
            gradients.densify(name)
    for name, lookup in list(gradients.lookups.items()):
        if lookup.rows <= lookup.indices.shape[1]:
            gradients.densify(name)
    return gradients


def concatenated(parts: Sequence[Gradients]) -> Gradients:
    """Joins the examples of `parts`, which are emptied a layer at a time to save memory."""
    if len(parts) == 1:
        return parts[0]
    counts = [part.count for part in parts]
    whole = Gradients(sum(counts))
    while name := _mismatched(parts):
        for part in parts:
            if name in part.outer or name in part.lookups:
                part.densify(name)
    for name in dict.fromkeys(name for part in parts for name in part.outer):
        terms = [part.outer.pop(name, None) for part in parts]
        inputs = _stacked([term.inputs if term else None for term in terms], counts)
        gradients = _stacked([term.gradients if term else None for term in terms], counts)
        whole.outer[name] = replace(next(filter(None, terms)), inputs=inputs, gradients=gradients)
    for name in dict.fromkeys(name for part in parts for name in part.lookups):
        lookups = [part.lookups.pop(name, None) for part in parts]
        indices = _stacked([term.indices if term else None for term in lookups], counts)
        gradients = _stacked([term.gradients if term else None for term in lookups], counts)
        whole.lookups[name] = Lookup(indices, gradients, next(filter(None, lookups)).rows)
    for name in dict.fromkeys(name for part in parts for name in part.dense):
        whole.dense[name] = _stacked([part.dense.pop(name, None) for part in parts], counts)
    return whole


def are_one_matrix(outers: Sequence[FactoredGradient], lookups: Sequence[Lookup]) -> bool:
    """Whether all terms read the weight as one matrix shape, as factored cross terms need."""
    shapes = {term.matrix_shape for term in outers} | {term.matrix_shape for term in lookups}
    return len(shapes) == 1 and all(term.is_linear for term in outers)


def factors_agree(parts: Sequence[Gradients], name: str) -> bool:
    """Whether a weight is factored in one way, with one bias, in all the parts that have it."""
    outers = [part.outer[name] for part in parts if name in part.outer]
    lookups = [part.lookups[name] for part in parts if name in part.lookups]
    bias = outers[0].bias if outers else None
    if any(name in part.dense or bias in part.dense for part in parts):
        return False
    if lookups and not are_one_matrix(outers, lookups):
        return False
    others = (part for part in parts if bias and name not in part.outer)
    return all(outers[0].matches(term) for term in outers) and not any(
        bias in part.names() for part in others
    )


def _mismatched(parts: Sequence[Gradients]) -> str | None:
    names = dict.fromkeys(name for part in parts for name in (*part.outer, *part.lookups))
    return next((name for name in names if not factors_agree(parts, name)), None)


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
