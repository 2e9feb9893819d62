"""Which weights are layers, and whether one that is stored in parts counts as a whole."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.common.naming import Selection
from gengap_fast.ecosystems import peft
from gengap_fast.weights.deferred import refused
from gengap_fast.weights.parts.adapters import WAY_OUT
from gengap_fast.weights.parts.wholes import weight_of
from gengap_fast.weights.readable import is_layer_by_default, is_weight
from gengap_fast.weights.sides import Side, base_of


class Naming:
    """What each key is called in a result, and all the names by which it may be chosen."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self._others: dict[str, set[str]] = {}
        self._shown: dict[str, str] = {}
        for side in sides:
            raw_names = side.source.raw_names
            is_plain = not raw_names and list(side.keys) == list(side.keys.values())
            if is_plain and "module" not in "".join(side.keys):
                continue
            for name, key in side.keys.items():
                if name != key or name in raw_names:
                    self._others.setdefault(key, set()).update((name, raw_names.get(name, name)))
                # A module knows which "module" in a name is a real submodule.
                if "module" in name and side.source.is_module:
                    self._shown[key] = min(self._shown.get(key, name), name, key=len)
        for side in sides if self._shown else ():
            for name, key in side.keys.items() if side.source.is_module else ():
                if "module" not in name.split("."):
                    self._shown.pop(key, None)

    def name(self, key: str) -> str:
        return self._shown.get(key, key)

    def spellings(self, key: str) -> set[str]:
        return {key, *self._others.get(key, ())}


class Choice(NamedTuple):
    keys: set[str]
    weights: list[Mapping[str, Tensor]]  # for each side, with the chosen wholes formed


def choose_by_default(sides: Sequence[Side]) -> Choice:
    gains = {side.keys[name] for side in sides for name in side.source.gains if name in side.keys}
    gains |= {key for side in sides for key, w in side.wholes.items() if w.used()[0] in gains}
    weights: list[Mapping[str, Tensor]] = [side.weights(side.wholes) for side in sides]
    chosen: set[str] = set()
    for own in weights:
        chosen |= {k for k, t in own.items() if k not in chosen and is_layer_by_default(k, t)}
    modules = [own for own, side in zip(weights, sides, strict=True) if side.source.is_module]
    # Older GPT files keep the causal mask as `attn.bias`, which today's modules lack.
    stray_biases = {
        key
        for key in chosen
        if key.endswith(".bias")
        and not all(key in own for own in weights)
        and not any(key in own for own in modules)
    }
    return Choice(chosen - gains - stray_biases, weights)


def refuse_other_adapters(sides: Sequence[Side]) -> None:
    """Refuses adapters that change no weight, such as a learned prompt, and unknown kinds."""
    for source in (side.source for side in sides):
        kind = source.adapter_config and source.adapter_config.other_kind
        if not kind and ("prompt_encoder." in (names := " ".join(source.tensors))):
            configs = peft.configs_of(module for _, _, module in source.modules)
            kind = ", ".join(config.kind for config in configs)
            kind = kind or ("a learned prompt" if "prompt_encoder.default." in names else "")
        if kind:
            raise Refusal(
                f"{source.label} has a kind of adapter ({kind}) that cannot be merged here. "
                f"{WAY_OUT}"
            )


def choose(sides: Sequence[Side], selection: Selection, naming: Naming) -> Choice:
    chosen: set[str] = set()
    offered: dict[str, None] = {}

    def offer(side: Side, key: str, tensor: Tensor) -> None:
        spellings, name = naming.spellings(key), naming.name(key)
        offered[name] = None
        if side.source.is_one_copy:
            # Only its prefix tells the predicate which copy this is.
            name = min(spellings & side.keys.keys(), default=name)
        if selection.chooses(name, spellings, tensor):
            chosen.add(key)

    for side in sides:
        for key, tensor in side.tensors.items():
            if isinstance(tensor, nn.Parameter) or is_weight(key, tensor):
                offer(side, key, tensor)
        for whole in side.wholes.values():
            for key in whole.used() if len(whole.used()) > 1 else ():
                if key not in side.tensors:
                    absent = refused(f"{side.source.label} does not hold {key!r}.")
                    offer(side, key, side.buffers.get(key, absent))

    joined: set[str] = set()
    stored = [side.stored() for side in sides]
    for key in dict.fromkeys(key for side in sides for key in side.wholes):
        wholes = [side.wholes[key] for side in sides if key in side.wholes]
        parts = chosen.intersection(part for whole in wholes for part in whole.stored())
        is_matched = selection.matches(naming.spellings(key))
        if is_matched or not parts:
            side, own = next(
                pair for pair in zip(sides, stored, strict=True) if key in pair[0].wholes
            )
            if not set(wholes[0].used()) <= side.buffers.keys():
                weight = weight_of(wholes[0], own, side.source.label)
                if not (isinstance(weight, nn.Parameter) or is_weight(key, weight)):
                    continue
                offer(side, key, weight)
        if is_matched or any(parts.issuperset(whole.used()) for whole in wholes):
            joined.add(key)
        elif parts and parts <= {base for base in map(base_of, wholes) if isinstance(base, str)}:
            # The base alone pairs with the weight of a side that has no adapter.
            for side in sides:
                if key not in side.wholes and key in side.tensors:
                    side.tensors[min(parts)] = side.tensors.pop(key)
        elif key in chosen:
            joined.add(key)
    selection.require_matches(offered)
    return Choice(chosen | joined, [side.weights(joined) for side in sides])
