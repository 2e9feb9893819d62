"""Gives one side of a comparison what only another has: a weight's formula, or a base model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from gengap_fast.common import messages
from gengap_fast.ecosystems import peft
from gengap_fast.weights.deferred import identity, refused, same_values
from gengap_fast.weights.named_bases import named_bases
from gengap_fast.weights.parts.forms import AddedBias, LowRank, Refusal, pruned, spectral_normed
from gengap_fast.weights.parts.wholes import Whole
from gengap_fast.weights.placing import place_factors, refuse_hidden_heads, tie_trained_tokens
from gengap_fast.weights.sides import Side, base_of, keyed_sides
from gengap_fast.weights.sources import Source
from gengap_fast.weights.ties import EMBEDDING_OR_HEAD, restore_ties


def whole_sides(sources: Sequence[Source]) -> list[Side]:
    """The sides, each with its formulas and its base. One that finds no base says why."""
    sides, bases = keyed_sides(sources, as_stored=False), []
    if all(map(_is_adapter, sides)):
        try:
            bases = named_bases(sources)
        except messages.Refusal as cause:
            return _with_no_base(sides, cause)
        sides = keyed_sides(
            [*sources, *{id(base): base for base in bases}.values()], as_stored=False
        )
        for source, base in zip(sources, bases, strict=True):
            source.is_ordered = base.is_ordered

    def donors(index: int) -> list[Side]:
        if bases:
            return [side for side in sides if side.source is bases[index]]
        return [side for side in sides if not side.is_adapter]

    for side in sides:
        side.is_adapter = _is_adapter(side)
    for index, side in enumerate(sides[: len(sources)]):
        if side.source.adapter_config:
            place_factors(side, max(donors(index), key=lambda model: model.source.is_module))
    _lend_formulas(sides)
    restore_ties(sides)
    adapters = [(s, donors(index)) for index, s in enumerate(sides[: len(sources)]) if s.is_adapter]
    for side, own in adapters:
        _restore_head(side, own)
    for side, own in adapters:
        _lend_base(side, own)
    refuse_hidden_heads([side for side, own in adapters if not own[0].source.is_ordered])
    return sides[: len(sources)]


def _is_adapter(side: Side) -> bool:
    """Whether a side holds only what was trained."""
    if side.source.is_module or not (side.wholes or side.source.adapter_config):
        return False
    # peft drops an adapter's name as it saves, and may add an embedding's base.
    has_factors = any(
        ".base_layer." in str(w.base) and "B" in w.parts for w in side.wholes.values()
    )
    if side.source.adapter_config or (has_factors and not peft.lora_names(side.source.tensors)):
        return True
    # Where factors are for a bare parameter, their base has another name than "weight".
    homes = {key.rpartition(".")[0] for key, tensor in side.tensors.items() if tensor.ndim > 1}
    absent = filter(None, (_absent_base(side, whole) for whole in side.wholes.values()))
    return any(base.rpartition(".")[0] not in homes for base in absent)


def _with_no_base(sides: list[Side], cause: Exception) -> list[Side]:
    reason = (
        f"An adapter needs its base, and no side is a whole model. {cause} Pass the base too, as "
        "in pairwise_angle_distance([base, a, b]) or `gengap distance base a b`. For the factors "
        "alone, choose layers='*lora_*'."
    )
    for side in sides:
        side.base_fault = reason
        side.wholes |= {
            k: w.refused(reason) for k, w in side.wholes.items() if _absent_base(side, w)
        }
    return sides


def _lend_formulas(sides: Sequence[Side]) -> None:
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
        if not (side.source.is_module or side.source.adapter_config):
            _drop_false_guesses(side, [other for other in sides if other.source.is_module])
            _borrow(side, certain)
            side.is_adapter = _is_adapter(side)


def _borrow(side: Side, certain: Mapping[str, list[tuple[Whole, Side]]]) -> None:
    stored, is_unnamed = side.stored(), not peft.lora_names(side.source.tensors)
    known = {part for offers in certain.values() for part in offers[0][0].stored()}
    guesses = dict(side.wholes)
    takers: dict[str, Side] = {}
    for key, offers in certain.items():
        scalings = {w.form.scaling for w, _ in offers if isinstance(w.form, LowRank)}
        whole, lender = offers[0]
        held = [part for part in guesses[key].stored() if part in stored] if key in guesses else []
        is_in_doubt = len(scalings) > 1 or (is_unnamed and whole.has_rivals)
        if is_in_doubt or not known.issuperset(held) or not _has_parts(whole, lender, stored):
            continue
        absent = [p for p in whole.used() if p not in stored and p in lender.buffers]
        if absent and whole.form in (pruned, spectral_normed):
            reason = f"{side.source.label} lacks {absent[0]!r}. Pass its whole state dict."
            whole = replace(whole, form=Refusal(reason))
        side.wholes[key] = whole
        side.buffers.update({part: lender.buffers[part] for part in absent})
        takers |= dict.fromkeys(whole.stored(), lender)
    # By their names, all factors belong to a "weight". They may be for another parameter.
    for key, guess in guesses.items():
        own = [part for part in guess.used() if part != base_of(guess)]
        if side.wholes[key] is guess and own and all(part in takers for part in own):
            del side.wholes[key]
            if key in takers[own[0]].wholes and base_of(guess) in stored:
                side.wholes[key] = takers[own[0]].wholes[key]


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


def _has_parts(whole: Whole, lender: Side, stored: Mapping[str, Tensor]) -> bool:
    """Whether a state dict holds the parts of `whole`. It may lack the base, and buffers."""
    needed = {p: lender.tensors[p] for p in whole.used() if p in lender.tensors}
    if "base" in whole.parts and isinstance(base := base_of(whole), str):
        needed.pop(base, None)
    return bool(needed) and all(
        p in stored and stored[p].shape == t.shape for p, t in needed.items()
    )


def _lend_base(side: Side, donors: Sequence[Side]) -> None:
    """An adapter takes all that it did not train from the sides that are whole models."""
    bases, donor = _common_bases(donors), donors[0]
    tie_trained_tokens(side, donors, bases)
    configs = peft.configs_of(module for _, _, module in donor.source.modules)
    lent: dict[str, Tensor] = {}  # in the base's order
    for key in bases:
        whole = side.wholes.get(key)
        name = key if whole is None else base_of(whole)
        if not isinstance(name, str) or name in lent:
            continue
        if name in side.tensors:
            lent[name] = side.tensors[name]
        elif whole is None or _absent_base(side, whole):
            lent[name] = _base_for(side, key, donor, bases[key], configs)
    side.tensors = lent | side.tensors
    for key, whole in side.wholes.items():
        if _absent_base(side, whole) and not isinstance(whole.form, Refusal | AddedBias):
            reason = (
                f"{side.source.label} adapts {key!r}, which {donor.source.label} lacks. "
                "Pass the base that it was trained on. If it is a folder, load it with "
                "from_pretrained, as transformers renames some weights on saving, and leaves out "
                "tied ones."
            )
            side.wholes[key] = whole.refused(reason)


def _restore_head(adapter: Side, donors: Sequence[Side]) -> None:
    """Restores a tied head that the base's file leaves out, if an adapter trains it."""
    if any(donor.source.is_module for donor in donors):
        return
    for key in (k for k in (*adapter.tensors, *adapter.wholes) if k.endswith("lm_head.weight")):
        factor = adapter.tensors.get(
            key.replace("weight", "lora_B.weight"), adapter.tensors.get(key)
        )
        if factor is None:
            continue
        for donor in donors:
            bases = donor.bases()
            twins = {
                identity(base): base
                for name, base in bases.items()
                if EMBEDDING_OR_HEAD.search(name) and base.shape[:1] == factor.shape[:1]
            }
            if key not in bases and len(twins) == 1:
                (donor.tensors[key],) = twins.values()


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


def _base_for(
    side: Side, key: str, donor: Side, base: Tensor, configs: Sequence[peft.AdapterConfig]
) -> Tensor:
    """`base`, unless one of the two adapters has changed it. `configs` are the donor's."""
    config, whole = side.source.adapter_config, donor.wholes.get(key)
    fault = whole and whole.base_fault
    if key.endswith(".bias") and any(other.trains_bias(whole is not None) for other in configs):
        fault = "its adapter has trained the biases. Pass both as peft models."
    start = config.start_that_changes_the_base if config else None
    others = {other.start_that_changes_the_base for other in configs}
    # A state dict does not say how its adapter was started.
    is_shared = bool(whole and whole.base) and not others - {start}
    if key in side.wholes and not is_shared and (changers := {start, *others} - {None}):
        fault = (
            f"an adapter was started by {changers.pop()!r}, which changes the base. Pass both as "
            "peft models, or save it with path_initial_model_for_weight_conversion."
        )
    intro = f"{side.source.label} cannot take its base from {donor.source.label}"
    return refused(f"{intro}: {fault}", base.shape) if fault else base
