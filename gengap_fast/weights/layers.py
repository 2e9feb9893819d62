"""Chooses the layers of one or more sides, and pairs them up."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gengap_fast.common.messages import listed, warn
from gengap_fast.common.naming import Selection, Selector
from gengap_fast.weights.names import common_keys
from gengap_fast.weights.sources import (
    Source,
    identity,
    is_layer_by_default,
    is_weight,
    require_readable,
)


class Layer(NamedTuple):
    name: str
    spellings: frozenset[str]  # every name that it has on any side
    tensors: list[Tensor]  # one for each side


def paired_layers(sources: Sequence[Source], selector: Selector | None) -> list[Layer]:
    """The chosen layers, in the order of the first side that keeps one.

    Raises if the sides do not match.
    """
    by_position = any(source.is_bare for source in sources)
    if by_position:
        layers = _pair_by_position(sources, selector)
    else:
        layers = _pair_by_name(sources, selector)
    if not layers:
        raise ValueError(
            f"{sources[0].label} has no layers: floating-point weights with two or more "
            "dimensions. Choose others with layers=."
        )
    for name, _, tensors in layers:
        for source, tensor in zip(sources, tensors, strict=True):
            require_readable(name, tensor, source.label)
            if tensor.shape != tensors[0].shape:
                raise ValueError(
                    f"Layer {name!r} has shape {tuple(tensors[0].shape)} in {sources[0].label} and "
                    f"{tuple(tensor.shape)} in {source.label}. Leave it out with layers=."
                )
    return layers


def warn_if_unordered(sources: Sequence[Source], layers: Sequence[Layer], what: str) -> None:
    """For a list, which is matched with the layers by position."""
    if len(layers) > 1 and not any(source.is_ordered for source in sources):
        warn(
            f"{sources[0].label} does not keep the model's order, so {what} is matched with its "
            f"layers in the order of their names: {listed(layer.name for layer in layers)}. "
            "Pass a mapping by name to be sure."
        )


def _pair_by_position(sources: Sequence[Source], selector: Selector | None) -> list[Layer]:
    named = [source for source in sources if not source.is_bare]
    if named:
        layers = _pair_by_name(named, selector)
        warn_if_unordered(named, layers, "a list of tensors")
    else:
        layers = [Layer(name, frozenset([name]), []) for name in sources[0].tensors]
    for side, source in enumerate(sources):
        if not source.is_bare:
            continue
        if len(source.tensors) != len(layers):
            raise ValueError(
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


def _pair_by_name(sources: Sequence[Source], selector: Selector | None) -> list[Layer]:
    keys = common_keys(sources)
    keyed = list(zip(sources, keys, strict=True))
    buffers = {own[name] for source, own in keyed for name in source.buffers}
    gains = {own[name] for source, own in keyed for name in source.gains if name in own}
    sides: list[dict[str, Tensor]] = []
    spellings: dict[str, set[str]] = {}
    names: dict[str, str] = {}
    chosen: set[str] = set()
    for source, own in keyed:
        sides.append({})
        for name, tensor in source.tensors.items():
            key = own[name]
            if key in buffers and not source.is_module:
                continue
            if selector is None:
                if key in gains or not (key in chosen or is_layer_by_default(name, tensor, source)):
                    continue
                chosen.add(key)
            elif not (isinstance(tensor, nn.Parameter) or is_weight(name, tensor)):
                continue
            sides[-1][key] = tensor
            spellings.setdefault(key, {key}).update((name, source.raw_names.get(name, name)))
            # A module knows which "module" in a name is a real submodule.
            if source.is_module and (key not in names or len(name) < len(names[key])):
                names[key] = name if "module" in name.split(".") else key

    if selector is None:
        chosen -= _stray_biases(chosen, sides, sources)
    else:
        selection = Selection(selector, "layers")
        for side in sides:
            for key, tensor in side.items():
                if selection.chooses(names.get(key, key), spellings[key], tensor):
                    chosen.add(key)
        selection.require_matches(names.get(key, key) for key in spellings)

    first = next((index for index, source in enumerate(sources) if source.is_ordered), 0)
    tied = _tied_groups([sides[first], *sides[:first], *sides[first + 1 :]])
    groups = [part for group in tied for part in _split_if_untied(group, sides)]
    groups = [group for group in groups if not chosen.isdisjoint(group)]
    _require_on_every_side(groups, sides, sources)
    return [
        Layer(
            names.get(group[0], group[0]),
            frozenset().union(*(spellings[key] for key in group)),
            [next(side[key] for key in group if key in side) for side in sides],
        )
        for group in groups
    ]


def _stray_biases(
    keys: set[str], sides: Sequence[dict[str, Tensor]], sources: Sequence[Source]
) -> set[str]:
    """Older GPT files keep the causal mask as `attn.bias`, which today's modules lack."""
    modules = [side for side, source in zip(sides, sources, strict=True) if source.is_module]
    return {
        key
        for key in keys
        if key.endswith(".bias")
        and not all(key in side for side in sides)
        and not any(key in side for side in modules)
    }


def _tied_groups(sides: Sequence[dict[str, Tensor]]) -> list[list[str]]:
    """The keys in order, with those together that are tied on any side."""
    groups = {key: [key] for side in sides for key in side}
    for side in sides:
        first_keys: dict[Hashable, str] = {}
        for key, tensor in side.items():
            group = groups[first_keys.setdefault(identity(tensor), key)]
            if groups[key] is not group:
                group += groups[key]
                groups.update(dict.fromkeys(group, group))
    return list({id(group): group for group in groups.values()}.values())


def _split_if_untied(group: list[str], sides: Sequence[dict[str, Tensor]]) -> list[list[str]]:
    """Names tied on one side are separate layers if another side gives them different values."""
    if len(group) > 1:
        for side in sides:
            tensors = list(
                {identity(side[key]): side[key] for key in group if key in side}.values()
            )
            if not all(torch.equal(tensors[0], other.to(tensors[0])) for other in tensors[1:]):
                return [[key] for key in group]
    return [group]


def _require_on_every_side(
    groups: list[list[str]], sides: Sequence[dict[str, Tensor]], sources: Sequence[Source]
) -> None:
    faults = []
    for source, side in zip(sources, sides, strict=True):
        if missing := [group[0] for group in groups if side.keys().isdisjoint(group)]:
            shapes = (next(other[key] for other in sides if key in other).shape for key in missing)
            described = (f"{key} {tuple(s)}" for key, s in zip(missing, shapes, strict=True))
            faults.append(f"{source.label} lacks {listed(described)}")
    if faults:
        renamed = (
            " If they were renamed on saving, as transformers does for some models, load the file "
            "with from_pretrained first."
        )
        may_be_renamed = len(faults) > 1 and not all(source.is_ordered for source in sources)
        raise ValueError(
            f"The layers do not match: {'; '.join(faults)}. Choose the shared ones with layers=."
            + renamed * may_be_renamed
        )
