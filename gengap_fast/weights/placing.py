"""What a saved adapter changes where only its base shows it: bare parameters and tied weights."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Size, Tensor

from gengap_fast.common.messages import listed
from gengap_fast.ecosystems import peft
from gengap_fast.weights.deferred import identity
from gengap_fast.weights.parts.forms import LowRank, OnParameter, Refusal, ReplacedRows
from gengap_fast.weights.parts.wholes import Whole
from gengap_fast.weights.sides import Side


def place_factors(side: Side, donor: Side) -> None:
    """Finds for which weights of `donor` a folder's factors are, and along which axes."""
    config, bases = side.source.adapter_config, donor.bases()
    if config is None or config.other_kind:
        return
    layers: dict[str, dict[str, Tensor]] = {}
    for key, base in bases.items() if config.parameters else ():
        last = key.rpartition(".")[2]
        layers.setdefault(key.removesuffix(last), {})[last] = base
    names = {key: name for name, key in side.keys.items()}
    for key, whole in list(side.wholes.items()):
        if not isinstance(whole.form, LowRank):
            continue
        own, held = names[key].removesuffix("weight"), layers.get(key.removesuffix("weight"), {})
        if targets := {n: base for n, base in held.items() if config.adapts_parameter(own + n)}:
            del side.wholes[key]
            side.wholes |= _Parameters(side, donor, config, key, own, targets).placed(whole)
        elif key in bases:
            side.wholes[key] = _oriented(side, key, whole, donor, bases)


