"""Finds which names on different sides mean the same layer."""

import os
import re
from collections.abc import Iterable, Sequence

from gengap_fast.weights.sources import Source, identity

_DEFAULT_ADAPTER = re.compile(r"(\blora_\w+)\.default\b")


def common_keys(sources: Sequence[Source]) -> list[dict[str, str]]:
    """For each source, a map from its names, buffers included, to keys that all sources share."""
    names = [[*source.tensors, *source.buffers] for source in sources]
    first, *others = (source.tensors.keys() for source in sources)
    if all(own == first for own in others) and not any(map(_may_be_wrapped, map(" ".join, names))):
        return [dict(zip(own, own, strict=True)) for own in names]
    # In a state dict, DDP's "module" cannot be told from a submodule of that name, so drop both.
    keys = [{name: _without_wrappers(name) for name in own} for own in names]
    if any(len(set(own.values())) < len(own) for own in keys):
        keys = [{name: name for name in own} for own in names]

    held = [
        {own[name] for name in source.tensors} for own, source in zip(keys, sources, strict=True)
    ]
    if all(own == held[0] for own in held):
        return keys
    prefixes = [_shared_prefix(source, own) for source, own in zip(sources, keys, strict=True)]
    innermost = held[min(range(len(sources)), key=lambda side: len(prefixes[side]))]
    return [_unprefixed(own, prefix, innermost) for own, prefix in zip(keys, prefixes, strict=True)]


def _may_be_wrapped(name: str) -> bool:
    return "module." in name or ".default" in name


def _without_wrappers(name: str) -> str:
    if not _may_be_wrapped(name):
        return name
    # peft leaves the name of its default adapter out of the files that it saves.
    *path, last = _DEFAULT_ADAPTER.sub(r"\1", name).split(".")
    return ".".join([*(part for part in path if part != "module"), last])


def _shared_prefix(source: Source, keys: dict[str, str]) -> Sequence[str]:
    """What the names of a source's matrices start with.

    A loss's class weights may lie outside it, and so may a head that is tied to an embedding.
    """
    matrices = {
        identity(t): keys[name] for name, t in reversed(source.tensors.items()) if t.ndim > 1
    }
    paths = [key.split(".")[:-1] for key in matrices.values() or keys.values()]
    return os.path.commonprefix(paths)  # noqa: RUF071


def _unprefixed(keys: dict[str, str], prefix: Sequence[str], wanted: set[str]) -> dict[str, str]:
    """Drops as much of the prefix as makes the most keys match."""

    def drop(parts: Iterable[str]) -> dict[str, str]:
        start = "".join(f"{part}." for part in parts)
        return {name: key.removeprefix(start) for name, key in keys.items()}

    options = [drop(prefix[:depth]) for depth in range(len(prefix) + 1)]
    distinct = [option for option in options if len(set(option.values())) == len(option)]
    return max(distinct, key=lambda option: len(wanted.intersection(option.values())))
