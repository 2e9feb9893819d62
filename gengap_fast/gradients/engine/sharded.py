"""Lets a model that FSDP2 has sharded run as a whole one, with a few weights gathered at a time.

For the call, each shard gives way to a lazy tensor of the whole weight, and FSDP's hooks are off.
So FSDP's state is untouched, and the model runs in the dtype that it is stored in.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gengap_fast.common.lazy import whole
from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import is_wrapper
from gengap_fast.gradients.engine.link import Cut, Link, Part, linked
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.gradients.model.protection import hide_hooks, is_from
from gengap_fast.weights.shards import fsdp_modules, is_sharded, local_part, reshard

# The smallest weights, such as biases and adapters, are gathered once, up to this share of all.
_WHOLE_SHARE = 1 / 32
_SUPPORTED = "Shard it with FSDP2 (fully_shard) alone, or load its checkpoint into a whole model."


def has_shards(model: Any) -> bool:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    return bool(fsdp_modules(modules) or _shards(modules))


@contextlib.contextmanager
def unsharded(model: Any, ranks: Ranks) -> Iterator[None]:
    """Does nothing to a whole model."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    _refuse_flat_shards(modules)
    is_spread = bool(fsdp_modules(modules) or _shards(modules))
    ranks.require_same("kind of model, sharded or whole", is_spread)
    if not is_spread:
        yield
        return
    _refuse_tensor_parallelism(modules)
    if ranks.device is None:
        raise Refusal(
            "The model is sharded. If this call has the keyword, make it on all ranks, with the "
            "same data and distributed=True. If not, it needs a whole model."
        )
    reshard(modules)
    places = _shards(modules)
    shards = list(dict.fromkeys(module._parameters[name] for module, name in places))
    ranks.require_same("sharded parameters", [(tuple(x.shape), x.dtype) for x in shards])
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(linked(ranks, _device_of(model, shards)))
        with torch.inference_mode(False):
            stand_ins = _stand_ins(link, shards)
        for module, name in places:
            stack.callback(module._parameters.__setitem__, name, module._parameters[name])
            module._parameters[name] = stand_ins[module._parameters[name]]
        _hide_fsdp(stack, fsdp_modules(modules))
        yield


def _shards(modules: list[nn.Module]) -> list[tuple[Any, str]]:
    pairs = ((m, name, p) for m in modules for name, p in m._parameters.items())
    return [(module, name) for module, name, p in pairs if p is not None and is_sharded(p)]


def _device_of(model: nn.Module, shards: list[Any]) -> torch.device:
    """Where FSDP would gather, which is not where it keeps shards that it offloads."""
    if not shards:
        return next(model.parameters()).device
    return torch.empty(0, device=shards[0].device_mesh.device_type).device


def _stand_ins(link: Link, shards: list[Any]) -> dict[Any, nn.Parameter]:
    sizes = {shard: shard.numel() * shard.element_size() for shard in shards}
    by_size = sorted(shards, key=sizes.__getitem__)
    totals = list(itertools.accumulate(map(sizes.__getitem__, by_size)))
    small = {
        x for x, total in zip(by_size, totals, strict=True) if total <= _WHOLE_SHARE * totals[-1]
    }
    # The small ones first, in bundles of their own.
    groups = [x for x in shards if x in small], [x for x in shards if x not in small]
    link.weights = [lazy for own in groups for lazy in link.lazy(list(map(_cut, own)))]
    link.ranks.check_in("stand-ins")
    return {
        shard: nn.Parameter(whole(lazy).clone() if shard in small else lazy, shard.requires_grad)
        for shard, lazy in zip(itertools.chain(*groups), link.weights, strict=True)
    }


def _cut(shard: Any) -> Cut:
    *replicas, cut = shard.placements
    own = local_part(shard).detach()
    if type(cut).__name__ != "Shard" or not all(one.is_replicate() for one in replicas):
        raise Refusal(
            f"A weight has the placements {shard.placements}, unlike FSDP2's. {_SUPPORTED}"
        )
    if is_wrapper(own) or own.is_meta:
        kind = "meta tensor" if own.is_meta else type(own).__name__
        raise Refusal(f"A weight's shard is a {kind}, and not its plain values. Load it as floats.")
    length, mesh = shard.shape[cut.dim], shard.device_mesh.mesh
    parts: dict[int, tuple[Part, ...]] = {}
    step, width = -(-length // mesh.shape[-1]), shard.numel() // max(1, length)
    edges = [width * min(length, step * k) for k in range(mesh.shape[-1] + 1)]
    for holders in mesh.reshape(-1, mesh.shape[-1]).tolist():
        spans = itertools.starmap(range, itertools.pairwise(edges))
        theirs = tuple(map(Part, holders, spans))
        parts |= dict.fromkeys(holders, theirs)
    return Cut(shard.shape, shard.dtype, parts, own, cut.dim)


def _hide_fsdp(stack: contextlib.ExitStack, modules: list[nn.Module]) -> None:
    hide_hooks(stack, modules, "torch.distributed.fsdp")
    # What register_fsdp_forward_method has wrapped.
    for fields in map(vars, modules):
        for name, method in list(fields.items()):
            code = getattr(getattr(method, "__func__", None), "__code__", None)
            if code and code.co_qualname.startswith("register_fsdp_forward_method"):
                stack.callback(fields.__setitem__, name, method)
                fields[name] = method.__wrapped__
    own = set(modules)

    def refuse_another(module: nn.Module, _: Any) -> None:
        if module not in own and fsdp_modules([module]):
            raise Refusal(
                "forward= or loss= runs a second sharded model, whose ranks would wait for each "
                "other. Pass both in one module, such as an nn.ModuleDict, and pick with forward=."
            )

    stack.enter_context(nn.modules.module.register_module_forward_pre_hook(refuse_another))


def _refuse_flat_shards(modules: list[nn.Module]) -> None:
    for module in modules:
        if type(module).__name__ == "FullyShardedDataParallel":
            raise Refusal(f"The model is sharded by FSDP1 (FullyShardedDataParallel). {_SUPPORTED}")
        if any(hasattr(parameter, "ds_id") for parameter in module._parameters.values()):
            raise Refusal(f"The model is sharded by DeepSpeed. {_SUPPORTED}")


def _refuse_tensor_parallelism(modules: list[nn.Module]) -> None:
    for module in modules:
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        if any(is_from(hook, "torch.distributed.tensor") for hook in hooks) or getattr(
            module, "_tp_size", None
        ):
            raise Refusal(f"The model uses tensor parallelism. {_SUPPORTED}")
