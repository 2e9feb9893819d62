"""Names that are one weight, as a language model's embedding and head often are."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from gengap_fast.common.tensors import FLOATS
from gengap_fast.weights.deferred import Deferred, identity, rows_of, same_values, values_of
from gengap_fast.weights.parts.forms import LowRank, ReplacedRows
from gengap_fast.weights.readable import fault_of
from gengap_fast.weights.sides import Side

EMBEDDING_OR_HEAD = re.compile(
    r"(embed\w*|emb|wte|shared|head|\bdecoder|\boutput|\bgenerator)\.weight$"
)
_NUMBER = re.compile(r"\d+")


def restore_ties(sides: Sequence[Side]) -> None:
    """Makes each tied weight one tensor on every side, under all the names that any side has.

    A file cannot share memory, so it holds a tied weight as equal copies, or under one name.
    """
    if all(side.source.is_module and not side.wholes for side in sides):
        return
    bases = [side.bases() for side in sides]
    in_modules = [own for own, side in zip(bases, sides, strict=True) if side.source.is_module]
    in_models = [own for own, side in zip(bases, sides, strict=True) if not side.is_adapter]
    for side, own in zip(sides, bases, strict=True):
        if side.source.is_module:
            continue
        unknown = [key for key in own if not any(key in module for module in in_modules)]
        lacked = {key for key in unknown if not all(key in model for model in in_models)}
        suspects = lacked.union(filter(EMBEDDING_OR_HEAD.search, unknown))
        for key, twin in _equal_copies(own, suspects, lacked):
            own[key] = own[twin]
            if key in side.tensors:
                side.tensors[key] = own[twin]
    if not any(side.wholes for side in sides) and all(b.keys() == bases[0].keys() for b in bases):
        return
    for group in tied_groups(bases):
        for side, own in zip(sides, bases, strict=True) if len(group) > 1 else ():
            held = [key for key in group if key in own]
            if held and not side.is_adapter:
                side.tensors.update({key: own[held[0]] for key in group if key not in own})


def _equal_copies(
    tensors: Mapping[str, Tensor], suspects: set[str], lacked: set[str]
) -> Iterator[tuple[str, str]]:
    shapes = {tensors[key].shape for key in suspects if tensors[key].ndim == 2}
    if not lacked and len(suspects) < 2:
        return
    # Equal first rows pick the pairs that are worth reading in full.
    by_start: dict[Hashable, list[str]] = {}
    for key, tensor in tensors.items():
        if not (lacked or key in suspects):
            continue
        if tensor.shape in shapes and tensor.dtype in FLOATS and not fault_of(key, tensor, ""):
            start = rows_of(tensor)(slice(0, 1)).flatten()[:16].tolist()
            by_start.setdefault((tensor.shape, *start), []).append(key)
    for keys in by_start.values():
        twin, *others = sorted(keys, key=lambda key: key in lacked)
        for key in others:
            # Blocks that were cloned from one are equal until they are trained.
            is_clone = _NUMBER.sub("", key) == _NUMBER.sub("", twin)
            if key in suspects and not is_clone and same_values(tensors[key], tensors[twin]):
                yield key, twin


def with_tied_adapters(weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Makes one weight of an embedding and a head that share their base and their adapter."""
    adapted = {
        key: weight
        for key, weight in weights.items()
        if isinstance(weight, Deferred) and isinstance(weight.form, LowRank | ReplacedRows)
    }
    tied = dict(weights)
    for embedding in adapted.values():
        if getattr(embedding.form, "is_embedding", True):
            tied |= {key: embedding for key, other in adapted.items() if _match(embedding, other)}
    return tied


def _match(embedding: Deferred, other: Deferred) -> bool:
    form, parts = other.form, dict(other.parts)
    if other.shape != embedding.shape or parts.keys() != embedding.parts.keys():
        return False
    if isinstance(form, LowRank) and not form.is_embedding and "magnitude" not in parts:
        # ensure_weight_tying gives a head the transposes of the embedding's factors.
        form = LowRank(form.scaling, is_embedding=True)
        parts |= {"A": values_of(parts["B"]).T, "B": values_of(parts["A"]).T}
    # The base comes last, as it is the largest.
    roles = sorted(parts, key=lambda role: role == "base")
    return form == embedding.form and all(same_values(embedding.parts[r], parts[r]) for r in roles)


def tied_groups(sides: Iterable[Mapping[str, Tensor]]) -> list[list[str]]:
    """The keys in order, with those together that are tied on any side."""
    groups: dict[str, list[str]] = {}
    for side in sides:
        first_keys: dict[Hashable, str] = {}
        for key, tensor in side.items():
            own = groups.setdefault(key, [key])
            group = groups[first_keys.setdefault(identity(tensor), key)]
            if own is not group:
                group += own
                groups.update(dict.fromkeys(own, group))
    return list({id(group): group for group in groups.values()}.values())


def split_if_untied(group: list[str], sides: Sequence[Mapping[str, Tensor]]) -> list[list[str]]:
    """Names tied on one side are separate layers if another side gives them different values."""
    parts: list[list[str]] = []
    for key in group:
        for part in parts:
            pairs = ((side[key], side[part[0]]) for side in sides if {key, part[0]} <= side.keys())
            if all(_are_one(*pair) for pair in pairs):
                part.append(key)
                break
        else:
            parts.append([key])
    return parts


def _are_one(a: Tensor, b: Tensor) -> bool:
    if identity(a) == identity(b):
        return True
    return not (fault_of("", a, "") or fault_of("", b, "")) and same_values(a, b)
