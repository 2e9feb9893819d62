"""Tells whether weights are those of another call, or of another rank."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from gengap_fast.common.digests import digests
from gengap_fast.common.messages import listed
from gengap_fast.common.naming import walk_modules
from gengap_fast.common.tensors import is_wrapper
from gengap_fast.ecosystems.peft import plain_names


def weights_fingerprint(model: nn.Module) -> dict[str, str]:
    """The dtype, shape and digest of each parameter and buffer, by name."""
    tensors = {
        prefix + name: tensor
        for prefix, _, module in walk_modules(model)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        # Non-persistent buffers are caches, such as a table of rotary angles.
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    found = digests(list(map(_contents, tensors.values())))
    return {
        k: f"{x.dtype} {list(x.shape)} {own}"
        for (k, x), own in zip(tensors.items(), found, strict=True)
    }


def _contents(tensor: Tensor) -> list[Tensor]:
    """The plain tensors inside `tensor`, such as a quantized weight's integers and scales."""
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in _contents(part)]


def weights_difference(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    names = matching_names(before, before, now)
    before = {names.get(name, name): value for name, value in before.items()}
    if lone := sorted(before.keys() ^ now.keys()):
        return f"only one of the two models has {listed(lone, 3)}"
    changed = [name for name in now if now[name] != before[name]]
    for name in changed:
        first, second = (side[name].rpartition(" ")[0] for side in (before, now))
        if first != second:
            return f"{name!r} is {second}, against {first}"
    return f"the values of {listed(changed, 3)} are not the same" if changed else None


def matching_names(
    names: Iterable[str], before: Collection[str], now: Collection[str]
) -> dict[str, str]:
    """What each of `names` is called `now`, where `before` has all the names of its model.

    An adapter's names depend on how it was loaded. A name that has no match is left out.
    """
    if set(names := list(names)).issubset(now):
        return {name: name for name in names}
    plain, own = plain_names(before), {plain: name for name, plain in plain_names(now).items()}
    return {name: own[plain[name]] for name in names if plain.get(name) in own}
