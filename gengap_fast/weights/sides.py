"""The sides of a comparison, under keys that they share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from gengap_fast.ecosystems import peft
from gengap_fast.weights.names import Keys, common_keys
from gengap_fast.weights.parts import adapters, forms, reparametrized
from gengap_fast.weights.parts.wholes import Joining, Part, Whole, weight_of
from gengap_fast.weights.sources import Source


@dataclass
class Side:
    source: Source
    keys: Keys  # by the source's own names
    tensors: dict[str, Tensor]  # as stored, in order, without buffers
    buffers: dict[str, Tensor]  # what a module on any side holds as buffers
    wholes: dict[str, Whole]
    is_adapter: bool = False  # it holds only what was trained, and needs a base
    base_fault: str | None = None  # why it has found none

    def stored(self) -> dict[str, Tensor]:
        return self.buffers | self.tensors

    def layer(self, prefix: str) -> nn.Module | None:
        """The module whose weights' keys start with `prefix`, if this side is a module."""
        lasts = ((n, k.removeprefix(prefix)) for n, k in self.keys.items() if k.startswith(prefix))
        homes = {name.removesuffix(last) for name, last in lasts if "." not in last}
        return next((module for own, _, module in self.source.modules if own in homes), None)

    def weights(self, joined: Collection[str]) -> dict[str, Tensor]:
        """The tensors, with each whole in `joined` in the place of its parts."""
        if not self.wholes:
            return self.tensors
        stored, wholes = self.stored(), {k: w for k, w in self.wholes.items() if k in joined}
        owners: dict[str, list[str]] = {}
        for key, whole in wholes.items():
            for part in whole.stored():
                owners.setdefault(part, []).append(key)
        apart = {p for k, w in self.wholes.items() if k not in wholes for p in w.stored()}
        weights: dict[str, Tensor] = {}
        for key, tensor in self.tensors.items():
            for owner in owners.get(key, ()):
                if owner not in weights:
                    weights[owner] = weight_of(wholes[owner], stored, self.source.label)
            if key not in owners:
                weights[key] = tensor
        return weights | {key: self.buffers[key] for key in apart if key in self.buffers}

    def bases(self) -> dict[str, Tensor]:
        """The weights with no adapter, as far as they are stored."""
        if not self.wholes:
            return self.tensors
        stored, label = self.stored(), self.source.label
        parts = {key for whole in self.wholes.values() for key in whole.stored()}
        bases = {key: tensor for key, tensor in self.tensors.items() if key not in parts}
        for key, whole in self.wholes.items():
            base = base_of(whole)
            if isinstance(base, Whole) or base in self.tensors:
                bases[key] = weight_of(base, stored, label)
        return bases


def base_of(whole: Whole) -> Part:
    """The base weight of `whole`, without any of its adapters."""
    part: Part = whole
    while isinstance(part, Whole) and part.base is not None:
        part = part.base
    return part


def keyed_sides(sources: Sequence[Source], *, as_stored: bool) -> list[Side]:
    wholes = [{} if as_stored else find_wholes(source) for source in sources]
    keys = common_keys(sources, wholes)
    sides = [
        Side(
            source,
            own,
            {own[name]: tensor for name, tensor in source.tensors.items()},
            {own[name]: tensor for name, tensor in source.buffers.items()},
            {own[name]: whole.renamed(own.__getitem__) for name, whole in found.items()},
        )
        for source, own, found in zip(sources, keys, wholes, strict=True)
    ]
    if all(source.is_module for source in sources):
        return sides
    buffers = {key for side in sides for key in _buffer_keys(side)}
    for side in sides:
        if not side.source.is_module:
            side.buffers = {key: side.tensors.pop(key) for key in buffers & side.tensors.keys()}
    return sides


def _buffer_keys(side: Side) -> list[str]:
    renamed = [
        key
        for key, whole in side.wholes.items()
        if whole.form is forms.as_stored and whole.used()[0] in side.buffers
    ]
    return [*side.buffers, *renamed]


def find_wholes(source: Source) -> dict[str, Whole]:
    """The weights that are stored in parts, by the names that they would have as plain weights."""
    text = f"{' '.join(source.tensors)} "
    is_reparametrized = any(hint in text for hint in reparametrized.HINTS)
    is_adapted = any(hint in text for hint in peft.HINTS)
    if not (is_reparametrized or is_adapted):
        return {}
    modules = {prefix: module for prefix, _, module in source.modules}
    joining = Joining(source.label, source.tensors | source.buffers, modules)
    if is_reparametrized:
        reparametrized.join_reparametrized(joining)
    if is_adapted:
        adapters.join_adapters(joining, source.adapter_config)
    return {name: part for name, part in joining.weights.items() if isinstance(part, Whole)}