@dataclass
class _Parameters:
    """One module's `target_parameters`. A file has their factors in order, but not their names."""

    side: Side
    donor: Side
    config: peft.AdapterConfig
    key: str  # of the "weight" that the factors' names suggest
    layer: str  # the module's prefix in the adapter's file
    targets: Mapping[str, Tensor]

    def placed(self, guess: Whole) -> dict[str, Whole]:
        prefix, tensors = self.key.removesuffix("weight"), self.side.tensors
        # peft wraps the module once for each parameter, so the first is innermost.
        homes = [p.removesuffix("A.weight") for p in guess.used() if p.endswith("lora_A.weight")]
        factors = [{role: f"{home}{role}.weight" for role in "AB"} for home in homes]
        sizes = [(len(tensors[own["B"]]), tensors[own["A"]].shape[1]) for own in factors]
        targets = self.targets
        orders = [
            order
            for order in itertools.permutations(targets)
            if [sorted(targets[name].shape[-2:]) for name in order] == list(map(sorted, sizes))
        ]
        if not orders:
            return self._refused(guess, "has other shapes. Pass the base that it was trained on.")
        if orders[1:] and not self.donor.source.is_module:
            return self._refused(guess, "does not keep their order. Pass the base as a module.")
        shapes = [targets[name].shape for name in orders[0]]
        if (is_transposed := self._are_transposed(shapes, sizes)) is None:
            return self._refused(guess, "does not show their axes. Pass the base as a module.")
        wholes = {}
        for name, shape, paths in zip(orders[0], shapes, factors, strict=True):
            rank = max(len(tensors[paths["A"]]) // shape[:-2].numel(), 1)
            form = OnParameter(self.config.scaling(self.layer + name, rank), is_transposed)
            base = f"{prefix}{'base_layer.' * len(homes)}{name}"
            wholes[prefix + name] = Whole(form, {"base": base, **paths}, is_certain=True, base=base)
        return wholes

    def _are_transposed(
        self, shapes: Sequence[Size], sizes: Sequence[tuple[int, int]]
    ) -> bool | None:
        """Whether the experts are [inputs, outputs]. Square ones leave that to the module."""
        stacks = [(s[1:], size) for s, size in zip(shapes, sizes, strict=True) if len(s) == 3]
        shown = {shape != size for shape, size in stacks if shape[0] != shape[1]}
        if shown or not stacks:
            return any(shown)
        layer = self.donor.layer(self.key.removesuffix("weight"))
        return None if layer is None else peft.has_transposed_experts(layer)

    def _refused(self, guess: Whole, fault: str) -> dict[str, Whole]:
        names = listed(self.key.removesuffix("weight") + name for name in self.targets)
        reason = f"{self.side.source.label} adapts {names}, and {self.donor.source.label} {fault}"
        return {
            self.key.removesuffix("weight") + name: guess.refused(reason) for name in self.targets
        }


def _oriented(
    side: Side, key: str, whole: Whole, donor: Side, bases: Mapping[str, Tensor]
) -> Whole:
    """The adapted weight `key`, with its LoRA product oriented to match its base.

    A square base does not show which axis is the input's. Nor does the adapter: it saves one
    fan_in_fan_out for all layers, that of the last.
    """
    form, shape = whole.form, bases[key].shape
    if not isinstance(form, LowRank) or form.is_embedding or shape != (shape[0], shape[0]):
        return whole
    layer = donor.layer(key.removesuffix("weight"))
    if (kind := type(getattr(layer, "base_layer", layer)).__name__) in ("Conv1D", "Linear"):
        return replace(whole, form=replace(form, is_transposed=kind == "Conv1D"))
    # A neighbour that is not square shows it by the length of its bias.
    block = key.rsplit(".", 2)[0] + "." if key.count(".") > 1 else ""
    shown = {
        len(bias) == weight.shape[1]
        for name, weight in bases.items()
        if name.startswith(block) and weight.ndim == 2 and len(weight) != weight.shape[1]
        if (bias := bases.get(name.removesuffix("weight") + "bias")) is not None and bias.ndim == 1
    }
    if shown == {True} and not form.is_transposed:
        return replace(whole, form=replace(form, is_transposed=True))
    if shown == {False} and form.is_transposed:
        reason = (
            f"{side.source.label} has fan_in_fan_out, and the layers beside the square {key!r} of "
            f"{donor.source.label} have not, so its axes are in doubt. Pass the base as a module."
        )
        return replace(whole, form=Refusal(reason))
    return whole


def tie_trained_tokens(side: Side, donors: Sequence[Side], bases: Mapping[str, Tensor]) -> None:
    """Gives an embedding's trained tokens to a head that is tied to it: peft saves them once."""
    config = side.source.adapter_config
    module = next((donor for donor in donors if donor.source.is_module), None)
    for key, whole in list(side.wholes.items()):
        if key not in bases or not any(peft.TOKENS in part for part in whole.used()):
            continue
        own = side.tensors.keys() | side.wholes.keys()
        twins = [
            k for k, t in bases.items() if k not in own and identity(t) == identity(bases[key])
        ]
        if module and (layer := module.layer(key.removesuffix("weight"))) is not None:
            twins *= peft.ties_tokens((m for _, _, m in module.source.modules), layer)
        elif twins and not (config and config.trains_input_tokens):
            reason = (
                f"{side.source.label} trains tokens of {key!r}, and {donors[0].source.label} does "
                f"not say whether {listed(twins)} follows them. Pass the base as a module."
            )
            whole = replace(whole, form=Refusal(reason))
        side.wholes |= dict.fromkeys(twins, whole)


def refuse_hidden_heads(adapters: Sequence[Side]) -> None:
    """For adapters on a file, which leaves out a tied head. That follows only trained tokens."""
    for side, other in itertools.permutations(adapters, 2):
        for key, whole in side.wholes.items():
            if not isinstance(whole.form, ReplacedRows) or "lm_head.weight" in other.tensors:
                continue
            rival = other.wholes.get(key)
            is_saved = rival is None and key in map(other.keys.get, other.source.tensors)
            if is_saved or (rival and isinstance(rival.form, LowRank)):
                side.wholes[key] = whole.refused(
                    f"{side.source.label} and {other.source.label} train {key!r} in different "
                    "ways, and the base's file does not say whether a head is tied to it. Pass "
                    "the base as a module."
                )
