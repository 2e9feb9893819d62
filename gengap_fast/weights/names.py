"""Finds which names on different sides mean the same layer."""

import os
from collections.abc import Iterable, Mapping, Sequence

from gengap_fast.ecosystems import peft
from gengap_fast.weights.deferred import identity
from gengap_fast.weights.parts.wholes import Whole
from gengap_fast.weights.sources import Source

Keys = dict[str, str]


def common_keys(sources: Sequence[Source], wholes: Sequence[Mapping[str, Whole]]) -> list[Keys]:
    """For each source, a map from its names to keys that all sources share.

    The names are those of its tensors, its buffers, its weights in parts, and their absent bases.
    """
    weights = [[*source.tensors, *own] for source, own in zip(sources, wholes, strict=True)]
    names = [
        [*held, *source.buffers, *(name for whole in own.values() for name in whole.used())]
        for held, source, own in zip(weights, sources, wholes, strict=True)
    ]
    first, *others = (source.tensors.keys() for source in sources)
    if all(own == first for own in others) and not any(map(_may_be_wrapped, map(" ".join, names))):
        return [dict(zip(own, own, strict=True)) for own in names]
    # In a state dict, DDP's "module" cannot be told from a submodule of that name, so drop both.
    keys = [{name: without_wrappers(name) for name in own} for own in names]
    adapters = list(map(peft.lora_names, names))
    if any(own != adapters[0] for own in adapters):
        # A saved adapter has no name, so one that is alone in its model pairs with it.
        keys = [
            {name: without_wrappers(peft.as_default(name)) for name in own}
            if len(alone) == 1
            else own
            for own, alone in zip(keys, adapters, strict=True)
        ]
    if not all(map(_are_distinct, keys)):
        keys = [{name: name for name in own} for own in names]
    if not all(any(peft.PREFIX in name for name in own) for own in names):
        plain = [{name: key.replace(peft.PREFIX, "", 1) for name, key in k.items()} for k in keys]
        keys = plain if all(map(_are_distinct, plain)) else keys

    held = [{own[name] for name in listed} for own, listed in zip(keys, weights, strict=True)]
    if all(own == held[0] for own in held):
        return keys
    prefixes = [_shared_prefix(source, own) for source, own in zip(sources, keys, strict=True)]
    # The side with the shortest prefix is usually the innermost. An adapter's is long regardless.
    for side in sorted(range(len(sources)), key=lambda side: len(prefixes[side]))[:2]:
        found = [_unprefixed(own, p, held[side]) for own, p in zip(keys, prefixes, strict=True)]
        if not any(held[side].isdisjoint(own.values()) for own in found):
            return found
    return keys


def _are_distinct(keys: Keys) -> bool:
    return len(set(keys.values())) == len(keys)


def _may_be_wrapped(name: str) -> bool:
    return "module." in name or ".default" in name or "_vector" in name or peft.TOKENS in name


def without_wrappers(name: str) -> str:
    if not _may_be_wrapped(name):
        return name
    *path, last = peft.saved_or_not(name).split(".")
    return ".".join([*(part for part in path if part != "module"), last])


def _shared_prefix(source: Source, keys: Keys) -> Sequence[str]:
    """What the names of a source's matrices start with.

    A loss's class weights may lie outside it, and so may a head that is tied to an embedding.
    """
    matrices = {
        identity(t): keys[name] for name, t in reversed(source.tensors.items()) if t.ndim > 1
    }
    paths = [key.split(".")[:-1] for key in matrices.values() or keys.values()]
    return os.path.commonprefix(paths)  # noqa: RUF071


def _unprefixed(keys: Keys, prefix: Sequence[str], wanted: set[str]) -> Keys:
    """Drops as much of the prefix as makes the most keys match."""

    def drop(parts: Iterable[str]) -> Keys:
        start = "".join(f"{part}." for part in parts)
        return {name: key.removeprefix(start) for name, key in keys.items()}

    options = [drop(prefix[:depth]) for depth in range(len(prefix) + 1)]
    distinct = filter(_are_distinct, options)
    return max(distinct, key=lambda option: len(wanted.intersection(option.values())))
