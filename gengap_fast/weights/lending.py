"""Gives one side of a comparison what only another has: a weight's formula, or a base model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from gengap_fast.weights.deferred import identity, refused, same_values
from gengap_fast.weights.parts.adapter_config import AdapterConfig
from gengap_fast.weights.parts.forms import LowRank, Refusal, pruned, spectral_normed
from gengap_fast.weights.parts.wholes import Whole
from gengap_fast.weights.sides import Side, base_of
from gengap_fast.weights.ties import EMBEDDING_OR_HEAD


def lend_formulas(sides: Sequence[Side]) -> None:
    """Gives state dicts the formulas for weights in parts that another side knows.

    A state dict is so read as that side's module would load it.
    """
    lenders = sorted(sides, key=lambda side: not side.source.is_module)
    certain: dict[str, list[tuple[Whole, Side]]] = {}
    for lender in lenders:
        for key, whole in lender.wholes.items():
            if whole.is_certain:
                certain.setdefault(key, []).append((whole, lender))
    for side in sides:
        if side.source.is_module:
            continue
        _drop_false_guesses(side, [other for other in sides if other.source.is_module])
        stored = side.stored()
        for key, offers in certain.items() if side.source.adapter_config is None else ():
            scalings = {w.form.scaling for w, _ in offers if isinstance(w.form, LowRank)}
            whole, lender = offers[0]
            if len(scalings) <= 1 and _fits(whole, lender, stored, side.wholes.get(key)):
                absent = [p for p in whole.used() if p not in stored and p in lender.buffers]
                if absent and whole.form in (pruned, spectral_normed):
                    reason = f"{side.source.label} lacks {absent[0]!r}. Pass its whole state dict."
                    whole = replace(whole, form=Refusal(reason))
                side.wholes[key] = whole
                side.buffers.update({part: lender.buffers[part] for part in absent})
        lacks_a_base = any(_absent_base(side, whole) for whole in side.wholes.values())
        side.is_adapter = lacks_a_base or side.source.adapter_config is not None


def _absent_base(side: Side, whole: Whole) -> str | None:
    base = base_of(whole)
    is_absent = base in whole.used() and base not in side.tensors and base not in side.buffers
    return str(base) if is_absent else None


def _drop_false_guesses(side: Side, modules: Sequence[Side]) -> None:
    """Drops weights in parts that were guessed from names, if a module shows them to be plain."""
    for key, whole in list(side.wholes.items()):
        for module in modules:
            if key not in module.wholes and all(part in module.tensors for part in whole.used()):
                side.wholes.pop(key, None)


def _fits(whole: Whole, lender: Side, stored: Mapping[str, Tensor], guess: Whole | None) -> bool:
    """Whether a state dict holds the parts of `whole`. It may lack the base, and buffers."""
    needed = {p: lender.tensors[p] for p in whole.used() if p in lender.tensors}
    if "base" in whole.parts and isinstance(base := base_of(whole), str):
        needed.pop(base, None)
    has_parts = all(p in stored and stored[p].shape == t.shape for p, t in needed.items())
    has_others = guess is not None and not set(guess.stored()) <= set(whole.stored())
    return bool(needed) and has_parts and not has_others


def lend_bases(sides: Sequence[Side]) -> None:
    """An adapter takes all that it did not train from the sides that are whole models."""
    adapters = [side for side in sides if side.is_adapter]
    donors = [side for side in sides if not side.is_adapter]
    if not (adapters and donors):
        return
    bases = _common_bases(donors)
    for side in adapters:
        _restore_head(side, donors, bases)
        for key, whole in side.wholes.items():
            if not (base := _absent_base(side, whole)):
                continue
            if key in bases:
                side.tensors[base] = _base_for(side, key, donors[0], bases)
                side.wholes[key] = _oriented(side, key, donors[0], bases)
            elif not isinstance(whole.form, Refusal):
                reason = (
                    f"{side.source.label} adapts {key!r}, which {donors[0].source.label} lacks. "
                    "Pass the base that it was trained on. If it is a folder, load it with "
                    "from_pretrained, as transformers renames some weights on saving."
                )
                side.wholes[key] = replace(whole, form=Refusal(reason))
        own = side.tensors.keys() | side.wholes.keys()
        side.tensors |= {key: base for key, base in bases.items() if key not in own}


def _restore_head(adapter: Side, donors: Sequence[Side], bases: dict[str, Tensor]) -> None:
    """Restores a tied head that the base's file leaves out, if an adapter trains it."""
    for key in (k for k in (*adapter.tensors, *adapter.wholes) if k.endswith("lm_head.weight")):
        factor = adapter.tensors.get(
            key.replace("weight", "lora_B.weight"), adapter.tensors.get(key)
        )
        twins = {
            identity(base): name
            for name, base in bases.items()
            if EMBEDDING_OR_HEAD.search(name)
            and factor is not None
            and base.shape[:1] == factor.shape[:1]
        }
        if key not in bases and len(twins) == 1 and not any(d.source.is_module for d in donors):
            (twin,) = twins.values()
            bases[key] = bases[twin]
            for donor in donors:
                donor.tensors[key] = donor.bases()[twin]


def _common_bases(donors: Sequence[Side]) -> dict[str, Tensor]:
    bases = dict(donors[0].bases())
    for other in donors[1:]:
        for key, base in other.bases().items():
            unreadable = any(getattr(t, "refusal", None) for t in (base, bases.get(key)))
            if key in bases and not unreadable and not same_values(base, bases[key]):
                bases[key] = refused(
                    f"An adapter takes its base from the other models, and {key!r} differs between "
                    f"{donors[0].source.label} and {other.source.label}. Pass the adapter loaded "
                    "on its base.",
                    base.shape,
                )
    return bases


def _base_for(side: Side, key: str, donor: Side, bases: Mapping[str, Tensor]) -> Tensor:
    config, whole = side.source.adapter_config, donor.wholes.get(key)
    start = config.start_that_changes_the_base if config else None
    fault = whole and whole.base_fault
    is_adapted, owners = bool(whole and whole.base), (vars(m) for _, _, m in donor.source.modules)
    configs = next((own["peft_config"].values() for own in owners if own.get("peft_config")), ())
    others = {AdapterConfig(vars(one), "").start_that_changes_the_base for one in configs}
    # A state dict does not say how its adapter was started.
    if changers := {start, *others} - {None} if others - {start} or not is_adapted else None:
        fault = (
            f"an adapter was started by {changers.pop()!r}, which changes the base. Pass both as "
            "peft models, or save it with path_initial_model_for_weight_conversion."
        )
    if not fault:
        return bases[key]
    intro = f"{side.source.label} cannot take its base from {donor.source.label}"
    return refused(f"{intro}: {fault}", bases[key].shape)


def _oriented(side: Side, key: str, donor: Side, bases: Mapping[str, Tensor]) -> Whole:
    """The adapted weight `key`, with its LoRA product oriented to match its base.

    A square base does not show which axis is the input's. Nor does the adapter: it saves one
    fan_in_fan_out for all layers, that of the last.
    """
    whole, shape = side.wholes[key], bases[key].shape
    form = whole.form
    if not isinstance(form, LowRank) or form.is_embedding or shape != (shape[0], shape[0]):
        return whole
    if donor.source.is_module:
        prefixes = {name.removesuffix("weight") for name, own in donor.keys.items() if own == key}
        layer = next((m for prefix, _, m in donor.source.modules if prefix in prefixes), None)
        kind = type(getattr(layer, "base_layer", layer)).__name__
        if kind in ("Conv1D", "Linear"):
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
