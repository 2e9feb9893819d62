"""A weight that is stored in parts: which they are, and the formula that joins them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor, nn

from gengap_fast.weights.deferred import Form, formed, refused
from gengap_fast.weights.parts.forms import Misfit, Refusal, as_stored
from gengap_fast.weights.readable import fault_of, is_weight


@dataclass(frozen=True)
class Whole:
    form: Form
    parts: Mapping[str, "Part"]  # by role
    idle: tuple[str, ...] = ()  # stored with them, but not used now, as is an inactive adapter
    is_certain: bool = False  # a module or a configuration gave the formula, and not names alone
    # The weight with no adapter. Its name is kept even where it is not stored, or has been lost.
    base: "Part | None" = None
    base_fault: str | None = None  # why this base is not the one that a saved adapter needs
    has_rivals: bool = False  # another adapter of the layer has these shapes, and another formula

    def used(self) -> list[str]:
        return [name for part in self.parts.values() for name in _of(part, Whole.used)]

    def stored(self) -> list[str]:
        inner = [name for part in self.parts.values() for name in _of(part, Whole.stored)]
        return [*inner, *self.idle]

    def refused(self, reason: str) -> Self:
        """The same weight with no formula, not even for a part that is itself in parts."""
        used = self.used()
        idle = tuple(name for name in self.stored() if name not in used)
        return replace(self, form=Refusal(reason), parts={name: name for name in used}, idle=idle)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        def part_of(part: Part) -> Part:
            return rename(part) if isinstance(part, str) else part.renamed(rename)

        return replace(
            self,
            parts={role: part_of(part) for role, part in self.parts.items()},
            idle=tuple(map(rename, self.idle)),
            base=self.base and part_of(self.base),
        )


# The name of a stored tensor, or a weight that is itself in parts.
Part = str | Whole


def _of(part: Part, names: Callable[[Whole], list[str]]) -> list[str]:
    return [part] if isinstance(part, str) else names(part)


def stored_names(part: Part) -> list[str]:
    return _of(part, Whole.stored)


def weight_of(part: Part, tensors: Mapping[str, Tensor], label: str) -> Tensor:
    """The tensor for a stored name or a whole. Nothing is read or computed yet.

    A fault in a part is raised only when the weight is used.
    """
    if isinstance(part, str):
        return tensors[part]
    present = {role: p for role, p in part.parts.items() if isinstance(p, Whole) or p in tensors}
    parts = {role: weight_of(inner, tensors, label) for role, inner in present.items()}
    if part.form is not as_stored:
        faults = [getattr(inner, "refusal", None) for inner in parts.values()]
        for name in present.values():
            if isinstance(name, str) and is_weight(name, tensors[name]):
                fault = fault_of(name, tensors[name], label)
                faults.insert(0, fault and f"{fault} Or choose its other parts with layers=.")
        if fault := next(filter(None, faults), None):
            return refused(fault)
    try:
        return formed(part.form, parts)
    except Misfit as cause:
        return refused(f"{part.used()[-1]!r} of {label} {cause}")


@dataclass
class Joining:
    """One side's weights while their parts are joined, from the innermost wrapper outwards."""

    label: str
    tensors: Mapping[str, Tensor]
    modules: Mapping[str, nn.Module]  # by prefix. A state dict has none.
    weights: dict[str, Part] = field(init=False)

    def __post_init__(self) -> None:
        self.weights = {name: name for name in self.tensors}

    def tensor(self, name: str) -> Tensor:
        return weight_of(self.weights[name], self.tensors, self.label)

    def under(self, prefixes: set[str]) -> dict[str, list[str]]:
        """For each prefix, the rest of each name that starts with it."""
        found: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
        for name in self.weights:
            for prefix in _prefixes(name):
                if prefix in found:
                    found[prefix].append(name[len(prefix) :])
        return found

    def join(self, name: str, form: Form, names: Mapping[str, str], is_certain: bool) -> None:
        parts = {role: self.weights.pop(part) for role, part in names.items()}
        self.weights[name] = Whole(form, parts, is_certain=is_certain)


def _prefixes(name: str) -> Iterator[str]:
    yield ""
    yield from (name[: end + 1] for end, letter in enumerate(name) if letter == ".")
