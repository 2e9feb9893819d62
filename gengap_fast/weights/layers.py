"""Chooses the layers of one or more sides, and pairs them up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gengap_fast.common.messages import Refusal, listed, warn
from gengap_fast.common.naming import Selection, Selector
from gengap_fast.weights.choice import Naming, choose, choose_by_default, refuse_other_adapters
from gengap_fast.weights.copies import with_one_copy
from gengap_fast.weights.lending import whole_sides
from gengap_fast.weights.readable import require_readable
from gengap_fast.weights.sides import keyed_sides
from gengap_fast.weights.sources import Source
from gengap_fast.weights.ties import restore_ties, split_if_untied, tied_groups, with_tied_adapters


class Layer(NamedTuple):
    name: str
    spellings: frozenset[str]  # every name that it or a part of it has on any side
    tensors: list[Tensor]  # one for each side


def paired_layers(
    sources: Sequence[Source], selector: Selector | None, *, as_stored: bool = False
) -> list[Layer]:
    """The chosen layers, in the order of the first side that keeps one.

    A weight that is stored in parts is one layer, unless `as_stored`. Raises if the sides do not
    match, or a layer cannot be read.
    """
    layers = _layers(sources, selector, as_stored)
    for name, _, tensors in layers:
        for source, tensor in zip(sources, tensors, strict=True):
            require_readable(name, tensor, source.label)
            if tensor.shape != tensors[0].shape:
                raise Refusal(
                    f"Layer {name!r} has shape {tuple(tensors[0].shape)} in {sources[0].label} and "
                    f"{tuple(tensor.shape)} in {source.label}. Leave it out with layers=."
                )
    return layers


def stored_layers(source: Source, selector: Selector | None) -> list[Layer]:
    """The tensors that training would change. Some may be quantized, and not readable."""
    return _layers([source], selector, True)


def _layers(sources: Sequence[Source], selector: Selector | None, as_stored: bool) -> list[Layer]:
    by_position = any(source.is_bare for source in sources)
    layers = (_pair_by_position if by_position else _pair_by_name)(sources, selector, as_stored)
    if not layers:
        raise Refusal(
            f"{sources[0].label} has no layers: floating-point weights with two or more "
            "dimensions. Choose others with layers=."
        )
    return layers


def warn_if_unordered(sources: Sequence[Source], layers: Sequence[Layer], what: str) -> None:
    """Warns if the list `what` is matched by position with layers that have lost their order."""
    if len(layers) > 1 and not any(source.is_ordered for source in sources):
        warn(
            f"{sources[0].label} does not keep the model's order, so {what} is matched with its "
            f"layers in the order of their names: {listed(layer.name for layer in layers)}. "
            "Pass a mapping by name to be sure."
        )


def _pair_by_position(
    sources: Sequence[Source], selector: Selector | None, as_stored: bool
) -> list[Layer]:
    named = [source for source in sources if not source.is_bare]
    if named:
        layers = _pair_by_name(named, selector, as_stored)
        warn_if_unordered(named, layers, "a list of tensors")
    else:
        layers = [Layer(name, frozenset([name]), []) for name in sources[0].tensors]
    for side, source in enumerate(sources):
        if not source.is_bare:
            continue
        if len(source.tensors) != len(layers):
            raise Refusal(
                f"{source.label} has {len(source.tensors)} tensors and "
                f"{(named or sources)[0].label} has {len(layers)} layers. Bare tensors all count, "
                "and pair by position. Pass modules or state dicts to pair them by name."
            )
        for layer, tensor in zip(layers, source.tensors.values(), strict=True):
            layer.tensors.insert(side, tensor)
    if named or selector is None:
        return layers
    selection = Selection(selector, "layers")
    chosen = [layer for layer in layers if selection.chooses(layer.name, (), layer.tensors[0])]
    selection.require_matches(layer.name for layer in layers)
    return chosen


def _pair_by_name(
    sources: Sequence[Source], selector: Selector | None, as_stored: bool
) -> list[Layer]:
    selection = None if selector is None else Selection(selector, "layers")
    copies = with_one_copy(sources, selection)
    sides = keyed_sides(copies, as_stored=True) if as_stored else whole_sides(copies)
    if as_stored:
        restore_ties(sides)
    elif selection is None:
        refuse_other_adapters(sides)
        if sides[0].base_fault:
            raise Refusal(sides[0].base_fault)
    naming = Naming(sides)
    chosen, weights = choose(sides, selection, naming) if selection else choose_by_default(sides)
    weights = [
        with_tied_adapters(w) if s.wholes else w for s, w in zip(sides, weights, strict=True)
    ]

    order = sorted(
        range(len(sides)), key=lambda i: (sides[i].is_adapter, not sources[i].is_ordered)
    )
    tied = tied_groups(
        weights[i] if selection else {k: t for k, t in weights[i].items() if k in chosen}
        for i in order
    )
    groups = [
        part
        for group in tied
        if not chosen.isdisjoint(group)
        for part in (split_if_untied(group, weights) if len(group) > 1 else [group])
        if not chosen.isdisjoint(part)
    ]
    _require_on_every_side(groups, weights, sources)

    parts: dict[str, list[str]] = {}
    for key, whole in (entry for side in sides for entry in side.wholes.items()):
        parts.setdefault(key, []).extend(whole.used())

    def spellings(group: list[str]) -> frozenset[str]:
        keys = group + [part for key in group for part in parts.get(key, ())] if parts else group
        return frozenset().union(*map(naming.spellings, keys))

    return [
        Layer(
            naming.name(group[0]),
            spellings(group),
            [
                own[group[0] if group[0] in own else next(filter(own.__contains__, group))]
                for own in weights
            ],
        )
        for group in groups
    ]


def _require_on_every_side(
    groups: list[list[str]], sides: Sequence[Mapping[str, Tensor]], sources: Sequence[Source]
) -> None:
    faults = []
    for source, side in zip(sources, sides, strict=True):
        if missing := [g[0] for g in groups if g[0] not in side and side.keys().isdisjoint(g)]:
            tensors = [next(other[key] for other in sides if key in other) for key in missing]
            # An unreadable weight, such as a quantized one, may be stored under another name.
            for refusal in filter(None, (getattr(t, "refusal", None) for t in tensors)):
                raise Refusal(refusal)
            shapes = (tensor.shape for tensor in tensors)
            described = (f"{key} {tuple(s)}" for key, s in zip(missing, shapes, strict=True))
            faults.append(f"{source.label} lacks {listed(described)}")
    if faults:
        renamed = (
            " If they were renamed on saving, as transformers does for some models, load the file "
            "with from_pretrained first."
        )
        may_be_renamed = len(faults) > 1 and not all(source.is_ordered for source in sources)
        raise Refusal(
            f"The layers do not match: {'; '.join(faults)}. Choose the shared ones with layers=."
            + renamed * may_be_renamed
        )
