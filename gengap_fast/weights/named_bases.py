"""Finds on disk the base model that an adapter's configuration names. Nothing is downloaded."""

import os
from collections.abc import Sequence
from pathlib import Path

from gengap_fast.common.messages import Refusal
from gengap_fast.weights.sources import Source, read_source


def named_bases(adapters: Sequence[Source]) -> list[Source]:
    """Each adapter's base. Adapters that name one folder share a source."""
    paths = [_base_of(adapter) for adapter in adapters if adapter.adapter_config]
    if len(paths) < len(adapters):
        if len(set(paths)) != 1:
            bare = next(adapter for adapter in adapters if not adapter.adapter_config)
            raise Refusal(f"{bare.label} is a state dict, which names none.")
        # A state dict is read as the other side would load it.
        paths = paths[:1] * len(adapters)
    bases = {path: read_source(path, "") for path in dict.fromkeys(paths)}
    if inner := next((base for base in bases.values() if base.adapter_config), None):
        raise Refusal(f"{inner.label}, which is named as the base, is an adapter too.")
    return [bases[path] for path in paths]


def _base_of(adapter: Source) -> Path:
    config = adapter.adapter_config
    if not (config and config.base_name):
        raise Refusal(f"The configuration of {adapter.label} names none.")
    for path in (Path(config.base_name), _cached(config.base_name, config.base_revision)):
        if os.path.exists(path):
            return path.resolve()
    revision = f" at {config.base_revision!r}" * (config.base_revision != "main")
    raise Refusal(
        f"{adapter.label} names {config.base_name!r}{revision}, which is neither a folder nor in "
        "the Hugging Face cache."
    )


def _cached(name: str, revision: str) -> Path:
    """Where huggingface_hub keeps a model that it has downloaded."""
    home = os.getenv("HF_HOME") or f"{os.getenv('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    model = Path(os.path.expandvars(cache)).expanduser() / f"models--{name.replace('/', '--')}"
    branch = model / "refs" / revision
    is_branch = os.path.isfile(branch)
    return model / "snapshots" / (branch.read_text().strip() if is_branch else revision)
