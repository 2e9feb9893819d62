"""The numbers and flags that modules keep beside their weights, such as a threshold."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from gengap_fast.common.naming import walk_modules
from gengap_fast.ecosystems.peft import plain_name
from gengap_fast.gradients.model.protection import keep_entries
from gengap_fast.gradients.model.state import evaluating

Settings = dict[str, float | None]


def model_settings(model: nn.Module) -> Settings:
    return {name: holder[key] for name, (holder, key) in _places(model).items()}


def changed_settings(model: nn.Module, before: Mapping[str, float | None]) -> Settings:
    """The former value of each setting that the model has, with another value."""
    now = model_settings(model)
    # By repr, so that NaN is equal to itself.
    return {k: v for k, v in before.items() if now.get(k, v) != v and repr(now[k]) != repr(v)}


@contextlib.contextmanager
def on_trial(model: nn.Module, settings: Mapping[str, float | None]) -> Iterator[None]:
    """Runs the model with other `settings`, if any, and undoes whatever it stores meanwhile."""
    places = _places(model) if settings else {}
    with evaluating(model, ()), contextlib.ExitStack() as stack:
        # A table and its length may be a buffer and an attribute, which must go back together.
        for module in model.modules():
            keep_entries(stack, vars(module))
        for name, value in settings.items():
            holder, key = places[name]
            stack.callback(holder.__setitem__, key, holder[key])
            holder[key] = value
        yield


def _places(model: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    places, seen = {}, set()
    for prefix, _, module in walk_modules(model):
        own = vars(module)
        # Many models keep their settings in one object, which all their modules share.
        for infix, holder in (("", own), ("config.", getattr(own.get("config"), "__dict__", None))):
            if type(holder) is not dict or id(holder) in seen:
                continue
            seen.add(id(holder))
            start = plain_name(prefix) + infix
            for key, value in holder.items():
                is_number = value is None or isinstance(value, int | float)
                if is_number and key[0] != "_" and key != "training":
                    places[start + key] = holder, key
    return places
